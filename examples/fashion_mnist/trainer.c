#include "trainer.h"

#include <err.h>
#include <inttypes.h>
#include <pserver.h>
#include <stdlib.h>

#include "batches.h"
#include "progress.h"

#define LEARNING_RATE 1e-3
#define LAST_PASS_LEARNING_RATE 2e-4

enum { TENSORS = 4 };

/* PyTorch's names and shapes, so that a saved model loads into the matching module. */
static const struct tensor_layout {
    const char *name;
    size_t offset, count, rank;
    uint64_t shape[2];
} layouts[TENSORS] = {
    {"fc1.weight", offsetof(struct network, fc1_weight), (size_t)HIDDEN *PIXELS, 2, {HIDDEN, PIXELS}},
    {"fc1.bias", offsetof(struct network, fc1_bias), HIDDEN, 1, {HIDDEN}},
    {"fc2.weight", offsetof(struct network, fc2_weight), (size_t)CLASSES *HIDDEN, 2, {CLASSES, HIDDEN}},
    {"fc2.bias", offsetof(struct network, fc2_bias), CLASSES, 1, {CLASSES}},
};

/* Travels as each push's blob, so that a checkpoint holds it together with the weights that it led to. */
struct cursor {
    uint64_t next_batch;
    uint64_t trainers; /* The batches are others if this changes. */
};

struct trainer {
    const struct flags *flags;
    struct batches batches;
    struct cursor cursor;
    struct sample batch[BATCH_SIZE];
    struct network *weights, gradient;

    ps_client *client;
    ps_error error;
    ps_tensor tensors[TENSORS];     /* point into *weights */
    ps_gradient gradients[TENSORS]; /* point into gradient */
    double declared_rate;
    uint64_t lost_pushes;

    double recent_loss; /* summed over recent_batches */
    unsigned recent_batches;
};

static void check(const struct trainer *trainer, ps_status status)
{
    if (status == PS_OK) return;
    progress_end_line();
    errx(EXIT_FAILURE, "trainer %u: %s", trainer->flags->trainer_id, trainer->error.text);
}

static void log_line(void *context, const char *line)
{
    const struct trainer *trainer = context;
    progress_note(trainer->flags->trainer_id, "%s", line);
}

static void connect_to_server(struct trainer *trainer)
{
    ps_options options = PS_OPTIONS_INIT;
    options.trainer_id = (int32_t)trainer->flags->trainer_id;
    options.rewinds = true;
    options.log = log_line;
    options.log_context = trainer;
    check(trainer, ps_connect(trainer->flags->pservers, &options, &trainer->client, &trainer->error));
}

static void point_at_tensors(struct trainer *trainer)
{
    for (size_t i = 0; i < TENSORS; i++) {
        const struct tensor_layout *layout = &layouts[i];
        trainer->tensors[i] =
            (ps_tensor){layout->name, (char *)trainer->weights + layout->offset, layout->count, PS_FLOAT32};
        trainer->gradients[i] = (ps_gradient){layout->name, (char *)&trainer->gradient + layout->offset,
                                              layout->count, PS_FLOAT32};
    }
}

/* A lower rate at the end settles the noise of the last steps. */
static double learning_rate(const struct trainer *trainer)
{
    uint64_t pass = trainer->cursor.next_batch / trainer->batches.per_pass;
    return pass > 0 && pass + 1 >= trainer->flags->num_passes ? LAST_PASS_LEARNING_RATE : LEARNING_RATE;
}

/* Creates the model if the server has none. Otherwise it only sets the rate, and Adam keeps its state. */
static ps_init_result declare_model(struct trainer *trainer)
{
    ps_optimizer adam = ps_adam(learning_rate(trainer));
    ps_parameter parameters[TENSORS];
    for (size_t i = 0; i < TENSORS; i++)
        parameters[i] = (ps_parameter){.name = layouts[i].name,
                                       .values = trainer->tensors[i].values,
                                       .count = layouts[i].count,
                                       .shape = layouts[i].shape,
                                       .rank = layouts[i].rank,
                                       .optimizer = &adam};
    ps_init_result result;
    check(trainer, ps_init(trainer->client, parameters, TENSORS, &result, &trainer->error));
    trainer->declared_rate = adam.lr;
    return result;
}

static void read_cursor(struct trainer *trainer)
{
    struct cursor *cursor = &trainer->cursor;
    *cursor = (struct cursor){.trainers = trainer->flags->num_gradient_servers};
    size_t bytes = 0;
    ps_status status = ps_read_blob(trainer->client, cursor, sizeof *cursor, &bytes, &trainer->error);
    if (status == PS_UNINITIALIZED) return;
    check(trainer, status);
    if (bytes != 0 && bytes != sizeof *cursor)
        errx(EXIT_FAILURE, "the server holds another program's run; start one with a new --data_dir");
    if (cursor->trainers != trainer->flags->num_gradient_servers)
        errx(EXIT_FAILURE, "the server holds a run with --num_gradient_servers %" PRIu64 ", not %u",
             cursor->trainers, trainer->flags->num_gradient_servers);
}

/* Takes the cursor and the weights from the server: at the start, and whenever the server has gone back. */
static void resume(struct trainer *trainer)
{
    read_cursor(trainer);
    trainer->lost_pushes = ps_lost_pushes(trainer->client);
    network_randomise(trainer->weights);
    ps_init_result model = declare_model(trainer);
    check(trainer, ps_pull(trainer->client, trainer->tensors, TENSORS, &trainer->error));
    progress_note(trainer->flags->trainer_id,
                  "%s the model at step %" PRIu64 ", with %" PRIu64 " of its own batches done",
                  model.created ? "created" : "joined", model.step, trainer->cursor.next_batch);
}

static void show_progress(struct trainer *trainer, double loss)
{
    trainer->recent_loss += loss;
    trainer->recent_batches++;
    if (trainer->cursor.next_batch % trainer->flags->log_period != 0) return;
    uint64_t batch = trainer->cursor.next_batch - 1, per_pass = trainer->batches.per_pass;
    progress_status(trainer->flags->trainer_id,
                    "pass %" PRIu64 "/%u, batch %" PRIu64 "/%" PRIu64 ", loss %.4f, server at step %" PRIu64,
                    batch / per_pass + 1, trainer->flags->num_passes, batch % per_pass + 1, per_pass,
                    trainer->recent_loss / trainer->recent_batches, ps_step(trainer->client));
    trainer->recent_loss = 0;
    trainer->recent_batches = 0;
}

static void train_batch(struct trainer *trainer, bool is_last)
{
    if (learning_rate(trainer) != trainer->declared_rate) declare_model(trainer);
    size_t count = batches_get(&trainer->batches, trainer->cursor.next_batch++, trainer->batch);
    double loss = network_loss_and_gradient(trainer->weights, trainer->batch, count, &trainer->gradient);

    ps_push_options push = PS_PUSH_OPTIONS_INIT;
    push.samples = count;
    push.blob = &trainer->cursor;
    push.blob_bytes = sizeof trainer->cursor;
    push.durable = is_last; /* Once this trainer has gone, nobody could redo its batches. */
    ps_status status = ps_push_pull(trainer->client, trainer->gradients, TENSORS, trainer->tensors, TENSORS,
                                    &push, &trainer->error);
    if (status != PS_ROLLED_BACK) check(trainer, status);

    if (status == PS_ROLLED_BACK || ps_lost_pushes(trainer->client) != trainer->lost_pushes)
        resume(trainer);
    else
        show_progress(trainer, loss);
}

void train(const struct flags *flags, const struct dataset *dataset, struct network *weights)
{
    struct trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer) err(EXIT_FAILURE, "the trainer's buffers");
    trainer->flags = flags;
    trainer->weights = weights;
    trainer->batches = batches_create(dataset, flags->trainer_id, flags->num_gradient_servers);
    point_at_tensors(trainer);
    connect_to_server(trainer);
    resume(trainer);

    uint64_t end = flags->num_passes * trainer->batches.per_pass;
    while (trainer->cursor.next_batch < end) train_batch(trainer, trainer->cursor.next_batch + 1 == end);

    ps_close(trainer->client);
    batches_free(&trainer->batches);
    free(trainer);
}
