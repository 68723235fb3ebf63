/* Which checkpoints to keep. */
#pragma once

#include "store/archive.h"

/* States that a reset or restore replaced are kept whatever their age, up to this many. */
enum { REPLACED_KEPT = 3 };

struct retention {
    size_t newest; /* how many, counting the one about to be written */
    bool aged;     /* also some from ten minutes, an hour and a day ago */
};

/* Marks as pruned those that can go once another checkpoint has been added. False if there are none. */
bool retention_mark(struct retention retention, struct checkpoint *checkpoints, size_t count,
                    int64_t now_unix_ms, bool adding_replaced);
