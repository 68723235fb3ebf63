#include "cli/bench/children.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base.h"

pid_t child_fork(void)
{
    pid_t parent = getpid();
    fflush(stdout);
    pid_t pid = fork();
    if (pid == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)) _exit(EXIT_FAILURE);
    return pid;
}

bool child_end(pid_t pid, int signal)
{
    int outcome = -1;
    if (pid > 0 && signal) kill(pid, signal);
    if (pid > 0) TEMP_FAILURE_RETRY(waitpid(pid, &outcome, 0));
    return outcome == 0;
}

void *child_shared_memory(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

ps_status own_server_start(const char *data_dir, struct own_server *server, ps_error *err)
{
    *server = (struct own_server){.log = -1};
    int log[2];
    if (pipe2(log, O_CLOEXEC) != 0) return ps_fail(err, PS_IO, "cannot start a server: %s", strerror(errno));
    server->pid = child_fork();
    if (server->pid == 0) {
        dup2(log[1], STDERR_FILENO);
        execl("/proc/self/exe", "pserver", "serve", "--port=0", "--data_dir", data_dir, NULL);
        _exit(EXIT_FAILURE);
    }
    close(log[1]);
    server->log = log[0];
    char text[4096] = "";
    for (ssize_t got = 1, at = 0; got > 0; at += got) {
        const char *line = strstr(text, "listening on ");
        if (line &&
            sscanf(line, "listening on %100[^,], admin at http://%100s", server->address, server->admin) == 2)
            return PS_OK;
        got = read(server->log, text + at, sizeof text - 1 - (size_t)at);
    }
    return ps_fail(err, PS_UNAVAILABLE, "the benchmark's server did not start: %s", text);
}

void own_server_stop(struct own_server *server)
{
    child_end(server->pid, SIGKILL);
    if (server->log >= 0) close(server->log);
    *server = (struct own_server){.log = -1};
}

ps_status own_server_post(const struct own_server *server, const char *path, const char *body, ps_error *err)
{
    struct address admin;
    int fd;
    ps_status status = address_parse(server->admin, 0, &admin, err);
    if (!status) status = tcp_dial(&admin, now_ns() + 10 * NS_PER_S, &fd, err);
    if (status) return status;
    fcntl(fd, F_SETFL, 0);
    dprintf(fd, "POST %s HTTP/1.0\r\nContent-Length: %zu\r\n\r\n%s", path, strlen(body), body);
    char answer[1024] = "";
    recv(fd, answer, sizeof answer - 1, MSG_WAITALL);
    close(fd);
    return strstr(answer, " 200 OK\r\n") ? PS_OK : ps_fail(err, PS_IO, "POST %s failed: %s", path, answer);
}

uint64_t own_server_memory(const struct own_server *server)
{
    static const char field[] = "RssAnon:";
    char line[256];
    snprintf(line, sizeof line, "/proc/%d/status", (int)server->pid);
    FILE *status = fopen(line, "re");
    uint64_t kib = 0;
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0) kib = strtoull(line + strlen(field), NULL, 10);
    if (status) fclose(status);
    return kib * KIB;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    (void)remove(path);
    return 0;
}

void remove_folder(const char *path)
{
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
