/* A client's options, with the environment's and the defaults filled in. */
#pragma once

#include "common/wire/token.h"

/* `given` may be NULL. The result points at none of its strings. */
ps_status options_settle(const ps_options *given, ps_options *options, struct token *token, ps_error *err);
