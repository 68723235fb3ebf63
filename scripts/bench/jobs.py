"""The table's rows, and each peer's best settings for them, as found on two cores."""

from dataclasses import dataclass
from typing import Any

from contenders import Peer

# Otherwise every large message lands in fresh pages, and faults them in one by one.
REUSE_MEMORY = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1"
    ":glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1"
}
TCP = {"transport": "uv", "channel": "basic"}
SAME_HOST = {"transport": "shm", "channel": "cma"}


@dataclass
class Job:
    label: str
    workload: str  # of pserver bench
    peers: list[Peer]
    result: str | None = None  # of pserver bench, where it is not named as the workload
    figure: str = "p50"  # of the peers


def tuned(
    column: str,
    script: str,
    pinning: str | None = None,
    threads: int = 1,
    **settings: Any,
) -> Peer:
    environment = {**REUSE_MEMORY, "OMP_NUM_THREADS": str(threads)}
    return Peer(column, script, settings, environment, pinning)


def torch_rpc(model: str, **settings: Any) -> Peer:
    return tuned("torch", "torch_rpc", model=model, **settings)


def mxnet(model: str, **settings: Any) -> Peer:
    return tuned("MXNet", "mxnet_kvstore", model=model, **settings)


def storage(column: str, **settings: Any) -> Peer:
    return tuned(column, "torch_storage", **settings)


# TUNING
MXNET_TINY = mxnet("tiny")
MXNET_DENSE = mxnet("dense")
MXNET_RESNET = mxnet("resnet")
TINY_TCP = [torch_rpc("tiny", **TCP), MXNET_TINY]
TINY_TWO_CALLS = [
    torch_rpc("tiny", two_calls=True, **TCP),
    mxnet("tiny", two_calls=True),
]
TINY_SHM = [torch_rpc("tiny", **SAME_HOST), MXNET_TINY]
DENSE_TCP = [torch_rpc("dense", **TCP), MXNET_DENSE]
DENSE_SHM = [torch_rpc("dense", **SAME_HOST), MXNET_DENSE]
RESNET_TCP = [torch_rpc("resnet", **TCP), MXNET_RESNET]
RESNET_BF16 = [torch_rpc("resnet", wire_dtype="bfloat16", **TCP), MXNET_RESNET]
RESNET_SHM = [torch_rpc("resnet", **SAME_HOST), MXNET_RESNET]
ADAM = [tuned("torch", "torch_adam")]
STORAGE = [
    storage(
        "torch", library="torch.distributed.checkpoint", tensors=16, writer_threads=2
    ),
    storage("safetensors", library="safetensors", tensors=16),
]
# END
# fmt: off
JOBS = [
    Job("5 kB step, TCP", "tiny-tcp", TINY_TCP),
    Job("5 kB push then pull, TCP", "tiny-paddle-tcp", TINY_TWO_CALLS),
    Job("5 kB step, same host", "tiny-shm", TINY_SHM),
    Job("100 MB in one request, TCP", "dense-tcp", DENSE_TCP),
    Job("100 MB in one request, same host", "dense-shm", DENSE_SHM),
    Job("ResNet-50 step, TCP", "resnet-tcp", RESNET_TCP),
    Job("ResNet-50 step, TCP, bf16", "resnet-bf16-tcp", RESNET_BF16),
    Job("ResNet-50 step, same host", "resnet-shm", RESNET_SHM),
    Job("ResNet-50 step, ps_allocate", "resnet-allocated-shm", RESNET_SHM),
    Job("Adam on 100 MB, 1 thread", "adam", ADAM, "adam-1-thread", "threads=1"),
    Job("Adam on 100 MB, 2 threads", "adam", ADAM, "adam-2-threads", "threads=2"),
    Job("1 GiB checkpoint, durable", "checkpoint", STORAGE, "checkpoint", "save"),
    Job("1 GiB checkpoint, longest stall", "checkpoint", STORAGE, "checkpoint-longest-call", "stall"),
    Job("1 GiB restart, cached", "checkpoint", STORAGE, "restart", "load"),
    Job("1 GiB save by the server", "save", STORAGE, "save-by-server", "save"),
    Job("1 GiB save by a client", "save", STORAGE, "save-by-client", "save"),
]
# fmt: on

NOTES = """\
- torch is a parameter server on torch RPC for steps, its fused Adam, and
  `torch.distributed.checkpoint`, whose stall is the time that `async_save` blocks.
- MXNet is its `dist_async` KVStore (ps-lite) with SGD on the server, called from
  Python, over TCP and in float32 in every row.
- The peers may regroup the 5 kB and ResNet-50 tensors into the messages that suit
  them; pserver sends ResNet-50 as 161 requests.
- pserver's restart starts a process and verifies checksums; the peers only load into
  memory that is already mapped.
"""
