#include "common/wire/shared_file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/files.h"

int shared_file_create(const char *label, size_t bytes)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
        errno = EFBIG; /* ftruncate would say so with a signal. */
        return -1;
    }
    int fd = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 ||
        (ftruncate(fd, (off_t)bytes) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0))
        return fd;
    close_keeping_errno(fd);
    return -1;
}

/* A file that shrinks, or one on huge pages that run out, kills whoever touches it. */
off_t shared_file_size(int fd)
{
    struct statfs system;
    struct stat status;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals >= 0 && seals & F_SEAL_SHRINK && fstatfs(fd, &system) == 0 && system.f_type == TMPFS_MAGIC &&
        fstat(fd, &status) == 0)
        return status.st_size;
    errno = EINVAL;
    return -1;
}

static int open_socket(const struct id *name, bool listens)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char text[ID_TEXT_BYTES];
    int length =
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "pserver-%s", id_text(name, text));
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    if (listens ? bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, SOMAXCONN) == 0
                : connect(fd, (struct sockaddr *)&address, size) == 0)
        return fd;
    close_keeping_errno(fd);
    return -1;
}

int local_listen(const struct id *name)
{
    return open_socket(name, true);
}

int local_dial(const struct id *name)
{
    return open_socket(name, false);
}

int local_accept(int listener, pid_t *peer)
{
    struct ucred credentials = {0};
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &(socklen_t){sizeof credentials});
    *peer = credentials.pid;
    return fd;
}

/* Room for exactly one descriptor, so that the kernel drops any more. */
struct envelope {
    struct msghdr message;
    struct iovec part;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    char byte;
};

static void envelope_init(struct envelope *envelope, bool with_file)
{
    *envelope = (struct envelope){.part = {&envelope->byte, 1}};
    envelope->message = (struct msghdr){.msg_iov = &envelope->part,
                                        .msg_iovlen = 1,
                                        .msg_control = with_file ? envelope->control : NULL,
                                        .msg_controllen = with_file ? CMSG_LEN(sizeof(int)) : 0};
}

int local_send(int socket, int file)
{
    struct envelope envelope;
    envelope_init(&envelope, file >= 0);
    struct cmsghdr *header = CMSG_FIRSTHDR(&envelope.message);
    if (header) {
        *header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &file, sizeof file);
    }
    return sendmsg(socket, &envelope.message, MSG_NOSIGNAL) < 0 ? -1 : 0;
}

int local_receive(int socket, int *file)
{
    struct envelope envelope;
    envelope_init(&envelope, true);
    *file = -1;
    ssize_t got = recvmsg(socket, &envelope.message, MSG_CMSG_CLOEXEC);
    if (got < 0) return errno == EAGAIN || errno == EINTR ? 0 : -1;
    const struct cmsghdr *header = CMSG_FIRSTHDR(&envelope.message);
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof *file))
        memcpy(file, CMSG_DATA(header), sizeof *file);
    if (got) return 1;
    if (*file >= 0) close(*file);
    *file = -1;
    errno = ECONNRESET;
    return -1;
}
