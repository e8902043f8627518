import argparse
import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from factories import assert_same_weights, build_batchnorm_mlp, build_mlp, make_recipe, make_task, make_vector_data
from torch import nn
from torch.nn import functional as F

import bigbatch as bb
from bigbatch.store import RunDirectory

FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"

SOURCE = """
from torch import nn
from torch.nn import functional as F

LATE_SCALE = 1.0
CONFIG = {"gain": 1.0}

def scale_late_steps(x, step):
    return x * LATE_SCALE if step > 1000 else x

class Model(nn.Linear):
    def forward(self, x):
        return scale_late_steps(F.dropout(super().forward(x * CONFIG["gain"]), 0.1, self.training), 0)

def build_model():
    return Model(6, 3)

def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.0)
"""


def build_task_from_source(source):
    namespace = {"__name__": "users_project"}
    exec(source, namespace)
    return make_task(namespace["build_model"], loss=namespace["compute_loss"])


def is_reused(first, second):
    return first.directory == second.directory and first.result.seconds == second.result.seconds


def test_identical_run_is_reused_unless_fresh(tmp_path):
    first = bb.train(build_task_from_source(SOURCE), make_recipe(), out=tmp_path)
    second = bb.train(build_task_from_source("# a comment\n" + SOURCE), make_recipe(epochs=2.0), out=tmp_path)
    assert is_reused(first, second)
    assert_same_weights(first.model, second.model)
    assert not is_reused(first, bb.train(build_task_from_source(SOURCE), make_recipe(), out=tmp_path, fresh=True))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.1, self", "0.2, self"),
        ("LATE_SCALE = 1.0", "LATE_SCALE = 2.0"),
        ("step > 1000", "step > 999"),
        ('"gain": 1.0', '"gain": 1.01'),
        ("smoothing=0.0", "smoothing=1e-9"),
        ("Model(6, 3)", "Model(6, 3, bias=False)"),
    ],
)
def test_changed_code_changes_run_directory(tmp_path, old, new):
    first = bb.train(build_task_from_source(SOURCE), make_recipe(), out=tmp_path)
    assert (
        bb.train(build_task_from_source(SOURCE.replace(old, new)), make_recipe(), out=tmp_path).directory
        != first.directory
    )
    assert is_reused(first, bb.train(build_task_from_source(SOURCE), make_recipe(), out=tmp_path))


def test_changed_data_criterion_or_initial_weights_change_run_directory(tmp_path):
    x, y = (tensor.numpy() for tensor in make_vector_data())
    mutated_task = bb.Task(build_mlp, (x, y), make_vector_data(9))
    directories = [bb.train(mutated_task, make_recipe(), out=tmp_path).directory]
    x[-1, -1] += 1e-3
    for changed_task in (
        mutated_task,
        bb.Task(build_mlp, (x, y), make_vector_data(10)),
        make_task(),
        make_task(criterion=nn.CrossEntropyLoss(torch.ones(3))),
    ):
        directories.append(bb.train(changed_task, make_recipe(), out=tmp_path).directory)
    directories.append(
        bb.train(make_task(), make_recipe(), out=tmp_path, init=make_task().build(5).state_dict()).directory
    )
    assert len(set(directories)) == len(directories)


@pytest.mark.parametrize("settings", [argparse.Namespace(k=1), {"k": 1}])
def test_changed_metric_setting_triggers_retraining(tmp_path, settings):
    values = settings if isinstance(settings, dict) else vars(settings)
    metric_task = make_task(metrics={"k": lambda outputs, targets: getattr(settings, "k", None) or settings["k"]})
    bb.train(metric_task, make_recipe(), out=tmp_path)
    values["k"] = 3
    assert bb.train(metric_task, make_recipe(), out=tmp_path).metrics["test_k"] == 3


def test_final_model_outlives_directory_and_factory_variables(tmp_path):
    runs = []
    for activation in (nn.Tanh, nn.ReLU):
        late_binding_task = make_task(lambda: nn.Sequential(nn.Linear(6, 3), activation()))  # noqa: B023
        runs.append(bb.train(late_binding_task, make_recipe(), out=tmp_path / "store"))
    shutil.rmtree(tmp_path / "store")
    assert [type(run.model[1]) for run in runs] == [nn.Tanh, nn.ReLU]


def test_finished_run_on_stream_is_not_reused(tmp_path):
    stream = bb.Task(build_mlp, [make_vector_data(40), make_vector_data(40, seed=1)])
    assert not is_reused(*(bb.train(stream, make_recipe(), out=tmp_path) for _ in range(2)))


def test_requested_snapshots_are_merged_with_stored_snapshots(tmp_path):
    bb.train(make_task(), make_recipe(), out=tmp_path, snapshots=[0.5])
    second = bb.train(make_task(), make_recipe(), out=tmp_path, snapshots=[1])
    third = bb.train(make_task(), make_recipe(), out=tmp_path, snapshots=[0.5])
    assert is_reused(second, third)
    assert_same_weights(third.snapshot(0.5), bb.train(make_task(), make_recipe(epochs=1)).model)


@pytest.mark.parametrize("name", ["run.json", "result.json", "weights.safetensors"])
def test_corrupt_file_is_reported_and_run_is_retrained(tmp_path, capsys, name):
    first = bb.train(make_task(), make_recipe(), out=tmp_path)
    model, path = first.model, first.directory / name
    path.write_bytes(path.read_bytes()[:50])
    assert_same_weights(bb.train(make_task(), make_recipe(), out=tmp_path).model, model)
    assert f"{name} is corrupt" in capsys.readouterr().err


def test_full_disk_raises_and_leaves_no_partial_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stored_run = bb.train(make_task(), make_recipe(), out=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(bb.BigbatchError, match=r"cannot write .* No space left"):
            bb.train(make_task(), make_recipe(), seed=1, out=tmp_path)
    assert not list(tmp_path.rglob("*.part"))
    assert is_reused(stored_run, bb.train(make_task(), make_recipe(), out=tmp_path))


def test_unwritable_store_raises(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(bb.BigbatchError, match="cannot write"):
        bb.train(make_task(), make_recipe(), out=tmp_path / "file")


def test_header_records_recipe_seed_and_versions(tmp_path):
    header = json.loads((bb.train(make_task(), make_recipe(), seed=4, out=tmp_path).directory / "run.json").read_text())
    assert (header["format"], header["seed"], bb.Recipe(**header["recipe"])) == (1, 4, make_recipe())
    assert header["versions"] == {"bigbatch": bb.__version__, "torch": torch.__version__}
    assert header["device"]


def test_format_1_run_opens():
    run = bb.Run.open(FORMAT_1_DIRECTORY, make_task(build_batchnorm_mlp), device="cpu")
    x, y = make_vector_data()
    assert F.cross_entropy(run.model(x), y).item() == pytest.approx(run.metrics["train_loss"], rel=1e-4)
    assert (run.recipe.optimizer.name, len(run.history), RunDirectory.open(FORMAT_1_DIRECTORY).read_header().seed) == (
        "adam",
        8,
        0,
    )
    assert run.second_moments().keys() == dict(run.initial_model().named_parameters()).keys()
    assert run.snapshot(0.5)[1].num_batches_tracked == 4
    assert "<svg" in bb.to_html(run.result)


def test_newer_format_is_rejected_with_its_version(tmp_path):
    header = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "run") / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 99}))
    with pytest.raises(bb.BigbatchError, match=r"format 99.*Upgrade"):
        RunDirectory.open(header.parent)
