#include "http/guard.h"

#include <string.h>

#include "common/text.h"
#include "common/wire/tcp.h"

static const char *header(struct MHD_Connection *connection, const char *name)
{
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

static bool is_origin_of(const char *origin, const char *host)
{
    static const char scheme[] = "http://";
    return host && strncasecmp(origin, scheme, strlen(scheme)) == 0 &&
           strcasecmp(origin + strlen(scheme), host) == 0;
}

ps_status guard_check_source(struct MHD_Connection *connection, bool on_loopback, ps_error *err)
{
    const char *host = header(connection, "Host"), *origin = header(connection, "Origin");
    const char *site = header(connection, "Sec-Fetch-Site");
    /* A page can point a name of its own at loopback. Elsewhere the token, which it lacks, keeps it out. */
    struct address named;
    if (on_loopback && host && (address_parse(host, 80, &named, NULL) || !address_is_loopback(&named)))
        return ps_fail(err, PS_DENIED,
                       "the Host header is '%.200s', expected localhost or a loopback address", host);
    if (origin && !is_origin_of(origin, host))
        return ps_fail(err, PS_DENIED, "the Origin header is '%.200s', expected none or this server's own",
                       origin);
    if (site && strcasecmp(site, "none") != 0 && strcasecmp(site, "same-origin") != 0)
        return ps_fail(err, PS_DENIED,
                       "the Sec-Fetch-Site header is '%.50s': other sites may not use this port", site);
    return PS_OK;
}

ps_status guard_check_token(struct MHD_Connection *connection, const struct token *token, ps_error *err)
{
    static const char scheme[] = "Bearer ";
    if (!token->length) return PS_OK;
    const char *given = header(connection, "Authorization");
    if (!given || strncasecmp(given, scheme, strlen(scheme)) != 0)
        return ps_fail(err, PS_DENIED,
                       "this server needs its token: send the header 'Authorization: Bearer TOKEN'");
    size_t length = strlen(given) - strlen(scheme);
    given = text_trim(given + strlen(scheme), &length);
    if (token_matches(token, given, length)) return PS_OK;
    return ps_fail(err, PS_DENIED, "the token is wrong: expected the one that the server was started with");
}
