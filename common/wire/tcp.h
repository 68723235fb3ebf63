/* Addresses, listening and dialling. Every socket here is non-blocking. */
#pragma once

#include <sys/socket.h>

#include "common/error.h"

enum { ADDRESS_TEXT_BYTES = 272 };

struct address {
    char host[256];
    uint16_t port;
};

/* Reads "HOST", "HOST:PORT", "[IPV6]" or "[IPV6]:PORT". */
ps_status address_parse(const char *text, uint16_t default_port, struct address *address, ps_error *err);
const char *address_text(const struct address *address, char text[ADDRESS_TEXT_BYTES]);
/* Judges the text alone: "localhost" or a loopback address in numbers. */
bool address_is_loopback(const struct address *address);

/* *bound has the address in numbers, and the port that was chosen if 0 was asked for. With
 * `loopback_only`, any other address is PS_DENIED, and is not bound. */
ps_status tcp_listen(const struct address *address, bool loopback_only, int *fd, struct address *bound,
                     ps_error *err);
/* Returns a descriptor, or -1 with errno set. */
int tcp_accept(int listener, struct address *peer);
/* Resolves the name afresh and tries each of its addresses. Failure is PS_UNAVAILABLE. */
ps_status tcp_dial(const struct address *address, int64_t deadline_ns, int *fd, ps_error *err);
