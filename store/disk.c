#include "store/disk.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h> /* The same functions, in AVX2 or AVX-512. */
#endif

#include "common/base.h"
#include "store/audit.h"

/* LMDB holds a transaction's values in memory until it commits, and this many are still in the cache then. */
#define TXN_BYTES (8 * MIB)
/* More than a transaction can add to the file. */
#define MAP_HEADROOM_BYTES (256 * MIB)

/* The head is the one record that nothing else can stand in for, so there are two. */
static const char head_keys[] = {'A', 'B'};
enum { SEGMENT_PREFIX = 'S', SEGMENT_KEY_BYTES = 9, DISK_PATH_BYTES = PATH_MAX + 32 };
enum { FILE_REPLACED = -1 }; /* beside errnos and LMDB's codes */

static uint64_t file_bytes(const struct disk *disk)
{
    struct stat status;
    return fstat(disk->folder->data, &status) == 0 ? (uint64_t)status.st_size : 0;
}

static uint64_t free_bytes(const struct disk *disk)
{
    struct statvfs space;
    return fstatvfs(disk->folder->fd, &space) == 0 ? (uint64_t)space.f_bavail * space.f_frsize : 0;
}

static ps_status status_of(const struct disk *disk, const char *stage, int rc, ps_error *err)
{
    if (!rc) return PS_OK;
    if (rc == MDB_INVALID || rc == MDB_CORRUPTED || rc == MDB_PAGE_NOTFOUND || rc == MDB_VERSION_MISMATCH)
        return ps_fail(err, PS_DAMAGED, "%s cannot be read (%s)", disk->file_name, mdb_strerror(rc));
    if (rc == FILE_REPLACED)
        return ps_fail(err, PS_IO,
                       "%.300s/%s was moved, replaced or removed while it was in use. Put it back, or save "
                       "the model before you stop the server",
                       disk->folder->path, disk->file_name);
    if (rc == EIO && free_bytes(disk) < MIB) rc = ENOSPC; /* LMDB has only EIO for a short write. */
    return ps_fail(err, PS_IO, "cannot %s %.300s/%s: %s (%" PRIu64 " MiB are free on its disk)", stage,
                   disk->folder->path, disk->file_name, mdb_strerror(rc), free_bytes(disk) / MIB);
}

void disk_abort(struct disk *disk)
{
    if (disk->txn) mdb_txn_abort(disk->txn);
    disk->txn = NULL;
}

void disk_close(struct disk *disk)
{
    disk_abort(disk);
    if (disk->env) mdb_env_close(disk->env);
    disk->env = NULL;
}

static void path_of(const struct disk *disk, char path[DISK_PATH_BYTES])
{
    snprintf(path, DISK_PATH_BYTES, "%s/%s", disk->folder->path, disk->file_name);
}

/* LMDB opens by path, and creates what it does not find. After the folder has been moved, or the file
 * removed, that would be a new file or another store's. */
static int check_identity(const struct disk *disk)
{
    char path[DISK_PATH_BYTES];
    struct stat found, held;
    path_of(disk, path);
    bool same = stat(path, &found) == 0 && fstat(disk->folder->data, &held) == 0 &&
                found.st_dev == held.st_dev && found.st_ino == held.st_ino;
    return same ? 0 : FILE_REPLACED;
}

static int open_env(struct disk *disk, unsigned flags)
{
    char path[DISK_PATH_BYTES];
    path_of(disk, path);
    int rc = check_identity(disk);
    if (!rc) rc = mdb_env_create(&disk->env);
    if (rc) return rc;
    rc = mdb_env_set_mapsize(disk->env, round_up(2 * (file_bytes(disk) + MAP_HEADROOM_BYTES), MIB));
    /* MDB_NOLOCK: the folder's lock keeps other processes out. */
    if (!rc) rc = mdb_env_open(disk->env, path, MDB_NOSUBDIR | MDB_NOLOCK | flags, 0600);
    if (rc) disk_close(disk);
    disk->read_only = flags & MDB_RDONLY;
    return rc;
}

static bool map_is_short(const struct disk *disk)
{
    MDB_envinfo info;
    MDB_stat pages;
    return mdb_env_info(disk->env, &info) || mdb_env_stat(disk->env, &pages) ||
           info.me_last_pgno * pages.ms_psize + MAP_HEADROOM_BYTES > info.me_mapsize;
}

static int begin(struct disk *disk, unsigned flags)
{
    if (disk->txn) return 0;
    if (disk->env && (map_is_short(disk) || disk->read_only != (flags == MDB_RDONLY))) disk_close(disk);
    /* A writer reads only the first page of each segment that it deletes. */
    int rc = disk->env ? 0 : open_env(disk, flags ? flags : MDB_NORDAHEAD);
    if (!rc) rc = mdb_txn_begin(disk->env, NULL, flags, &disk->txn);
    if (!rc) rc = mdb_dbi_open(disk->txn, NULL, 0, &disk->dbi);
    if (rc) disk_close(disk);
    disk->txn_bytes = 0;
    return rc;
}

static int commit(struct disk *disk)
{
    int rc = mdb_txn_commit(disk->txn);
    disk->txn = NULL;         /* Even a failed commit frees the transaction, */
    if (rc) disk_close(disk); /* and it may leave the environment unusable. */
    return rc ? rc : check_identity(disk);
}

uint64_t disk_room(struct disk *disk)
{
    MDB_stat pages;
    uint64_t room = free_bytes(disk), size = file_bytes(disk);
    bool known = !begin(disk, MDB_RDONLY) && !mdb_env_stat(disk->env, &pages);
    disk_close(disk);
    if (!known) return room;
    uint64_t used = (pages.ms_branch_pages + pages.ms_leaf_pages + pages.ms_overflow_pages) * pages.ms_psize;
    return room + size - MIN(used, size);
}

static _Noreturn void probe_in_child(struct disk *disk)
{
    static const int fatal[] = {SIGSEGV, SIGBUS, SIGFPE, SIGABRT};
    for (size_t i = 0; i < COUNT_OF(fatal); i++) signal(fatal[i], SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO); /* LMDB prints its failed assertions. */
    close(disk->folder->lock);                        /* If the parent is killed, its successor gets in. */
    int fd = -1, rc = begin(disk, MDB_RDONLY);
    if (rc == EACCES || rc == EROFS || rc == EMFILE) _exit(0); /* Not damage: the parent will say what. */
    if (!rc) rc = mdb_env_get_fd(disk->env, &fd);
    _exit(rc ? AUDIT_UNSOUND : (int)audit_lmdb_file(fd));
}

ps_status disk_probe(const struct folder *folder, ps_error *err)
{
    signal(SIGCHLD, SIG_DFL); /* If our parent ignored it, there would be no status to wait for. */
    pid_t child = fork();
    if (child == 0) probe_in_child(&(struct disk){.folder = folder, .file_name = DATA_FILE});
    int outcome;
    if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &outcome, 0)) < 0)
        return ps_fail(err, PS_IO, "cannot start a process to check %.300s: %s", folder->path,
                       strerror(errno));
    if (!outcome) return PS_OK;
    bool cut = WIFSIGNALED(outcome) ? WTERMSIG(outcome) == SIGBUS : WEXITSTATUS(outcome) == AUDIT_CUT_SHORT;
    return ps_fail(err, PS_DAMAGED, DATA_FILE " %s", cut ? "is cut short" : "is not a sound LMDB file");
}

ps_status disk_read_head(struct disk *disk, const void **data, size_t *bytes, ps_error *err)
{
    int rc = begin(disk, MDB_RDONLY);
    if (rc) return status_of(disk, "open", rc, err);
    for (size_t i = 0; i < COUNT_OF(head_keys); i++) {
        MDB_val key = {1, (void *)&head_keys[i]}, value;
        uint64_t checksum;
        if (mdb_get(disk->txn, disk->dbi, &key, &value) || value.mv_size < sizeof checksum) continue;
        memcpy(&checksum, value.mv_data, sizeof checksum);
        *data = (const char *)value.mv_data + sizeof checksum;
        *bytes = value.mv_size - sizeof checksum;
        if (XXH3_64bits(*data, *bytes) == checksum) return PS_OK;
    }
    return ps_fail(err, PS_DAMAGED, "the list of checkpoints is missing or fails its checksum");
}

static MDB_val segment_key(uint64_t id, uint8_t bytes[SEGMENT_KEY_BYTES])
{
    bytes[0] = SEGMENT_PREFIX;
    memcpy(bytes + 1, &(uint64_t){htobe64(id)}, sizeof id);
    return (MDB_val){SEGMENT_KEY_BYTES, bytes};
}

ps_status disk_find(struct disk *disk, const struct segment *segment, const void **data, ps_error *err)
{
    uint8_t bytes[SEGMENT_KEY_BYTES];
    MDB_val key = segment_key(segment->id, bytes), value = {0};
    int rc = begin(disk, MDB_RDONLY);
    if (!rc) rc = mdb_get(disk->txn, disk->dbi, &key, &value);
    if (rc == MDB_NOTFOUND || (!rc && value.mv_size != segment->bytes))
        return ps_fail(err, PS_DAMAGED, "segment %" PRIu64 " is missing or has the wrong size", segment->id);
    *data = value.mv_data;
    return status_of(disk, "read", rc, err);
}

static uint64_t checksum_of(const struct segment *segment, const void *data)
{
    return XXH3_64bits_withSeed(data, segment->bytes, segment->id);
}

ps_status segment_check(const struct segment *segment, const void *data, ps_error *err)
{
    if (checksum_of(segment, data) == segment->checksum) return PS_OK;
    return ps_fail(err, PS_DAMAGED, "segment %" PRIu64 " fails its checksum", segment->id);
}

void segment_seal(struct segment *segment, const void *data)
{
    segment->checksum = checksum_of(segment, data);
}

ps_status disk_reserve(struct disk *disk, const struct segment *segment, void **room, ps_error *err)
{
    uint8_t bytes[SEGMENT_KEY_BYTES];
    MDB_val key = segment_key(segment->id, bytes), value = {segment->bytes, NULL};
    int rc = disk->txn && disk->txn_bytes >= TXN_BYTES ? commit(disk) : 0;
    if (!rc) rc = begin(disk, 0);
    if (!rc) rc = mdb_put(disk->txn, disk->dbi, &key, &value, MDB_RESERVE);
    disk->txn_bytes += segment->bytes;
    *room = value.mv_data;
    return status_of(disk, "write", rc, err);
}

ps_status disk_sweep(struct disk *disk, const uint64_t *kept, size_t count, ps_error *err)
{
    MDB_cursor *cursor = NULL;
    uint8_t first[SEGMENT_KEY_BYTES];
    MDB_val key = segment_key(0, first);
    size_t next = 0;
    int rc = begin(disk, 0);
    if (!rc) rc = mdb_cursor_open(disk->txn, disk->dbi, &cursor);
    for (MDB_cursor_op move = MDB_SET_RANGE; !rc && !(rc = mdb_cursor_get(cursor, &key, NULL, move));
         move = MDB_NEXT) {
        uint64_t id;
        if (key.mv_size != SEGMENT_KEY_BYTES) continue;
        memcpy(&id, (const char *)key.mv_data + 1, sizeof id);
        id = be64toh(id);
        while (next < count && kept[next] < id) next++;
        if (next == count || kept[next] != id) rc = mdb_cursor_del(cursor, 0);
    }
    if (cursor) mdb_cursor_close(cursor);
    return status_of(disk, "prune", rc == MDB_NOTFOUND ? 0 : rc, err);
}

ps_status disk_commit_head(struct disk *disk, const void *data, size_t bytes, ps_error *err)
{
    uint64_t checksum = XXH3_64bits(data, bytes);
    int rc = begin(disk, 0);
    for (size_t i = 0; i < COUNT_OF(head_keys) && !rc; i++) {
        MDB_val key = {1, (void *)&head_keys[i]}, value = {sizeof checksum + bytes, NULL};
        rc = mdb_put(disk->txn, disk->dbi, &key, &value, MDB_RESERVE);
        if (!rc) memcpy(mempcpy(value.mv_data, &checksum, sizeof checksum), data, bytes);
    }
    if (!rc) rc = commit(disk);
    return status_of(disk, "write", rc, err);
}
