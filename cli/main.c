#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "common/base.h"

static const struct {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"serve", "hold a model, train it with trainers' gradients, and checkpoint it", command_serve},
    {"bench", "time steps, checkpoints and saves on this machine, or load a running server", command_bench},
    {"verify", "list a store's checkpoints and check every byte of them", command_verify},
    {"restore", "take a store back to one of its checkpoints", command_restore},
};

static void print_usage(FILE *to)
{
    fprintf(to,
            "Usage: pserver COMMAND [FLAGS]\n\nA persistent, checkpointing parameter server.\n\nCommands:\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(to, "  %-9s%s\n", commands[i].name, commands[i].summary);
    fprintf(to, "\n'pserver COMMAND --help' describes one; 'pserver --version' gives the version.\n");
}

int main(int argc, char **argv)
{
    signal(SIGXFSZ, SIG_IGN); /* A file size limit is a failed write, like a full disk. */
    const char *name = argc > 1 ? argv[1] : "";
    bool wants_help = strcmp(name, "help") == 0 || strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0;
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i].name) == 0) return commands[i].run(argc - 1, argv + 1);
        if (wants_help && argc > 2 && strcmp(argv[2], commands[i].name) == 0)
            return commands[i].run(2, (char *[]){argv[2], "--help", NULL});
    }
    if (strcmp(name, "--version") == 0 || strcmp(name, "version") == 0) {
        printf("pserver %s\n", PS_VERSION);
        return EXIT_SUCCESS;
    }
    ps_error err;
    if (!wants_help && *name)
        exit_code_for(ps_fail(&err, PS_INVALID, "there is no command '%.100s'", name), &err);
    print_usage(wants_help ? stdout : stderr);
    return wants_help ? EXIT_SUCCESS : EXIT_USAGE;
}
