/* Folders and files that survive a power cut. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "common/error.h"

/* Returns 0 or an errno. A closed pipe or a file size limit is an errno too, never a signal. */
int file_write_all(int fd, const void *data, size_t bytes);

void close_keeping_errno(int fd);

/* Opens the folder `name` in `parent`, first creating it durably if it is missing. Returns a descriptor,
 * or -1 with errno set. `flags` may be O_NOFOLLOW. */
int folder_enter(int parent, const char *name, mode_t mode, int flags);
/* folder_enter for each component of `path` in turn, starting from `parent` unless it is absolute. */
int folder_enter_path(int parent, const char *path, mode_t mode, int flags);

/* A file that appears under its name whole and synced, or not at all. */
struct atomic_file {
    int folder, fd;
    const char *name;
    char temporary[NAME_MAX + 1];
    uint64_t written, flushed;
};

/* These three return 0 or an errno. `folder` and `name` must outlive the file. */
int atomic_file_begin(struct atomic_file *file, int folder, const char *name, mode_t mode);
int atomic_file_write(struct atomic_file *file, const void *data, size_t bytes);
int atomic_file_publish(struct atomic_file *file);
/* Follows every begin, whatever came of it; removes what was not published. */
void atomic_file_close(struct atomic_file *file);
