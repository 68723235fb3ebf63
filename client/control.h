/* Connecting, declaring the model, and the small requests. */
#pragma once

#include "common/id.h"

/* ps_connect; with a `scratch` name, to a model that the server keeps in memory beside its own. */
ps_status client_connect(const char *address, const ps_options *options, const struct id *scratch,
                         ps_client **out, ps_error *err);
