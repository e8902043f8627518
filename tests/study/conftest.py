import textwrap

import numpy as np
import pytest

from bigbatch.study import load_study, run_study
from bigbatch.training.controller import RunController

BASE_CONFIG = """
[task]
model = "mlp"
data = "blobs.npz"
model_args = { hidden = 8, depth = 1 }

[recipe]
batch_size = 16
epochs = 2
optimizer = { name = "adam", lr = 0.01 }
precision = "float32"
"""


@pytest.fixture
def write_dataset(tmp_path):
    """Writes 160 training and 80 test examples next to the study file."""

    def write_arrays(seed=0):
        x = np.random.default_rng(seed).normal(size=(240, 6)).astype("float32")
        y = x[:, :3].argmax(1)
        np.savez(tmp_path / "blobs.npz", x_train=x[:160], y_train=y[:160], x_test=x[160:], y_test=y[160:])

    write_arrays()
    return write_arrays


@pytest.fixture
def write_study(tmp_path, write_dataset):
    """Writes a study file with a small task and recipe. `header` goes before its tables."""

    def write_file(body="", header="seeds = 2\npoints = 2", name="study", base=BASE_CONFIG):
        path = tmp_path / f"{name}.toml"
        path.write_text("\n".join([header, base, textwrap.dedent(body)]), encoding="utf-8")
        return path

    return write_file


@pytest.fixture
def run_study_file(tmp_path):
    def run_file(path, *, out="out", seeds=None, **options):
        return run_study(load_study(path, seeds=seeds), out=tmp_path / out, **options)

    return run_file


@pytest.fixture
def trained_runs(monkeypatch):
    """The batch size and seed of each run that is trained, and not loaded from the store."""
    runs, original_run = [], RunController.run

    def run_and_record(controller):
        result = original_run(controller)
        runs.append((result.recipe.batch_size, result.seed))
        return result

    monkeypatch.setattr(RunController, "run", run_and_record)
    return runs
