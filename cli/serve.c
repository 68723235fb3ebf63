/* pserver serve: wires the parts together, and takes them apart on a signal. */
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli/backends.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "common/files.h"
#include "common/log.h"
#include "common/wire/frame.h"
#include "common/wire/tcp.h"
#include "http/admin.h"
#include "server/listener.h"

#define UNSET UINT64_MAX
/* Updates are bound by memory, which a few cores saturate. */
enum { MAX_DEFAULT_THREADS = 8, DEFAULT_PARALLEL_ELEMENTS = 1 << 18 };

struct settings {
    const char *host, *http_host, *data_dir, *token_file;
    uint64_t port, http_port, threads, gpu_id, keep_checkpoints;
    int use_gpu;
    struct server_options server;
};

struct port {
    int fd;
    struct address address;
};

static uint64_t default_threads(void)
{
    cpu_set_t usable;
    return sched_getaffinity(0, sizeof usable, &usable) ? MAX_DEFAULT_THREADS
                                                        : MIN(CPU_COUNT(&usable), MAX_DEFAULT_THREADS);
}

static bool parse(int argc, char **argv, struct settings *s, int *exit_code)
{
    *s = (struct settings){
        .host = "127.0.0.1",
        .http_host = "127.0.0.1",
        .port = DEFAULT_PORT,
        .http_port = UNSET,
        .threads = default_threads(),
        .use_gpu = USE_GPU_AUTO,
        .server = {.parallel_elements = DEFAULT_PARALLEL_ELEMENTS,
                   .checkpoints.interval_s = AUTOMATIC_INTERVAL,
                   .pin_budget = AUTOMATIC_BUDGET,
                   .request_budget = AUTOMATIC_BUDGET},
    };
    const struct flag flags[] = {
        {"port", FLAG_INTEGER, &s->port, "PORT", "for trainers; 0 takes any free one (default 20134)", 0,
         65535},
        {"host", FLAG_TEXT, &s->host, "ADDRESS",
         "to listen on; any but loopback needs a token (default 127.0.0.1)", 0, 0},
        {"http_port", FLAG_INTEGER, &s->http_port, "PORT",
         "for the admin routes (default: one less than --port)", 0, 65535},
        {"http_host", FLAG_TEXT, &s->http_host, "ADDRESS",
         "as --host, for the admin routes (default 127.0.0.1)", 0, 0},
        {"token_file", FLAG_TEXT, &s->token_file, "FILE",
         "holds the token that guards both ports (default: $PSERVER_TOKEN)", 0, 0},
        {"data_dir", FLAG_TEXT, &s->data_dir, "FOLDER",
         "the store, on a local disk (default $XDG_STATE_HOME/pserver/PORT)", 0, 0},
        {"save_dir", FLAG_TEXT, &s->server.save_dir, "FOLDER",
         "where POST /save_model writes (default: models/ in the store)", 0, 0},
        {"checkpoint_interval", FLAG_SECONDS, &s->server.checkpoints.interval_s, "SECONDS",
         "from a change to its checkpoint; 0 for no schedule (default: 5, or up to 600 for a large model)", 0,
         0},
        {"keep_checkpoints", FLAG_INTEGER, &s->keep_checkpoints, "N",
         "keep just the newest N (default: 2, and some from ten minutes, an hour and a day ago)", 1, 1000},
        {"threads", FLAG_INTEGER, &s->threads, "N",
         "that share one large update (default: the cores, up to 8)", 1, 1024},
        {"enable_parallel_vector", FLAG_INTEGER, &s->server.parallel_elements, "ELEMENTS",
         "the size from which an update is shared; 0 for never (default 262144)", 0, MAX_TENSOR_ELEMENTS},
        {"use_gpu", FLAG_CHOICE, &s->use_gpu, "false|true|auto",
         "auto uses a card that passes a self-test, for large parameters; true, for all (default auto)", 0,
         0},
        {"gpu_id", FLAG_INTEGER, &s->gpu_id, "N", "which card (default 0)", 0, 1023},
        {"pin_budget", FLAG_BYTES, &s->server.pin_budget, "SIZE",
         "memory for old values that a checkpoint or save is reading (default: a copy of the model, if it "
         "fits)",
         0, 0},
        {"request_budget", FLAG_BYTES, &s->server.request_budget, "SIZE",
         "memory for requests in flight (default: an eighth of the machine's or the cgroup's)", 0, 0},
        {0},
    };
    const struct command_line line = {
        "pserver serve [FLAGS]",
        "Serves a model to trainers, and admin routes to curl. The same command resumes from the newest\n"
        "checkpoint. SIGTERM, SIGINT or SIGHUP takes a last one and stops.",
        flags, NULL};
    if (!flags_parse(&line, argc, argv, exit_code)) return false;
    if (s->http_port == UNSET) s->http_port = s->port ? s->port - 1 : 0;
    s->server.checkpoints.keep = s->keep_checkpoints;
    return true;
}

static ps_status default_data_dir(uint64_t port, char path[PATH_MAX], ps_error *err)
{
    if (!port)
        return ps_fail(err, PS_INVALID,
                       "--port 0 needs --data_dir: the default store is named after the port, so a "
                       "restart would not find it");
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    bool has_state = state && *state == '/';
    if (!has_state && (!home || *home != '/'))
        return ps_fail(err, PS_INVALID,
                       "neither XDG_STATE_HOME nor HOME is an absolute path: give --data_dir");
    int length = snprintf(path, PATH_MAX - 8, "%s/%spserver", has_state ? state : home,
                          has_state ? "" : ".local/state/");
    int fd = length < PATH_MAX - 8 ? folder_enter_path(AT_FDCWD, path, 0700, 0) : (errno = ENAMETOOLONG, -1);
    if (fd < 0)
        return ps_fail(err, PS_IO, "cannot create %.300s: %s. Give --data_dir", path, strerror(errno));
    close(fd);
    snprintf(path + length, 8, "/%u", (uint16_t)port);
    return PS_OK;
}

static ps_status open_port(const char *flag, const char *host, uint64_t number, const struct token *token,
                           struct port *port, ps_error *err)
{
    struct address wanted = {.port = (uint16_t)number};
    bool bracketed = *host == '[' && host[strlen(host) - 1] == ']';
    snprintf(wanted.host, sizeof wanted.host, "%.*s", (int)strlen(host) - 2 * bracketed, host + bracketed);
    if (strchr(wanted.host, ':') && strchr(wanted.host, ':') == strrchr(wanted.host, ':'))
        return ps_fail(err, PS_INVALID, "--%shost is '%.100s', expected no port: that goes in --%sport", flag,
                       host, flag);
    ps_status status = tcp_listen(&wanted, !token->length, &port->fd, &port->address, err);
    if (status == PS_DENIED)
        return ps_fail(
            err, PS_INVALID,
            "--%shost %s can be reached from other machines, so it needs a token: give --token_file or "
            "set PSERVER_TOKEN",
            flag, host);
    return status ? ps_fail(err, status, "%s. Give another --%sport or --%shost", err->text, flag, flag)
                  : PS_OK;
}

static ps_status open_ports(const struct settings *s, struct port *trainers, struct port *http, ps_error *err)
{
    if (s->port && s->port == s->http_port)
        return ps_fail(err, PS_INVALID, "--port and --http_port are both %u, expected two ports",
                       (unsigned)s->port);
    ps_status status = open_port("", s->host, s->port, &s->server.token, trainers, err);
    if (status) return status;
    status = open_port("http_", s->http_host, s->http_port, &s->server.token, http, err);
    if (status != PS_IN_USE || s->http_port + 1 != s->port) return status;
    return ps_fail(err, status, "%s; by default the admin port is the one below --port", err->text);
}

/* Before any thread starts, so that all inherit it. A server started by nohup outlives its terminal. */
static void hold_stop_signals(sigset_t *stop)
{
    struct sigaction hangup;
    sigemptyset(stop);
    sigaddset(stop, SIGINT);
    sigaddset(stop, SIGTERM);
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) sigaddset(stop, SIGHUP);
    pthread_sigmask(SIG_BLOCK, stop, NULL);
    signal(SIGPIPE, SIG_IGN);
}

static void tune_process(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    /* LMDB mallocs every block that it writes: reusing that memory saves a page fault for each 4 KiB. */
    mallopt(M_MMAP_THRESHOLD, (int)MIB);
    mallopt(M_TRIM_THRESHOLD, (int)(12 * MIB));
    mallopt(M_ARENA_MAX, 1); /* Each arena would keep that much, and small requests do not call malloc. */
}

static ps_status run(const struct settings *settings, struct archive *archive, struct port *trainers,
                     struct port *http, ps_error *err)
{
    struct backend_options backend_options = {(enum use_gpu)settings->use_gpu, (int)settings->gpu_id,
                                              settings->server.parallel_elements};
    struct server server;
    struct workers *workers = NULL;
    struct backends backends = {0};
    struct admin *admin = NULL;
    struct listener *listener = NULL;
    ps_error no_gpu = {0};
    sigset_t stop;
    hold_stop_signals(&stop);

    ps_status status = server_init(&server, &settings->server, archive, err);
    if (!status) status = admin_start(&server, http->fd, address_is_loopback(&http->address), &admin, err);
    if (!status) http->fd = -1;
    if (!status) status = workers_start((unsigned)settings->threads, &workers, err);
    if (!status) status = backends_open(&backend_options, workers, &backends, &no_gpu, err);
    if (!status) status = server_load(&server, &backends, workers, err);
    if (!status) status = listener_start(&server, trainers->fd, &listener, err);
    if (!status) {
        char first[ADDRESS_TEXT_BYTES], second[ADDRESS_TEXT_BYTES];
        if (no_gpu.code) log_line("not using a GPU: %s", no_gpu.text);
        log_line("listening on %s, admin at http://%s", address_text(&trainers->address, first),
                 address_text(&http->address, second));
        int received;
        sigwait(&stop, &received);
        log_line("stopping on signal %d (%s)", received, strsignal(received));
    }

    server.phase = SERVER_STOPPING;
    listener_stop(listener);
    admin_stop(admin);
    ps_status closed = server_close(&server, status ? &(ps_error){0} : err);
    backends_close(&backends);
    workers_stop(workers);
    return status ? status : closed;
}

int command_serve(int argc, char **argv)
{
    struct settings settings;
    int exit_code;
    if (!parse(argc, argv, &settings, &exit_code)) return exit_code;
    tune_process();
    char default_dir[PATH_MAX];
    ps_error err;
    ps_status status = token_load(NULL, settings.token_file, &settings.server.token, &err);
    if (!status && !settings.data_dir) status = default_data_dir(settings.port, default_dir, &err);
    if (status) return exit_code_for(status, &err);

    /* A second server is told about the folder, which matters more than the port. But a store is made only
     * once the ports are ours. */
    struct archive archive;
    struct port trainers = {.fd = -1}, http = {.fd = -1};
    const char *data_dir = settings.data_dir ? settings.data_dir : default_dir;
    status = archive_open(data_dir, false, &archive, &err);
    bool is_new = status == PS_NOT_FOUND;
    if (!status || is_new) status = open_ports(&settings, &trainers, &http, &err);
    if (!status && is_new) {
        archive_close(&archive);
        status = archive_open(data_dir, true, &archive, &err);
    }
    if (!status) status = run(&settings, &archive, &trainers, &http, &err);
    if (trainers.fd >= 0) close(trainers.fd);
    if (http.fd >= 0) close(http.fd);
    archive_close(&archive);
    return exit_code_for(status, &err);
}
