#include "tests/support/raw.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/id.h"

struct raw_bytes raw_encode(struct frame frame, const void *control)
{
    size_t size = frame_measure(&frame, control) + frame.payload_bytes;
    struct raw_bytes bytes = {scratch_memory(size), size};
    frame_encode(&frame, control, bytes.data);
    return bytes;
}

struct raw_bytes raw_hello(uint32_t version)
{
    struct id nonce = {{1}};
    Wire__Hello hello = WIRE__HELLO__INIT;
    hello.version = version;
    hello.nonce = id_to_field(&nonce);
    return raw_encode((struct frame){.kind = FRAME_HELLO}, &hello);
}

struct raw_bytes raw_login(void)
{
    struct id handle;
    assert_ok(id_random(&handle, &err));
    Wire__Login login = WIRE__LOGIN__INIT;
    login.proof.data = handle.bytes; /* Empty, but protobuf-c copies from it. */
    login.handle = id_to_field(&handle);
    login.timeout_ms = login.wait_timeout_ms = 60000;
    return raw_encode((struct frame){.kind = FRAME_LOGIN}, &login);
}

struct raw_bytes raw_exchange(const struct tally *tally, uint64_t epoch, bool push, bool pull)
{
    Wire__Tensors list = WIRE__TENSORS__INIT;
    list.n_counts = list.n_dtypes = tally->count;
    list.counts = scratch_memory(tally->count * sizeof *list.counts);
    list.dtypes = scratch_memory(tally->count * sizeof *list.dtypes);
    list.names.data = scratch_memory(tally->count * sizeof "p1000000");
    struct frame frame = {.kind = FRAME_EXCHANGE, .sequence = 1, .epoch = epoch};
    for (size_t i = 0; i < tally->count; i++) {
        size_t length = strlen(tally->gradients[i].name) + 1;
        memcpy(list.names.data + list.names.len, tally->gradients[i].name, length);
        list.names.len += length;
        list.counts[i] = tally->gradients[i].count;
        if (push) frame.payload_bytes += frame_padded(list.counts[i] * sizeof(float));
    }
    Wire__Exchange exchange = WIRE__EXCHANGE__INIT;
    exchange.push = push ? &list : NULL;
    exchange.pull = pull ? &list : NULL;
    struct raw_bytes bytes = raw_encode(frame, &exchange);
    uint8_t *at = bytes.data + bytes.size - frame.payload_bytes;
    for (size_t i = 0; push && i < tally->count; at += frame_padded(list.counts[i++] * sizeof(float)))
        memcpy(at, tally->gradients[i].values, list.counts[i] * sizeof(float));
    return bytes;
}

void raw_send(int fd, struct raw_bytes bytes)
{
    ssize_t sent = send(fd, bytes.data, bytes.size, MSG_NOSIGNAL);
    assert_true(sent >= 0 || errno == EPIPE || errno == ECONNRESET);
}

static void *receive_exactly(int fd, size_t size)
{
    void *data = scratch_memory(size);
    if (size) assert_int_equal(recv(fd, data, size, MSG_WAITALL), size);
    return data;
}

static void *allocate(void *context, size_t size)
{
    (void)context;
    return scratch_memory(size);
}

static void keep(void *context, void *memory)
{
    (void)context, (void)memory;
}

void *raw_receive(int fd, enum frame_kind kind, const ProtobufCMessageDescriptor *type, struct frame *frame)
{
    const struct frame *header;
    const uint8_t *control;
    do {
        header = receive_exactly(fd, sizeof *header);
        assert_int_equal(header->magic, FRAME_MAGIC);
        control = receive_exactly(fd, frame_padded(header->control_bytes));
    } while (header->kind == FRAME_PROGRESS);
    assert_int_equal(header->kind, kind);
    if (frame) *frame = *header;
    void *message = protobuf_c_message_unpack(type, &(ProtobufCAllocator){allocate, keep, NULL},
                                              header->control_bytes, control);
    assert_non_null(message);
    return message;
}

void raw_expect_error(int fd, ps_status status, const char *part_of_text)
{
    const Wire__Error *error = raw_receive(fd, FRAME_ERROR, &wire__error__descriptor, NULL);
    assert_contains(error->text, part_of_text);
    assert_int_equal(error->status, status);
}

struct raw_bytes raw_drain(int fd)
{
    uint8_t all[16384];
    size_t size = 0;
    ssize_t got;
    while ((got = recv(fd, all + size, sizeof all - size, 0)) > 0) size += (size_t)got;
    assert_true(size < sizeof all && (got == 0 || errno == ECONNRESET));
    close(fd);
    return (struct raw_bytes){memcpy(scratch_memory(size + 1), all, size), size};
}

int raw_log_in(const struct fixture *server, uint64_t *epoch)
{
    int fd = dial_loopback(server->port);
    raw_send(fd, raw_hello(PROTOCOL_VERSION));
    raw_receive(fd, FRAME_REPLY, &wire__challenge__descriptor, NULL);
    raw_send(fd, raw_login());
    struct frame welcome;
    raw_receive(fd, FRAME_REPLY, &wire__welcome__descriptor, &welcome);
    if (epoch) *epoch = welcome.epoch;
    return fd;
}

int raw_listen(unsigned *port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 60}, sizeof(struct timeval));
    assert_int_equal(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(fd, 16), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    *port = ntohs(address.sin_port);
    return fd;
}

static const char *earlier_transport;

void raw_force_tcp(void)
{
    const char *earlier = getenv("PSERVER_TRANSPORT");
    earlier_transport = earlier ? text_of("%s", earlier) : NULL;
    setenv("PSERVER_TRANSPORT", "tcp", 1);
}

void raw_restore_transport(void)
{
    if (earlier_transport)
        setenv("PSERVER_TRANSPORT", earlier_transport, 1);
    else
        unsetenv("PSERVER_TRANSPORT");
}
