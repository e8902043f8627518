"""Submits one job through submitit and waits for it: `python slurm_client.py DIRECTORY OPTIONS_JSON COMMAND...`.

It runs under the supervisor, whose SIGTERM cancels the job.
"""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_POLL_SECONDS, _POLLS_PER_QUERY = 0.5, 20


def run_slurm_job(directory: Path, options: dict[str, Any], command: list[str]) -> None:
    import submitit

    executor = submitit.SlurmExecutor(directory, max_num_timeout=0)
    executor.update_parameters(**options)
    is_terminated: list[bool] = []
    signal.signal(signal.SIGTERM, lambda number, frame: is_terminated.append(True))
    job = executor.submit(submitit.helpers.CommandFunction(command, verbose=False))
    poll_count = 0
    while not job.paths.result_pickle.exists():
        if is_terminated:
            job.cancel()
            return
        time.sleep(_POLL_SECONDS)
        poll_count += 1
        if poll_count % _POLLS_PER_QUERY == 0 and not _is_queued(job.job_id):
            break
    print(f"Slurm job {job.job_id} ended.\n{job.stderr() or ''}")


def _is_queued(job_id: str) -> bool:
    """submitit asks `sacct`, which a cluster without accounting does not answer."""
    query = subprocess.run(["squeue", "--noheader", "--jobs", job_id], capture_output=True, text=True)
    return "Invalid job id" not in query.stderr if query.returncode else bool(query.stdout.strip())


if __name__ == "__main__":
    run_slurm_job(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:])
