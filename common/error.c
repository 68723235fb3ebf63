#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/text.h"

void error_set(ps_error *err, ps_status code, const char *format, ...)
{
    if (!err) return;
    char text[sizeof err->text + 8];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    err->code = code;
    text_printable(err->text, sizeof err->text, text);
}

const char *ps_status_name(ps_status status)
{
    switch (status) {
#define STATUS_CASE(symbol, number, name) \
    case symbol: return name;
        PS_STATUSES(STATUS_CASE)
    }
    return "unknown";
}

const char *ps_version(void)
{
    return PS_VERSION;
}
