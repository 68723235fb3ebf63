/* The log: one line for each event, on stderr. */
#pragma once

#include "common/error.h"

/* Whatever the arguments hold, the result is one printable line. */
void log_line(const char *format, ...) PRINTF_LIKE(1);
/* For what a peer can cause at will: past a few lines a second, they are counted and dropped. */
void log_limited(const char *format, ...) PRINTF_LIKE(1);
