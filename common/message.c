#include "common/message.h"

#include <protobuf-c/protobuf-c.h>

/* NOLINTNEXTLINE(misc-no-recursion): no schema here is recursive. */
bool message_is_all_known(const void *message)
{
    const ProtobufCMessage *base = message;
    bool known = !base->n_unknown_fields;
    for (unsigned i = 0; i < base->descriptor->n_fields && known; i++) {
        const ProtobufCFieldDescriptor *field = &base->descriptor->fields[i];
        if (field->type != PROTOBUF_C_TYPE_MESSAGE) continue;
        bool repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
        const void *const *member = (const void *)((const char *)message + field->offset);
        const void *const *inner = repeated ? *member : member;
        size_t count =
            repeated ? *(const size_t *)((const char *)message + field->quantifier_offset) : *member != NULL;
        for (size_t k = 0; k < count && known; k++) known = message_is_all_known(inner[k]);
    }
    return known;
}
