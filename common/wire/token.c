#include "common/wire/token.h"

#include <errno.h>
#include <gnutls/crypto.h>
#include <gnutls/gnutls.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

static ps_status take(const char *source, const char *text, size_t length, struct token *token, ps_error *err)
{
    text = text_trim(text, &length);
    if (!length || length > MAX_TOKEN_BYTES)
        return ps_fail(err, PS_INVALID, "the token in %.300s is %s, expected 1 to %d characters", source,
                       length ? "too long" : "empty", MAX_TOKEN_BYTES);
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)text[i] < ' ' || (unsigned char)text[i] > '~')
            return ps_fail(err, PS_INVALID,
                           "the token in %.300s has a line break or other special byte at position %zu, "
                           "expected one line of printable ASCII",
                           source, i + 1);
    memcpy(token->text, text, length);
    token->length = length;
    return PS_OK;
}

static ps_status take_from_file(const char *path, struct token *token, ps_error *err)
{
    char text[2 * MAX_TOKEN_BYTES] = "";
    FILE *file = fopen(path, "re");
    size_t length = file ? fread(text, 1, sizeof text, file) : 0;
    int failure = !file || ferror(file) ? errno : 0;
    if (file) fclose(file);
    if (failure) return ps_fail(err, PS_IO, "cannot read the token file %.300s: %s", path, strerror(failure));
    return take(path, text, length, token, err);
}

ps_status token_load(const char *text, const char *file, struct token *token, ps_error *err)
{
    token->length = 0;
    if (text) return take("the options", text, strlen(text), token, err);
    if (file) return take_from_file(file, token, err);
    text = getenv("PSERVER_TOKEN");
    return text && *text ? take("PSERVER_TOKEN", text, strlen(text), token, err) : PS_OK;
}

bool token_matches(const struct token *token, const char *text, size_t length)
{
    return length == token->length && gnutls_memcmp(text, token->text, length) == 0;
}

ps_status token_prove(const struct token *token, enum prover prover, const struct nonces *nonces,
                      uint8_t proof[PROOF_BYTES], ps_error *err)
{
    uint8_t message[1 + sizeof *nonces] = {prover};
    memcpy(message + 1, nonces, sizeof *nonces);
    int failure =
        gnutls_hmac_fast(GNUTLS_MAC_SHA256, token->text, token->length, message, sizeof message, proof);
    if (!failure) return PS_OK;
    return ps_fail(err, PS_DENIED, "cannot prove the token: %s", gnutls_strerror(failure));
}

bool token_proof_holds(const struct token *token, enum prover prover, const struct nonces *nonces,
                       ProtobufCBinaryData proof)
{
    uint8_t expected[PROOF_BYTES];
    return proof.len == PROOF_BYTES && token_prove(token, prover, nonces, expected, NULL) == PS_OK &&
           gnutls_memcmp(proof.data, expected, PROOF_BYTES) == 0;
}
