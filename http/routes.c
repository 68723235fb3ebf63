#include "http/routes.h"

#include "common/optim/dtype.h"
#include "common/text.h"
#include "server/operations.h"

#define STALL_SECONDS 60

struct stall_watch {
    struct waiter waiter;
    unsigned still_ticks;
};

static ps_status watch_for_stall(struct waiter *waiter, const char *what, bool moving, ps_error *err)
{
    struct stall_watch *watch = (struct stall_watch *)waiter;
    watch->still_ticks = moving ? 0 : watch->still_ticks + 1;
    if (watch->still_ticks < STALL_SECONDS) return PS_OK;
    return ps_fail(err, PS_TIMEOUT, "no progress for %d s while waiting for %s, which may yet finish",
                   STALL_SECONDS, what);
}

#define STALL_WATCH (&(struct stall_watch){{NS_PER_S, watch_for_stall}, 0}.waiter)

static json_t *count(uint64_t value)
{
    return json_integer((json_int_t)MIN(value, INT64_MAX));
}

/* JSON has no infinity or NaN. */
static json_t *number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

/* A path need not be UTF-8. */
static json_t *path_text(const char *path)
{
    char text[4 * PATH_MAX];
    text_printable(text, sizeof text, path);
    return json_string(text);
}

static ps_status get_health(struct server *server, const json_t *arguments, json_t **answer, ps_error *err)
{
    (void)server, (void)arguments, (void)err;
    *answer = json_pack("{s:s}", "status", "ok");
    return PS_OK;
}

static ps_status get_readiness(struct server *server, const json_t *arguments, json_t **answer, ps_error *err)
{
    (void)arguments;
    ps_status status = operation_check_ready(server, err);
    if (!status) *answer = json_pack("{s:s}", "status", "ready");
    return status;
}

static json_t *render_checkpoints(const struct checkpoint_report *report, uint64_t step)
{
    bool any = report->generation;
    return json_pack(
        "{s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:f, s:s?}", "generation",
        any ? count(report->generation) : json_null(), "step", any ? count(report->step) : json_null(),
        "unix_time", any ? json_real((double)report->unix_ms / 1000) : json_null(), "steps_not_durable",
        count(step - MIN(report->step, step)), "kept", count(report->kept), "taken", count(report->taken),
        "failed", count(report->failed), "last_bytes", count(report->last_bytes), "last_seconds",
        report->last_seconds, "error", report->failure.code ? report->failure.text : NULL);
}

/* Takes over `value`. A failure is remembered by making *object NULL. */
static void put(json_t **object, const char *key, json_t *value)
{
    if (json_object_set_new(*object, key, value) == 0) return;
    json_decref(*object);
    *object = NULL;
}

static json_t *render_memory(struct server *server, const struct store_info *info)
{
    json_t *memory = json_object();
    put(&memory, "weight_bytes", count(info->weight_bytes));
    put(&memory, "optimizer_state_bytes", count(info->state_bytes));
    put(&memory, "pinned_bytes", count(info->pinned_bytes));
    put(&memory, "pin_budget_bytes", count(info->pin_budget));
    put(&memory, "request_bytes", count(budget_reserved(&server->budget)));
    put(&memory, "request_budget_bytes", count(server->budget.limit));
    return memory;
}

static ps_status get_stats(struct server *server, const json_t *arguments, json_t **answer, ps_error *err)
{
    (void)arguments, (void)err;
    const struct traffic *traffic = &server->traffic;
    const struct backends *backends = &server->source.backends;
    struct store_info info;
    struct checkpoint_report report;
    char id[ID_TEXT_BYTES];
    store_info(server->store, &info);
    checkpointer_report(server->checkpointer, &report);
    *answer = json_object();
    put(answer, "step", count(info.step));
    put(answer, "samples", count(info.samples));
    put(answer, "epoch", count(info.epochs.current));
    put(answer, "initialized", json_boolean(info.parameters));
    put(answer, "parameters", count(info.parameters));
    put(answer, "mode", json_string("async"));
    put(answer, "version", json_string(PS_VERSION));
    put(answer, "uptime_seconds", json_real(to_seconds(now_ns() - server->started_ns)));
    put(answer, "store",
        json_pack("{s:o, s:s}", "path", path_text(server->archive->folder.path), "id",
                  id_text(&server->archive->folder.id, id)));
    put(answer, "backend",
        json_pack("{s:s, s:s?, s:o}", "cpu", backends->cpu->name, "gpu",
                  backends->gpu ? backends->gpu->name : NULL, "gpu_bytes", count(info.gpu_bytes)));
    put(answer, "connections", count(server->connections));
    put(answer, "refused_connections", count(server->refused_connections));
    put(answer, "pushes", count(traffic->pushes));
    put(answer, "refused_pushes", count(traffic->refused_pushes));
    put(answer, "pulls", count(traffic->pulls));
    put(answer, "bytes_in", count(traffic->bytes_in));
    put(answer, "bytes_out", count(traffic->bytes_out));
    put(answer, "memory", render_memory(server, &info));
    put(answer, "checkpoint", render_checkpoints(&report, info.step));
    return PS_OK;
}

static json_t *render_summary(const struct summary *summary)
{
    double none = summary->count ? 0 : NAN;
    return json_pack("{s:o, s:o, s:o, s:o, s:o, s:o}", "mean", number(summary->mean + none), "std",
                     number(summary_std(summary)), "min", number(summary->min + none), "max",
                     number(summary->max + none), "abs_mean",
                     number(summary->abs_sum / (double)summary->count), "l2", number(summary_l2(summary)));
}

static bool add_layer(void *layers, const struct layer *layer)
{
    const struct spec *spec = layer->spec;
    char optimizer[OPTIMIZER_TEXT_BYTES];
    json_t *gradient = layer->gradient.version ? render_summary(&layer->gradient.summary) : json_null();
    if (layer->gradient.version) put(&gradient, "version", count(layer->gradient.version));
    json_t *rendered = json_object();
    put(&rendered, "name", json_string(spec->name));
    put(&rendered, "shape", spec_shape_json(spec));
    put(&rendered, "dtype", json_string(dtype_name(spec->dtype)));
    put(&rendered, "version", count(layer->version));
    put(&rendered, "optimizer",
        spec->optimizer.rule == NO_RULE ? json_null()
                                        : json_string(optimizer_describe(&spec->optimizer, optimizer)));
    put(&rendered, "value", render_summary(&layer->value));
    put(&rendered, "gradient", gradient);
    return json_array_append_new(layers, rendered) == 0;
}

static ps_status get_layer_stats(struct server *server, const json_t *arguments, json_t **answer,
                                 ps_error *err)
{
    (void)arguments;
    json_t *layers = json_array();
    uint64_t step;
    ps_status status = operation_visit_layers(server, STALL_WATCH, add_layer, layers, &step, err);
    if (!status) *answer = json_pack("{s:o, s:O}", "step", count(step), "layers", layers);
    json_decref(layers);
    return status;
}

static json_t *render_checkpoint(const struct checkpoint_report *report)
{
    if (!report->generation) return json_pack("{s:n, s:i}", "generation", "step", 0);
    return json_pack("{s:o, s:o}", "generation", count(report->generation), "step", count(report->step));
}

static ps_status post_checkpoint(struct server *server, const json_t *arguments, json_t **answer,
                                 ps_error *err)
{
    (void)arguments;
    struct checkpoint_report report;
    ps_status status = operation_checkpoint(server, STALL_WATCH, &report, err);
    if (!status) *answer = render_checkpoint(&report);
    return status;
}

static ps_status post_save_model(struct server *server, const json_t *arguments, json_t **answer,
                                 ps_error *err)
{
    const json_t *path = json_object_get(arguments, "path"),
                 *overwrite = json_object_get(arguments, "overwrite");
    if (!json_is_string(path))
        return ps_fail(err, PS_INVALID, "\"path\" is %s, expected a body such as {\"path\": \"my-model\"}",
                       path ? "not a string" : "missing");
    if (overwrite && !json_is_boolean(overwrite))
        return ps_fail(err, PS_INVALID,
                       "\"overwrite\" is not a boolean, expected true or false without quotes");
    struct saved saved;
    ps_status status =
        operation_save(server, STALL_WATCH, json_string_value(path), json_is_true(overwrite), &saved, err);
    if (!status)
        *answer = json_pack("{s:o, s:o, s:o, s:o}", "path", path_text(saved.path), "step", count(saved.step),
                            "tensors", count(saved.tensors), "bytes", count(saved.bytes));
    return status;
}

static ps_status post_reset(struct server *server, const json_t *arguments, json_t **answer, ps_error *err)
{
    (void)arguments;
    struct checkpoint_report kept;
    ps_status status = checkpointer_reset(server->checkpointer, STALL_WATCH, &kept, err);
    if (!status)
        *answer = json_pack("{s:o, s:o}", "epoch", count(store_epoch(server->store)), "kept_checkpoint",
                            kept.generation ? render_checkpoint(&kept) : json_null());
    return status;
}

const struct route routes[] = {
    {"GET", "/healthz", .without_token = true, .while_loading = true, .handle = get_health},
    {"GET", "/readyz", .without_token = true, .handle = get_readiness},
    {"GET", "/stats", .handle = get_stats},
    {"GET", "/layer_stats", .handle = get_layer_stats},
    {"POST", "/checkpoint", .handle = post_checkpoint},
    {"POST", "/save_model", {"path", "overwrite"}, .handle = post_save_model},
    {"POST", "/reset", .handle = post_reset},
    {0},
};
