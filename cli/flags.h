/* Command lines: --flag=value or --flag value, with - or _, and the --help that describes them. */
#pragma once

#include "common/error.h"

enum { EXIT_USAGE = 2 };

enum flag_type {
    FLAG_TEXT,    /* const char * */
    FLAG_INTEGER, /* uint64_t, from `least` to `most` */
    FLAG_BYTES,   /* uint64_t, with an optional unit such as MB or GiB */
    FLAG_SECONDS, /* double */
    FLAG_BOOL,    /* bool; the value may be left out */
    FLAG_CHOICE,  /* int: the position of a word of `choices`. As FLAG_BOOL if they begin false|true. */
};

struct flag {
    const char *name;
    enum flag_type type;
    void *value;
    const char *placeholder; /* for FLAG_CHOICE, the choices: "false|true|auto" */
    const char *help;
    uint64_t least, most;
};

struct command_line {
    const char *usage, *description;
    const struct flag *flags; /* ends in one with no name */
    const char **operand;     /* where its one operand goes, or NULL if it takes none */
};

/* argv[0] is the subcommand. False: it has printed the help or an error, so exit with *exit_code. */
bool flags_parse(const struct command_line *line, int argc, char **argv, int *exit_code);
/* Prints the error if there is one, and returns the exit code. */
int exit_code_for(ps_status status, const ps_error *err);
