/* The admin routes: each takes its arguments, calls an operation and renders the result. */
#pragma once

#include <jansson.h>

#include "server/server.h"

struct route {
    const char *method, *path;
    const char *arguments[3]; /* the names that its JSON body may have */
    bool without_token, while_loading;
    /* *answer is NULL if memory ran out. */
    ps_status (*handle)(struct server *server, const json_t *arguments, json_t **answer, ps_error *err);
};

/* Ends in one with no path. */
extern const struct route routes[];
