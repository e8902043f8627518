import json
import math
import tomllib

import pytest
import torch
from factories import build_mlp
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import bigbatch as bb
from bigbatch.core.spec import Spec

positive_floats = st.floats(1e-9, 10)
momenta = st.floats(0, 0.999)
fractions = st.floats(0, 0.9)
optimizers = st.one_of(
    st.fixed_dictionaries(
        {"name": st.sampled_from(["sgd", "lars", "muon"]), "lr": positive_floats, "momentum": momenta}
    ),
    st.fixed_dictionaries(
        {
            "name": st.sampled_from(["adam", "adamw", "lamb"]),
            "betas": st.tuples(momenta, momenta),
            "eps": positive_floats,
        }
    ),
)
schedules = st.one_of(
    st.fixed_dictionaries({"name": st.sampled_from(["constant", "linear", "cosine"]), "warmup": fractions}),
    st.fixed_dictionaries({"name": st.just("step"), "milestones": st.lists(fractions, max_size=3)}),
)
recipes = st.builds(
    bb.Recipe,
    batch_size=st.integers(1, 10**6),
    epochs=st.floats(0.01, 1e3),
    optimizer=optimizers,
    schedule=schedules,
    methods=st.lists(st.sampled_from(["flip", "bc", "sam", "average"]), unique=True),
    groups=st.lists(st.fixed_dictionaries({"params": st.tuples(st.text()), "lr_scale": positive_floats}), max_size=2),
    batchnorm_group=st.none() | st.integers(2, 100),
    stop=st.none() | st.just({"patience": 3}),
)


@given(recipes)
def test_recipe_round_trips_through_toml_and_json(recipe):
    assert bb.Recipe(**tomllib.loads(recipe.toml())["recipe"]) == recipe
    assert bb.Recipe(**json.loads(recipe.model_dump_json())) == recipe


def test_special_characters_round_trip_through_toml():
    recipe = bb.Recipe(batch_size=1, epochs=1, groups=[{"params": ['a"\\\n\x7f\N{ROCKET}']}])
    assert bb.Recipe(**tomllib.loads(recipe.toml())["recipe"]) == recipe


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"batch_size": 0}, "batch_size = 0: it should be greater than or equal to 1"),
        ({"batch_size": True}, "batch_size = True"),
        ({"bach_size": 1}, "unknown key 'bach_size'. Did you mean 'batch_size'"),
        ({"examples": 5}, "found epochs and examples"),
        ({"epochs": math.inf}, "epochs = inf"),
        ({"optimizer": {"name": "adamm"}}, "Did you mean 'adam'"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "Recipe.from_optimizer"),
        ({"optimizer": {"lr": 1}}, "optimizer needs a name"),
        ({"optimizer": {"name": "adam", "momentum": 0.9}}, "unknown key 'momentum'"),
        ({"optimizer": {"name": "sgd", "lr": math.nan}}, "optimizer.lr = nan"),
        ({"optimizer": {"name": "sgd", "nesterov": True}}, "needs a momentum"),
        ({"schedule": {"name": "linear", "warmup": 5}}, "Epoch 5 of 100 is 0.05"),
    ],
)
def test_validation_errors_name_the_key_and_value(table, message):
    with pytest.raises(bb.BigbatchError, match=message):
        bb.Recipe(**{"batch_size": 8, "epochs": 1} | table)


def test_replace_merges_a_table_unless_its_name_changes():
    recipe = bb.Recipe(batch_size=8, epochs=2, optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9})
    assert recipe.replace(optimizer={"lr": 0.2}).optimizer.momentum == 0.9
    assert recipe.replace(optimizer={"name": "adam"}).optimizer.lr == 1e-3
    assert recipe.replace(examples=7).epochs is None
    assert recipe.stretched(0.25).total_examples(100) == 50


@pytest.mark.parametrize(
    ("schedule", "build_reference"),
    [
        ({"name": "linear"}, lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0, 20)),
        ({"name": "cosine", "final": 0.1}, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.1)),
        ({"name": "step", "milestones": [0.3, 0.7]}, lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [6, 14])),
    ],
)
def test_schedules_match_torch(schedule, build_reference):
    spec = bb.Recipe(batch_size=1, epochs=1, schedule=schedule).schedule
    optimizer = torch.optim.SGD(build_mlp().parameters(), lr=1.0)
    scheduler = build_reference(optimizer)
    for step in range(20):
        assert spec.get_decay_factor(step / 20) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_from_optimizer_rebuilds_the_same_groups():
    model = build_mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), weight_decay=0.2)
    recipe = bb.Recipe.from_optimizer(optimizer, model, batch_size=8, epochs=1)
    rebuilt = bb.build_optimizer(recipe, model).param_groups
    assert {(group["lr"], group["weight_decay"], tuple(group["betas"])) for group in rebuilt} == {
        (0.01, 0.2, (0.8, 0.9)),
        (0.05, 0, (0.8, 0.9)),
    }
    with pytest.raises(bb.BigbatchError, match="Pass the model"):
        bb.Recipe.from_optimizer(optimizer, batch_size=8, epochs=1)


class RunFile(Spec):
    recipe: bb.Recipe


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_toml_file_accepts_bom_and_crlf(tmp_path, encode):
    (tmp_path / "run.toml").write_bytes(encode("[recipe]\nbatch_size = 8\nepochs = 2\n"))
    assert RunFile.from_toml_file(tmp_path / "run.toml").recipe == bb.Recipe(batch_size=8, epochs=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[recipe]\nbatch_size = 8 8\n", "line 2"),
        ("[recipe]".encode("utf-16"), "Save it as UTF-8"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 1_000_001, "over the limit"),
    ],
    ids=["syntax", "encoding", "nesting", "size"],
)
def test_invalid_file_error_names_the_path_and_cause(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(bb.BigbatchError, match=f"run.toml.*{message}"):
        RunFile.from_toml_file(tmp_path / "run.toml")
