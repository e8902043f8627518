"""Measurements on two ranks match those on one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from two_ranks import run_on_two_ranks

import bigbatch as bb


def run_measurements(*, use_ddp):
    torch.manual_seed(0)
    x = torch.randn(301, 4)
    y = x[:, :3].argmax(1)
    results, batch_sizes = {}, []
    for name, norm, data, group in [
        ("plain", nn.Identity(), (x, y), None),
        ("stream", nn.Identity(), list(zip(x.split(50), y.split(50), strict=True)), None),
        ("groups", nn.SyncBatchNorm(5), (x, y), 100),
        ("one group", nn.BatchNorm1d(5), (x, y), None),
    ]:
        model = nn.Sequential(nn.Linear(4, 5), norm, nn.Tanh(), nn.Linear(5, 3))
        model.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
        wrapped = nn.parallel.DistributedDataParallel(model) if name == "plain" and use_ddp else model
        objective = bb.Objective(wrapped, data, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), batchnorm_group=group)
        batch_sizes.clear()
        results[name] = [objective.loss()]
        results[name + " rows"] = sum(batch_sizes)
        results[name] += [
            *objective.hvp(objective.gradient()).tolist(),
            bb.sharpness(objective).value,
            bb.eigenvalues(objective).value,
            bb.trace(objective, max_passes=2).value,
            bb.noise_scale(objective, max_passes=1).value,
            *bb.line(objective, points=2).accuracy,
        ]
    return results


def test_two_ranks_shard_data_and_match_single_rank(tmp_path):
    def run_rank():
        with bb.distributed():
            sharded = run_measurements(use_ddp=True)
        return sharded, run_measurements(
            use_ddp=False
        ) if dist.get_rank() == 0 else None  # no collectives outside the block

    (first, expected), (second, _) = run_on_two_ranks(run_rank, tmp_path)
    for name in "plain", "stream", "groups", "one group":
        assert first[name] == second[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)
        assert first[f"{name} rows"] + second[f"{name} rows"] == expected[f"{name} rows"] == 301
    assert first["plain rows"] == 151
