"""A resumed run matches an uninterrupted run bit for bit."""

import typing

import pytest
import torch
from factories import assert_same_weights, build_convnet, make_image_data, make_recipe
from torch.utils.data import Dataset

import bigbatch as bb
from bigbatch.core.methods import MethodSpec
from bigbatch.store import RunDirectory
from bigbatch.training import controller

X, Y = make_image_data()


class NoisyDataset(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(3, 6, 6), Y[index]


def get_method_overrides(spec):
    required = {"max_batch_size": 40} if "max_batch_size" in spec.model_fields else {}
    return {"methods": [{"name": spec.model_fields["name"].default, **required}], "schedule": "linear"}


CASES = {
    **{spec.__name__: get_method_overrides(spec) for spec in typing.get_args(typing.get_args(MethodSpec)[0])},
    **{name: {"optimizer": {"name": name}} for name in ("adam", "adamw", "lars", "lamb", "muon")},
    **{name: {"schedule": {"name": name, "warmup": 0.5}} for name in ("constant", "step", "linear", "cosine")},
    "nesterov": {"optimizer": {"momentum": 0.9, "nesterov": True}},
    "bc+": {"methods": [{"name": "bc", "plus": True, "partners": 2}, "flip", "sam", "average"]},
    "ghost": {"batchnorm_group": 4},
    "bfloat16": {"precision": "bfloat16", "methods": ["sam"]},
    "plateau": {"epochs": 30, "stop": {"patience": 3, "improvement": 0.5}},
    "dataset": {"data": NoisyDataset()},
    "stream": {"data": list(zip(X.split(7), Y.split(7), strict=True))},
}


class SimulatedKill(BaseException):
    pass


@pytest.fixture
def kill_after_steps(monkeypatch):
    """Return a function that trains with a checkpoint at every step, and aborts after `steps` of them."""
    monkeypatch.setattr(controller, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(controller, "_MAX_CHECKPOINT_OVERHEAD", float("inf"))
    save_checkpoint = RunDirectory.save_checkpoint

    def train_and_kill(steps, *arguments, **options):
        remaining_steps = iter(range(steps - 1))

        def save_and_raise(*checkpoint):
            save_checkpoint(*checkpoint)
            if next(remaining_steps, None) is None:
                raise SimulatedKill

        with monkeypatch.context() as patch, pytest.raises(SimulatedKill):  # noqa: PT012
            patch.setattr(RunDirectory, "save_checkpoint", save_and_raise)
            bb.train(*arguments, **options)

    return train_and_kill


@pytest.mark.parametrize("name", CASES)
def test_resumed_run_matches_uninterrupted_run(tmp_path, kill_after_steps, capsys, name):
    overrides = dict(CASES[name])
    task = bb.Task(build_convnet, overrides.pop("data", (X, Y)))
    case_recipe = make_recipe(**{"batch_size": 16, "epochs": 2} | overrides)
    expected = bb.train(task, case_recipe, device="cpu")
    for steps in (1, 2):
        kill_after_steps(steps, task, case_recipe, out=tmp_path, device="cpu")
    resumed = bb.train(task, case_recipe, out=tmp_path, device="cpu")
    assert "Continuing from step 3" in capsys.readouterr().err
    assert_same_weights(resumed.model, expected.model)
    assert (resumed.metrics, resumed.history) == (expected.metrics, expected.history)


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: data[: len(data) // 2], lambda data: data[:-4] + b"\x01\x02\x03\x04"]
)
def test_corrupt_checkpoint_falls_back_to_previous_checkpoint(tmp_path, kill_after_steps, capsys, corrupt_bytes):
    task = bb.Task(build_convnet, (X, Y))
    kill_after_steps(3, task, make_recipe(), out=tmp_path, device="cpu")
    [latest] = tmp_path.glob("runs/*/checkpoint.safetensors")
    latest.write_bytes(corrupt_bytes(latest.read_bytes()))
    resumed = bb.train(task, make_recipe(), out=tmp_path, device="cpu")
    assert "corrupt" in (stderr := capsys.readouterr().err)
    assert "Continuing from step 2" in stderr
    assert_same_weights(resumed.model, bb.train(task, make_recipe(), device="cpu").model)
