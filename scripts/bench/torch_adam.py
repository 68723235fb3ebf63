"""torch's fused Adam on 25M floats."""

import measuring
import torch

COUNT = 25_000_000


def main() -> None:
    weights = torch.tensor(measuring.weights_after(0, COUNT))
    weights.grad = torch.tensor(measuring.gradient(COUNT))
    optimizer = torch.optim.Adam([weights], lr=0.001, fused=True)
    figures = {}
    for threads in 1, 2:
        torch.set_num_threads(threads)
        figures[f"threads={threads}"] = measuring.time_steps(optimizer.step)[0]["p50"]
    measuring.finish(figures)


if __name__ == "__main__":
    main()
