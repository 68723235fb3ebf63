/* protobuf-c passes over fields that it does not know. Where that would drop part of a request or of a stored
 * model, they are refused instead. */
#pragma once

#include <stdbool.h>

/* Whether the message, and each within it, has only fields of this version's schema. */
bool message_is_all_known(const void *message);
