"""Runs one command, and leaves none of its processes behind: `python supervisor.py JOB.json [--watch-stdin]`.

It is a process of its own so that it outlives an adviser that is killed, which it sees as the end of its stdin. The job
gives `command`, `cwd`, `environment`, `timeout`, and the paths of the `log` and of the `exit` record to write.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS, _TERMINATION_SECONDS = 0.05, 3


def supervise_job(job: dict[str, Any], *, watch_stdin: bool) -> None:
    if sys.platform == "linux":  # adopt orphans, such as the workers of a killed torchrun
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, frame: sys.exit(128 + number))
    start_time = time.monotonic()
    with Path(job["log"]).open("ab") as log:
        try:
            process = subprocess.Popen(
                job["command"],
                cwd=job["cwd"],
                env=os.environ | job["environment"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        except OSError as error:
            log.write(f"cannot run {job['command'][0]!r}: {error.strerror}\n".encode())
            Path(job["exit"]).write_text(json.dumps({"status": 127, "seconds": 0}))
            return
    try:
        while process.poll() is None and time.monotonic() - start_time < (job["timeout"] or float("inf")):
            if select.select([sys.stdin] * watch_stdin, [], [], _POLL_SECONDS)[0]:
                return
        record = {"status": process.returncode, "seconds": time.monotonic() - start_time}
    finally:
        _terminate_descendants(process.pid)
    Path(job["exit"]).write_text(json.dumps(record))


def _terminate_descendants(group_id: int) -> None:
    for signal_number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        with suppress(OSError):
            os.killpg(group_id, signal_number)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.send_signal(signal_number)
        psutil.wait_procs(descendants, timeout=_TERMINATION_SECONDS)


if __name__ == "__main__":
    supervise_job(json.loads(Path(sys.argv[1]).read_text()), watch_stdin="--watch-stdin" in sys.argv)
