#include "http/admin.h"

#include <malloc.h>
#include <stdio.h>

#include "common/text.h"
#include "http/guard.h"
#include "http/routes.h"

enum { MAX_BODY_BYTES = 64 << 10, MAX_HTTP_CONNECTIONS = 256, IDLE_SECONDS = 30 };

struct admin {
    struct server *server;
    struct MHD_Daemon *daemon;
    bool on_loopback;
};

struct request {
    const struct route *route;
    unsigned refusal; /* an HTTP status, or 0 */
    ps_error err;
    ARRAY(char) body;
};

static unsigned http_status(ps_status status)
{
    switch (status) {
    case PS_INVALID: return MHD_HTTP_BAD_REQUEST;
    case PS_DENIED: return MHD_HTTP_FORBIDDEN;
    case PS_NOT_FOUND: return MHD_HTTP_NOT_FOUND;
    case PS_EXISTS:
    case PS_UNINITIALIZED: return MHD_HTTP_CONFLICT;
    case PS_TOO_LARGE: return 413; /* Its name differs between versions of libmicrohttpd. */
    case PS_UNAVAILABLE: return MHD_HTTP_SERVICE_UNAVAILABLE;
    case PS_TIMEOUT: return MHD_HTTP_GATEWAY_TIMEOUT;
    default: return MHD_HTTP_INTERNAL_SERVER_ERROR;
    }
}

/* Takes over `answer`. */
static enum MHD_Result respond(struct MHD_Connection *connection, const struct request *request,
                               unsigned status, json_t *answer)
{
    char *text = json_dumps(answer, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    json_decref(answer);
    if (!text) return MHD_NO;
    size_t length = strlen(text);
    if (length > MIB) malloc_trim(0); /* The tree was several times that. */
    text[length++] = '\n';
    struct MHD_Response *response = MHD_create_response_from_buffer(length, text, MHD_RESPMEM_MUST_FREE);
    if (!response) {
        free(text);
        return MHD_NO;
    }
    MHD_add_response_header(response, "Content-Type", "application/json");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    MHD_add_response_header(response, "Cache-Control", "no-store");
    if (status == MHD_HTTP_UNAUTHORIZED) MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
    if (status == MHD_HTTP_METHOD_NOT_ALLOWED)
        MHD_add_response_header(response, "Allow", request->route->method);
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result refuse(struct MHD_Connection *connection, const struct request *request)
{
    const ps_error *err = &request->err;
    return respond(
        connection, request, request->refusal,
        json_pack("{s:{s:s, s:s}}", "error", "code", ps_status_name(err->code), "message", err->text));
}

/* Takes no notice of letter case, or of extra slashes at either end. */
static ps_status find_route(const char *url, const struct route **found, ps_error *err)
{
    const char *name = url + strspn(url, "/");
    size_t length = strlen(name), at = 0;
    while (length && name[length - 1] == '/') length--;
    char known[256];
    for (const struct route *route = routes; route->path; route++) {
        if (strlen(route->path + 1) == length && strncasecmp(route->path + 1, name, length) == 0) {
            *found = route;
            return PS_OK;
        }
        at += snprintf(known + at, sizeof known - at, "%s%s %s", at ? ", " : "", route->method, route->path);
    }
    return ps_fail(err, PS_NOT_FOUND, "there is no route '%.100s', expected one of %s", url, known);
}

static unsigned refuse_body_size(ps_error *err)
{
    return http_status(ps_fail(err, PS_TOO_LARGE, "the body is over %d bytes, expected a small JSON object",
                               MAX_BODY_BYTES));
}

/* Returns the HTTP status with which to refuse the request, or 0. */
static unsigned screen(const struct admin *admin, struct MHD_Connection *connection, const char *url,
                       const char *method, struct request *request)
{
    ps_error *err = &request->err;
    if (guard_check_source(connection, admin->on_loopback, err)) return MHD_HTTP_FORBIDDEN;
    ps_status missing = find_route(url, &request->route, err);
    const struct route *route = request->route;
    if ((missing || !route->without_token) &&
        guard_check_token(connection, &admin->server->options.token, err))
        return MHD_HTTP_UNAUTHORIZED;
    if (missing) return http_status(missing);
    if (strcasecmp(strcmp(method, "HEAD") == 0 ? "GET" : method, route->method) != 0) {
        error_set(err, PS_INVALID, "%s came with the method %.20s, expected %s", route->path, method,
                  route->method);
        return MHD_HTTP_METHOD_NOT_ALLOWED;
    }
    if (!route->without_token && MHD_get_connection_values(connection, MHD_GET_ARGUMENT_KIND, NULL, NULL) > 0)
        return http_status(ps_fail(err, PS_INVALID, "%s came with a query string, expected %s", route->path,
                                   route->arguments[0] ? "its arguments in a JSON body" : "no arguments"));
    const char *length = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Content-Length");
    return length && strtoull(length, NULL, 10) > MAX_BODY_BYTES ? refuse_body_size(err) : 0;
}

static ps_status check_argument(const struct route *route, const char *key, ps_error *err)
{
    char known[128] = "none";
    size_t at = 0;
    for (const char *const *name = route->arguments; *name; name++) {
        if (strcmp(key, *name) == 0) return PS_OK;
        at += snprintf(known + at, sizeof known - at, "%s\"%s\"", at ? " or " : "", *name);
    }
    return ps_fail(err, PS_INVALID, "%s got the argument \"%.100s\", expected %s", route->path, key, known);
}

/* The body is JSON whatever its Content-Type says, since curl -d calls everything a form. */
static ps_status parse_arguments(const struct request *request, json_t **arguments, ps_error *err)
{
    size_t length = request->body.count;
    const char *text = text_trim(request->body.items, &length);
    json_error_t fault;
    *arguments = length ? json_loadb(text, length, JSON_REJECT_DUPLICATES, &fault) : json_object();
    if (!json_is_object(*arguments))
        return ps_fail(err, PS_INVALID, "the body is not a JSON object (%s), expected one such as %s",
                       *arguments || !length ? "it is an array" : fault.text,
                       request->route->arguments[0] ? "{\"path\": \"my-model\"}" : "{}, or no body");
    ps_status status = PS_OK;
    for (void *at = json_object_iter(*arguments); at && !status; at = json_object_iter_next(*arguments, at))
        status = check_argument(request->route, json_object_iter_key(at), err);
    return status;
}

static enum MHD_Result run(struct server *server, struct MHD_Connection *connection, struct request *request)
{
    json_t *arguments = NULL, *answer = NULL;
    ps_error *err = &request->err;
    ps_status status = parse_arguments(request, &arguments, err);
    if (!status && !request->route->while_loading) status = server_check_running(server, err);
    if (!status) status = request->route->handle(server, arguments, &answer, err);
    if (!status && !answer) status = ps_fail_memory(err, "the answer");
    json_decref(arguments);
    if (!status) return respond(connection, request, MHD_HTTP_OK, answer);
    request->refusal = http_status(status);
    return refuse(connection, request);
}

/* libmicrohttpd calls this once with the headers, once for each piece of the body, and once more. */
static enum MHD_Result handle(void *context, struct MHD_Connection *connection, const char *url,
                              const char *method, const char *version, const char *data, size_t *data_bytes,
                              void **state)
{
    (void)version;
    const struct admin *admin = context;
    struct request *request = *state;
    if (!request) {
        request = *state = calloc(1, sizeof *request);
        if (!request) return MHD_NO;
        request->refusal = screen(admin, connection, url, method, request);
        return request->refusal ? refuse(connection, request) : MHD_YES;
    }
    if (!*data_bytes)
        return request->refusal ? refuse(connection, request) : run(admin->server, connection, request);
    /* No answer can be given in mid-body, so one in chunks that goes on and on is cut off. */
    if (request->body.count > (size_t)16 * MAX_BODY_BYTES || !array_reserve(&request->body, *data_bytes))
        return MHD_NO;
    memcpy(request->body.items + request->body.count, data, *data_bytes);
    request->body.count += *data_bytes;
    *data_bytes = 0;
    if (request->body.count > MAX_BODY_BYTES) request->refusal = refuse_body_size(&request->err);
    return MHD_YES;
}

static void forget(void *context, struct MHD_Connection *connection, void **state,
                   enum MHD_RequestTerminationCode why)
{
    (void)context, (void)connection, (void)why;
    struct request *request = *state;
    if (request) array_free(&request->body);
    free(request);
}

/* A decoded zero byte would end the path early, and "/reset%00.txt" would be taken for "/reset". */
static size_t unescape(void *context, struct MHD_Connection *connection, char *text)
{
    (void)context, (void)connection;
    return strstr(text, "%00") ? strlen(text) : MHD_http_unescape(text);
}

ps_status admin_start(struct server *server, int fd, bool on_loopback, struct admin **out, ps_error *err)
{
    struct admin *admin = malloc(sizeof *admin);
    if (!admin) return ps_fail_memory(err, "the admin port");
    *admin = (struct admin){.server = server, .on_loopback = on_loopback};
    json_object_seed(0); /* Jansson asks for this before threads share it. */
    admin->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, handle,
        admin, MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_HTTP_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS, MHD_OPTION_NOTIFY_COMPLETED, forget, NULL,
        MHD_OPTION_UNESCAPE_CALLBACK, unescape, NULL, MHD_OPTION_END);
    if (admin->daemon) {
        *out = admin;
        return PS_OK;
    }
    free(admin);
    return ps_fail(err, PS_IO, "libmicrohttpd cannot start on the admin port");
}

void admin_stop(struct admin *admin)
{
    if (admin) MHD_stop_daemon(admin->daemon);
    free(admin);
}
