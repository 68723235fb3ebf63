#include "store/audit.h"

#include <lmdb.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base.h"

/* Version 1 of LMDB's file format on a 64-bit, little-endian machine. LMDB refuses any other version. */
enum { BRANCH_PAGE = 1, LEAF_PAGE = 2, VALUE_PAGES = 4, NODE_HAS_VALUE_PAGES = 1 };
enum { META_PAGES = 2, LARGEST_PAGE_BYTES = 32768, DEEPEST_TREE = 32, LONGEST_KEY_BYTES = 511 };

struct header {
    uint64_t number;
    uint16_t unused, kind;
    union {
        struct {
            uint16_t offsets_end, nodes_start;
        };
        uint32_t value_pages;
    };
};

struct page {
    struct header header;
    uint16_t
        words[(LARGEST_PAGE_BYTES - sizeof(struct header)) / 2]; /* They start with the nodes' offsets. */
};

/* The key follows, and in a leaf the value or the number of its first page. */
struct node {
    uint16_t low, high, flags, key_bytes;
};

struct tree {
    uint32_t page_bytes; /* in the free list's alone */
    uint16_t flags, depth;
    uint64_t statistics[4], root;
};

struct meta {
    struct header header;
    uint64_t identity_and_map[3];
    struct tree free_list, records;
    uint64_t last_page, transaction;
};

struct audit {
    int fd;
    uint64_t page_bytes, pages, file_bytes;
    bool *claimed; /* for each page */
    bool in_free_list, cut_short;
    char key[LONGEST_KEY_BYTES]; /* the last one met in this tree */
    size_t key_bytes;
};

static bool holds(struct audit *audit, uint64_t offset, uint64_t bytes)
{
    audit->cut_short |= offset + bytes > audit->file_bytes;
    return !audit->cut_short;
}

static bool read_at(struct audit *audit, void *to, uint64_t offset, uint64_t bytes)
{
    return holds(audit, offset, bytes) && pread(audit->fd, to, bytes, (off_t)offset) == (ssize_t)bytes;
}

/* No page may have two uses. One that has none does no harm. */
static bool claim(struct audit *audit, uint64_t page)
{
    if (page < META_PAGES || page >= audit->pages || audit->claimed[page]) return false;
    audit->claimed[page] = true;
    return true;
}

/* A count, then that many pages in descending order. */
static bool claim_free_pages(struct audit *audit, uint64_t offset, uint64_t bytes)
{
    uint64_t *list = bytes >= sizeof *list ? malloc(bytes) : NULL;
    bool sound = list && read_at(audit, list, offset, bytes) && list[0] < bytes / sizeof *list;
    for (uint64_t i = 1; sound && i <= list[0]; i++)
        sound = claim(audit, list[i]) && (i == 1 || list[i] < list[i - 1]);
    free(list);
    return sound;
}

static bool check_value(struct audit *audit, const struct node *node, uint64_t offset)
{
    uint64_t bytes = node->low | (uint64_t)node->high << 16, first;
    if (node->flags) {
        struct header header;
        memcpy(&first, (const char *)(node + 1) + node->key_bytes, sizeof first);
        if (node->flags != NODE_HAS_VALUE_PAGES || !claim(audit, first) ||
            !read_at(audit, &header, first * audit->page_bytes, sizeof header) || header.number != first ||
            header.kind != VALUE_PAGES || sizeof header + bytes > header.value_pages * audit->page_bytes)
            return false;
        for (uint64_t page = 1; page < header.value_pages; page++)
            if (!claim(audit, first + page)) return false;
        offset = first * audit->page_bytes + sizeof header;
    }
    return audit->in_free_list ? claim_free_pages(audit, offset, bytes) : holds(audit, offset, bytes);
}

/* Keys ascend, but a branch's may come again in the leaf below it. */
static bool key_is_next(struct audit *audit, const struct node *node, bool may_repeat)
{
    char key[LONGEST_KEY_BYTES];
    size_t bytes = node->key_bytes;
    if (!bytes || bytes > sizeof key || (audit->in_free_list && bytes != sizeof(uint64_t))) return false;
    for (size_t i = 0; i < bytes; i++) /* The free list's keys are numbers. */
        key[i] = ((const char *)(node + 1))[audit->in_free_list ? bytes - 1 - i : i];
    int order = memcmp(key, audit->key, MIN(bytes, audit->key_bytes));
    if (!order) order = (int)bytes - (int)audit->key_bytes;
    memcpy(audit->key, key, bytes);
    audit->key_bytes = bytes;
    return order > 0 || (order == 0 && may_repeat);
}

static uint64_t node_bytes(const struct node *node, bool in_leaf)
{
    uint64_t value_bytes = node->flags ? sizeof(uint64_t) : node->low | (uint64_t)node->high << 16;
    return round_up(sizeof *node + node->key_bytes + (in_leaf ? value_bytes : 0), 2);
}

/* NOLINTNEXTLINE(misc-no-recursion): at most DEEPEST_TREE calls deep. */
static bool check_page(struct audit *audit, uint64_t number, unsigned depth)
{
    struct page page;
    const struct header *header = &page.header;
    bool is_leaf = depth == 1;
    if (!claim(audit, number) || !read_at(audit, &page, number * audit->page_bytes, audit->page_bytes) ||
        header->number != number || header->kind != (is_leaf ? LEAF_PAGE : BRANCH_PAGE) ||
        header->offsets_end <= sizeof *header || header->offsets_end % 2 ||
        header->offsets_end > header->nodes_start || header->nodes_start > audit->page_bytes)
        return false;
    uint64_t used = header->nodes_start;
    for (size_t i = 0; i < (header->offsets_end - sizeof *header) / 2; i++) {
        uint64_t at = page.words[i];
        if (at % 2 || at < header->nodes_start || at + sizeof(struct node) > audit->page_bytes) return false;
        const struct node *node = (const struct node *)&page.words[(at - sizeof *header) / 2];
        used += node_bytes(node, is_leaf);
        if (at + node_bytes(node, is_leaf) > audit->page_bytes) return false;
        /* The first key of a branch means nothing. */
        if ((is_leaf || i) && !key_is_next(audit, node, is_leaf && !i)) return false;
        uint64_t child = node->low | (uint64_t)node->high << 16 | (uint64_t)node->flags << 32;
        uint64_t value_offset = number * audit->page_bytes + at + sizeof *node + node->key_bytes;
        if (!(is_leaf ? check_value(audit, node, value_offset) : check_page(audit, child, depth - 1)))
            return false;
    }
    return used == audit->page_bytes;
}

static bool check_tree(struct audit *audit, const struct tree *tree, bool is_free_list)
{
    audit->in_free_list = is_free_list;
    audit->key_bytes = 0;
    if ((tree->flags & ~MDB_NOSUBDIR) != (is_free_list ? MDB_INTEGERKEY : 0)) return false;
    if (!tree->depth) return tree->root == UINT64_MAX;
    return tree->depth <= DEEPEST_TREE && check_page(audit, tree->root, tree->depth);
}

static bool check_file(struct audit *audit)
{
    struct meta metas[META_PAGES];
    if (!read_at(audit, &metas[0], 0, sizeof *metas)) return false;
    audit->page_bytes = metas[0].free_list.page_bytes;
    if (audit->page_bytes < sizeof *metas || audit->page_bytes > LARGEST_PAGE_BYTES ||
        !read_at(audit, &metas[1], audit->page_bytes, sizeof *metas))
        return false;
    const struct meta *meta = &metas[metas[1].transaction > metas[0].transaction];
    /* Pages at the end need not have been written if they are free, and each of those is listed in the file.
     */
    if (meta->free_list.page_bytes != audit->page_bytes ||
        meta->last_page > audit->file_bytes / sizeof(uint64_t))
        return false;
    audit->pages = meta->last_page + 1;
    audit->claimed = calloc(audit->pages, sizeof *audit->claimed);
    return audit->claimed && check_tree(audit, &meta->records, false) &&
           check_tree(audit, &meta->free_list, true);
}

enum audit_result audit_lmdb_file(int fd)
{
    struct stat status;
    struct audit audit = {.fd = fd, .file_bytes = fstat(fd, &status) == 0 ? (uint64_t)status.st_size : 0};
    bool sound = check_file(&audit);
    free(audit.claimed);
    return sound ? AUDIT_SOUND : audit.cut_short ? AUDIT_CUT_SHORT : AUDIT_UNSOUND;
}
