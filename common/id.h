/* Random identities, of stores and of client handles. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/error.h"

struct id {
    uint8_t bytes[16];
};

enum { ID_TEXT_BYTES = 2 * sizeof(struct id) + 1 };

ps_status id_random(struct id *id, ps_error *err);
int id_compare(const struct id *a, const struct id *b);
const char *id_text(const struct id *id, char text[ID_TEXT_BYTES]);
/* The field points into `id`. */
ProtobufCBinaryData id_to_field(const struct id *id);
bool id_from_field(ProtobufCBinaryData field, struct id *id);
