/* Growable arrays, which start zeroed. Reserving can fail and appending cannot, so a caller can secure
 * all of its room before it changes anything. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define ARRAY(type)             \
    struct {                    \
        typeof(type) *items;    \
        size_t count, capacity; \
    }

/* `items` is the address of the array's pointer, whatever its type. */
static inline bool array_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes)
{
    void *memory;
    memcpy(&memory, items, sizeof memory);
    if (!needed || (memory && needed <= *capacity)) return true;
    size_t grown = needed > 2 * *capacity ? needed : 2 * *capacity + 1;
    memory = reallocarray(memory, grown, item_bytes);
    if (!memory) return false;
    memcpy(items, &memory, sizeof memory);
    *capacity = grown;
    return true;
}

/* Makes room for `more` items; false if memory ran out. */
#define array_reserve(array, more) \
    array_grow(&(array)->items, &(array)->capacity, (array)->count + (more), sizeof(typeof(*(array)->items)))
#define array_append(array, ...) \
    (assert((array)->count < (array)->capacity), (array)->items[(array)->count++] = (__VA_ARGS__))
#define array_free(array) (free((array)->items), memset((array), 0, sizeof *(array)))
/* Like array_append, it needs room. */
#define array_insert(array, at, ...)                                       \
    (memmove((array)->items + (at) + 1, (array)->items + (at),             \
             ((array)->count++ - (at)) * sizeof(typeof(*(array)->items))), \
     (array)->items[at] = (__VA_ARGS__))
#define array_remove(array, at)                               \
    memmove((array)->items + (at), (array)->items + (at) + 1, \
            (--(array)->count - (at)) * sizeof(typeof(*(array)->items)))

/* How many items at the front of a sorted array satisfy `is_before`, a condition on the pointer `item`. */
#define array_lower_bound(array, item, is_before)                            \
    ({                                                                       \
        size_t low = 0, high = (array)->count;                               \
        while (low < high) {                                                 \
            size_t middle = low + (high - low) / 2;                          \
            const typeof(*(array)->items) *(item) = &(array)->items[middle]; \
            if (is_before)                                                   \
                low = middle + 1;                                            \
            else                                                             \
                high = middle;                                               \
        }                                                                    \
        low;                                                                 \
    })
