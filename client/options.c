#include "client/options.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/bounds.h"
#include "common/optim/dtype.h"
#include "common/text.h"

enum { DEFAULT_TIMEOUT_MS = 30000, DEFAULT_WAIT_TIMEOUT_MS = 300000 };

static ps_status settle_deadlines(ps_options *options, ps_error *err)
{
    const char *text = getenv("PSERVER_TIMEOUT");
    double seconds;
    if (!options->timeout_ms && text && *text) {
        if (!text_to_number(text, &seconds) || seconds < 0.001 || seconds > 4e6)
            return ps_fail(err, PS_INVALID,
                           "PSERVER_TIMEOUT is '%.50s', expected seconds from 0.001 to 4000000", text);
        options->timeout_ms = (uint32_t)(seconds * 1000);
    }
    if (!options->wait_timeout_ms)
        options->wait_timeout_ms = options->timeout_ms ? options->timeout_ms : DEFAULT_WAIT_TIMEOUT_MS;
    if (!options->timeout_ms) options->timeout_ms = DEFAULT_TIMEOUT_MS;
    return PS_OK;
}

static ps_status settle_transport(ps_options *options, ps_error *err)
{
    if (!dtype_is_trained(options->wire_dtype))
        return ps_fail(err, PS_INVALID, "wire_dtype is %d, expected PS_FLOAT32, PS_BFLOAT16 or PS_FLOAT16",
                       (int)options->wire_dtype);
    const char *given = getenv("PSERVER_TRANSPORT");
    size_t length = given ? strlen(given) : 0;
    const char *word = text_trim(given, &length);
    bool tcp = length == 3 && strncasecmp(word, "tcp", length) == 0;
    options->tcp_only |= tcp;
    if (tcp || !length || (length == 4 && strncasecmp(word, "auto", length) == 0)) return PS_OK;
    return ps_fail(err, PS_INVALID,
                   "PSERVER_TRANSPORT is '%.50s', expected tcp, or auto for shared memory where it works",
                   given);
}

static ps_status settle_trainer_id(ps_options *options, ps_error *err)
{
    static const char *const launchers[] = {"RANK", "SLURM_PROCID"};
    for (size_t i = 0; i < COUNT_OF(launchers) && options->trainer_id == PS_NO_TRAINER_ID; i++) {
        const char *text = getenv(launchers[i]);
        double rank; /* Launchers say -1 for a process that is not one of several. */
        if (text && text_to_number(text, &rank) && rank == floor(rank))
            options->trainer_id = (int32_t)MIN(rank, INT32_MAX);
    }
    if (options->trainer_id >= PS_NO_TRAINER_ID && options->trainer_id < MAX_TRAINERS) return PS_OK;
    return ps_fail(err, PS_INVALID, "trainer_id is %d, expected one from 0 to %d", options->trainer_id,
                   MAX_TRAINERS - 1);
}

ps_status options_settle(const ps_options *given, ps_options *options, struct token *token, ps_error *err)
{
    if (given && given->size != sizeof *given)
        return ps_fail(err, PS_INVALID,
                       "the options have size %zu, expected %zu: start them from PS_OPTIONS_INIT",
                       given->size, sizeof *given);
    *options = given ? *given : (ps_options)PS_OPTIONS_INIT;
    ps_status status = settle_trainer_id(options, err);
    if (!status) status = settle_deadlines(options, err);
    if (!status) status = settle_transport(options, err);
    if (!status) status = token_load(options->token, options->token_file, token, err);
    options->token = options->token_file = NULL;
    return status;
}
