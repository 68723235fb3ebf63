#include "common/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base.h"
#include "common/files.h"
#include "common/text.h"

enum { LIMITED_LINES_PER_SECOND = 10 };

static void write_line(const char *format, va_list arguments)
{
    char text[4096], line[sizeof text];
    vsnprintf(text, sizeof text, format, arguments);
    int64_t ms = unix_ms();
    time_t seconds = ms / 1000;
    struct tm utc;
    size_t at = strftime(line, sizeof line, "%Y-%m-%dT%H:%M:%S", gmtime_r(&seconds, &utc));
    at += snprintf(line + at, sizeof line - at, ".%03dZ pserver: ", (int)(ms % 1000));
    text_printable(line + at, sizeof line - at, text);
    at = strlen(line);
    line[at] = '\n';
    file_write_all(STDERR_FILENO, line, at + 1);
}

void log_line(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
}

void log_limited(const char *format, ...)
{
    static _Atomic int64_t second;
    static atomic_uint lines;
    int64_t now = now_ns() / NS_PER_S;
    if (atomic_exchange(&second, now) != now) {
        unsigned earlier = atomic_exchange(&lines, 0);
        if (earlier > LIMITED_LINES_PER_SECOND)
            log_line("%u lines about refused requests were left out", earlier - LIMITED_LINES_PER_SECOND);
    }
    if (atomic_fetch_add(&lines, 1) >= LIMITED_LINES_PER_SECOND) return;
    va_list arguments;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
}
