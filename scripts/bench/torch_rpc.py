"""A parameter server on torch RPC, and its trainer."""

import os
import time
from collections import deque
from typing import Any

import measuring
import torch
from torch.distributed import rpc

settings = measuring.given_settings()
counts = measuring.message_counts(settings)
wire_dtype = getattr(torch, settings.get("wire_dtype", "float32"))
server_weights: list[torch.Tensor] = []


def push(index: int, gradient: torch.Tensor) -> None:
    server_weights[index].add_(gradient, alpha=-measuring.RATE)


def pull(index: int) -> torch.Tensor:
    # In float32 this is no copy, so another trainer's push could tear the reply.
    return server_weights[index].to(wire_dtype)


def push_pull(index: int, gradient: torch.Tensor) -> torch.Tensor:
    push(index, gradient)
    return pull(index)


def connect(role: str) -> None:
    options = rpc.TensorPipeRpcBackendOptions(
        # A file, because the TCP store listens on every interface.
        init_method=f"file://{os.getcwd()}/rendezvous",
        num_worker_threads=1,
        _transports=[settings["transport"]],
        _channels=[settings["channel"]],
    )
    rank = ["trainer", "server"].index(role)
    rpc.init_rpc(role, rank=rank, world_size=2, rpc_backend_options=options)


def serve() -> None:
    server_weights.extend(torch.tensor(measuring.weights_after(0, n)) for n in counts)
    connect("server")
    time.sleep(3600)


def train() -> None:
    gradients = [torch.tensor(measuring.gradient(count)) for count in counts]
    # The replies are the weights: the peer is spared a copy into the model's own tensors.
    weights: list[Any] = [None] * len(counts)
    connect("trainer")
    server = rpc.get_worker_info("server")
    in_flight = settings.get("in_flight", len(counts))

    def step_in_two_calls() -> None:
        for index, gradient in enumerate(gradients):
            rpc.rpc_sync(server, push, (index, gradient))
            weights[index] = rpc.rpc_sync(server, pull, (index,))

    def step() -> None:
        calls: deque[tuple[int, Any]] = deque()
        for index, gradient in enumerate(gradients):
            weights[index] = None  # Frees memory for the reply.
            arguments = index, gradient.to(wire_dtype)
            calls.append((index, rpc.rpc_async(server, push_pull, arguments)))
            while calls and (len(calls) == in_flight or index == len(counts) - 1):
                oldest, call = calls.popleft()
                weights[oldest] = call.wait()

    two_calls = settings.get("two_calls")
    figures, steps = measuring.time_steps(step_in_two_calls if two_calls else step)
    for pulled, count in zip(weights, counts):
        expected = torch.from_numpy(measuring.weights_after(steps, count))
        measuring.check(torch.equal(pulled, expected.to(wire_dtype)))
    measuring.finish(figures)


if __name__ == "__main__":
    {"server": serve, "trainer": train}[settings["role"]]()
