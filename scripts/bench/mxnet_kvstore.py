"""MXNet's distributed KVStore, which is ps-lite: its scheduler, server or worker."""

import os
from typing import Any

import measuring
import numpy


def join(settings: dict[str, Any]) -> Any:
    """Returns only to the worker: the other roles run inside the import."""
    role = settings["role"]
    os.environ.update(
        DMLC_ROLE=role,
        DMLC_NUM_SERVER="1",
        DMLC_NUM_WORKER="1",
        DMLC_NODE_HOST="127.0.0.1",
        DMLC_PS_ROOT_URI="127.0.0.1",
        DMLC_PS_ROOT_PORT=str(settings["ports"]["scheduler"]),
        PORT=str(settings["ports"][role]),
    )
    if role == "server" and settings.get("inline_server"):
        os.environ["MXNET_ENGINE_TYPE"] = "NaiveEngine"
    import mxnet

    return mxnet


def main() -> None:
    settings = measuring.given_settings()
    mxnet = join(settings)
    counts = measuring.message_counts(settings)
    keys = list(range(len(counts)))
    gradients = [mxnet.nd.array(measuring.gradient(count)) for count in counts]
    # The store pulls into the array that it pushed, so any other would cost a copy.
    buffers = [mxnet.nd.array(measuring.weights_after(0, count)) for count in counts]
    store = mxnet.kv.create("dist_async")
    store.set_optimizer(mxnet.optimizer.SGD(learning_rate=measuring.RATE))
    store.init(keys, buffers)

    def write_gradients() -> None:
        for gradient, buffer in zip(gradients, buffers):
            gradient.copyto(buffer)
        mxnet.nd.waitall()

    def step() -> None:
        if settings.get("two_calls"):
            store.push(keys, buffers)
            store.pull(keys, out=buffers)
        else:
            store.pushpull(keys, buffers)
        mxnet.nd.waitall()

    figures, steps = measuring.time_steps(step, prepare=write_gradients)
    for pulled, count in zip(buffers, counts):
        expected = measuring.weights_after(steps, count)
        measuring.check(numpy.array_equal(pulled.asnumpy(), expected))
    measuring.finish(figures)


if __name__ == "__main__":
    main()
