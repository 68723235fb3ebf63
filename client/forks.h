/* What becomes of the clients when their process forks. The child lets go of each connection at once, since
 * it may never call the library, and the server must still see the parent leave. */
#pragma once

#include "client/client.h"

ps_status forks_watch(ps_client *client, ps_error *err);
void forks_forget(ps_client *client);
