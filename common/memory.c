#include "common/memory.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "common/base.h"

void *memory_map(size_t bytes)
{
    size_t slack = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *mapped = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    if (!slack) return mapped;
    size_t lead = round_up((uintptr_t)mapped, HUGE_PAGE_BYTES) - (uintptr_t)mapped;
    if (lead) munmap(mapped, lead);
    munmap(mapped + lead + bytes, slack - lead);
    madvise(mapped + lead, bytes, MADV_HUGEPAGE);
    return mapped + lead;
}

void memory_unmap(void *memory, size_t bytes)
{
    if (memory) munmap(memory, bytes);
}

void memory_copy_past_cache(void *to, const void *from, size_t bytes)
{
    size_t done = 0;
#ifdef __x86_64__ /* arm64 cores do this by themselves when they see whole lines being written. */
    enum { LINE = 64 };
    done = MIN(-(uintptr_t)to % LINE, bytes);
    memcpy(to, from, done);
    for (; done + LINE <= bytes; done += LINE)
        for (size_t at = done; at < done + LINE; at += sizeof(__m128i))
            _mm_stream_si128((void *)((char *)to + at),
                             _mm_loadu_si128((const void *)((const char *)from + at)));
    _mm_sfence();
#endif
    memcpy((char *)to + done, (const char *)from + done, bytes - done);
}

/* The least limit in `group` and the groups above it, which `group` is cut down to in turn. */
static uint64_t cgroup_limit(const char *root, char *group, const char *limit_file)
{
    uint64_t least = UINT64_MAX;
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        *end = '\0';
        char path[PATH_MAX], text[32];
        snprintf(path, sizeof path, "%s%s/%s", root, group, limit_file);
        FILE *file = fopen(path, "re");
        if (!file) continue;
        uint64_t limit = fgets(text, sizeof text, file) ? strtoull(text, NULL, 10) : 0; /* "max" gives 0. */
        if (limit) least = MIN(least, limit);
        fclose(file);
    }
    return least;
}

uint64_t memory_limit(void)
{
    uint64_t least = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups) return least;
    for (char line[PATH_MAX / 2]; fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = '\0';
        char *version1 = strstr(line, ":memory:");
        uint64_t limit = UINT64_MAX;
        if (version1)
            limit =
                cgroup_limit("/sys/fs/cgroup/memory", version1 + strlen(":memory:"), "memory.limit_in_bytes");
        else if (strncmp(line, "0::", 3) == 0)
            limit = cgroup_limit("/sys/fs/cgroup", line + 3, "memory.max");
        least = MIN(least, limit);
    }
    fclose(groups);
    return least;
}
