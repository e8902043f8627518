"""The overhead of augmentation, mixing and the noise monitor in a training step.

Each is timed directly, relative to the rest of the same steps. The difference between two timings of complete steps
would be smaller than their noise.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import bigbatch as bb
from bigbatch.runtime.device import synchronize
from bigbatch.zoo import network

SHAPES = {"cnn10": (3, 32, 32), "f1": (784,)}
MICRO_BATCH_COUNT, STEPS_PER_ROUND = 4, 4  # the monitor measures one step per round


class Timer:
    """Accumulates the time spent in the functions that it wraps."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds = device, 0.0

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **options: Any) -> Any:
            synchronize(self.device)
            start = time.perf_counter()
            result = function(*arguments, **options)
            synchronize(self.device)
            self.seconds += time.perf_counter() - start
            return result

        return call_timed


def measure_overhead(
    device: torch.device, name: str, batch_size: int, rounds: int, *, transforms=(), monitored=False
) -> float:
    """Return the median over rounds of added time / remaining step time."""
    torch.manual_seed(0)
    model = network(name, SHAPES[name], 10).to(device, memory_format=torch.channels_last)
    optimizer = bb.build_optimizer(bb.Recipe(batch_size=batch_size, epochs=1), model)
    data = torch.rand(batch_size, *SHAPES[name], device=device), torch.randint(10, (batch_size,), device=device)
    overhead_timer, step_timer = Timer(device), Timer(device)
    micro_batch_count = MICRO_BATCH_COUNT if monitored else 1

    class Monitor(bb.NoiseMonitor):
        observe = overhead_timer(bb.NoiseMonitor.observe)
        _record_norm = overhead_timer(bb.NoiseMonitor._record_norm)

    monitor = Monitor(model) if monitored else None

    @step_timer
    def run_step() -> None:
        batch = data
        for transform in transforms:
            batch = overhead_timer(transform)(batch)
        optimizer.zero_grad()
        for position, (x, y) in enumerate(zip(*(tensor.chunk(micro_batch_count) for tensor in batch), strict=True), 1):
            (nn.functional.cross_entropy(model(x), y) / micro_batch_count).backward()
            if monitor:
                monitor.observe(len(x), last=position == micro_batch_count)
        optimizer.step()

    run_step()
    overheads = []
    for _ in range(rounds):
        overhead_timer.seconds = step_timer.seconds = 0.0
        for _ in range(STEPS_PER_ROUND if monitored else 1):
            run_step()
        overheads.append(overhead_timer.seconds / (step_timer.seconds - overhead_timer.seconds))
    return statistics.median(overheads)


def list_cases(device: torch.device, quick: bool) -> dict[str, tuple]:
    crop_and_flip = [bb.Crop(), bb.Flip()]
    rotation_and_mixing = [bb.RotateShift(), *crop_and_flip, bb.BetweenClass(10, plus=True)]
    cases = [
        ("crop, flip and BC", "cnn10", 128, {"transforms": [*crop_and_flip, bb.BetweenClass(10)]}),
        ("rotation, crop, flip and BC+", "cnn10", 128, {"transforms": rotation_and_mixing}),
        ("crop, flip and CutMix", "cnn10", 128, {"transforms": [*crop_and_flip, bb.CutMix(10)]}),
        ("noise monitor, 4 micro-batches", "cnn10", 128, {"monitored": True}),
        ("noise monitor, 4 micro-batches", "f1", 1024, {"monitored": True}),
    ]
    return {
        f"{component}, {name}": (component, name, 8 if quick else batch_size, 1 if quick else 3, options)
        for component, name, batch_size, options in cases
    }


def run_case(case: tuple, device: torch.device) -> dict:
    component, name, batch_size, rounds, options = case
    overhead = measure_overhead(device, name, batch_size, rounds, **options)
    return {"component": component, "network": name, "batch_size": batch_size, "overhead": overhead}


def format_table(rows: list[dict]) -> str:
    line = "| {component} | {network} | {batch_size} | {overhead:.2%} |"
    header = "| Component | Network | Batch | Added to a step |\n|---|---|---|---|"
    return "\n".join([header, *(line.format(**row) for row in rows)])
