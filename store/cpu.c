#include "store/cpu.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/array.h"
#include "common/base.h"
#include "common/memory.h"
#include "common/optim/loops.h"

#define SLAB_BYTES (32 * MIB)

struct cpu {
    struct backend backend;
    const struct loops *loops;
    struct workers *workers;
    uint64_t parallel_elements;

    pthread_mutex_t lock;
    ARRAY(char *) slabs;
    size_t newest_slab_used;
    void *released; /* Each released block begins with the address of the next. */
};

static void *carve_block(struct cpu *cpu)
{
    if (!cpu->slabs.count || cpu->newest_slab_used == SLAB_BYTES) {
        char *slab = array_reserve(&cpu->slabs, 1) ? memory_map(SLAB_BYTES) : NULL;
        if (!slab) return NULL;
        array_append(&cpu->slabs, slab);
        cpu->newest_slab_used = 0;
    }
    char *block = cpu->slabs.items[cpu->slabs.count - 1] + cpu->newest_slab_used;
    cpu->newest_slab_used += BLOCK_BYTES;
    return block;
}

static void *cpu_allocate(struct backend *backend)
{
    struct cpu *cpu = (struct cpu *)backend;
    pthread_mutex_lock(&cpu->lock);
    void *block = cpu->released;
    if (block)
        cpu->released = *(void **)block;
    else
        block = carve_block(cpu);
    pthread_mutex_unlock(&cpu->lock);
    return block;
}

static void cpu_release(struct backend *backend, void *block)
{
    struct cpu *cpu = (struct cpu *)backend;
    pthread_mutex_lock(&cpu->lock);
    *(void **)block = cpu->released;
    cpu->released = block;
    pthread_mutex_unlock(&cpu->lock);
}

static ps_status cpu_copy(struct backend *backend, void *to, const void *from, size_t bytes, ps_error *err)
{
    (void)backend, (void)err;
    if (from)
        memcpy(to, from, bytes);
    else
        memset(to, 0, bytes);
    return PS_OK;
}

struct batch {
    const struct loops *loops;
    const struct update *updates;
};

static void run_update(void *context, size_t item)
{
    const struct batch *batch = context;
    struct update update = batch->updates[item];
    /* Unless it replaces the gradient, a large echo goes where the cache has nothing. */
    bool is_cold = update.echo && update.echo != update.gradient && update.echo_dtype == PS_FLOAT32 &&
                   update.count >= BLOCK_BYTES / 8;
    if (is_cold) update.echo = NULL;
    batch->loops->update(&update);
    if (is_cold)
        memory_copy_past_cache(batch->updates[item].echo, update.to[0], update.count * sizeof(float));
}

static ps_status cpu_update(struct backend *backend, const struct update *updates, size_t count,
                            ps_error *err)
{
    (void)err;
    struct cpu *cpu = (struct cpu *)backend;
    struct batch batch = {cpu->loops, updates};
    uint64_t elements = 0;
    for (size_t i = 0; i < count; i++) elements += updates[i].count;
    workers_run_if_large(cpu->workers, cpu->parallel_elements, elements, count, run_update, &batch);
    return PS_OK;
}

static void cpu_close(struct backend *backend)
{
    struct cpu *cpu = (struct cpu *)backend;
    for (size_t i = 0; i < cpu->slabs.count; i++) memory_unmap(cpu->slabs.items[i], SLAB_BYTES);
    array_free(&cpu->slabs);
    free(cpu);
}

ps_status cpu_backend_open(struct workers *workers, uint64_t parallel_elements, struct backend **out,
                           ps_error *err)
{
    struct cpu *cpu = malloc(sizeof *cpu);
    if (!cpu) return ps_fail_memory(err, "the CPU back end");
    *cpu = (struct cpu){
        .backend = {.host_memory = true,
                    .allocate = cpu_allocate,
                    .release = cpu_release,
                    .write = cpu_copy,
                    .read = cpu_copy,
                    .copy = cpu_copy,
                    .update = cpu_update,
                    .close = cpu_close},
        .loops = loops_best(),
        .workers = workers,
        .parallel_elements = parallel_elements,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    unsigned threads = workers_threads(workers);
    snprintf(cpu->backend.name, sizeof cpu->backend.name, "cpu (%s, %u thread%s)", cpu->loops->name, threads,
             threads == 1 ? "" : "s");
    *out = &cpu->backend;
    return PS_OK;
}
