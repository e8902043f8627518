"""Process group setup and the behaviour that CUDA needs from it, as far as a CPU can show it."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from two_ranks import run_on_two_ranks

import bigbatch as bb
from bigbatch.runtime import accumulation, distributed, precision
from bigbatch.runtime.interrupts import defer_signals


@pytest.mark.parametrize(
    ("gpu_uuids", "expected"),
    [(["a", "b"], "cpu:gloo,cuda:nccl"), (["a", "b", "a"], "gloo"), (["a", ""], "gloo"), (["", ""], "gloo")],
)
def test_nccl_is_chosen_only_if_each_rank_has_its_own_gpu(gpu_uuids, expected):
    store, world_size = dist.HashStore(), len(gpu_uuids)
    with ThreadPoolExecutor(world_size) as pool:
        backends = pool.map(
            lambda rank: distributed._choose_backend(store, rank, world_size, gpu_uuids[rank]), range(world_size)
        )
    assert list(backends) == [expected] * world_size


def test_rank_waits_longer_than_the_timeout_of_the_users_group(tmp_path):
    def gather_after_delay():
        with bb.distributed():
            dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=50))
            time.sleep(0.5 * distributed.get_rank())
            with bb.distributed():
                ranks = distributed.all_gather_object(distributed.get_rank())
            total = distributed.all_reduce_sum(torch.ones(())).item()
        return ranks, total, dist.is_initialized(), distributed.get_world_size()

    assert run_on_two_ranks(gather_after_delay, tmp_path) == [([0, 1], 2, True, 1)] * 2


def test_other_threads_see_the_world_size(tmp_path):
    """On CUDA, activation checkpointing reruns layers in autograd's own threads."""

    def get_world_size_in_thread():
        with bb.distributed(), ThreadPoolExecutor(1) as pool:
            return pool.submit(distributed.get_world_size).result()

    assert run_on_two_ranks(get_world_size_in_thread, tmp_path) == [2, 2]


def test_cpu_tensors_move_to_cuda_for_an_nccl_group(monkeypatch):
    devices, move_tensor = [], torch.Tensor.to

    def record_device(tensor, device, **options):
        devices.append(str(device))
        return move_tensor(tensor, "cpu", **options)

    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: devices.append("all_reduce"))
    monkeypatch.setattr(torch.Tensor, "to", record_device)
    with defer_signals() as get_pending_signal:
        assert get_pending_signal() == 0
    assert devices == ["cuda", "all_reduce", "cpu"]


def test_ddp_wrapper_uses_no_deprecated_option(tmp_path):
    def wrap_model():
        with warnings.catch_warnings(action="error"):
            return accumulation._wrap_in_ddp(torch.nn.BatchNorm1d(2), torch.device("cpu")).will_sync_module_buffers()

    assert run_on_two_ranks(wrap_model, tmp_path) == [False, False]


def test_torch_muon_stays_in_float32_without_native_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: False)
    weight = torch.zeros(8, 16)
    weight.grad = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    with precision.avoid_emulated_bfloat16(weight.device):
        torch.optim.Muon([weight], lr=1).step()
    assert not weight.equal(weight.bfloat16().float())
