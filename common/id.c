#include "common/id.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

ps_status id_random(struct id *id, ps_error *err)
{
    if (getentropy(id->bytes, sizeof id->bytes) == 0) return PS_OK;
    return ps_fail(err, PS_IO, "the system gives no random numbers: %s", strerror(errno));
}

int id_compare(const struct id *a, const struct id *b)
{
    return memcmp(a->bytes, b->bytes, sizeof a->bytes);
}

const char *id_text(const struct id *id, char text[ID_TEXT_BYTES])
{
    for (size_t i = 0; i < sizeof id->bytes; i++) snprintf(text + 2 * i, 3, "%02x", id->bytes[i]);
    return text;
}

ProtobufCBinaryData id_to_field(const struct id *id)
{
    return (ProtobufCBinaryData){sizeof id->bytes, (uint8_t *)id->bytes};
}

bool id_from_field(ProtobufCBinaryData field, struct id *id)
{
    if (field.len != sizeof id->bytes) return false;
    memcpy(id->bytes, field.data, sizeof id->bytes);
    return true;
}
