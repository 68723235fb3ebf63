#include "common/text.h"

#include <jansson.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool text_is_utf8(const char *text, size_t length)
{
    json_t *string = json_stringn(text, length);
    json_decref(string);
    return string != NULL;
}

/* The length of the printable character at `text`, or 0. */
static size_t printable_bytes(const char *text)
{
    unsigned char lead = (unsigned char)*text;
    if (lead < 0x80) return lead >= ' ' && lead != 0x7f;
    if (lead == 0xc2 && (unsigned char)text[1] < 0xa0) return 0; /* Terminals obey C1 controls too. */
    size_t length = strnlen(text, lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4);
    return text_is_utf8(text, length) ? length : 0;
}

void text_printable(char *out, size_t capacity, const char *text)
{
    static const char cut[] = "...";
    const char *last = out + capacity - sizeof cut - sizeof "\\xNN";
    while (*text && out < last) {
        size_t length = printable_bytes(text);
        if (length)
            out = mempcpy(out, text, length);
        else
            out += snprintf(out, sizeof "\\xNN", "\\x%02x", (unsigned char)*text);
        text += length ? length : 1;
    }
    snprintf(out, sizeof cut, "%s", *text ? cut : "");
}

static bool is_space(char c)
{
    return c == ' ' || (c >= '\t' && c <= '\r');
}

const char *text_trim(const char *text, size_t *length)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf"; /* Windows editors begin files with one. */
    if (*length >= 3 && memcmp(text, byte_order_mark, 3) == 0) text += 3, *length -= 3;
    while (*length && is_space(text[*length - 1])) --*length;
    while (*length && is_space(*text)) --*length, text++;
    return text;
}

bool text_to_number(const char *text, double *number)
{
    size_t length = strlen(text);
    text = text_trim(text, &length);
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return false;
    char *end;
    *number = strtod_l(text, &end, plain);
    freelocale(plain);
    return length && end == text + length && isfinite(*number) && *number >= 0;
}
