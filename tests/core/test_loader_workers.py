"""DataLoader workers under each start method."""

import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing
import sys

import torch
from torch.utils.data import DataLoader

import bigbatch as bb


class NoisyDataset:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.randn(4), index % 2


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    task = bb.Task(lambda: torch.nn.Linear(4, 2), DataLoader(NoisyDataset(), 16, num_workers=1))
    states = bb.states(task, bb.Recipe(batch_size=8, epochs=1), device="cpu")
    print(next(states).examples)  # the worker is still alive at exit
"""


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_program_exits_with_live_workers(tmp_path, start_method):
    (tmp_path / "program.py").write_text(PROGRAM)
    process = subprocess.run(
        [sys.executable, "program.py", start_method], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (process.returncode, process.stdout) == (0, "8\n")
