/* A trainer's lines on stdout. On a terminal, each status is replaced by whatever comes next. */
#pragma once

void progress_status(unsigned trainer_id, const char *format, ...) __attribute__((format(printf, 2, 3)));
void progress_note(unsigned trainer_id, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Keeps the status, and moves below it: for use before a message on stderr. */
void progress_end_line(void);
