#include "cli/flags.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"
#include "common/text.h"

static bool is_named(const char *name, const char *typed, size_t length)
{
    if (strlen(name) != length) return false;
    for (size_t i = 0; i < length; i++)
        if (name[i] != (typed[i] == '-' ? '_' : tolower((unsigned char)typed[i]))) return false;
    return true;
}

static bool is_switch(const struct flag *flag)
{
    return flag->type == FLAG_BOOL ||
           (flag->type == FLAG_CHOICE && strncmp(flag->placeholder, "false|true", 10) == 0);
}

/* -1 if it is none of them. */
static int find_word(const char *words, const char *text, size_t length)
{
    for (int position = 0; *words; position++) {
        size_t word = strcspn(words, "|");
        if (word == length && strncasecmp(words, text, length) == 0) return position;
        words += word + (words[word] == '|');
    }
    return -1;
}

static int find_choice(const struct flag *flag, const char *text)
{
    size_t length = strlen(text);
    text = text_trim(text, &length);
    int truth = is_switch(flag) ? find_word("false|true|0|1|no|yes|off|on", text, length) : -1;
    if (truth >= 0) return truth % 2;
    return flag->type == FLAG_CHOICE ? find_word(flag->placeholder, text, length) : -1;
}

/* K, M, G and T are binary alone and with "iB", and decimal with "B". */
static bool parse_bytes(const char *text, uint64_t *bytes)
{
    char *unit;
    double number = strtod(text, &unit);
    size_t length = strlen(unit);
    const char *trimmed = text_trim(unit, &length);
    int position = length ? find_word("b|k|m|g|t|b|kib|mib|gib|tib|b|kb|mb|gb|tb", trimmed, length) : 0;
    if (unit == text || position < 0) return false;
    number *= pow(position < 10 ? 1024 : 1000, position % 5);
    if (!(number >= 0 && number < 0x1p62)) return false;
    *bytes = (uint64_t)number;
    return true;
}

static ps_status set_flag(const struct flag *flag, const char *text, ps_error *err)
{
    double number;
    char expected[96];
    int choice = flag->type == FLAG_BOOL || flag->type == FLAG_CHOICE ? find_choice(flag, text) : -1;
    switch (flag->type) {
    case FLAG_TEXT:
        *(const char **)flag->value = text;
        if (*text == '~')
            return ps_fail(err, PS_INVALID,
                           "--%s is '%.100s': the shell did not expand the ~, so write $HOME", flag->name,
                           text);
        if (*text) return PS_OK;
        snprintf(expected, sizeof expected, "a value for %s", flag->placeholder);
        break;
    case FLAG_INTEGER:
        if (text_to_number(text, &number) && number == floor(number) && number >= (double)flag->least &&
            number <= (double)flag->most) {
            *(uint64_t *)flag->value = (uint64_t)number;
            return PS_OK;
        }
        snprintf(expected, sizeof expected, "a whole number from %" PRIu64 " to %" PRIu64, flag->least,
                 flag->most);
        break;
    case FLAG_BYTES:
        if (parse_bytes(text, flag->value)) return PS_OK;
        snprintf(expected, sizeof expected, "a size such as 4096, 100MB or 2GiB");
        break;
    case FLAG_SECONDS:
        if (text_to_number(text, flag->value) && *(double *)flag->value <= 1e9) return PS_OK;
        snprintf(expected, sizeof expected, "a number of seconds such as 30 or 0.5");
        break;
    case FLAG_BOOL:
    case FLAG_CHOICE:
        if (flag->type == FLAG_BOOL) *(bool *)flag->value = choice == 1;
        if (flag->type == FLAG_CHOICE) *(int *)flag->value = choice;
        if (choice >= 0) return PS_OK;
        snprintf(expected, sizeof expected, "%s",
                 flag->type == FLAG_BOOL ? "true or false" : flag->placeholder);
        break;
    }
    return ps_fail(err, PS_INVALID, "--%s is '%.100s', expected %s", flag->name, text, expected);
}

/* Moves *at past the value, if that is the next argument. */
static ps_status parse_flag(const struct command_line *line, int argc, char **argv, int *at, ps_error *err)
{
    const char *typed = argv[*at] + (argv[*at][1] == '-' ? 2 : 1);
    size_t length = strcspn(typed, "=");
    const struct flag *flag = line->flags;
    while (flag->name && !is_named(flag->name, typed, length)) flag++;
    if (!flag->name && is_named("token", typed, length))
        return ps_fail(
            err, PS_INVALID,
            "other users can read a command line: give the token by --token_file or PSERVER_TOKEN");
    if (!flag->name) return ps_fail(err, PS_INVALID, "there is no flag --%.*s", (int)MIN(length, 100), typed);
    if (typed[length]) return set_flag(flag, typed + length + 1, err);
    const char *next = *at + 1 < argc && strncmp(argv[*at + 1], "--", 2) != 0 ? argv[*at + 1] : NULL;
    if (is_switch(flag) && (!next || (line->operand && find_choice(flag, next) < 0)))
        return set_flag(flag, "true", err);
    if (!next)
        return ps_fail(err, PS_INVALID, "--%s has no value, expected %s", flag->name, flag->placeholder);
    ++*at;
    return set_flag(flag, next, err);
}

static void print_help(const struct command_line *line)
{
    printf("Usage: %s\n\n%s\n", line->usage, line->description);
    if (line->flags->name) printf("\nFlags:\n");
    for (const struct flag *flag = line->flags; flag->name; flag++)
        printf("  --%s%s%s\n        %s\n", flag->name, flag->placeholder ? " " : "",
               flag->placeholder ? flag->placeholder : "", flag->help);
}

bool flags_parse(const struct command_line *line, int argc, char **argv, int *exit_code)
{
    /* A script with Windows line ends would otherwise name a new store. */
    char *last_return = strrchr(argv[argc - 1], '\r');
    if (last_return && !last_return[1]) *last_return = '\0';
    for (int at = 1; at < argc; at++) {
        if (find_word("--help|-help|-h", argv[at], strlen(argv[at])) < 0) continue;
        print_help(line);
        *exit_code = EXIT_SUCCESS;
        return false;
    }
    ps_error err;
    ps_status status = PS_OK;
    for (int at = 1; at < argc && !status; at++) {
        if (argv[at][0] == '-' && argv[at][1])
            status = parse_flag(line, argc, argv, &at, &err);
        else if (line->operand && !*line->operand)
            *line->operand = argv[at];
        else
            status = ps_fail(&err, PS_INVALID, "got the argument '%.100s', expected a flag", argv[at]);
    }
    if (!status && line->operand && !*line->operand)
        status = ps_fail(&err, PS_INVALID, "expected %s", line->usage);
    if (status) fprintf(stderr, "pserver %s: %s. See 'pserver %s --help'.\n", argv[0], err.text, argv[0]);
    *exit_code = EXIT_USAGE;
    return !status;
}

int exit_code_for(ps_status status, const ps_error *err)
{
    if (status) fprintf(stderr, "pserver: %s\n", err->text);
    return status == PS_INVALID ? EXIT_USAGE : status ? EXIT_FAILURE : EXIT_SUCCESS;
}
