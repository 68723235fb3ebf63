#include "server/payload.h"

#include <inttypes.h>

#include "common/optim/dtype.h"
#include "common/optim/loops.h"
#include "common/optim/narrow.h"
#include "common/wire/rings.h"

_Static_assert(STREAM_BUFFER_BYTES >= BLOCK_BYTES, "a stream's buffer holds a slice");

/* Values are checked in runs of this size: as they arrive, while they are in the cache. */
#define CHECK_RUN_BYTES (256 * KIB)
/* Pins are let go after each run of this size is sent. */
#define SEND_RUN_BYTES MIB

uint64_t tensor_bytes(const struct tensor *tensor)
{
    return tensor->count * dtype_bytes(tensor->dtype);
}

uint64_t tensors_carried_bytes(struct tensors tensors)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < tensors.count; i++)
        if (!tensors.items[i].shared) bytes += frame_padded(tensor_bytes(&tensors.items[i]));
    return bytes;
}

static struct tensor *nth(struct tensors push, struct tensors pull, size_t i)
{
    return i < push.count ? &push.items[i] : &pull.items[i - push.count];
}

ps_status payload_read_places(struct connection *connection, struct tensors push, struct tensors pull,
                              ps_error *err)
{
    size_t count = push.count + pull.count, table_bytes = count * sizeof(uint64_t);
    if (connection->unread_payload < table_bytes)
        return ps_fail(err, PS_PROTOCOL,
                       "a payload has %" PRIu64 " bytes, expected the places of %zu tensors",
                       connection->unread_payload, count);
    uint64_t *places = arena_take(&connection->arena, table_bytes);
    if (!places) return ps_fail_memory(err, "a list of tensors");
    connection->unread_payload -= table_bytes;
    ps_status status = stream_read(&connection->stream, places, table_bytes, err);
    struct transport *transport = &connection->stream.transport;
    for (size_t i = 0; i < count && !status; i++)
        if (places[i] != NOT_SHARED)
            status = rings_reach(transport, places[i], tensor_bytes(nth(push, pull, i)), err);
    for (size_t i = 0; i < count && !status; i++) {
        struct tensor *tensor = nth(push, pull, i);
        tensor->shared = places[i] != NOT_SHARED;
        if (tensor->shared) tensor->values = rings_address(transport, places[i]);
    }
    return status;
}

static float peak_of(const struct tensor *tensor, uint64_t from_byte, uint64_t bytes, float so_far)
{
    if (!dtype_is_trained(tensor->dtype)) return so_far; /* It will be refused for its type. */
    return loops_best()->peak((const char *)tensor->values + from_byte, tensor->dtype,
                              bytes / dtype_bytes(tensor->dtype), so_far);
}

/* Finds the tensors in the payload, which it reads into `payload` unless it has `arrived`. */
static ps_status scan_carried(struct connection *connection, struct tensors tensors, char *payload,
                              uint64_t total, bool arrived, ps_error *err)
{
    uint64_t received = arrived ? total : 0, start = 0;
    for (size_t i = 0; i < tensors.count; i++) {
        struct tensor *tensor = &tensors.items[i];
        if (tensor->shared) continue;
        uint64_t end = start + tensor_bytes(tensor);
        tensor->values = payload + start;
        for (uint64_t at = start; at < end; at = MIN(end, received)) {
            if (received == at) { /* Runs end on the alignment, so padding comes with its tensor. */
                size_t run = MIN(total - received, CHECK_RUN_BYTES);
                ps_status status = stream_read(&connection->stream, payload + received, run, err);
                if (status) return status;
                received += run;
            }
            tensor->peak = peak_of(tensor, at - start, MIN(end, received) - at, tensor->peak);
        }
        start = frame_padded(end);
    }
    return PS_OK;
}

struct check {
    struct tensor *tensor;
    uint64_t from_byte;
    float peak;
};

static void run_check(void *checks, size_t item)
{
    struct check *check = (struct check *)checks + item;
    uint64_t bytes = MIN(tensor_bytes(check->tensor) - check->from_byte, CHECK_RUN_BYTES);
    check->peak = peak_of(check->tensor, check->from_byte, bytes, 0);
}

static void share_out(const struct connection *connection, uint64_t elements, size_t count,
                      void (*work)(void *context, size_t item), void *context)
{
    const struct server *server = connection->server;
    workers_run_if_large(server->workers, server->options.parallel_elements, elements, count, work, context);
}

static ps_status scan_shared(struct connection *connection, struct tensors tensors, ps_error *err)
{
    ARRAY(struct check) checks = {0};
    uint64_t elements = 0;
    for (struct tensor *tensor = tensors.items; tensor != tensors.items + tensors.count; tensor++) {
        if (!tensor->shared) continue;
        if (!array_reserve(&checks, divide_up(tensor_bytes(tensor), CHECK_RUN_BYTES))) {
            array_free(&checks);
            return ps_fail_memory(err, "checking a push");
        }
        for (uint64_t at = 0; at < tensor_bytes(tensor); at += CHECK_RUN_BYTES)
            array_append(&checks, (struct check){tensor, at, 0});
        elements += tensor->count;
    }
    share_out(connection, elements, checks.count, run_check, checks.items);
    for (size_t i = 0; i < checks.count; i++) {
        float *peak = &checks.items[i].tensor->peak;
        *peak = float_of_bits(MAX(bits_of_float(*peak), bits_of_float(checks.items[i].peak)));
    }
    array_free(&checks);
    return PS_OK;
}

ps_status payload_receive(struct connection *connection, struct tensors tensors, uint64_t pinned_bytes,
                          ps_error *err)
{
    uint64_t bytes = connection->unread_payload;
    bool buffered = bytes <= STREAM_BUFFER_BYTES;
    const void *payload = NULL;
    ps_status status = PS_OK;
    if (!buffered || pinned_bytes)
        status = budget_reserve(&connection->server->budget, buffered ? 0 : bytes, pinned_bytes,
                                &connection->waiter, &connection->reservation, err);
    if (!status && buffered) status = stream_take(&connection->stream, bytes, &payload, err);
    if (status) return status;
    connection->unread_payload = 0;
    if (!buffered) payload = connection->reservation.buffer.memory;
    status = scan_carried(connection, tensors, (char *)payload, bytes, buffered, err);
    return status || !(connection->request.flags & FLAG_SHARED) ? status
                                                                : scan_shared(connection, tensors, err);
}

static ps_status view(struct connection *connection, struct slice slice, const void **data, ps_error *err)
{
    ps_status status = slice_view(slice, &connection->staging, data, err);
    if (status == PS_DEVICE) store_fail(connection->store, err);
    return status;
}

struct copy {
    void *to;
    const float *from;
    uint32_t count;
    ps_dtype dtype;
};

static void run_copy(void *copies, size_t item)
{
    const struct copy *copy = (const struct copy *)copies + item;
    loops_best()->narrow(copy->to, copy->from, copy->dtype, copy->count);
}

ps_status payload_write_shared(struct connection *connection, struct tensors pull, ps_error *err)
{
    ARRAY(struct copy) copies = {0};
    if (!array_reserve(&copies, connection->pulled.count)) return ps_fail_memory(err, "a pull");
    const struct slice *slice = connection->pulled.items;
    uint64_t elements = 0;
    ps_status status = PS_OK;
    for (const struct tensor *tensor = pull.items; tensor != pull.items + pull.count; tensor++) {
        for (uint64_t done = 0; !tensor->echoed && done < tensor->count && !status;
             done += slice++->bytes / sizeof(float)) {
            const void *data;
            if (!tensor->shared || (status = view(connection, *slice, &data, err))) continue;
            struct copy copy = {(char *)tensor->values + done * dtype_bytes(tensor->dtype), data,
                                slice->bytes / sizeof(float), tensor->dtype};
            if (data == connection->staging)
                run_copy(&copy, 0);
            else
                array_append(&copies, copy);
            elements += copy.count;
        }
    }
    share_out(connection, elements, copies.count, run_copy, copies.items);
    array_free(&copies);
    return status;
}

static ps_status send_copy(struct connection *connection, const float *values, size_t count, ps_dtype dtype,
                           ps_error *err)
{
    void *room;
    ps_status status = stream_reserve(&connection->stream, count * dtype_bytes(dtype), &room, err);
    if (!status) loops_best()->narrow(room, values, dtype, count);
    return status;
}

static ps_status send_slice(struct connection *connection, struct slice slice, ps_dtype dtype, ps_error *err)
{
    if (stream_pass_over(&connection->stream, slice.bytes / sizeof(float) * dtype_bytes(dtype))) return PS_OK;
    const void *data;
    ps_status status = view(connection, slice, &data, err);
    if (status) return status;
    if (dtype != PS_FLOAT32 || !connection->reservation.bytes)
        return send_copy(connection, data, slice.bytes / sizeof(float), dtype, err);
    bool lent = false;
    status = stream_write(&connection->stream, data, slice.bytes, &lent, err);
    if (status || !lent) return status;
    connection->lent_bytes += slice.bytes;
    bool flushes = data == connection->staging || connection->lent_bytes >= SEND_RUN_BYTES;
    return flushes ? connection_flush(connection, err) : PS_OK;
}

ps_status payload_send(struct connection *connection, const struct tensor *tensor, ps_error *err)
{
    ps_status status = PS_OK;
    for (uint64_t done = 0; !tensor->echoed && done < tensor->count && !status;) {
        struct slice slice = connection->pulled.items[connection->slices_sent++];
        if (!tensor->shared) status = send_slice(connection, slice, tensor->dtype, err);
        if (!connection->lent_bytes) connection_release_sent(connection);
        done += slice.bytes / sizeof(float);
    }
    size_t padding = tensor->shared ? 0 : frame_padded(tensor_bytes(tensor)) - tensor_bytes(tensor);
    if (status || !padding) return status;
    return stream_write(&connection->stream, frame_padding, padding, &(bool){false}, err);
}
