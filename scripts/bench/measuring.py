"""What the peers' programs share. It mirrors cli/bench, so that both time the same work."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy

RATE = 2**-8
WARM_UP_SECONDS = 0.2
TIMED_SECONDS = 0.5
LEAST_STEPS = 5
Work = Callable[[], object]


def given_settings() -> Any:
    return json.loads(sys.argv[1])


def finish(figures: dict[str, float]) -> NoReturn:
    print(json.dumps(figures), flush=True)
    os._exit(0)  # An orderly shutdown of the peers takes seconds, or hangs.


def seconds_of(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_steps(
    step: Work, prepare: Work = lambda: None
) -> tuple[dict[str, float], int]:
    """Returns the figures, and the steps taken with the warm-up's. Only step is timed."""
    steps = 0
    for seconds in WARM_UP_SECONDS, TIMED_SECONDS:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < LEAST_STEPS or time.perf_counter() < end:
            prepare()
            times.append(seconds_of(step))
        steps += len(times)
    return {"p50": statistics.median(times), "mean": statistics.mean(times)}, steps


def resnet50_counts() -> list[int]:
    def convolution(inputs: int, outputs: int, side: int) -> list[int]:
        return [inputs * outputs * side * side, outputs, outputs]

    counts, channels = convolution(3, 64, 7), 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            counts += convolution(channels, width, 1) + convolution(width, width, 3)
            counts += convolution(width, 4 * width, 1)
            if block == 0:
                counts += convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*counts, 1000 * channels, 1000]


def message_counts(settings: dict[str, Any]) -> list[int]:
    """The floats in each message: a tensor's, unless the model is cut evenly instead."""
    models = {"tiny": [500, 750], "dense": [25_000_000], "resnet": resnet50_counts()}
    counts = models[settings["model"]]
    if messages := settings.get("messages"):
        total = sum(counts)
        return [total // messages + (i < total % messages) for i in range(messages)]
    return counts


def periodic(period: Any, count: int) -> Any:
    return numpy.tile(period.astype("float32"), count // len(period) + 1)[:count]


def gradient(count: int) -> Any:
    return periodic(numpy.arange(7) - 3.5, count)


def weights_after(steps: int, count: int) -> Any:
    """Exact in float32, since the rate is a power of two."""
    index = numpy.arange(7 * 11)
    return periodic(index % 11 - steps * RATE * gradient(len(index)), count)


def check(correct: bool) -> None:
    if not correct:
        print("the final weights are wrong", file=sys.stderr, flush=True)
        os._exit(1)
