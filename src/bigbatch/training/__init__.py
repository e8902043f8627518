"""The training loop, with evaluation, checkpointing and job scheduling."""

from bigbatch.runtime.accumulation import InsufficientMemoryError
from bigbatch.training.job import Job, Run
from bigbatch.training.loop import State
from bigbatch.training.prepared_task import PreparedTask
from bigbatch.training.scheduler import JobScheduler
from bigbatch.training.single_run import states, train
from bigbatch.training.timing import Timing, time_steps

__all__ = [
    "InsufficientMemoryError",
    "Job",
    "JobScheduler",
    "PreparedTask",
    "Run",
    "State",
    "Timing",
    "states",
    "time_steps",
    "train",
]
