/* Kills a server at, or fails, its Nth operation on the disk, and notes what it has yet to sync. */
#include "tests/preload/faults.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum kind { WRITE, SYNC, RENAME };

static struct faults *faults;

__attribute__((constructor)) static void attach(void)
{
    const char *path = getenv(FAULTS_VARIABLE);
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    faults = mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (faults == MAP_FAILED) abort();
    close(fd);
}

static void note(enum kind kind, int fd)
{
    uint64_t bit = (uint64_t)1 << fd % 64;
    bool synchronous = kind == WRITE && (fcntl(fd, F_GETFL) & O_DSYNC);
    if ((synchronous || kind == RENAME) && faults->unsynced) faults->commits_too_soon++;
    if (kind == SYNC)
        faults->unsynced &= ~bit;
    else if (!synchronous)
        faults->unsynced |= bit;
}

static enum fault fault_for(enum kind kind, int fd)
{
    struct stat status;
    if (!faults || fd <= STDERR_FILENO || fstat(fd, &status) != 0 ||
        !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)))
        return FAULT_NONE;
    note(kind, fd);
    enum fault fault = faults->fault;
    int left = fault ? --faults->calls_left : 1;
    if (left > 0 || (left < 0 && fault == FAULT_FAIL_ONCE)) return FAULT_NONE;
    if (fault == FAULT_KILL) raise(SIGKILL);
    return left < 0 && fault == FAULT_FAIL_HARD ? FAULT_FAIL_LATER : fault;
}

#define INTERCEPT(type, name, kind, parameters, ...)                      \
    type name parameters                                                  \
    {                                                                     \
        enum fault fault = fault_for(kind, fd);                           \
        typeof(&(name)) real = dlsym(RTLD_NEXT, #name);                   \
        type result = fault == FAULT_FAIL_LATER ? -1 : real(__VA_ARGS__); \
        if (fault) errno = fault == FAULT_FAIL_LATER ? ENOSPC : EIO;      \
        return fault ? -1 : result;                                       \
    }

INTERCEPT(ssize_t, write, WRITE, (int fd, const void *data, size_t bytes), fd, data, bytes)
INTERCEPT(ssize_t, writev, WRITE, (int fd, const struct iovec *parts, int count), fd, parts, count)
INTERCEPT(ssize_t, pwrite, WRITE, (int fd, const void *data, size_t bytes, off_t at), fd, data, bytes, at)
INTERCEPT(ssize_t, pwrite64, WRITE, (int fd, const void *data, size_t bytes, off64_t at), fd, data, bytes, at)
INTERCEPT(int, fsync, SYNC, (int fd), fd)
INTERCEPT(int, fdatasync, SYNC, (int fd), fd)
INTERCEPT(int, renameat, RENAME, (int from, const char *old, int fd, const char *new), from, old, fd, new)
