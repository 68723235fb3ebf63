/* Users' text, on its way in and out. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

bool text_is_utf8(const char *text, size_t length);
/* Copies `text` as one line of valid UTF-8, with \xNN for whatever is not; ends in "..." if it was cut. */
void text_printable(char *out, size_t capacity, const char *text);
/* Narrows text[0, *length) to what lies between its leading and trailing white space, less a
 * byte order mark. */
const char *text_trim(const char *text, size_t *length);
/* Reads a whole string as a finite, non-negative decimal number, whatever the locale. */
bool text_to_number(const char *text, double *number);
