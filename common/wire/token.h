/* The shared secret, and proving that one has it without sending it. */
#pragma once

#include "common/id.h"

enum { MAX_TOKEN_BYTES = 1024, PROOF_BYTES = 32 };

struct token {
    size_t length; /* 0 for none */
    char text[MAX_TOKEN_BYTES];
};

/* From `text`, else from `file`, else from PSERVER_TOKEN, else none; without surrounding white space. */
ps_status token_load(const char *text, const char *file, struct token *token, ps_error *err);
/* Takes the same time wherever the two differ. */
bool token_matches(const struct token *token, const char *text, size_t length);

enum prover { PROVER_CLIENT = 'C', PROVER_SERVER = 'S' };

struct nonces {
    struct id client, server;
};

ps_status token_prove(const struct token *token, enum prover prover, const struct nonces *nonces,
                      uint8_t proof[PROOF_BYTES], ps_error *err);
bool token_proof_holds(const struct token *token, enum prover prover, const struct nonces *nonces,
                       ProtobufCBinaryData proof);
