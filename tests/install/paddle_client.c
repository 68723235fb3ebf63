/* Takes one step of SGD on the server at argv[1], through the installed Paddle header. */
#include <libpaddle_pserver_cclient.h>
#include <stdio.h>

static paddle_parameter describe(float values[2])
{
    static char name[] = "w";
    return (paddle_parameter){name, PADDLE_ELEMENT_TYPE_FLOAT32, (unsigned char *)values, 2 * sizeof *values};
}

int main(int argc, char **argv)
{
    if (argc != 2) return 2;
    float first[2] = {1, 2}, slopes[2] = {100, -200}, weights[2] = {0, 0};
    paddle_parameter gradient = describe(slopes), result = describe(weights);
    paddle_parameter *gradients[] = {&gradient}, *results[] = {&result};

    paddle_pserver_client client = paddle_new_pserver_client(argv[1], 1);
    int failed = !paddle_begin_init_params(client) || paddle_init_param(client, describe(first), NULL, 0) ||
                 paddle_finish_init_params(client) || paddle_send_grads(client, gradients, 1) ||
                 paddle_get_params(client, results, 1);
    paddle_pserver_client_release(client);
    if (failed) return 1;
    printf("%.4f %.4f\n", weights[0], weights[1]);
    return 0;
}
