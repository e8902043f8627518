"""Multi-process training over gloo matches single-process training. This file is also the torchrun script."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from factories import assert_same_weights, build_batchnorm_mlp, build_mlp, make_recipe, make_vector_data
from torch import nn

import bigbatch as bb
from bigbatch.training import Job, JobScheduler

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent), "CUDA_VISIBLE_DEVICES": ""}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def build_mlp_with_unused_parameter():
    model = build_mlp()
    model[0].unused = nn.Parameter(torch.ones(2))
    return model


def make_float64_task(model, count=67, **options):
    data = make_vector_data(count, dtype=torch.float64), make_vector_data(9, seed=1, dtype=torch.float64)
    return bb.Task(lambda: model().double(), *data, **options)


ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1}
CASES = {
    "uneven": (make_float64_task(build_mlp), make_recipe(batch_size=15), None),
    "fewer examples than ranks": (make_float64_task(build_mlp, count=33), make_recipe(), None),
    "class weights": (
        make_float64_task(build_mlp, criterion=nn.CrossEntropyLoss(torch.tensor([5, 1, 0.2]))),
        make_recipe(),
        5,
    ),
    "sum": (
        make_float64_task(build_mlp, criterion=nn.CrossEntropyLoss(reduction="sum")),
        make_recipe(optimizer={"lr": 0.01}),
        None,
    ),
    "unused": (make_float64_task(build_mlp_with_unused_parameter), make_recipe(optimizer=ADAMW), 4),
    "single group": (make_float64_task(build_batchnorm_mlp), make_recipe(batch_size=13), None),
    "uneven groups": (make_float64_task(build_batchnorm_mlp), make_recipe(batchnorm_group=7), 8),
    "whole groups per rank": (make_float64_task(build_batchnorm_mlp, count=66), make_recipe(batchnorm_group=4), None),
    "methods": (
        make_float64_task(build_batchnorm_mlp),
        make_recipe(methods=["bc", "sam", "clip", "average"], optimizer=ADAMW),
        None,
    ),
    "loss function": (
        make_float64_task(build_batchnorm_mlp, loss=lambda model, batch: model(batch[0]).square().mean()),
        make_recipe(),
        None,
    ),
    "adversarial": (make_float64_task(build_mlp), make_recipe(methods=["adversarial"]), None),
}


def train_case(name, out=None):
    case_task, run_recipe, micro_batch_size = CASES[name]
    return bb.train(
        case_task, run_recipe, speed=bb.Speed(chunk=micro_batch_size if out else None), out=out, device="cpu"
    )


def find_free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return str(server.getsockname()[1])


def test_three_ranks_match_single_process(tmp_path):
    command = [*TORCHRUN, "--master-port", find_free_port(), "--nproc-per-node=3", __file__, tmp_path]
    process = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert len(list(tmp_path.glob("runs/*/result.json"))) == len(CASES) + 4
    for name, directory in json.loads(process.stdout).items():
        single_process_run, distributed_run = train_case(name), bb.Run.open(directory, CASES[name][0], device="cpu")
        assert_same_weights(distributed_run.model, single_process_run.model, rtol=1e-8, atol=1e-10)
        assert distributed_run.metrics == pytest.approx(single_process_run.metrics, rel=1e-8), name
        assert distributed_run.storage.read_header().ranks == 3


SLOW_TASK_SOURCE = """
import time, factories
from torch.nn import functional as F

def load():
    return factories.make_vector_data(), factories.make_vector_data(40, 1)

def loss(model, batch):
    time.sleep(0.02 * model.training)
    return F.cross_entropy(model(batch[0]), batch[1])
"""


def test_two_nodes_resume_after_node_failure(cli, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TASK_SOURCE)
    task = '[task]\nmodel = "factories:build_batchnorm_mlp"\ndata = "slow:load"\nloss = "slow:loss"\n'
    (tmp_path / "run.toml").write_text(task + make_recipe(epochs=45).toml())

    def start_nodes():
        common = [*TORCHRUN, "--master-port", find_free_port(), "--nnodes=2", "--nproc-per-node=1"]
        options = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = ["-m", "bigbatch", "train", "run.toml", "--json"]
        return [subprocess.Popen([*common, f"--node-rank={rank}", *command], **options) for rank in range(2)]

    first_node, second_node = start_nodes()
    while not list(tmp_path.glob("bigbatch-out/runs/*/checkpoint.safetensors")):
        assert first_node.poll() is None, first_node.communicate()
        time.sleep(0.02)
    for process in [*psutil.Process(second_node.pid).children(recursive=True), second_node]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    for node in (first_node, second_node):
        node.communicate(timeout=120)
    assert first_node.returncode != 0

    (stdout, stderr), (second_stdout, _) = (node.communicate(timeout=120) for node in start_nodes())
    assert "Continuing from step" in stderr
    assert second_stdout == ""
    single_process_run = bb.train(
        bb.Task(build_batchnorm_mlp, make_vector_data(), make_vector_data(40, 1)), make_recipe(epochs=45), device="cpu"
    )
    assert json.loads(stdout)["metrics"] == pytest.approx(single_process_run.metrics, rel=1e-4)


if __name__ == "__main__":
    with bb.distributed():
        directories = {name: str(train_case(name, sys.argv[1]).directory) for name in CASES}
        task = make_float64_task(build_mlp)
        for out in (sys.argv[1], None):
            runs = JobScheduler(out=out, fresh=True).train_jobs([Job(task, make_recipe(), seed) for seed in range(4)])
            assert [run.result.seed for run in runs] == [0, 1, 2, 3]
    if os.environ["RANK"] == "0":
        print(json.dumps(directories))
