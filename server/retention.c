#include "server/retention.h"

static const int64_t ages_s[] = {600, 3600, 86400};

bool retention_mark(struct retention retention, struct checkpoint *checkpoints, size_t count,
                    int64_t now_unix_ms, bool adding_replaced)
{
    size_t replaced = adding_replaced;
    for (size_t i = count; i--;) {
        bool kept_as_replaced = checkpoints[i].replaced && replaced++ < REPLACED_KEPT;
        checkpoints[i].pruned = count - i >= retention.newest && !kept_as_replaced;
    }
    /* On each side of an age, the closest: the younger takes the older's place when it gets there. */
    for (size_t age = 0; retention.aged && age < COUNT_OF(ages_s); age++) {
        size_t younger = 0;
        while (younger < count && now_unix_ms - checkpoints[younger].unix_ms >= 1000 * ages_s[age]) younger++;
        if (younger < count) checkpoints[younger].pruned = false;
        if (younger) checkpoints[younger - 1].pruned = false;
    }
    bool any = false;
    for (size_t i = 0; i < count; i++) any |= checkpoints[i].pruned;
    return any;
}
