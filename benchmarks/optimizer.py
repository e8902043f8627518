"""One step of SpectralMuon against torch.optim.Muon, with each update's distance from the exact polar factor."""

import math
import multiprocessing
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

import bigbatch as bb
from benchmarks.page import format_markdown_table
from bigbatch.runtime import memory, precision
from bigbatch.runtime.device import synchronize

MIN_TIMED_SECONDS = {"cpu": 5, "cuda": 1}


def list_resnet50_shapes():
    shapes, input_count = [(64, 3 * 7 * 7), (1000, 2048)], 64
    for width, block_count in (64, 3), (128, 4), (256, 6), (512, 3):
        shapes.append((4 * width, input_count))  # the shortcut
        for _ in range(block_count):
            shapes += [(width, input_count), (width, 9 * width), (4 * width, width)]
            input_count = 4 * width
    return shapes


# The (outputs, inputs) of every weight matrix. A convolution has one row per output channel.
SHAPES = {"GPT-2": 12 * [(2304, 768), (768, 768), (3072, 768), (768, 3072)], "ResNet-50": list_resnet50_shapes()}


class Case(NamedTuple):
    model: str
    rank_count: int = 1
    peer_precision: str = "float32"
    """SpectralMuon computes in float32. torch's Muon computes in bfloat16 unless its casts are replaced."""
    is_quick: bool = False

    @property
    def shapes(self):
        divisor = 8 if self.is_quick else 1
        return [(rows // divisor, columns // divisor) for rows, columns in SHAPES[self.model]]


def list_cases(device, quick):
    settings = [(1, "float32")] + [(1, "bfloat16")] * (device.type == "cuda" or precision.has_bfloat16(device))
    settings += [(2, "float32")] * (device.type == "cpu")
    return {
        f"{model}, {peer_precision}, world size {rank_count}": Case(model, rank_count, peer_precision, quick)
        for rank_count, peer_precision in settings
        for model in SHAPES
    }


def make_gradient(shape, device):
    """Return a matrix whose i-th singular value is 1 / i, and its polar factor. A flat spectrum would be too easy."""
    generator, rank = torch.Generator().manual_seed(0), min(shape)
    left, right = (torch.linalg.qr(torch.randn(size, rank, generator=generator).to(device)).Q for size in shape)
    return left / torch.arange(1, rank + 1, device=device) @ right.T, left @ right.T


def compute_distance(update, polar_factor):
    """Return the Frobenius distance between the two after each is scaled to norm 1."""
    update, polar_factor = update.double(), polar_factor.double()
    return float((update / update.norm() - polar_factor / polar_factor.norm()).norm())


def time_optimizer(case, device, implementation, process_group=None):
    """Return the median seconds per step after the first, and the first update's mean distance."""
    memory.disable_malloc_trim()
    gradients = {shape: make_gradient(shape, device) for shape in Counter(case.shapes)}
    model = nn.ModuleList(nn.Linear(columns, rows, bias=False, device=device) for rows, columns in case.shapes)
    for weight in model.parameters():
        nn.init.zeros_(weight)
        weight.grad = gradients[tuple(weight.shape)][0].clone()
    if implementation == "bigbatch":
        optimizer = bb.SpectralMuon(model, process_group=process_group)
    else:
        optimizer = torch.optim.Muon(model.parameters())
    uses_float32 = implementation != "bigbatch" and case.peer_precision == "float32"

    def time_step():
        with patch.object(precision, "has_bfloat16", return_value=False):
            casts = precision.avoid_emulated_bfloat16(device) if uses_float32 else nullcontext()
        synchronize(device)
        start_time = time.perf_counter()
        with casts:
            optimizer.step()
        synchronize(device)
        return time.perf_counter() - start_time

    first_seconds = torch.tensor(time_step())
    distances = [compute_distance(-weight.data, gradients[tuple(weight.shape)][1]) for weight in model.parameters()]
    if process_group:
        dist.all_reduce(first_seconds, dist.ReduceOp.MAX)  # every rank must take the same number of steps
    step_count = 1 if case.is_quick else max(math.ceil(MIN_TIMED_SECONDS[device.type] / first_seconds), 1)
    step_count = max(step_count, 10 * (device.type != "cpu"))  # a GPU's first step is dominated by initialization
    seconds = statistics.median(time_step() for _ in range(step_count))
    return {"seconds": seconds, "distance": statistics.mean(distances)}


def time_rank(rank, case, directory, thread_count):
    """torch's Muon repeats the whole step on every rank."""
    torch.set_num_threads(thread_count)
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=case.rank_count)
    try:
        run = partial(time_optimizer, case, torch.device("cpu"), process_group=dist.group.WORLD)
        return {implementation: run(implementation) for implementation in ("bigbatch", "peer")}
    finally:
        dist.destroy_process_group()


def run_case(case, device):
    row = {"model": case.model, "ranks": case.rank_count, "peer_precision": case.peer_precision}
    if case.rank_count == 1:
        return row | {name: time_optimizer(case, device, name) for name in ("bigbatch", "peer")}
    thread_count = max(1, torch.get_num_threads() // case.rank_count)
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(case.rank_count, multiprocessing.get_context("spawn")) as pool,
    ):
        run_rank = partial(time_rank, case=case, directory=directory, thread_count=thread_count)
        return row | max(pool.map(run_rank, range(case.rank_count)), key=lambda times: times["bigbatch"]["seconds"])


def format_row(row):
    ours, peer = row["bigbatch"], row["peer"]
    return {
        "Shapes": row["model"],
        "Ranks": row["ranks"],
        "Precision, bigbatch / torch": f"float32 / {row['peer_precision']}",
        "SpectralMuon (ms)": f"{1000 * ours['seconds']:,.1f}",
        "torch.optim.Muon (ms)": f"{1000 * peer['seconds']:,.1f}",
        "Ratio": f"{peer['seconds'] / ours['seconds']:.2f}",
        "Distance, bigbatch / torch": f"{ours['distance']:.3f} / {peer['distance']:.3f}",
    }


def format_table(rows):
    return format_markdown_table([format_row(row) for row in rows])
