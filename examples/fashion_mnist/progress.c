#include "progress.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#define ERASE_LINE "\r\033[K"

static bool status_is_showing;

__attribute__((format(printf, 3, 0))) static void print_line(bool replaceable, unsigned trainer_id,
                                                             const char *format, va_list arguments)
{
    printf("%strainer %u: ", status_is_showing ? ERASE_LINE : "", trainer_id);
    vprintf(format, arguments);
    if (!replaceable) putchar('\n');
    fflush(stdout);
    status_is_showing = replaceable;
}

void progress_status(unsigned trainer_id, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line(isatty(STDOUT_FILENO), trainer_id, format, arguments);
    va_end(arguments);
}

void progress_note(unsigned trainer_id, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line(false, trainer_id, format, arguments);
    va_end(arguments);
}

void progress_end_line(void)
{
    if (status_is_showing) putchar('\n');
    status_is_showing = false;
}
