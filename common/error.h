/* Errors: a code for the program and a sentence for the person. */
#pragma once

#include "pserver.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

#ifdef __cplusplus
extern "C" {
#endif

/* Fills *err unless it is NULL. The arguments may include err->text, so that an error can gain context. */
void error_set(ps_error *err, ps_status code, const char *format, ...) PRINTF_LIKE(3);

#ifdef __cplusplus
}
#endif

/* error_set, as an expression whose value is `code`. A macro, so that analysers can see that value. */
#define ps_fail(err, code, ...) (error_set((err), (code), __VA_ARGS__), (code))
#define ps_fail_memory(err, what) ps_fail((err), PS_NO_MEMORY, "out of memory for %s", (what))
