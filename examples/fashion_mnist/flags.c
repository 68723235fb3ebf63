#include "flags.h"

#include <err.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2, MAX_TRAINERS = 65536, MAX_COUNT = 1000000 };

static const struct flags defaults = {
    .pservers = "127.0.0.1:20134",
    .dataset_dir = "/usr/share/datasets/fashion-mnist",
    .num_gradient_servers = 1,
    .num_passes = 10,
    .log_period = 100,
};

static const struct option options[] = {
    {"pservers", required_argument, NULL, 's'},
    {"trainer_id", required_argument, NULL, 'i'},
    {"num_gradient_servers", required_argument, NULL, 'n'},
    {"num_passes", required_argument, NULL, 'p'},
    {"log_period", required_argument, NULL, 'l'},
    {"predict_file", required_argument, NULL, 'f'},
    {"dataset_dir", required_argument, NULL, 'd'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static void print_help(void)
{
    printf("Usage: fashion_mnist [FLAG]...\n"
           "Trains a 784-128-10 network on Fashion-MNIST through pserver, and prints its test accuracy.\n"
           "Run again, it carries on from the last batch that the server holds.\n\n"
           "  --pservers HOST:PORT      the server (default %s)\n"
           "  --trainer_id I            which trainer this is, from 0 (default %u)\n"
           "  --num_gradient_servers N  how many trainers share the data (default %u)\n"
           "  --num_passes N            passes over the data, the last at a lower rate (default %u)\n"
           "  --log_period N            show progress every N batches (default %u)\n"
           "  --predict_file FILE       write the predicted class of each test image\n"
           "  --dataset_dir FOLDER      holds the four .gz files (default %s)\n"
           "  --help                    show this text\n\n"
           "Flags take - for _, and --flag=value or --flag value. PSERVER_TOKEN and PSERVER_TIMEOUT apply.\n",
           defaults.pservers, defaults.trainer_id, defaults.num_gradient_servers, defaults.num_passes,
           defaults.log_period, defaults.dataset_dir);
}

static void replace_dashes(char *argument)
{
    if (strncmp(argument, "--", 2) != 0) return;
    for (char *at = argument + 2; *at && *at != '='; at++)
        if (*at == '-') *at = '_';
}

static unsigned parse_number(const char *flag, const char *text, long least, long most)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text || *end || number < least || number > most)
        errx(EXIT_USAGE, "--%s: got '%s', expected a whole number from %ld to %ld", flag, text, least, most);
    return (unsigned)number;
}

struct flags flags_parse(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) replace_dashes(argv[i]);
    struct flags flags = defaults;
    for (int key, index = 0; (key = getopt_long(argc, argv, "h", options, &index)) != -1;) {
        const char *name = options[index].name;
        switch (key) {
        case 's': flags.pservers = optarg; break;
        case 'i': flags.trainer_id = parse_number(name, optarg, 0, MAX_TRAINERS - 1); break;
        case 'n': flags.num_gradient_servers = parse_number(name, optarg, 1, MAX_TRAINERS); break;
        case 'p': flags.num_passes = parse_number(name, optarg, 1, MAX_COUNT); break;
        case 'l': flags.log_period = parse_number(name, optarg, 1, MAX_COUNT); break;
        case 'f': flags.predict_file = optarg; break;
        case 'd': flags.dataset_dir = optarg; break;
        case 'h': print_help(); exit(EXIT_SUCCESS);
        default: errx(EXIT_USAGE, "--help lists the flags"); /* getopt_long has named the mistake. */
        }
    }
    if (optind < argc) errx(EXIT_USAGE, "unexpected argument '%s'; --help lists the flags", argv[optind]);
    if (flags.trainer_id >= flags.num_gradient_servers)
        errx(EXIT_USAGE, "--trainer_id is %u, but must be below --num_gradient_servers, which is %u",
             flags.trainer_id, flags.num_gradient_servers);
    return flags;
}
