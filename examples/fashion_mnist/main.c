/* Trains a classifier of clothes through pserver, then tests it. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>

#include "progress.h"
#include "trainer.h"

/* Returns the accuracy. `predictions` may be NULL. */
static double evaluate(const struct network *weights, const struct dataset *dataset, FILE *predictions)
{
    size_t correct = 0;
    for (size_t i = 0; i < dataset->count; i++) {
        struct sample sample;
        dataset_get(dataset, i, &sample);
        unsigned predicted = network_predict(weights, &sample);
        correct += predicted == sample.label;
        if (predictions) fprintf(predictions, "%u\t%s\n", predicted, class_names[predicted]);
    }
    return (double)correct / (double)dataset->count;
}

int main(int argc, char **argv)
{
    struct flags flags = flags_parse(argc, argv);
    struct dataset training_set = dataset_load(flags.dataset_dir, "train");
    struct dataset test_set = dataset_load(flags.dataset_dir, "t10k");
    /* Opened first, so that a wrong path shows before the training and not after it. */
    FILE *predictions = flags.predict_file ? fopen(flags.predict_file, "w") : NULL;
    if (flags.predict_file && !predictions) err(EXIT_FAILURE, "cannot write %s", flags.predict_file);

    static struct network weights;
    train(&flags, &training_set, &weights);
    double accuracy = evaluate(&weights, &test_set, predictions);
    if (predictions && (ferror(predictions) || fclose(predictions) != 0))
        err(EXIT_FAILURE, "cannot write %s", flags.predict_file);
    progress_note(flags.trainer_id, "test accuracy %.2f%%", 100 * accuracy);

    dataset_free(&training_set);
    dataset_free(&test_set);
    return EXIT_SUCCESS;
}
