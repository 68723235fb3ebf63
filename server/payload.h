/* A request's tensors on their way in, and its reply's on their way out. */
#pragma once

#include "server/connection.h"

uint64_t tensor_bytes(const struct tensor *tensor);
/* What the tensors that are not in shared memory take of a payload. */
uint64_t tensors_carried_bytes(struct tensors tensors);

/* For FLAG_SHARED: reads the table that begins the payload, and points the tensors that it names at the
 * client's memory. */
ps_status payload_read_places(struct connection *connection, struct tensors push, struct tensors pull,
                              ps_error *err);
/* Reserves memory for the pins and, unless it is small, for the rest of the payload, receives it, and sets
 * the tensors' values and peaks. They last until the request ends. */
ps_status payload_receive(struct connection *connection, struct tensors tensors, uint64_t pinned_bytes,
                          ps_error *err);

/* Before the reply: writes the pulled tensors that are in shared memory. */
ps_status payload_write_shared(struct connection *connection, struct tensors pull, ps_error *err);
/* After its header: takes the next pulled tensor's slices, and sends them unless it is in shared memory. */
ps_status payload_send(struct connection *connection, const struct tensor *tensor, ps_error *err);
