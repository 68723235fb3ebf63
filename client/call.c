#include "client/call.h"

#include <inttypes.h>

#include "common/bounds.h"

void call_begin(struct call *call, const struct call_type *type, const char *action)
{
    call->type = type;
    call->action = action;
    call->frame = (struct frame){.kind = type->kind};
    call->head.count = call->out.count = call->in.count = call->reply_bytes = 0;
    call->pushes = call->delivered = call->acknowledged = false;
    call->error.code = PS_OK;
    atomic_store_explicit(&call->done, false, memory_order_relaxed);
}

static bool add_tensor(part_list *parts, const void *values, uint64_t bytes, const void *padding)
{
    if (!array_reserve(parts, 2)) return false;
    if (bytes) array_append(parts, (struct iovec){(void *)values, bytes});
    if (bytes % FRAME_ALIGNMENT)
        array_append(parts, (struct iovec){(void *)padding, frame_padded(bytes) - bytes});
    return true;
}

static bool leave_room_for_head(struct call *call)
{
    if (call->out.count) return true;
    if (!array_reserve(&call->out, 1)) return false;
    call->out.count = 1;
    return true;
}

bool call_send_tensor(struct call *call, const void *values, uint64_t bytes)
{
    call->frame.payload_bytes += frame_padded(bytes);
    return leave_room_for_head(call) && add_tensor(&call->out, values, bytes, frame_padding);
}

bool call_expect_tensor(struct call *call, void *values, uint64_t bytes)
{
    call->reply_bytes += frame_padded(bytes);
    return add_tensor(&call->in, values, bytes, call->reply_padding);
}

ps_status call_seal(struct call *call, const void *control, ps_error *err)
{
    size_t bytes = frame_measure(&call->frame, control);
    if (call->frame.control_bytes > MAX_CONTROL_BYTES)
        return ps_fail(err, PS_TOO_LARGE,
                       "%s: the names and shapes take %" PRIu64 " bytes, expected at most %" PRIu64,
                       call->action, call->frame.control_bytes, MAX_CONTROL_BYTES);
    if (!array_reserve(&call->head, bytes) || !leave_room_for_head(call))
        return ps_fail_memory(err, "a request");
    frame_encode(&call->frame, control, call->head.items);
    call->out.items[0] = (struct iovec){call->head.items, bytes};
    return PS_OK;
}

/* Once a push is acknowledged its gradients are never sent again: the pull may have overwritten them. */
struct cursor call_rewind(struct call *call)
{
    struct frame frame = call->frame;
    if (call->pushes && call->delivered) frame.flags |= FLAG_RESENT;
    if (call->acknowledged) {
        frame.flags |= FLAG_APPLIED;
        frame.payload_bytes = 0;
    }
    memcpy(call->head.items, &frame, sizeof frame);
    return (struct cursor){call->out.items, call->out.items + (call->acknowledged ? 1 : call->out.count), 0};
}

void call_free(struct call *call)
{
    array_free(&call->head);
    array_free(&call->out);
    array_free(&call->in);
}
