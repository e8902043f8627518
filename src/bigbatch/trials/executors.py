"""Where a command's trials run: on this machine, one for each GPU, or on a Slurm cluster."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from bigbatch.core.errors import BigbatchError

_SUPERVISOR, _SLURM_CLIENT = (str(Path(__file__).with_name(name)) for name in ("supervisor.py", "slurm_client.py"))
_MAX_SLURM_JOBS = 32
_SLURM_MARGIN_MINUTES = 5


class Executor:
    """Runs each job under `supervisor.py`, which describes its keys. `run_job` is called from `slot_count` threads."""

    slot_count = 1

    def __init__(self) -> None:
        self._supervisors: set[subprocess.Popen[bytes]] = set()
        self._is_cancelled = False

    def run_job(self, job: Mapping[str, Any], directory: Path) -> None:
        command = [*_write_job(job, directory / "job.json"), "--watch-stdin"]
        supervisor = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        self._supervisors.add(supervisor)
        if self._is_cancelled:
            self.cancel_jobs()
        supervisor.wait()
        self._supervisors.remove(supervisor)
        supervisor.communicate()

    def cancel_jobs(self) -> None:
        self._is_cancelled = True
        for supervisor in list(self._supervisors):
            supervisor.terminate()


class LocalExecutor(Executor):
    """Gives each job `gpus_per_trial` of the visible GPUs. With too few for two jobs, it runs one at a time."""

    def __init__(self, gpus_per_trial: int = 1) -> None:
        super().__init__()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = list(map(str, range(torch.cuda.device_count()))) if visible is None else visible.split(",")
        self.slot_count = max(1, len(gpus) // gpus_per_trial)
        self._free_slots: SimpleQueue[dict[str, str]] = SimpleQueue()
        for index in range(self.slot_count):
            devices = ",".join(gpus[index * gpus_per_trial :][:gpus_per_trial])
            self._free_slots.put({"CUDA_VISIBLE_DEVICES": devices} if self.slot_count > 1 else {})

    def run_job(self, job: Mapping[str, Any], directory: Path) -> None:
        slot = self._free_slots.get()
        try:
            super().run_job({**job, "environment": job["environment"] | slot}, directory)
        finally:
            self._free_slots.put(slot)


class SlurmExecutor(Executor):
    """`options` are sbatch's, such as `partition` and `gpus-per-node`. The nodes must share the file system."""

    slot_count = _MAX_SLURM_JOBS

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__()
        if not find_spec("submitit"):
            raise BigbatchError("--executor slurm needs submitit. Install bigbatch with its `slurm` extra.")
        if not shutil.which("sbatch"):
            raise BigbatchError("--executor slurm needs sbatch, which is not on PATH. Run it on a login node.")
        self._options = {name.replace("-", "_"): value for name, value in options.items()}

    def run_job(self, job: Mapping[str, Any], directory: Path) -> None:
        minutes = job["timeout"] and math.ceil(job["timeout"] / 60) + _SLURM_MARGIN_MINUTES
        options = {"job_name": "bigbatch", "time": minutes, "additional_parameters": self._options}
        command = _write_job(job, directory / "slurm-job.json")
        client: dict[str, Any] = {
            "command": [sys.executable, "-P", _SLURM_CLIENT, str(directory / "slurm"), json.dumps(options), *command],
            "cwd": str(directory),
            "environment": {},
            "timeout": None,  # time in the queue does not count
            "log": str(directory / "slurm.log"),
            "exit": str(directory / "slurm-exit.json"),
        }
        super().run_job(client, directory)
        if not Path(job["exit"]).exists() and not self._is_cancelled:
            with Path(job["log"]).open("ab") as log:
                log.write((directory / "slurm.log").read_bytes())


def _write_job(job: Mapping[str, Any], path: Path) -> list[str]:
    """Return the command that runs `job`."""
    path.write_text(json.dumps(job))
    return [sys.executable, "-P", _SUPERVISOR, str(path)]
