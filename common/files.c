#include "common/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base.h"

#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)
#define TEMPORARY_PREFIX ".pserver-"
#define TEMPORARY_SUFFIX ".partial"

int file_write_all(int fd, const void *data, size_t bytes)
{
    sigset_t raised, before;
    sigemptyset(&raised);
    sigaddset(&raised, SIGPIPE);
    sigaddset(&raised, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &raised, &before);
    int failure = 0;
    for (size_t at = 0; at < bytes && !failure;) {
        ssize_t written = write(fd, (const char *)data + at, bytes - at);
        if (written >= 0)
            at += (size_t)written;
        else if (errno != EINTR)
            failure = errno;
    }
    if (failure == EPIPE || failure == EFBIG) sigtimedwait(&raised, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

void close_keeping_errno(int fd)
{
    int failure = errno;
    close(fd);
    errno = failure;
}

static bool sync_folder(int parent, const char *name)
{
    int fd = openat(parent, name, FOLDER_FLAGS);
    if (fd < 0) return false;
    bool synced = fsync(fd) == 0;
    close_keeping_errno(fd);
    return synced;
}

int folder_enter(int parent, const char *name, mode_t mode, int flags)
{
    int fd = openat(parent, name, FOLDER_FLAGS | flags);
    if (fd >= 0 || errno != ENOENT) return fd;
    if (mkdirat(parent, name, mode) != 0 && errno != EEXIST) return -1;
    fd = openat(parent, name, FOLDER_FLAGS | flags);
    if (fd < 0 || sync_folder(fd, "..")) return fd;
    close_keeping_errno(fd);
    return -1;
}

int folder_enter_path(int parent, const char *path, mode_t mode, int flags)
{
    char components[PATH_MAX], *rest;
    if (snprintf(components, sizeof components, "%s", path) >= (int)sizeof components) {
        errno = ENAMETOOLONG;
        return -1;
    }
    /* O_PATH: the folders on the way may be searchable without being readable. */
    int at = openat(parent, *path == '/' ? "/" : ".", FOLDER_FLAGS | O_PATH);
    for (char *name = strtok_r(components, "/", &rest); name && at >= 0; name = strtok_r(NULL, "/", &rest)) {
        int inner = openat(at, name, FOLDER_FLAGS | O_PATH | flags);
        if (inner < 0 && errno == ENOENT) inner = folder_enter(at, name, mode, flags);
        close_keeping_errno(at);
        at = inner;
    }
    if (at < 0) return -1;
    int fd = openat(at, ".", FOLDER_FLAGS);
    close_keeping_errno(at);
    return fd;
}

/* A live writer locks its file before the first byte, so one with bytes and no lock was abandoned. */
static void remove_abandoned(int folder)
{
    struct dirent **entries;
    int count = scandirat(folder, ".", &entries, NULL, NULL);
    if (count < 0) return;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        int fd = fnmatch(TEMPORARY_PREFIX "*" TEMPORARY_SUFFIX, name, 0) == 0
                     ? openat(folder, name, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)
                     : -1;
        struct stat status;
        if (fd >= 0 && fstat(fd, &status) == 0 && status.st_size && flock(fd, LOCK_EX | LOCK_NB) == 0)
            unlinkat(folder, name, 0);
        if (fd >= 0) close(fd);
        free(entries[i]);
    }
    free(entries);
}

int atomic_file_begin(struct atomic_file *file, int folder, const char *name, mode_t mode)
{
    *file = (struct atomic_file){.folder = folder, .fd = -1, .name = name};
    remove_abandoned(folder);
    uint64_t unique;
    if (getentropy(&unique, sizeof unique) != 0) return errno;
    snprintf(file->temporary, sizeof file->temporary, TEMPORARY_PREFIX "%016" PRIx64 TEMPORARY_SUFFIX,
             unique);
    file->fd = openat(folder, file->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (file->fd < 0) return errno;
    flock(file->fd, LOCK_EX); /* Where locks do not work, remove_abandoned cannot take one either. */
    return 0;
}

int atomic_file_write(struct atomic_file *file, const void *data, size_t bytes)
{
    int failure = file_write_all(file->fd, data, bytes);
    file->written += bytes;
    /* The disk works while we produce the rest, which leaves little for the final sync. */
    if (file->written - file->flushed >= 8 * MIB) {
        sync_file_range(file->fd, (off_t)file->flushed, (off_t)(file->written - file->flushed),
                        SYNC_FILE_RANGE_WRITE);
        file->flushed = file->written;
    }
    return failure;
}

int atomic_file_publish(struct atomic_file *file)
{
    if (fsync(file->fd) != 0 || renameat(file->folder, file->temporary, file->folder, file->name) != 0)
        return errno;
    file->temporary[0] = '\0';
    return fsync(file->folder) == 0 ? 0 : errno;
}

void atomic_file_close(struct atomic_file *file)
{
    if (file->fd < 0) return;
    if (file->temporary[0]) unlinkat(file->folder, file->temporary, 0);
    close(file->fd);
    file->fd = -1;
}
