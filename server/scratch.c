#include "server/scratch.h"

#include "store/cpu.h"

/* With its requests and pins it needs about three times its size, and the real model may need its budgets. */
static uint64_t room_for_scratch(struct server *server)
{
    struct store_info info;
    store_info(server->store, &info);
    uint64_t spoken_for = info.weight_bytes + info.state_bytes + info.pin_budget + server->budget.limit;
    return (server->source.capacity_bytes - MIN(spoken_for, server->source.capacity_bytes)) / 4;
}

static void destroy(struct scratch *scratch)
{
    struct backend *cpu = scratch->source.backends.cpu;
    store_free(scratch->store);
    if (cpu) cpu->close(cpu);
    free(scratch);
}

/* It has a pool of its own, so that its memory goes back to the system afterwards. */
static ps_status create(struct server *server, const struct id *name, ps_error *err)
{
    struct scratch *scratch = calloc(1, sizeof *scratch);
    if (!scratch) return ps_fail_memory(err, "a scratch model");
    scratch->name = *name;
    scratch->source.capacity_bytes = room_for_scratch(server);
    ps_status status = cpu_backend_open(server->workers, server->options.parallel_elements,
                                        &scratch->source.backends.cpu, err);
    if (!status)
        status = store_create(&scratch->source, NULL, (struct epochs){1, 1}, AUTOMATIC_BUDGET,
                              &scratch->store, err);
    if (status)
        destroy(scratch);
    else
        server->scratch = scratch;
    return status;
}

ps_status scratch_join(struct server *server, const struct id *name, struct scratch **out, ps_error *err)
{
    pthread_mutex_lock(&server->scratch_lock);
    ps_status status = server->scratch ? PS_OK : create(server, name, err);
    if (!status && id_compare(&server->scratch->name, name) != 0)
        status = ps_fail(err, PS_UNAVAILABLE, "another benchmark is running on it");
    if (!status) (*out = server->scratch)->users++;
    pthread_mutex_unlock(&server->scratch_lock);
    return status;
}

void scratch_leave(struct server *server, struct scratch *scratch)
{
    if (!scratch) return;
    pthread_mutex_lock(&server->scratch_lock);
    bool last = --scratch->users == 0;
    if (last) {
        destroy(scratch);
        server->scratch = NULL;
    }
    pthread_mutex_unlock(&server->scratch_lock);
    if (last) budget_trim(&server->budget);
}
