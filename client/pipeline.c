#include "client/pipeline.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#include "common/bounds.h"
#include "common/wire/rings.h"
#include "common/wire/wire.pb-c.h"

enum { MAX_PARTS = 256 };
/* A small reply arrives whole in one read of this size, and little of a large one is copied twice. */
#define READ_AHEAD_BYTES (16 * KIB)
/* While replies are due, short sends take turns with reads, so that the server is not kept waiting to write.
 */
#define DUPLEX_SEND_BYTES (256 * KIB)
#define STAGED_AHEAD_BYTES (8 * MIB)
#define SENT_AHEAD_BYTES (4 * MIB)
#define FIRST_BACKOFF_NS (5 * NS_PER_MS)
#define LONGEST_BACKOFF_NS (250 * NS_PER_MS)
/* How often a call may lose a connection and still get a whole deadline afresh. */
#define FRESH_DEADLINES 8

void call_queue_append(struct call_queue *queue, struct call *call)
{
    call->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = call;
    queue->last = call;
}

struct call *call_queue_take(struct call_queue *queue)
{
    struct call *call = queue->first;
    if (call) queue->first = call->next;
    return call;
}

static int64_t timeout_ns(const struct pipeline *pipeline)
{
    return pipeline->session.options.timeout_ms * NS_PER_MS;
}

static void start_sending(struct pipeline *pipeline, struct call *call)
{
    pipeline->sending = call;
    pipeline->narrowed.iov_len = 0;
    pipeline->unsent = (struct cursor){0};
}

static void expect(struct pipeline *pipeline, enum reply_stage stage, void *destination, size_t bytes)
{
    pipeline->stage = stage;
    pipeline->destination = (struct part){destination, bytes, 0};
    pipeline->unreceived = (struct cursor){&pipeline->destination, &pipeline->destination + (bytes != 0), 0};
}

static void expect_header(struct pipeline *pipeline)
{
    expect(pipeline, AWAITING_HEADER, &pipeline->reply, sizeof pipeline->reply);
}

static void restart_clocks(struct pipeline *pipeline)
{
    pipeline->lull = (struct lull){0};
    pipeline->stalled_since_ns = 0;
}

void pipeline_add(struct pipeline *pipeline, struct call *call)
{
    if (!pipeline->in_flight.first) restart_clocks(pipeline);
    call->sent_after_step = pipeline->session.history.step;
    call_queue_append(&pipeline->in_flight, call);
    if (!pipeline->sending) start_sending(pipeline, call);
}

/* A server that is still alive may yet get to the requests that it was sent. By then their buffers may hold
 * something else, so it is left with the old contents. */
static void hang_up(struct pipeline *pipeline)
{
    struct session *session = &pipeline->session;
    bool at_risk = false, delivered = true;
    for (struct call *call = pipeline->in_flight.first; call; call = call->next) {
        delivered &= call != pipeline->sending;
        at_risk |= delivered && call->laid_out && call->names_heap;
        call->laid_out = false;
        call->staged.bytes = 0;
    }
    if (at_risk && session_is_connected(session) && !transport_peer_is_gone(&session->stream.transport)) {
        heap_make_private(&session->heap);
        session_log(session,
                    "left server %s with requests unanswered: the buffers from ps_allocate are now copied "
                    "like any others",
                    session->name);
    }
    session_disconnect(session);
}

/* The rest of a call that ends before it has been sent cannot be sent, so the connection ends too. */
static void finish_oldest(struct pipeline *pipeline)
{
    if (pipeline->sending == pipeline->in_flight.first) {
        hang_up(pipeline);
        start_sending(pipeline, NULL);
    }
    call_queue_append(&pipeline->finished, call_queue_take(&pipeline->in_flight));
    pipeline->outage_since_ns = pipeline->next_attempt_ns = pipeline->backoff_ns = pipeline->breaks = 0;
    pipeline->waiting_for[0] = '\0';
    expect_header(pipeline);
}

static const char *outcome_of(const struct call *call)
{
    if (!call->pushes) return "";
    if (call->acknowledged) return "; the push was applied";
    return call->delivered ? "; the outcome is unknown: the push may have been applied"
                           : "; the push was not applied";
}

/* Finishes every call with this error, and drops the connection. */
static void fail_all(struct pipeline *pipeline, const ps_error *cause)
{
    ps_error kept = *cause;
    hang_up(pipeline);
    for (struct call *call; (call = pipeline->in_flight.first);) {
        error_set(&call->error, kept.code, "%s: server %s: %.300s%s", call->action, pipeline->session.name,
                  kept.text, outcome_of(call));
        finish_oldest(pipeline);
    }
    start_sending(pipeline, NULL);
}

static void note_break(struct pipeline *pipeline, int failure)
{
    if (!pipeline->outage_since_ns || pipeline->breaks++ < FRESH_DEADLINES)
        pipeline->outage_since_ns = now_ns();
    error_set(&pipeline->outage_cause, PS_UNAVAILABLE, "the connection broke: %s", strerror(failure));
    hang_up(pipeline);
}

static void reconnect(struct pipeline *pipeline)
{
    struct session *session = &pipeline->session;
    int64_t now = now_ns();
    if (!pipeline->outage_since_ns) pipeline->outage_since_ns = now;
    int64_t deadline = pipeline->outage_since_ns + timeout_ns(pipeline);
    uint64_t resending_since_step = pipeline->in_flight.first->sent_after_step;
    ps_error cause;
    ps_status status =
        session_connect(session, resending_since_step, MAX(deadline, now + timeout_ns(pipeline) / 8), &cause);
    pipeline->next_attempt_ns = MIN(now_ns() + pipeline->backoff_ns, deadline);
    pipeline->backoff_ns = MIN(MAX(2 * pipeline->backoff_ns, FIRST_BACKOFF_NS), LONGEST_BACKOFF_NS);
    if (status == PS_UNAVAILABLE || status == PS_TIMEOUT) {
        pipeline->outage_cause = cause;
    } else if (status) {
        fail_all(pipeline, &cause);
    } else {
        for (struct call *call = pipeline->in_flight.first; call; call = call->next)
            call->sent_after_step = MIN(call->sent_after_step, session->history.step);
        restart_clocks(pipeline);
        start_sending(pipeline, pipeline->in_flight.first);
        expect_header(pipeline);
    }
}

static ssize_t send_parts(struct pipeline *pipeline, const struct iovec *parts, size_t count)
{
    struct transport *transport = &pipeline->session.stream.transport;
    ssize_t sent = transport->type->send(transport, parts, count);
    if (sent < 0) note_break(pipeline, errno);
    if (sent > 0) pipeline->bytes_sent += (uint64_t)sent;
    return sent;
}

static void finish_sending(struct pipeline *pipeline)
{
    pipeline->sending->delivered = true;
    pipeline->sending->ends_at_byte = pipeline->bytes_sent;
    start_sending(pipeline, pipeline->sending->next);
}

/* Calls hold the staging area in order, so what is free lies after the newest and before the oldest. Its
 * start is preferred, and little is staged ahead, so that it stays in the cache. */
static bool find_staging(const struct pipeline *pipeline, size_t bytes, struct extent *room)
{
    size_t oldest = STAGING_BYTES, newest_end = 0, held = 0, holders = 0;
    for (const struct call *call = pipeline->in_flight.first; call != pipeline->sending; call = call->next) {
        if (!call->staged.bytes) continue;
        if (!holders++) oldest = call->staged.offset;
        newest_end = call->staged.offset + call->staged.bytes;
        held += call->staged.bytes;
    }
    bool wrapped = newest_end <= oldest;
    size_t offset = !wrapped && bytes <= oldest ? 0 : newest_end;
    if ((holders >= 2 && held >= STAGED_AHEAD_BYTES) || offset + bytes > (wrapped ? oldest : STAGING_BYTES))
        return false;
    *room = (struct extent){offset, bytes};
    return true;
}

/* A call by itself does better in the rings, where the two sides copy at the same time. */
static bool begin_sending(struct pipeline *pipeline)
{
    struct call *call = pipeline->sending;
    bool has_company = call != pipeline->in_flight.first || call->next;
    size_t bytes = !call->laid_out && has_company ? call_staging_bytes(call, &pipeline->session) : 0;
    if (bytes && !find_staging(pipeline, bytes, &call->staged)) return false;
    pipeline->unsent = call_lay_out(call, &pipeline->session);
    return true;
}

static bool send_narrowed(struct pipeline *pipeline)
{
    struct iovec *run = &pipeline->narrowed;
    uint8_t *buffer = pipeline->session.stream.out;
    if (!run->iov_len)
        *run = (struct iovec){buffer, cursor_drain(&pipeline->unsent, buffer, STREAM_BUFFER_BYTES)};
    ssize_t sent = send_parts(pipeline, run, 1);
    if (sent <= 0) return false;
    *run = (struct iovec){(char *)run->iov_base + sent, run->iov_len - (size_t)sent};
    if (!run->iov_len && cursor_is_done(&pipeline->unsent)) finish_sending(pipeline);
    return true;
}

static size_t keep_at_most(struct iovec *parts, size_t count, size_t bytes)
{
    size_t kept = 0;
    for (; kept < count && bytes; bytes -= parts[kept++].iov_len)
        parts[kept].iov_len = MIN(parts[kept].iov_len, bytes);
    return kept;
}

/* The server reads one request at a time. More than keeps it busy would only fill the kernel's buffers, until
 * they dropped packets. */
static bool is_far_ahead(const struct pipeline *pipeline)
{
    const struct call *oldest = pipeline->in_flight.first;
    return pipeline->sending != oldest && pipeline->bytes_sent - oldest->ends_at_byte >= SENT_AHEAD_BYTES;
}

static bool send_some(struct pipeline *pipeline)
{
    if (is_far_ahead(pipeline)) return false;
    if (!pipeline->unsent.part && !begin_sending(pipeline)) return false;
    if (pipeline->sending->narrows) return send_narrowed(pipeline);
    struct iovec parts[MAX_PARTS];
    size_t count = cursor_gather(&pipeline->unsent, parts, MAX_PARTS);
    for (struct call *call = pipeline->sending->next; call && !call->narrows && count < MAX_PARTS;
         call = call->next) {
        if (!call->laid_out && call_staging_bytes(call, &pipeline->session)) break;
        struct cursor whole = call_lay_out(call, &pipeline->session);
        count += cursor_gather(&whole, parts + count, MAX_PARTS - count);
    }
    if (pipeline->sending != pipeline->in_flight.first) count = keep_at_most(parts, count, DUPLEX_SEND_BYTES);
    ssize_t sent = send_parts(pipeline, parts, count);
    for (ssize_t left = sent; left > 0;) {
        if (!pipeline->unsent.part) begin_sending(pipeline);
        left -= (ssize_t)cursor_skip(&pipeline->unsent, (size_t)left);
        if (cursor_is_done(&pipeline->unsent)) finish_sending(pipeline);
    }
    return sent > 0;
}

static ps_status take_header(struct pipeline *pipeline, ps_error *err)
{
    const struct frame *reply = &pipeline->reply;
    uint64_t sequence = pipeline->in_flight.first->frame.sequence;
    ps_status status = frame_check(reply, MAX_CONTROL_BYTES, err);
    if (status) return status;
    if (reply->sequence != sequence && reply->kind != FRAME_ERROR)
        return ps_fail(err, PS_PROTOCOL, "got the reply to request %" PRIu64 ", expected %" PRIu64,
                       reply->sequence, sequence);
    arena_reset(&pipeline->session.arena, frame_allowance(reply));
    void *control = arena_take(&pipeline->session.arena, frame_padded(reply->control_bytes));
    if (!control) return ps_fail_memory(err, "a reply");
    expect(pipeline, AWAITING_CONTROL, control, frame_padded(reply->control_bytes));
    return PS_OK;
}

static void expect_payload(struct pipeline *pipeline, const struct call *call)
{
    pipeline->stage = AWAITING_PAYLOAD;
    pipeline->unreceived = (struct cursor){call->in.items, call->in.items + call->in.count, 0};
}

/* A failure of the call's own, which leaves the rest of its reply unread. */
static void abandon_oldest(struct pipeline *pipeline)
{
    hang_up(pipeline);
    finish_oldest(pipeline);
}

static ps_status take_control(struct pipeline *pipeline, ps_error *err)
{
    struct session *session = &pipeline->session;
    struct call *call = pipeline->in_flight.first;
    const struct frame *reply = &pipeline->reply;
    const void *control = pipeline->destination.data;
    history_note_reply(&session->history, reply->epoch);
    call->reply_epoch = reply->epoch;
    if (reply->kind == FRAME_ERROR) {
        ps_status refusal = frame_decode_error(reply, control, &session->arena, &call->error);
        /* The server speaks only of this sending. What it says of an old epoch or record covers the others.
         */
        if (call->acknowledged || (call->resent && (refusal == PS_DEVICE || refusal == PS_NO_MEMORY)))
            error_set(&call->error, refusal, "%.400s%s", call->error.text, outcome_of(call));
        finish_oldest(pipeline);
        return PS_OK;
    }
    bool is_progress = reply->kind == FRAME_PROGRESS;
    if (!is_progress && (reply->kind != FRAME_REPLY || pipeline->sending == call))
        return ps_fail(err, PS_PROTOCOL, "got a frame of kind %u, expected the reply to a whole request",
                       reply->kind);
    void *message;
    ps_status status =
        frame_decode(reply, control, is_progress ? &wire__progress__descriptor : call->type->reply,
                     &session->arena, &message, err);
    if (status) return status;
    if (is_progress) {
        snprintf(pipeline->waiting_for, sizeof pipeline->waiting_for, "%s",
                 ((Wire__Progress *)message)->waiting_for);
        expect_header(pipeline);
    } else if (call->type->on_reply(call, session, reply, message, &call->error)) {
        abandon_oldest(pipeline);
    } else if (reply->payload_bytes != call->reply_bytes) {
        return ps_fail(err, PS_PROTOCOL, "a reply has %" PRIu64 " bytes of tensors, expected %" PRIu64,
                       reply->payload_bytes, call->reply_bytes);
    } else {
        expect_payload(pipeline, call);
    }
    return PS_OK;
}

static void take_payload(struct pipeline *pipeline)
{
    struct call *call = pipeline->in_flight.first;
    if (call->type->on_filled && call->type->on_filled(call, &call->error))
        abandon_oldest(pipeline);
    else if (call->type->on_filled && call->in.count)
        expect_payload(pipeline, call);
    else {
        if (call->staged.bytes) call_unstage(call, &pipeline->session);
        finish_oldest(pipeline);
    }
}

/* Works through what has been read, as far as it goes. */
static void digest(struct pipeline *pipeline)
{
    struct stream *stream = &pipeline->session.stream;
    while (pipeline->in_flight.first && session_is_connected(&pipeline->session)) {
        stream->in_start += cursor_fill(&pipeline->unreceived, stream->in + stream->in_start,
                                        stream->in_end - stream->in_start);
        if (!cursor_is_done(&pipeline->unreceived)) return;
        ps_error err;
        if (pipeline->stage == AWAITING_PAYLOAD)
            take_payload(pipeline);
        else if ((pipeline->stage == AWAITING_HEADER ? take_header : take_control)(pipeline, &err))
            fail_all(pipeline, &err);
    }
}

/* Straight into the caller's memory where it can, and otherwise through the stream's buffer. */
static bool receive_some(struct pipeline *pipeline)
{
    struct stream *stream = &pipeline->session.stream;
    size_t buffered = stream->in_end - stream->in_start;
    if (buffered >= 2 || (buffered && pipeline->stage == AWAITING_HEADER)) {
        digest(pipeline);
        return true;
    }
    if (buffered) stream->in[0] = stream->in[stream->in_start]; /* Half of a narrowed element. */
    stream->in_start = 0;
    stream->in_end = buffered;
    bool narrows = pipeline->in_flight.first->narrows,
         direct = pipeline->stage != AWAITING_HEADER && !narrows;
    struct iovec parts[MAX_PARTS];
    size_t count = direct ? cursor_gather(&pipeline->unreceived, parts, MAX_PARTS) : 0;
    if (count < MAX_PARTS)
        parts[count++] = (struct iovec){stream->in + buffered,
                                        narrows ? STREAM_BUFFER_BYTES - buffered : READ_AHEAD_BYTES};
    ssize_t got = stream->transport.type->receive(&stream->transport, parts, count);
    if (got < 0) note_break(pipeline, errno);
    if (got <= 0) return false;
    stream->in_end += (size_t)got - (direct ? cursor_skip(&pipeline->unreceived, (size_t)got) : 0);
    digest(pipeline);
    return true;
}

bool pipeline_pump(struct pipeline *pipeline)
{
    struct session *session = &pipeline->session;
    if (!pipeline->in_flight.first || !session_is_connected(session)) return false;
    bool sends_oldest = pipeline->sending == pipeline->in_flight.first;
    bool sent = pipeline->sending && send_some(pipeline);
    bool received = session_is_connected(session) && receive_some(pipeline), moved = sent || received;
    /* A later call going into a buffer says nothing of the server. */
    if (received || (sent && sends_oldest)) pipeline->stalled_since_ns = 0;
    if (moved) transport_end_lull(&session->stream.transport, &pipeline->lull);
    return moved;
}

bool pipeline_spin(struct pipeline *pipeline)
{
    struct session *session = &pipeline->session;
    const struct call *oldest = pipeline->in_flight.first;
    if (!oldest || !session_is_connected(session)) return false;
    session->stream.transport.peer_is_working = oldest->staged.bytes;
    return transport_spin(&session->stream.transport, &pipeline->lull);
}

static void wait_out_outage(struct pipeline *pipeline, int wake_fd)
{
    int64_t now = now_ns();
    if (now < pipeline->next_attempt_ns) {
        sleep_on(-1, 0, wake_fd, pipeline->next_attempt_ns - now);
        return;
    }
    bool is_last = pipeline->outage_since_ns && now - pipeline->outage_since_ns >= timeout_ns(pipeline);
    if (!is_last || !pipeline->backoff_ns) {
        reconnect(pipeline);
        return;
    }
    ps_error err;
    error_set(&err, PS_TIMEOUT, "out of reach for %.1f s: %s", to_seconds(now - pipeline->outage_since_ns),
              pipeline->outage_cause.text);
    fail_all(pipeline, &err);
}

void pipeline_wait(struct pipeline *pipeline, int wake_fd)
{
    if (!session_is_connected(&pipeline->session)) {
        wait_out_outage(pipeline, wake_fd);
        return;
    }
    if (!pipeline->stalled_since_ns) pipeline->stalled_since_ns = now_ns();
    int64_t left = pipeline->stalled_since_ns + timeout_ns(pipeline) - now_ns();
    if (left > 0) {
        struct transport *transport = &pipeline->session.stream.transport;
        bool sends = pipeline->unsent.part && !is_far_ahead(pipeline);
        transport->type->sleep(transport, sends ? POLLIN | POLLOUT : POLLIN, wake_fd, left);
        return;
    }
    ps_error err;
    error_set(&err, PS_TIMEOUT, "no progress for %.1f s while waiting for %s",
              to_seconds(timeout_ns(pipeline)),
              pipeline->waiting_for[0] ? pipeline->waiting_for : "its answer");
    fail_all(pipeline, &err);
}

void pipeline_forget_calls(struct pipeline *pipeline)
{
    size_t kept = offsetof(struct pipeline, in_flight);
    memset((char *)pipeline + kept, 0, sizeof *pipeline - kept);
}
