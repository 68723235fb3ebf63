/* Takes one step of SGD on the server at argv[1], through the installed pserver.h. */
#include <pserver.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    if (argc != 2) return 2;
    const float first[2] = {1, 2}, slopes[2] = {4, -8};
    float weights[2] = {0, 0};
    ps_optimizer sgd = ps_sgd(0.25);
    ps_parameter parameter = {.name = "w", .values = first, .count = 2, .optimizer = &sgd};
    ps_gradient gradient = {.name = "w", .values = slopes, .count = 2};
    ps_tensor tensor = {.name = "w", .values = weights, .count = 2};

    ps_client *client;
    ps_error err;
    ps_status status = ps_connect(argv[1], NULL, &client, &err);
    if (status == PS_OK) status = ps_init(client, &parameter, 1, NULL, &err);
    if (status == PS_OK) status = ps_push_pull(client, &gradient, 1, &tensor, 1, NULL, &err);
    ps_close(client);
    if (status != PS_OK) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    printf("%.4f %.4f\n", weights[0], weights[1]);
    return 0;
}
