"""A durable save of 1 GiB, and a cached load into memory that is already mapped."""

import os

import measuring
import torch

FLOATS = 2**30 // 4
State = dict[str, torch.Tensor]
settings = measuring.given_settings()


def sync(*paths: str) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def seconds_to_restore(state: State, load: measuring.Work) -> float:
    expected = state["t0"].clone()
    for tensor in state.values():
        tensor.zero_()
    seconds = measuring.seconds_of(load)
    measuring.check(all(torch.equal(tensor, expected) for tensor in state.values()))
    return seconds


def measure_safetensors(state: State) -> dict[str, float]:
    from safetensors.torch import load_file, save_file

    def save() -> None:
        save_file(state, "saved")
        sync("saved", ".")

    def load() -> None:
        for name, mapped in load_file("saved").items():
            state[name].copy_(mapped)

    saving = measuring.seconds_of(save)
    return {"save": saving, "stall": saving, "load": seconds_to_restore(state, load)}


def measure_distributed_checkpoint(state: State) -> dict[str, float]:
    from torch.distributed import checkpoint

    def options(path: str) -> dict[str, object]:
        threads = settings["writer_threads"]
        writer = checkpoint.FileSystemWriter(path, thread_count=threads)
        return {"storage_writer": writer, "no_dist": True}

    def save() -> None:
        checkpoint.save(state, **options("saved"))  # It syncs the files itself.
        sync("saved", ".")

    def load() -> None:
        checkpoint.load(state, checkpoint_id="saved", no_dist=True)

    def stall() -> float:
        """async_save blocks only while it copies the state."""
        saves = []
        seconds = measuring.seconds_of(
            lambda: saves.append(checkpoint.async_save(state, **options("background")))
        )
        saves[0].result()
        return seconds

    stall()  # The first one pays for imports, and for memory that later ones reuse.
    figures = {"stall": stall(), "save": measuring.seconds_of(save)}
    return {**figures, "load": seconds_to_restore(state, load)}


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
