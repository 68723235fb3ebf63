#include "client/heap.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base.h"
#include "common/memory.h"
#include "common/wire/shared_file.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define PRIVATE_ZEROS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

static size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

void heap_init(struct heap *heap)
{
    *heap = (struct heap){.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};
}

void heap_close(struct heap *heap)
{
    if (heap->start) munmap(heap->start, heap->bytes);
    if (heap->fd >= 0) close(heap->fd);
    array_free(&heap->extents);
}

/* Address space for all of the machine's memory, or a share of what `ulimit -v` allows. Where no file can be
 * had, it is ordinary memory. */
static ps_status reserve(struct heap *heap, ps_error *err)
{
    struct rlimit space = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_AS, &space);
    size_t bytes = round_up(MIN(memory_limit(), space.rlim_cur / 4), page_bytes());
    int fd = shared_file_create("pserver-heap", bytes);
    char *start = mmap(NULL, bytes, READ_WRITE, fd >= 0 ? MAP_SHARED | MAP_NORESERVE : PRIVATE_ZEROS, fd, 0);
    if (start == MAP_FAILED) {
        error_set(err, PS_NO_MEMORY, "cannot reserve %zu MiB of address space: %s", bytes >> 20,
                  strerror(errno));
        if (fd >= 0) close(fd);
        return PS_NO_MEMORY;
    }
    madvise(start, bytes, MADV_DONTDUMP); /* A core dump would fill in every hole. */
    heap->bytes = bytes;
    heap->fd = fd;
    heap->start = start;
    return PS_OK;
}

/* The first gap that fits, though the end is tried before the others; SIZE_MAX if none does. */
static size_t find_gap(const struct heap *heap, size_t bytes, size_t *offset)
{
    const struct extent *extents = heap->extents.items;
    size_t count = heap->extents.count;
    for (size_t tries = 0; tries <= count; tries++) {
        size_t at = tries ? tries - 1 : count;
        *offset = at ? extents[at - 1].offset + extents[at - 1].bytes : 0;
        if ((at < count ? extents[at].offset : heap->bytes) - *offset >= bytes) return at;
    }
    return SIZE_MAX;
}

/* `mode` is 0 to take the pages, or punches them out. */
static bool renew_pages(struct heap *heap, struct extent extent, int mode)
{
    if (heap->fd >= 0)
        return TEMP_FAILURE_RETRY(fallocate(heap->fd, mode, (off_t)extent.offset, (off_t)extent.bytes)) == 0;
    return mmap(heap->start + extent.offset, extent.bytes, READ_WRITE, PRIVATE_ZEROS | MAP_FIXED, -1, 0) !=
           MAP_FAILED;
}

ps_status heap_allocate(struct heap *heap, size_t bytes, void **out, ps_error *err)
{
    pthread_mutex_lock(&heap->lock);
    ps_status status = heap->start ? PS_OK : reserve(heap, err);
    struct extent extent = {.bytes = round_up(MAX(MIN(bytes, SIZE_MAX / 2), 1), page_bytes())};
    size_t at = status ? SIZE_MAX : find_gap(heap, extent.bytes, &extent.offset);
    if (at != SIZE_MAX && array_reserve(&heap->extents, 1) && renew_pages(heap, extent, 0)) {
        array_insert(&heap->extents, at, extent);
        *out = heap->start + extent.offset;
    } else if (!status) {
        status = ps_fail(err, PS_NO_MEMORY, "out of memory for a buffer of %zu bytes", bytes);
    }
    pthread_mutex_unlock(&heap->lock);
    return status;
}

bool heap_release(struct heap *heap, void *memory)
{
    pthread_mutex_lock(&heap->lock);
    size_t offset = (uintptr_t)memory - (uintptr_t)heap->start;
    size_t at = array_lower_bound(&heap->extents, extent, extent->offset < offset);
    bool found = at < heap->extents.count && heap->extents.items[at].offset == offset;
    if (found) {
        renew_pages(heap, heap->extents.items[at], FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE);
        array_remove(&heap->extents, at);
    }
    pthread_mutex_unlock(&heap->lock);
    return found;
}

bool heap_locate(const struct heap *heap, const void *memory, size_t bytes, uint64_t *offset)
{
    const char *start = heap->start;
    *offset = (uintptr_t)memory - (uintptr_t)start;
    return start && heap->fd >= 0 && *offset <= heap->bytes && bytes <= heap->bytes - *offset;
}

/* Other threads may be using the memory meanwhile, so it is remapped in place, and then each page is made our
 * own by a write that changes nothing. */
__attribute__((no_sanitize_thread)) void heap_make_private(struct heap *heap)
{
    pthread_mutex_lock(&heap->lock);
    int fd = atomic_exchange(&heap->fd, -1);
    if (fd >= 0 && mmap(heap->start, heap->bytes, READ_WRITE, MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED, fd,
                        0) != MAP_FAILED) {
        madvise(heap->start, heap->bytes, MADV_DONTDUMP);
        for (size_t i = 0, page = page_bytes(); i < heap->extents.count; i++)
            for (size_t at = 0; at < heap->extents.items[i].bytes; at += page) {
                char *byte = heap->start + heap->extents.items[i].offset + at, seen = *(volatile char *)byte;
                while (!__atomic_compare_exchange_n(byte, &seen, seen, false, __ATOMIC_RELAXED,
                                                    __ATOMIC_RELAXED)) {
                }
            }
    }
    if (fd >= 0) close(fd);
    pthread_mutex_unlock(&heap->lock);
}
