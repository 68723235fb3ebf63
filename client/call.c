#include "client/call.h"

#include <inttypes.h>

#include "common/bounds.h"
#include "common/memory.h"
#include "common/wire/rings.h"

/* Smaller calls go through the rings as quickly. */
#define LEAST_STAGED_BYTES (16 * KIB)
/* A tensor this large, in a run of others, will have left the cache before the caller reads it. */
#define PAST_CACHE_BYTES (128 * KIB)

void call_begin(struct call *call, const struct call_type *type, const char *action)
{
    call->type = type;
    call->action = action;
    call->frame = (struct frame){.kind = type->kind};
    call->head.count = call->sent.count = call->expected.count = call->tensor_bytes = 0;
    call->out.count = call->in.count = call->places.count = 0;
    call->narrows = call->mirrored = false;
    call->laid_out = call->names_heap = false;
    call->pushes = call->delivered = call->acknowledged = false;
    call->staged.bytes = 0;
    call->error.code = PS_OK;
    atomic_store_explicit(&call->done, false, memory_order_relaxed);
}

bool call_add_tensor(struct call *call, part_list *list, struct part tensor)
{
    if (!array_reserve(list, 1)) return false;
    array_append(list, tensor);
    call->tensor_bytes += tensor.bytes;
    call->narrows |= tensor.narrowed_to != PS_FLOAT32;
    return true;
}

/* Reserves all that call_lay_out needs, so that it cannot fail. */
ps_status call_seal(struct call *call, const void *control, ps_error *err)
{
    size_t bytes = frame_measure(&call->frame, control);
    if (call->frame.control_bytes > MAX_CONTROL_BYTES)
        return ps_fail(err, PS_TOO_LARGE,
                       "%s: the names and shapes take %" PRIu64 " bytes, expected at most %" PRIu64,
                       call->action, call->frame.control_bytes, MAX_CONTROL_BYTES);
    if (!array_reserve(&call->head, bytes) || !array_reserve(&call->out, 2 + 2 * call->sent.count) ||
        !array_reserve(&call->in, 2 * call->expected.count) ||
        !array_reserve(&call->places, call->sent.count + call->expected.count))
        return ps_fail_memory(err, "a request");
    call->head.count = bytes;
    frame_encode(&call->frame, control, call->head.items);
    return PS_OK;
}

static bool place_tensors(struct call *call, const struct part *tensors, size_t count,
                          const struct heap *heap)
{
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        uint64_t offset;
        bool shared = !tensors[i].narrowed_to &&
                      heap_locate(heap, tensors[i].data, tensors[i].bytes, &offset) &&
                      offset % sizeof(float) == 0;
        array_append(&call->places, shared ? STAGING_BYTES + offset : NOT_SHARED);
        any |= shared;
    }
    return any;
}

static int by_address(const void *a, const void *b)
{
    uintptr_t x = (uintptr_t)((const struct part *)a)->data, y = (uintptr_t)((const struct part *)b)->data;
    return (x > y) - (x < y);
}

/* The server would write weights over a gradient before the push was acknowledged, and after a crash they
 * would be resent as the gradient. So those travel in the reply. `out` is free to sort in. */
static void keep_gradients_intact(struct call *call, size_t sent_count)
{
    uint64_t *places = call->places.items + sent_count;
    if (!sent_count || !call->expected.count) return;
    struct part *sorted = memcpy(call->out.items, call->sent.items, sent_count * sizeof *sorted);
    qsort(sorted, sent_count, sizeof *sorted, by_address);
    call->out.count = sent_count;
    /* Each comes to reach as far as any before it does. */
    for (size_t i = 0, furthest = 0; i < sent_count; i++) {
        furthest =
            MAX(furthest, (uintptr_t)sorted[i].data + (sorted[i].bytes << (sorted[i].narrowed_to != 0)));
        sorted[i].bytes = furthest - (uintptr_t)sorted[i].data;
    }
    for (size_t i = 0; i < call->expected.count; i++) {
        uintptr_t begin = (uintptr_t)call->expected.items[i].data,
                  end = begin + call->expected.items[i].bytes;
        size_t before = array_lower_bound(&call->out, gradient, (uintptr_t)gradient->data < end);
        if (before && (uintptr_t)sorted[before - 1].data + sorted[before - 1].bytes > begin)
            places[i] = NOT_SHARED;
    }
}

static bool can_name_places(const struct call *call, const struct session *session)
{
    return call->frame.kind == FRAME_EXCHANGE && rings_carry(&session->stream.transport);
}

static bool place_in_heap(struct call *call, size_t sent_count, struct session *session)
{
    call->places.count = 0;
    if (!can_name_places(call, session) || !session->heap.start || session->heap.fd < 0) return false;
    bool any = place_tensors(call, call->sent.items, sent_count, &session->heap);
    any |= place_tensors(call, call->expected.items, call->expected.count, &session->heap);
    if (!any || !rings_share_heap(&session->stream.transport, session->heap.fd)) return false;
    keep_gradients_intact(call, sent_count);
    return true;
}

static size_t staged_bytes(struct part tensor)
{
    return round_up(tensor.bytes, 64);
}

/* Weights that mirror the gradients take their place: the caller still has those, should they be needed
 * again. */
size_t call_staging_bytes(const struct call *call, const struct session *session)
{
    if (call->tensor_bytes < LEAST_STAGED_BYTES || !can_name_places(call, session)) return 0;
    size_t bytes = 0;
    for (size_t i = 0; i < call->sent.count + call->expected.count; i++) {
        struct part tensor =
            i < call->sent.count ? call->sent.items[i] : call->expected.items[i - call->sent.count];
        if (!tensor.narrowed_to && heap_locate(&session->heap, tensor.data, tensor.bytes, &(uint64_t){0}))
            return 0;
        if (i < call->sent.count || !call->mirrored) bytes += staged_bytes(tensor);
    }
    return bytes <= STAGING_BYTES / 2 ? bytes : 0;
}

/* An empty tensor at the very end would be taken to lie in the heap, so those get place 0. */
static void stage(struct call *call, size_t sent_count, const struct session *session)
{
    uint64_t place = call->staged.offset;
    call->places.count = 0;
    for (const struct part *tensor = call->sent.items; tensor != call->sent.items + sent_count; tensor++) {
        cursor_drain(&(struct cursor){tensor, tensor + 1, 0},
                     rings_address(&session->stream.transport, place), tensor->bytes);
        array_append(&call->places, tensor->bytes ? place : 0);
        place += staged_bytes(*tensor);
    }
    if (call->mirrored) place = call->staged.offset;
    for (size_t i = 0; i < call->expected.count; place += staged_bytes(call->expected.items[i++]))
        array_append(&call->places, call->expected.items[i].bytes ? place : 0);
}

void call_unstage(struct call *call, const struct session *session)
{
    const uint64_t *places = call->places.items + call->places.count - call->expected.count;
    for (size_t i = 0; i < call->expected.count; i++) {
        const struct part *tensor = &call->expected.items[i];
        const void *from = rings_address(&session->stream.transport, places[i]);
        if (tensor->bytes >= PAST_CACHE_BYTES && !tensor->narrowed_to)
            memory_copy_past_cache(tensor->data, from, tensor->bytes);
        else
            cursor_fill(&(struct cursor){tensor, tensor + 1, 0}, from, tensor->bytes);
    }
}

/* `places` may be NULL. Returns the bytes that they take on the wire. */
static uint64_t add_carried(part_list *parts, const struct part *tensors, size_t count,
                            const uint64_t *places, const void *padding)
{
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t bytes = tensors[i].bytes, padded = frame_padded(bytes);
        if (!bytes || (places && places[i] != NOT_SHARED)) continue;
        array_append(parts, tensors[i]);
        if (padded > bytes) array_append(parts, (struct part){(void *)padding, padded - bytes, 0});
        total += padded;
    }
    return total;
}

/* Once a push is acknowledged its gradients are never sent again: the pull may have overwritten them. */
static void lay_out(struct call *call, struct session *session)
{
    struct frame frame = call->frame;
    size_t sent_count = call->acknowledged ? 0 : call->sent.count;
    if (call->staged.bytes) stage(call, sent_count, session);
    call->names_heap = !call->staged.bytes && place_in_heap(call, sent_count, session);
    const uint64_t *places = call->staged.bytes || call->names_heap ? call->places.items : NULL;
    call->resent = call->pushes && call->delivered;
    frame.flags = (call->resent ? FLAG_RESENT : 0) | (call->acknowledged ? FLAG_APPLIED : 0) |
                  (places ? FLAG_SHARED : 0);
    frame.epoch = history_epoch_to_send(&session->history, frame.epoch);
    frame.payload_bytes = places ? call->places.count * sizeof *places : 0;

    call->out.count = call->in.count = 0;
    array_append(&call->out, (struct part){call->head.items, call->head.count, 0});
    if (places) array_append(&call->out, (struct part){call->places.items, frame.payload_bytes, 0});
    frame.payload_bytes += add_carried(&call->out, call->sent.items, sent_count, places, frame_padding);
    call->reply_bytes = add_carried(&call->in, call->expected.items, call->expected.count,
                                    places ? places + sent_count : NULL, call->reply_padding);
    memcpy(call->head.items, &frame, sizeof frame);
    call->laid_out = true;
}

struct cursor call_lay_out(struct call *call, struct session *session)
{
    if (!call->laid_out) lay_out(call, session);
    return (struct cursor){call->out.items, call->out.items + call->out.count, 0};
}

void call_free(struct call *call)
{
    array_free(&call->head);
    array_free(&call->sent);
    array_free(&call->expected);
    array_free(&call->out);
    array_free(&call->in);
    array_free(&call->places);
}
