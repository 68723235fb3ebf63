#include "store/catalog.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define CACHE_LINE_BYTES 64

/* Parameters with the same number of slots go together, so that no row has a plane that few of them use. */
void catalog_lay_out(struct entry *entries, size_t count)
{
    uint64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        entries[i].slots = optimizer_slots(&entries[i].spec.optimizer);
        if (spec_bytes(&entries[i].spec) < LARGE_PARAMETER_BYTES) continue;
        entries[i].position = end;
        end += round_up(spec_bytes(&entries[i].spec), BLOCK_BYTES);
    }
    for (uint32_t slots = 0; slots <= MAX_SLOTS; slots++) {
        for (size_t i = 0; i < count; i++) {
            if (entries[i].slots != slots || spec_bytes(&entries[i].spec) >= LARGE_PARAMETER_BYTES) continue;
            entries[i].position = end;
            end += round_up(spec_bytes(&entries[i].spec), CACHE_LINE_BYTES);
        }
        end = round_up(end, BLOCK_BYTES);
    }
}

static bool has_name(const struct entry *entry, const char *name, size_t length)
{
    return entry->name_length == length && memcmp(entry->spec.name, name, length) == 0;
}

/* The place in the index that holds this name, or the empty one that would. */
static uint32_t *place_of(const struct catalog *catalog, const char *name, size_t length)
{
    for (size_t at = XXH3_64bits(name, length);; at++) {
        uint32_t *place = &catalog->index[at & catalog->index_mask];
        if (!*place || has_name(&catalog->entries[*place - 1], name, length)) return place;
    }
}

static ps_status add_entry(struct catalog *catalog, struct entry entry, ps_error *err)
{
    struct spec *spec = &entry.spec;
    entry.name_length = (uint32_t)strlen(spec->name);
    uint32_t *place = place_of(catalog, spec->name, entry.name_length);
    if (*place) return ps_fail(err, PS_INVALID, "'%.200s' is declared twice, expected once", spec->name);
    bool shaped = spec->dims != NULL;
    spec->name = arena_copy(&catalog->arena, spec->name, entry.name_length);
    if (shaped) spec->dims = arena_copy(&catalog->arena, spec->dims, spec->rank * sizeof *spec->dims);
    if (!spec->name || (shaped && !spec->dims)) return ps_fail_memory(err, "the parameters' names");
    catalog->entries[catalog->count++] = entry;
    *place = (uint32_t)catalog->count;
    catalog->weight_bytes += spec_bytes(spec);
    catalog->state_bytes += entry.slots * spec_bytes(spec);
    catalog->row_count = MAX(catalog->row_count, divide_up(entry.position + spec_bytes(spec), BLOCK_BYTES));
    return PS_OK;
}

ps_status catalog_create(const struct entry *entries, size_t count, struct catalog **out, ps_error *err)
{
    struct catalog *catalog = malloc(sizeof *catalog);
    if (!catalog) return ps_fail_memory(err, "the list of parameters");
    size_t places = 4;
    while (places < 2 * count) places *= 2;
    *catalog = (struct catalog){.references = 1, .index_mask = places - 1, .arena = ARENA_UNLIMITED};
    catalog->entries = arena_array(&catalog->arena, count, sizeof *catalog->entries);
    catalog->index = arena_array(&catalog->arena, places, sizeof *catalog->index);
    ps_status status =
        catalog->entries && catalog->index ? PS_OK : ps_fail_memory(err, "the list of parameters");
    for (size_t i = 0; i < count && !status; i++) status = add_entry(catalog, entries[i], err);
    if (status)
        catalog_release(catalog);
    else
        *out = catalog;
    return status;
}

struct catalog *catalog_hold(struct catalog *catalog)
{
    catalog->references++;
    return catalog;
}

void catalog_release(struct catalog *catalog)
{
    if (!catalog || --catalog->references) return;
    arena_free(&catalog->arena);
    free(catalog);
}

const struct entry *catalog_find(const struct catalog *catalog, const char *name, size_t length,
                                 const struct entry *previous)
{
    const struct entry *guess = previous ? previous + 1 : catalog->entries;
    if (guess < catalog->entries + catalog->count && has_name(guess, name, length)) return guess;
    uint32_t number = *place_of(catalog, name, length);
    return number ? &catalog->entries[number - 1] : NULL;
}
