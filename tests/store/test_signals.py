"""Signal handling in real processes, which are forked to avoid importing torch again."""

import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from factories import build_convnet, make_image_splits, make_recipe

import bigbatch as bb
from bigbatch.cli import main
from bigbatch.store import RunDirectory
from bigbatch.training import controller

pytestmark = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs a safe fork")

TASK = '{ model = "factories:build_convnet", data = "factories:make_image_splits" }'
RECIPE = make_recipe(batch_size=8, epochs=6, optimizer={"name": "adam", "lr": 0.01}, methods=["flip", "average"]).toml()
COMMANDS = {
    "train": ["train", "run.toml"],
    "study": ["study", "study.toml"],
    "advise": ["advise", "run.toml", "--batch-size", "64", "--budget", "2", "--seeds", "2"],
}

DATALOADER_SOURCE = """
import pathlib, time, torch, factories

class NoisyDataset(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and list(pathlib.Path("store").glob("runs/*/initial.safetensors")):
            pathlib.Path("worker-is-slow").touch()
            time.sleep(0.001)
        return self.tensors[0][index] + torch.rand(()), self.tensors[1][index]

def load_data():
    dataset = NoisyDataset(*factories.make_image_data(100))
    return torch.utils.data.DataLoader(dataset, num_workers=1), factories.make_image_data(9)
"""


class CommandProcess:
    def __init__(self, name, out, core_count=1):
        self.stdout = Path(f"{out}.{time.monotonic_ns()}.out")
        self.stderr = self.stdout.with_suffix(".err")
        arguments = [*COMMANDS[name], "--out", out, "--json"]
        self.process = multiprocessing.get_context("fork").Process(target=self._run_main, args=(arguments, core_count))
        self.process.start()

    def _run_main(self, arguments, core_count):
        sys.stdout, sys.stderr, sys.argv = self.stdout.open("w"), self.stderr.open("w"), ["bigbatch", *arguments]
        torch.set_num_threads(core_count)
        main()

    def wait_for_exit(self):
        self.process.join(120)
        return self.process.exitcode

    def wait_for_file(self, directory, pattern):
        while not list(Path(directory).glob(pattern)):
            assert self.process.is_alive(), self.stderr.read_text()
            time.sleep(0.002)
        return self


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(controller, "CHECKPOINT_SECONDS", 0.05)
    monkeypatch.setattr(controller, "_MAX_CHECKPOINT_OVERHEAD", 0.5)
    Path("run.toml").write_text(f"task = {TASK}\n{RECIPE}")
    arms = "[arms]\nsmall = {}\nlarge = { batch_size = 32 }\n"
    Path("study.toml").write_text(f"seeds = 2\ntasks.toy = {TASK}\n{RECIPE}{arms}")
    bb.train(
        bb.Task(build_convnet, *make_image_splits()), make_recipe(examples=2)
    )  # so that torch's lazy imports happen only once


def read_final_weights(store):
    return {
        path.parent.name: RunDirectory(path.parent).load_tensors("weights")
        for path in Path(store).glob("runs/*/result.json")
    }


def assert_same_runs(store, expected_store):
    assert read_final_weights(expected_store)
    torch.testing.assert_close(read_final_weights(store), read_final_weights(expected_store), rtol=0, atol=0)


@pytest.mark.parametrize("name", COMMANDS)
def test_randomly_killed_command_matches_uninterrupted_command(name):
    """Set KILLS=70 for a longer test."""
    start_time, core_count = time.monotonic(), 1 if name == "train" else 2
    assert CommandProcess(name, "uninterrupted", core_count).wait_for_exit() == 0
    seconds, rng = time.monotonic() - start_time, random.Random(0)
    remaining_kills = int(os.environ.get("KILLS", 3))
    while remaining_kills:
        store = f"store-{remaining_kills}"
        for _ in range(min(remaining_kills, 5)):
            command = CommandProcess(name, store, core_count)
            time.sleep(rng.uniform(0, seconds / 3))
            command.process.kill()
            if command.wait_for_exit() != -signal.SIGKILL:
                break
            remaining_kills -= 1
        assert (last := CommandProcess(name, store, core_count)).wait_for_exit() == 0, last.stderr.read_text()
        assert_same_runs(store, "uninterrupted")


@pytest.mark.parametrize(
    ("name", "signal_number"), [("train", signal.SIGINT), ("train", signal.SIGTERM), ("study", signal.SIGTERM)]
)
def test_signal_saves_checkpoint_and_prints_resume_hint(monkeypatch, name, signal_number):
    monkeypatch.setattr(controller, "CHECKPOINT_SECONDS", 1e9)
    core_count = 1 if name == "train" else 2
    command = CommandProcess(name, "store", core_count).wait_for_file("store", "runs/*/initial.safetensors")
    workers = psutil.Process(command.process.pid).children()
    os.kill(command.process.pid, signal_number)
    assert command.wait_for_exit() == 128 + signal_number
    assert "Run the same command again" in command.stderr.read_text()
    assert "Traceback" not in command.stderr.read_text()
    assert not any(worker.is_running() for worker in workers)
    assert (resumed := CommandProcess(name, "store", core_count)).wait_for_exit() == 0
    assert "Continuing from step" in resumed.stderr.read_text()


def test_signal_to_dataloader_workers_still_saves_checkpoint(monkeypatch):
    monkeypatch.setattr(controller, "CHECKPOINT_SECONDS", 1e9)
    Path("loader_data.py").write_text(DATALOADER_SOURCE)
    Path("run.toml").write_text(
        f'task = {{ model = "factories:build_convnet", data = "loader_data:load_data" }}\n{RECIPE}'
    )
    command = CommandProcess("train", "store").wait_for_file(".", "worker-is-slow")
    for process in [*psutil.Process(command.process.pid).children(), command.process]:
        process.terminate()
    assert command.wait_for_exit() == 128 + signal.SIGTERM
    assert list(Path("store").glob("runs/*/checkpoint.safetensors"))


def test_two_processes_sharing_a_store_train_a_run_once():
    first = CommandProcess("train", "store").wait_for_file("store", "runs/*/run.json")
    second = CommandProcess("train", "store")
    assert (first.wait_for_exit(), second.wait_for_exit()) == (0, 0)
    assert json.loads(first.stdout.read_text()) == json.loads(second.stdout.read_text())  # including the elapsed time
