import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bigbatch as bb
from bigbatch.adviser.scaling import RULES
from bigbatch.adviser.search.space import SearchSpace
from bigbatch.core.optimizers import OPTIMIZERS
from bigbatch.trials import build_runner
from bigbatch.zoo import RunFile

SGD = bb.Recipe(batch_size=128, epochs=30, optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4})
ADAMW = bb.Recipe(batch_size=128, epochs=30, optimizer={"name": "adamw", "lr": 1e-3, "weight_decay": 0.1})
pytestmark = pytest.mark.filterwarnings("ignore::bigbatch.adviser.scaling.ScalingWarning")
RUN = '[task]\nmodel = "mlp"\ndata = "points.csv"\n\n[recipe]\nbatch_size = 4\nepochs = 2\noptimizer = "sgd"\n'


@st.composite
def recipes(draw):
    name, fraction = draw(st.sampled_from(["sgd", "adam", "adamw", "lars", "lamb", "muon"])), st.floats(0, 0.999999)
    optimizer = {"name": name, "lr": draw(st.floats(1e-6, 10)), "weight_decay": draw(st.floats(0, 1))}
    if name in ("sgd", "lars", "muon"):
        optimizer["momentum"] = draw(fraction)
    if name not in ("sgd", "lars"):
        optimizer["betas"] = draw(st.tuples(fraction, fraction))
    schedule = {"name": draw(st.sampled_from(["constant", "step", "linear", "cosine"])), "warmup": draw(fraction)}
    return bb.Recipe(batch_size=draw(st.integers(1, 10**6)), epochs=3, optimizer=optimizer, schedule=schedule)


@given(recipes(), st.sampled_from(RULES))
def test_scaling_by_one_changes_nothing(recipe, rule):
    scaling = bb.explain_scale(recipe, recipe.batch_size, rule=rule, data_size=10**7)
    assert (scaling.recipe, scaling.changes, scaling.warnings) == (recipe, (), ())


@given(recipes(), st.integers(1, 10**9))
def test_any_ratio_gives_a_valid_recipe_of_the_same_length(recipe, size):
    scaled = bb.scale(recipe, size)
    assert bb.Recipe(**scaled.to_dict()) == scaled
    assert (scaled.batch_size, scaled.epochs) == (size, 3)
    assert (scaled.optimizer.lr / recipe.optimizer.lr - 1) * (size / recipe.batch_size - 1) > -1e-4


@given(recipes(), st.integers(1, 10**7), st.data())
def test_every_point_of_the_search_space_is_a_valid_recipe(recipe, size, data):
    options = {"higher_is_better": True, "data_size": 10**7, "out": None, "device": None, "fresh": False}
    runner = build_runner(lambda *_: 0, recipe, **options)
    space = SearchSpace(runner, size, keep_optimizer=data.draw(st.booleans()), optimizers=list(OPTIMIZERS))
    point = {
        axis.name: data.draw((st.integers if axis.is_categorical else st.floats)(axis.low, axis.high))
        for axis in space.axes
    }
    assert space.build_recipe(point).batch_size == size
    assert space.build_control(point)[0].batch_size == recipe.batch_size


@pytest.mark.parametrize("recipe", [SGD, ADAMW])
@pytest.mark.parametrize(("rule", "factor"), [("linear", 16), ("sqrt", 4), ("constant-noise", 63 / 3)])
def test_a_named_rule_changes_only_the_learning_rate_and_can_be_undone(recipe, rule, factor):
    scaled = bb.scale(recipe, 2048, rule=rule, data_size=8192)
    assert scaled.optimizer.lr == pytest.approx(factor * recipe.optimizer.lr)
    assert scaled.replace(batch_size=128, optimizer={"lr": recipe.optimizer.lr}) == recipe
    assert bb.scale(scaled, 128, rule=rule, data_size=8192) == recipe


def test_sgd_gets_the_linear_rule_up_to_a_limit_that_grows_with_the_steps():
    scaled = bb.scale(SGD, 2048)
    assert (scaled.optimizer.lr, scaled.schedule.warmup, scaled.update_batchnorm) == (1.6, 0.3, True)
    assert bb.scale(SGD, 8192, data_size=10**7).optimizer.lr == 6.4
    assert bb.scale(SGD, 8192, data_size=16_384).optimizer.lr == 0.4


@pytest.mark.parametrize("optimizer", [{"name": "sgd", "lr": 0.02, "momentum": 0.9}, {"name": "adamw", "lr": 0.01}])
def test_at_64_times_the_batch_scale_beats_the_unchanged_recipe(optimizer):
    x = torch.randn(6000, 8, generator=torch.Generator().manual_seed(0))
    y = (x[:, :4] * x[:, 4:]).sum(1, keepdim=True)

    def build_model():
        return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

    task = bb.Task(build_model, (x[:5120], y[:5120]), (x[5120:], y[5120:]), criterion=nn.MSELoss())
    recipe = bb.Recipe(batch_size=16, epochs=8, optimizer=optimizer, schedule="linear")
    scaled, unchanged = (
        bb.train(task, large) for large in (bb.scale(recipe, 1024, data_size=5120), recipe.replace(batch_size=1024))
    )
    assert bb.train(task, recipe).score < scaled.score < unchanged.score


def test_a_length_in_steps_keeps_its_examples_and_a_tiny_last_batch_is_dropped():
    assert bb.scale(SGD.replace(steps=1600), 2048).steps == 100
    assert bb.scale(SGD.replace(batch_size=32, steps=320), 600, data_size=1000).steps == 20  # 10 epochs
    assert bb.scale(SGD.replace(batch_size=20, steps=20), 90, data_size=200).total_examples(200) == 360  # of 400
    assert [bb.scale(SGD, 1000, data_size=size).drop_last for size in (20_000, 20_005, 20_500)] == [None, True, None]


def test_adamw_keeps_its_memory_and_decay_in_examples_and_says_why():
    scaling = bb.explain_scale(ADAMW, 2048)
    new = scaling.recipe.optimizer
    assert new.lr == 4e-3
    assert math.log(new.betas[1]) / 2048 == pytest.approx(math.log(0.999) / 128, rel=0.01)
    assert new.lr * new.weight_decay / 2048 == pytest.approx(1e-4 / 128, rel=0.01)
    assert 0.9**16 < new.betas[0] < 0.9
    assert {change.setting for change in scaling.changes if change.reason} == {
        "lr",
        "betas",
        "eps",
        "weight_decay",
        "warmup",
        "update_batchnorm",
    }


def test_an_unreliable_rule_warns():
    assert not bb.explain_scale(SGD, 512, data_size=50_000).warnings
    with pytest.warns(UserWarning, match=".") as records:
        bb.scale(SGD, 16_384, rule="linear", data_size=50_000)
    text = " ".join(str(record.message) for record in records)
    assert all(part in text for part in ("a tenth of the 50,000", "128 times as high", "92 steps"))


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (0, {}, "batch_size = 0"),
        (2.5, {}, "batch_size = 2.5"),
        (2000, {"data_size": 1000}, "1000 training examples"),
        (1000, {"data_size": 1000, "rule": "constant-noise"}, "not below the 1000"),
        (256, {"rule": "constant-noise"}, "data_size"),
        (256, {"rule": "liner"}, "Did you mean 'linear'"),
        (256, {"warmup": 5}, "not a fraction"),
    ],
)
def test_invalid_arguments_are_named(size, options, message):
    with pytest.raises(bb.BigbatchError, match=message):
        bb.scale(SGD, size, **options)


def test_the_command_counts_the_data_and_writes_a_file_that_trains(cli, tmp_path):
    (tmp_path / "points.csv").write_text("x,label\n" + "".join(f"{row / 100},{'ab'[row % 2]}\n" for row in range(100)))
    (tmp_path / "run.toml").write_text(RUN)
    scaling = cli("scale", "run.toml", "--batch-size", 16, "--write", "elsewhere/big.toml", "--json").json
    assert scaling["recipe"]["optimizer"]["lr"] == pytest.approx(4e-3)
    assert "80 training examples" in scaling["warnings"][0]
    assert cli("train", scaling["run_file"], "--json").json["recipe"] == scaling["recipe"]
    assert "the linear rule" in cli("scale", "run.toml", "--batch-size", 16).out
    refused = cli("scale", "run.toml", "--batch-size", 81)
    assert (refused.code, "81" in refused.err) == (2, True)


def test_the_written_file_finds_data_that_was_not_read(cli, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/points.csv").touch()
    (tmp_path / "project/run.toml").write_text(RUN)
    scaling = cli("scale", "project/run.toml", "--batch-size", 16, "--data-size", 80, "--write", "big.toml", "--json")
    assert RunFile.from_toml_file(scaling.json["run_file"]).task.data == str(tmp_path / "project/points.csv")
