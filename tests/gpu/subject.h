/* The back end that test_contract.c tests. A program links subject_real.c or subject_double.c. */
#pragma once

#include "store/backend.h"

/* Skips or fails the test if there is no card. */
struct backend *subject_open(void);
/* Asserts that it left nothing behind and broke no rule, as far as the runtime can tell. */
void subject_check_closed(void);
