"""The table's rows, and each peer's best settings for them, as found on two cores."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from contenders import Peer

# By default every large message lands in fresh pages, which costs 2x to 6x. Without the
# small caches, freed blocks merge, and the heap stops growing after the first step.
MALLOC_SETTINGS = "mmap_max=0 trim_threshold=17179869184 arena_max=1 hugetlb=1 tcache_count=0 mxfast=0"
TUNABLES = ":".join(f"glibc.malloc.{each}" for each in MALLOC_SETTINGS.split())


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
    environment = {"GLIBC_TUNABLES": TUNABLES, "OMP_NUM_THREADS": str(threads)}
    return Peer(column, script, settings, environment, pinning)


torch_rpc = partial(tuned, "torch", "torch_rpc")
torch_tcp = partial(torch_rpc, transport="uv", channel="basic")
torch_same_host = partial(torch_rpc, transport="shm", channel="cma", pinning="apart")
mxnet = partial(tuned, "MXNet", "mxnet_kvstore")
storage = partial(tuned, script="torch_storage", threads=2)

# Hand-offs between threads dominate: one message, pinning and MXNet's inline engine help.
torch_tiny = partial(torch_tcp, model="tiny", messages=1, pinning="apart")
mxnet_tiny = partial(
    mxnet, model="tiny", messages=1, pinning="together", inline_server=True
)
MXNET_TINY = mxnet_tiny()
TINY_TCP = [torch_tiny(), MXNET_TINY]
TINY_TWO_CALLS = [torch_tiny(two_calls=True), mxnet_tiny(two_calls=True)]
# For so few bytes the ring buffer (basic) beats a system call (cma).
TINY_SHM = [torch_tiny(transport="shm"), MXNET_TINY]

MXNET_DENSE = mxnet(model="dense", threads=2)
# mpt_uv spreads one large tensor over several connections, and so over both cores.
DENSE_TCP = [torch_tcp(model="dense", channel="mpt_uv"), MXNET_DENSE]
DENSE_SHM = [torch_same_host(model="dense"), MXNET_DENSE]

# A few messages of 4 to 6 MB in flight beat 161 calls by 1.4x or more.
MXNET_RESNET = mxnet(model="resnet", messages=24)
resnet_tcp = partial(torch_tcp, model="resnet", messages=24, pinning="apart")
RESNET_TCP = [resnet_tcp(in_flight=3), MXNET_RESNET]
RESNET_BF16 = [resnet_tcp(in_flight=2, wire_dtype="bfloat16"), MXNET_RESNET]
RESNET_SHM = [torch_same_host(model="resnet", messages=16, in_flight=2), MXNET_RESNET]

ADAM = [tuned("torch", "torch_adam")]
# Few large tensors suit both, and each writer thread syncs a file of its own.
STORAGE = [
    storage(
        "torch", library="torch.distributed.checkpoint", tensors=64, writer_threads=4
    ),
    storage("safetensors", library="safetensors", tensors=16),
]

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
- The torch server checks no values and can tear a reply; its trainer keeps each reply
  as the weights, without a copy.
- MXNet is its `dist_async` KVStore (ps-lite) with SGD on the server, called from
  Python, over TCP and in float32 in every row.
- The peers may regroup the 5 kB and ResNet-50 tensors into the messages that suit
  them; pserver sends ResNet-50 as 161 requests.
- The peers save 16 or 64 tensors; pserver's are of 1 MiB each.
- pserver's restart starts a process and verifies checksums; the peers only load into
  memory that is already mapped.
"""
