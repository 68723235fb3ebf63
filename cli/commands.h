/* The subcommands. argv[0] is the subcommand's name, and the result is the exit code. */
#pragma once

int command_serve(int argc, char **argv);
int command_verify(int argc, char **argv);
int command_restore(int argc, char **argv);
int command_bench(int argc, char **argv);
