import codecs

import pytest

from bigbatch import BigbatchError
from bigbatch.study import load_study


def build_recipes(study, size=1000):
    return {variant.label.partition(": ")[2]: variant.build_recipe(lambda: size) for variant in study.variants}


def test_arms_override_the_base_or_parent_recipe(write_study):
    actual = build_recipes(
        load_study(
            write_study("""
            [arms]
            small = {}
            large = { batch_size = "25%", schedule = "linear" }
            scaled = { batch_size = 64, rule = "sqrt", optimizer.lr = 0.1 }
            longer = { like = "scaled", examples = 5000 }
            """)
        )
    )
    assert (actual["small"].batch_size, actual["large"].batch_size, actual["large"].schedule.name) == (
        16,
        250,
        "linear",
    )
    assert actual["large"].optimizer == actual["small"].optimizer
    assert (actual["scaled"].batch_size, actual["scaled"].optimizer.lr) == (64, pytest.approx(0.2))
    assert actual["longer"] == actual["scaled"].replace(examples=5000)


def test_sweeps_form_a_product_over_recipe_method_and_task_keys(write_study):
    study = load_study(
        write_study("""
        [sweep]
        "optimizer.lr" = { first = 1e-3, last = 1e-1, count = 3, log = true }
        [arms.mixed]
        methods = ["clip", "bc"]
        [arms.swept]
        like = "mixed"
        sweep = { methods.bc.alpha = [0.5, 2], task.model_args.hidden = { first = 4, last = 8, count = 2 } }
        """)
    )
    actual = [
        (recipe.optimizer.lr, recipe.methods[1].alpha, variant.spec.model_args["hidden"], recipe.methods[0].name)
        for variant, recipe in zip(study.variants, build_recipes(study).values(), strict=True)
        if variant.arm == "swept"
    ]
    assert actual == [(lr, alpha, size, "clip") for lr in (0.001, 0.01, 0.1) for alpha in (0.5, 2) for size in (4, 8)]


def test_sweep_can_supply_a_required_recipe_key(write_study):
    base = '[task]\nmodel = "mlp"\ndata = "mnist1d"\n[recipe]\nepochs = 1'
    study = load_study(write_study("[sweep]\nbatch_size = [8, 32]", base=base))
    assert [recipe.batch_size for recipe in build_recipes(study).values()] == [8, 32]


@pytest.mark.parametrize(
    ("header", "body", "message"),
    [
        ("seeds = 1_000_000_000_000", "", "1,000,000,000,000 runs"),
        ("seeds = 1", "[sweep]\noptimizer.lr = { first = 1, last = 2, count = 1_000_000_000 }", "1,000,000,000 runs"),
        ("seeds = 2", f"[sweep]\nbatch_size = {[*range(1, 101)]}\nepochs = {[*range(1, 52)]}", "10,200 runs"),
    ],
)
def test_run_limit_is_checked_before_expansion(write_study, header, body, message):
    with pytest.raises(BigbatchError, match=f"{message}, and the limit is 10,000"):
        load_study(write_study(body, header))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[arms.a]\nbatchsize = 4", "Did you mean 'batch_size'"),
        ("[arms.a]\nbatch_size = 0", "mlp: a: batch_size = 0"),
        ("[arms.a]\nbatch_size = 'ten'\nrule = 'linear'", "batch_size = 'ten'"),
        ("[arms.a]\nrule = 'cubic'", "unknown rule 'cubic'"),
        ("[arms.a]\nlike = 'b'\n[arms.b]", "must come before it"),
        ("[arms.a]\nlike = 'a'", "must come before it"),
        ("[arms.a]\nstart_at = 0.5", "Name that arm in start_from"),
        ("[arms.a]\n[arms.b]\ncontrol_for = 'a'", "an arm that has advise"),
        ("[arms.a]\nadvise = { optimizers = ['newton'] }", "unknown optimizer 'newton'"),
        ("[arms.a]\ntasks = ['cnn']", "unknown task 'cnn'"),
        ("[arms.a]\nsweep.epochs = [1, 2]\n[arms.b]\nstart_from = 'a'", "which sweeps epochs"),
        ("[sweep]\nepochs = 3", "expected a list of values"),
        ("[sweep]\nepochs = []", "expected a list of values"),
        ("[sweep]\nepochs = [1, 1]", "lists a value twice"),
        ("[sweep]\nlr = [0.1]", "unknown key 'lr'"),
        ("[sweep]\nmethods.bc.alpha = [1]", "List 'bc' in methods"),
        ("[measure.sharpnes]", "Did you mean 'sharpness'"),
        ("[measure.sharpness]\nepsilon = -1", "epsilon = -1"),
        ("[measure.path]", "between two arms"),
        ("[measure.surface]", "bigbatch measure"),
        ("[measure.steps]\nname = 'trace'", "already has a quantity"),
        ("[arms.a]\noptimizer = 'sgd'\n[measure.eigenvalues]\nadam = true", "Adam's second moments"),
        ("[objective]\ngroup = 4", "objective: unknown key 'group'"),
        ("[[tables]]\ncolumns = ['sharpness']", "unknown quantity 'sharpness'"),
        ("[[figures]]\nkind = 'path'", "has no path"),
        ("[[figures]]\nkind = 'sweep'\nx = 'size'", "unknown quantity 'size'"),
    ],
)
def test_invalid_config_raises_before_data_is_read(write_study, body, message):
    path = write_study(body)
    with pytest.raises(BigbatchError, match=message) as error_info:
        load_study(path)
    assert str(path) in str(error_info.value)


@pytest.mark.parametrize("seeds", ["0", "[]", "[1, 1]", "[-1]", "-2"])
def test_invalid_seeds_raise(write_study, seeds):
    with pytest.raises(BigbatchError, match="seeds ="):
        load_study(write_study(header=f"seeds = {seeds}"))


def test_bom_and_crlf_do_not_change_the_key(write_study):
    path = write_study("[arms.a]\nbatch_size = 8")
    expected_key = load_study(path).variants[0].key
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_study(path).variants[0].key == expected_key


def test_options_override_networks_seeds_and_epochs(write_study):
    path = write_study("""
        [tasks]
        Narrow = {}
        Deep = { model = "f1", recipe.epochs = 2 }
        [arms]
        same = {}
        long = { epochs = 6 }
        swept.sweep.epochs = [2, 4]
        """)
    study = load_study(path, networks=["F1"], seeds=[7, 9], epochs=1, settings=["recipe.batch_size = 5"])
    assert {(planned.variant.task, planned.seed) for planned in study.planned_runs} == {("Deep", 7), ("Deep", 9)}
    assert [(recipe.epochs, recipe.batch_size) for recipe in build_recipes(study).values()] == [
        (1, 5),
        (3, 5),
        (1, 5),
        (2, 5),
    ]
    assert study.changes == ("Shortened to 1 epoch from 2.", "Changed from the study's file: recipe.batch_size = 5.")
    assert load_study(path, epochs=2).changes == ()
    with pytest.raises(BigbatchError, match="unknown network 'c9'"):
        load_study(path, networks=["c9"])


def test_quick_table_overrides_the_file(write_study):
    path = write_study("""
        [tasks.wide]
        model_args.hidden = 64
        [arms.a]
        sweep.batch_size = { first = 10, last = 50, count = 5 }
        [measure.sharpness]
        epsilon = 0.5
        [quick]
        task.model_args.hidden = 4
        arms.a.sweep.batch_size.count = 2
        measure.sharpness.max_evaluations = 3
        """)
    first, last = load_study(path, quick=True).variants
    request = first.measurements["sharpness"].request
    assert (last.settings, last.spec.model_args) == ({"batch_size": 50}, {"hidden": 4, "depth": 1})
    assert (request.epsilon, request.max_evaluations) == (0.5, 3)
    with pytest.raises(BigbatchError, match=r"needs a \[quick\] table"):
        load_study(write_study(), quick=True)
