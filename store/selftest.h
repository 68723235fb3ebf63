/* A check, quick enough for every start, that a back end computes what another does. */
#pragma once

#include "store/backend.h"

/* Compares every kernel and every kind of transfer bit for bit. PS_DEVICE says where `candidate` first
 * differed or how it failed. Either way, both back ends get their blocks back. */
ps_status backend_selftest(struct backend *candidate, struct backend *reference, ps_error *err);
