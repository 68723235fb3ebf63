/* The benchmark's own processes, which never outlive it. */
#pragma once

#include <sys/types.h>

#include "common/wire/tcp.h"

/* Like fork. */
pid_t child_fork(void);
/* Sends the signal unless it is 0, and waits. True if it exited with 0. */
bool child_end(pid_t pid, int signal);
/* Zeroed memory that children share; NULL on failure. Release it with memory_unmap. */
void *child_shared_memory(size_t bytes);

struct own_server {
    pid_t pid;
    int log;
    char address[ADDRESS_TEXT_BYTES], admin[ADDRESS_TEXT_BYTES];
};

/* `pserver serve` with default settings, on free ports of loopback. Returns when it is ready. */
ps_status own_server_start(const char *data_dir, struct own_server *server, ps_error *err);
/* By SIGKILL. Accepts one that failed to start. */
void own_server_stop(struct own_server *server);
/* Any answer but 200 is an error. */
ps_status own_server_post(const struct own_server *server, const char *path, const char *body, ps_error *err);
/* What it has resident, apart from files. */
uint64_t own_server_memory(const struct own_server *server);
void remove_folder(const char *path);
