import copy
import json
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import bigbatch as bb


def run_monitor(noise_scale, *, update_count=50, micro_batch_sizes=(8, 8, 8, 8), scaler=None, every=1):
    """Each example's gradient is its input, which has unit variance and a known mean."""
    model = nn.Linear(20, 1, bias=False)
    monitor, optimizer = bb.NoiseMonitor(model, scaler=scaler, every=every), torch.optim.SGD(model.parameters(), 0)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(update_count):
        optimizer.zero_grad()
        for index, size in enumerate(micro_batch_sizes, 1):
            scaler.scale(model(torch.randn(size, 20) + noise_scale**-0.5).mean() / len(micro_batch_sizes)).backward()
            monitor.observe(size, last=index == len(micro_batch_sizes))
        scaler.step(optimizer)
        scaler.update()
    return monitor


def test_estimate_is_accurate_and_interval_covers_true_value():
    monitors = [run_monitor(40, update_count=20) for _ in range(40)]
    assert torch.tensor([monitor.value for monitor in monitors]).median() == pytest.approx(40, rel=0.12)
    assert sum(monitor.interval[0] < 40 < monitor.interval[1] for monitor in monitors) >= 35
    assert torch.tensor([monitor.interval[1] for monitor in monitors]).median() < 80


def test_estimate_is_invariant_to_loss_scale():
    expected = run_monitor(40, every=2).value
    torch.manual_seed(0)
    scaled = run_monitor(40, every=2, scaler=torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=2))
    assert scaled.value == pytest.approx(expected, rel=1e-5)


def test_overflowed_update_is_skipped():
    model = nn.Linear(1, 1, bias=False)
    monitor = bb.NoiseMonitor(model, every=1)
    for gradients in ((1.0, 3.0), (1.0, math.inf)):
        model.zero_grad()
        for index, gradient in enumerate(gradients):
            model(torch.tensor([gradient])).backward()
            monitor.observe(6, last=index == 1)
    assert monitor.value == pytest.approx(6 * 2 / 3)


def test_unresolved_noise_scale_is_not_reported_as_zero(capsys):
    low, high = run_monitor(1e9).interval
    assert (low > 200, high) == (True, math.inf)
    assert math.isnan(run_monitor(40, micro_batch_sizes=(8, 3), update_count=3).value)
    assert math.isnan(run_monitor(40, micro_batch_sizes=(8,), update_count=3).value)
    assert capsys.readouterr().err.count("requires accumulation") == 1


def test_monitor_does_not_affect_gradients_or_pickling(network, images):
    reference, monitor = copy.deepcopy(network), bb.NoiseMonitor(network)
    pickle.dumps(network)
    with pytest.raises(bb.BigbatchError, match="backward"):
        monitor.observe(12)
    for last in (False, True):
        for model in (reference, network):
            model(images[0]).square().mean().backward()
        monitor.observe(12, last=last)
    monitor.close()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(network.parameters(), reference.parameters(), strict=True))


WORKER_SCRIPT = """
import json, sys, torch, torch.distributed as dist, bigbatch as bb

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(20, 1, bias=False))
x, monitor = torch.randn(10, 2, 8, 20) + 0.2, bb.NoiseMonitor(model, every=1)
for micro_batches in x:
    model.zero_grad()
    model(micro_batches[rank]).mean().backward()
    monitor.observe(8)

sampler, batches = bb.ScheduledSampler(22, bb.BatchSchedule({0: 4, 4: 17}, rule="constant"), shuffle=False), []
for indices in sampler:
    sampler.step()
    batches.append([indices, sampler.weight, sampler.batch_size])
sampler = bb.ScheduledSampler(3, bb.BatchSchedule({0: 3}, rule="constant"), shuffle=False)
sampler.step()
print(json.dumps({"noise": monitor.value, "batches": batches, "weight": sampler.weight}))
dist.destroy_process_group()
"""


def test_monitor_and_sampler_on_two_ranks(tmp_path):
    command = [sys.executable, "-c", WORKER_SCRIPT]
    processes = [subprocess.Popen([*command, rank, tmp_path / "store"], stdout=subprocess.PIPE) for rank in "01"]
    try:
        rank0, rank1 = (json.loads(process.communicate(timeout=120)[0].splitlines()[-1]) for process in processes)
    finally:
        for process in processes:
            process.kill()
    nn.Linear(20, 1, bias=False)  # advance the RNG to the state that the ranks sampled from
    a, b = (torch.randn(10, 2, 8, 20) + 0.2).mean(2).unbind(1)
    expected = 8 * (a - b).square().sum() / 2 / (a * b).sum()
    assert rank0["noise"] == rank1["noise"] == pytest.approx(expected.item(), rel=1e-4)
    # The final example cannot be split across two ranks, so it is merged into the previous batch.
    assert rank0["batches"] == [[[0, 1], 1, 4], [list(range(4, 13)), 1, 18]]
    assert rank1["batches"] == [[[2, 3], 1, 4], [list(range(13, 22)), 1, 18]]
    assert (rank0["weight"], rank1["weight"]) == (4 / 3, 2 / 3)
