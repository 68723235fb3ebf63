/* The trainer protocol by hand, on blocking sockets. What these return lasts until the test ends. */
#pragma once

#include "common/wire/frame.h"
#include "common/wire/wire.pb-c.h"
#include "tests/support/tally.h"

struct raw_bytes {
    uint8_t *data;
    size_t size;
};

/* A whole frame, with a payload of zeros. `control` may be NULL. */
struct raw_bytes raw_encode(struct frame frame, const void *control);
struct raw_bytes raw_hello(uint32_t version);
/* With a new handle and no proof. */
struct raw_bytes raw_login(void);
/* Pushes the tally's gradients, pulls its tensors, or both. */
struct raw_bytes raw_exchange(const struct tally *tally, uint64_t epoch, bool push, bool pull);

/* The peer may hang up before it has read them all. */
void raw_send(int fd, struct raw_bytes bytes);
/* The next frame but for progress, which must be of this kind, less its payload. `frame` may be NULL. */
void *raw_receive(int fd, enum frame_kind kind, const ProtobufCMessageDescriptor *type, struct frame *frame);
void raw_expect_error(int fd, ps_status status, const char *part_of_text);
/* Reads until the peer hangs up, and closes the socket. A zero byte follows the result. */
struct raw_bytes raw_drain(int fd);
/* To a server that has no token. `epoch` may be NULL. */
int raw_log_in(const struct fixture *server, uint64_t *epoch);

/* A listening socket on loopback, whose connections time out as dial_loopback's do. */
int raw_listen(unsigned *port);
/* Between these two, clients stay on TCP. Call them while no other thread is running. */
void raw_force_tcp(void);
void raw_restore_transport(void);
