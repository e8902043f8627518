import numpy as np
import pytest

import bigbatch as bb
from bigbatch.training import controller
from bigbatch.zoo import TaskSpec, build_task

CONFIG = """
[task]
model = "mlp"
data = "noisy.npz"
model_args = { hidden = 8, depth = 1 }

[recipe]
batch_size = 500
epochs = 4
optimizer = { name = "adam", lr = 0.3 }
precision = "float32"
"""
TRAIN_SIZE = 6000


def write_noisy_dataset(directory, test_size):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(TRAIN_SIZE + test_size, 6)).astype("float32")
    labels = (inputs[:, :3] + 2 * generator.normal(size=(len(inputs), 3))).argmax(1)
    (x_train, x_test), (y_train, y_test) = (np.split(array, [TRAIN_SIZE]) for array in (inputs, labels))
    np.savez(directory / "noisy.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def test_best_accuracy_is_the_maximum_over_epochs_on_the_whole_split(tmp_path, write_study, run_study_file):
    write_noisy_dataset(tmp_path, TRAIN_SIZE // 5)
    (row,) = run_study_file(write_study(header='seeds = 3\npoints = "epoch"', base=CONFIG)).rows
    spec = TaskSpec(model="mlp", data="noisy.npz", model_args={"hidden": 8, "depth": 1})
    task = build_task(spec, base_directory=tmp_path)
    for run in row.runs:
        assert [point.epoch for point in run.result.history] == [1, 2, 3, 4]
        # The learning rate is constant, so a shorter run is a prefix of the longer one.
        recipes = [run.result.recipe.replace(epochs=epochs) for epochs in (1, 2, 3, 4)]
        accuracies = [bb.train(task, recipe, seed=run.result.seed).score for recipe in recipes]
        assert run.values["best_test_accuracy"] == pytest.approx(max(accuracies))
        assert run.values["test_accuracy"] == pytest.approx(accuracies[-1])
    assert row.values["best_test_accuracy"].mean > row.values["test_accuracy"].mean


@pytest.mark.parametrize(("test_size", "point_count"), [(1200, 4), (1201, 4), (1200, 5), (200, 48), (1200, 0)])
def test_best_accuracy_requires_curve_points_on_the_whole_split(
    tmp_path, write_study, run_study_file, monkeypatch, test_size, point_count
):
    write_noisy_dataset(tmp_path, test_size)
    sample_sizes, evaluate_split = [], controller.evaluate_split

    def record_sample_size(prepared, model, split, *, max_examples):
        if split == "test" and max_examples is not None:
            sample_sizes.append(max_examples)
        return evaluate_split(prepared, model, split, max_examples=max_examples)

    monkeypatch.setattr(controller, "evaluate_split", record_sample_size)
    (row,) = run_study_file(write_study(header=f"seeds = 1\npoints = {point_count}", base=CONFIG)).rows
    assert ("best_test_accuracy" in row.values) == (min(sample_sizes, default=0) >= test_size)


@pytest.mark.parametrize("points", ["-1", "10001", "2.5", "'epochs'"])
def test_invalid_points_raise(write_study, points):
    with pytest.raises(bb.BigbatchError, match=f'points: expected an integer .* or "epoch"; got {points}'):
        bb.load_study(write_study(header=f"points = {points}"))
