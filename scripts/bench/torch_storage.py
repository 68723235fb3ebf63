"""A durable save of 1 GiB, and a cached load into memory that is already mapped."""

import os
import shutil
import time
from statistics import median

import measuring
import torch

FLOATS = 2**30 // 4
TRIES = 3
FOLDER, FILE = "saved", "saved/model.safetensors"
State = dict[str, torch.Tensor]
settings = measuring.given_settings()


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def empty_folder() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    os.mkdir(FOLDER)


def seconds_to_save(save: measuring.Work) -> float:
    empty_folder()
    return measuring.seconds_of(save) + measuring.seconds_of(lambda: sync(FOLDER))


def seconds_to_load(state: State, load: measuring.Work) -> float:
    expected = state["t0"].clone()
    for tensor in state.values():
        tensor.zero_()
    seconds = measuring.seconds_of(load)
    measuring.check(all(torch.equal(tensor, expected) for tensor in state.values()))
    return seconds


def measure_safetensors(state: State) -> dict[str, float]:
    from safetensors.torch import load_file, save_file

    def save() -> None:
        save_file(state, FILE)
        sync(FILE)

    def load() -> None:
        for name, mapped in load_file(FILE).items():
            state[name].copy_(mapped)

    saving = median(seconds_to_save(save) for _ in range(TRIES))
    return {"save": saving, "stall": saving, "load": seconds_to_load(state, load)}


def measure_distributed_checkpoint(state: State) -> dict[str, float]:
    from torch.distributed import checkpoint

    def writer() -> object:
        threads = settings["writer_threads"]
        return checkpoint.FileSystemWriter(
            FOLDER, sync_files=True, thread_count=threads
        )

    def save() -> None:
        checkpoint.save(state, storage_writer=writer(), no_dist=True)

    def load() -> None:
        checkpoint.load(state, checkpoint_id=FOLDER, no_dist=True)

    def stall() -> float:
        """async_save blocks only while it copies the state."""
        empty_folder()
        start = time.perf_counter()
        saving = checkpoint.async_save(state, storage_writer=writer(), no_dist=True)
        seconds = time.perf_counter() - start
        saving.result()
        return seconds

    return {
        # The least, because malloc needs a few copies before it reuses their memory.
        "stall": min(stall() for _ in range(TRIES)),
        "save": median(seconds_to_save(save) for _ in range(TRIES)),
        "load": seconds_to_load(state, load),
    }


def main() -> None:
    values = torch.tensor(measuring.weights_after(0, FLOATS // settings["tensors"]))
    state = {f"t{i}": values.clone() for i in range(settings["tensors"])}
    measure = {
        "safetensors": measure_safetensors,
        "torch.distributed.checkpoint": measure_distributed_checkpoint,
    }[settings["library"]]
    measuring.finish(measure(state))


if __name__ == "__main__":
    main()
