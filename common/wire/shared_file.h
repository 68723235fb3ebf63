/* Memory that a client shares with the server on its host, and the local socket that carries it there. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

#include "common/id.h"

/* Each of these returns -1 on failure, with errno set. */

/* A file of zeros in memory, whose size can never change. */
int shared_file_create(const char *label, size_t bytes);
/* Its size, if it is a file that can never fault when it is mapped, whatever its other holders do. */
off_t shared_file_size(int fd);

/* The socket has no path, and is seen only from this network namespace. All three give non-blocking ones. */
int local_listen(const struct id *name);
int local_accept(int listener, pid_t *peer);
int local_dial(const struct id *name);

/* A message is one byte, perhaps with a file; `file` may be -1. */
int local_send(int socket, int file);
/* Returns 1 for a message, whose file or -1 is put in *file; 0 if there is none for now. */
int local_receive(int socket, int *file);
