#include "store/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <gnutls/gnutls.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base.h"
#include "common/files.h"

#define IDENTITY_FILE "store.json"
#define LOCK_FILE "lock"
/* A server that was just killed holds its lock until the kernel has torn it down. */
#define LOCK_PATIENCE_NS NS_PER_S

static ps_status fail_errno(const struct folder *folder, const char *action, ps_error *err)
{
    return ps_fail(err, PS_IO, "store %.300s: cannot %s: %s", folder->path, action, strerror(errno));
}

static ps_status take_lock(struct folder *folder, ps_error *err)
{
    folder->lock = openat(folder->fd, LOCK_FILE, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (folder->lock < 0 && (errno == EACCES || errno == EROFS)) /* A backup can still be checked. */
        folder->lock = openat(folder->fd, LOCK_FILE, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    if (folder->lock < 0) return fail_errno(folder, "open its lock file", err);
    char holder[17] = "";
    for (int64_t deadline = now_ns() + LOCK_PATIENCE_NS; flock(folder->lock, LOCK_EX | LOCK_NB) != 0;) {
        if (errno != EWOULDBLOCK) return fail_errno(folder, "lock it", err);
        if (now_ns() < deadline) {
            usleep(10000);
            continue;
        }
        long pid = pread(folder->lock, holder, sizeof holder - 1, 0) > 0 ? strtol(holder, NULL, 10) : 0;
        return ps_fail(err, PS_IN_USE,
                       "store %.300s is in use by process %ld. Stop that one first; a second server needs "
                       "another --data_dir",
                       folder->path, pid);
    }
    snprintf(holder, sizeof holder, "%-15d\n", (int)getpid());
    file_write_all(folder->lock, holder, strlen(holder)); /* Only for the message above. */
    return PS_OK;
}

static ps_status read_identity(struct folder *folder, ps_error *err)
{
    int fd = openat(folder->fd, IDENTITY_FILE, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return fail_errno(folder, "read " IDENTITY_FILE, err);
    json_t *identity = json_loadfd(fd, 0, NULL);
    close(fd);
    json_int_t version = json_integer_value(json_object_get(identity, "format_version"));
    json_t *id = json_object_get(identity, "id");
    gnutls_datum_t hex = {(unsigned char *)json_string_value(id), (unsigned)json_string_length(id)};
    bool has_id = hex.size == ID_TEXT_BYTES - 1 &&
                  gnutls_hex_decode(&hex, folder->id.bytes, &(size_t){sizeof folder->id.bytes}) == 0;
    json_decref(identity);
    if (version > STORE_FORMAT_VERSION)
        return ps_fail(err, PS_MISMATCH,
                       "store %.300s has format version %lld, and pserver " PS_VERSION
                       " reads up to version %d. Use a newer pserver",
                       folder->path, version, STORE_FORMAT_VERSION);
    if (version > 0 && has_id) return PS_OK;
    return ps_fail(err, PS_DAMAGED,
                   "store %.300s is damaged: " IDENTITY_FILE
                   " lacks its format_version or id. " DAMAGE_ADVICE,
                   folder->path);
}

/* -1 if it is missing. */
static off_t size_of(const struct folder *folder, const char *name)
{
    struct stat status;
    if (fstatat(folder->fd, name, &status, 0) == 0) return status.st_size;
    return errno == ENOENT ? -1 : 1; /* Whoever opens it will say what is wrong. */
}

static ps_status rename_data_file(struct folder *folder, ps_error *err)
{
    if (renameat(folder->fd, NEW_DATA_FILE, folder->fd, DATA_FILE) == 0 && fsync(folder->fd) == 0)
        return PS_OK;
    return fail_errno(folder, "create " DATA_FILE, err);
}

static bool has_store(const struct folder *folder)
{
    return size_of(folder, IDENTITY_FILE) >= 0 || size_of(folder, DATA_FILE) >= 0;
}

static ps_status examine(struct folder *folder, ps_error *err)
{
    if (!has_store(folder)) {
        folder->is_new = true;
        unlinkat(folder->fd, NEW_DATA_FILE, 0);
        return id_random(&folder->id, err);
    }
    const char *lost = IDENTITY_FILE;
    if (size_of(folder, IDENTITY_FILE) >= 0) {
        ps_status status = read_identity(folder, err);
        off_t data_bytes = size_of(folder, DATA_FILE);
        if (status || data_bytes > 0) return status;
        if (data_bytes < 0 && size_of(folder, NEW_DATA_FILE) > 0) return rename_data_file(folder, err);
        lost = DATA_FILE;
    }
    return ps_fail(err, PS_DAMAGED, "store %.300s is damaged: %s is missing or empty. " DAMAGE_ADVICE,
                   folder->path, lost);
}

ps_status folder_open(const char *path, bool may_create, struct folder *folder, ps_error *err)
{
    *folder = (struct folder){.fd = -1, .lock = -1, .data = -1};
    folder->fd =
        may_create ? folder_enter(AT_FDCWD, path, 0700, 0) : open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->fd < 0 && errno == ENOENT && may_create)
        return ps_fail(err, PS_IO,
                       "cannot create the store %.300s: the folder above it does not exist. Check that its "
                       "disk is mounted, or create that folder",
                       path);
    if (folder->fd < 0 && errno == ENOENT)
        return ps_fail(err, PS_NOT_FOUND, "there is no folder %.300s", path);
    if (folder->fd < 0 || !realpath(path, folder->path))
        return ps_fail(err, PS_IO, "cannot open the store %.300s: %s", path, strerror(errno));
    if (!may_create && !has_store(folder))
        return ps_fail(err, PS_NOT_FOUND,
                       "%.300s holds no store: expected " IDENTITY_FILE " and " DATA_FILE " in it",
                       folder->path);
    ps_status status = take_lock(folder, err);
    if (!status) status = examine(folder, err);
    if (status) return status;
    folder->data = folder->is_new
                       ? openat(folder->fd, NEW_DATA_FILE, O_RDONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)
                       : openat(folder->fd, DATA_FILE, O_RDONLY | O_CLOEXEC);
    return folder->data >= 0 ? PS_OK : fail_errno(folder, "open " DATA_FILE, err);
}

ps_status folder_publish(struct folder *folder, ps_error *err)
{
    char id[ID_TEXT_BYTES], text[128];
    int length = snprintf(text, sizeof text, "{\"format_version\": %d, \"id\": \"%s\"}\n",
                          STORE_FORMAT_VERSION, id_text(&folder->id, id));
    struct atomic_file file;
    int failure = atomic_file_begin(&file, folder->fd, IDENTITY_FILE, 0600);
    if (!failure) failure = atomic_file_write(&file, text, (size_t)length);
    if (!failure && fsync(folder->fd) != 0) failure = errno; /* The data file's name comes first. */
    if (!failure) failure = atomic_file_publish(&file);
    atomic_file_close(&file);
    errno = failure;
    return failure ? fail_errno(folder, "write " IDENTITY_FILE, err) : rename_data_file(folder, err);
}

void folder_close(struct folder *folder)
{
    if (folder->data >= 0) close(folder->data);
    if (folder->lock >= 0) close(folder->lock);
    if (folder->fd >= 0) close(folder->fd);
    folder->fd = folder->lock = folder->data = -1;
}
