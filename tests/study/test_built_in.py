from functools import cache
from pathlib import Path

import pytest

from bigbatch import BigbatchError
from bigbatch.study import built_in, list_built_in_studies, load_study

STUDIES = list(list_built_in_studies())


@cache
def load_built_in(name):
    return load_study(built_in(name))


def build_recipes(name, task, data_size=50_000):
    variants = (variant for variant in load_built_in(name).variants if variant.task == task)
    return {(variant.arm, *variant.settings.values()): variant.build_recipe(lambda: data_size) for variant in variants}


@pytest.mark.parametrize("name", STUDIES)
def test_quick_has_fewer_runs_and_the_same_layouts(name):
    full, quick = load_built_in(name), load_study(built_in(name), quick=True)
    assert len(quick.planned_runs) < len(full.planned_runs)
    assert {variant.arm for variant in quick.variants} == set(full.file.arms)
    assert (quick.file.figures, quick.file.tables) == (full.file.figures, full.file.tables)
    for variant in quick.variants:
        assert variant.build_recipe(lambda: variant.spec.train_size).batch_size < variant.spec.train_size  # noqa: B023


def test_published_entries_match_arms_and_exclude_substitute_data():
    studies = [load_built_in(name) for name in STUDIES]
    arms = [(variant.task, variant.arm, variant.settings) for study in studies for variant in study.variants]
    entries = [entry for study in studies for source in study.sources for entry in source.figures]
    assert len(entries) > 40
    assert all((entry.task, entry.arm, entry.at) in arms for entry in entries)
    data = {variant.task: variant.spec.data for study in studies for variant in study.variants}
    assert "spoken-digits" in data.values()
    assert "spoken-digits" not in {data[entry.task] for entry in entries}


def test_keskar_studies_share_their_runs_and_measure_in_groups_of_the_large_batch():
    gap = build_recipes("keskar-gap", "F1", 60_000)
    assert [recipe.batch_size for recipe in gap.values()] == [256, 6000]
    for name in "keskar-threshold", "keskar-warm-start", "keskar-trajectory", "keskar-remedies", "close-the-gap":
        assert set(gap.values()) <= set(build_recipes(name, "F1", 60_000).values())
        assert load_built_in(name).variants[0].build_objective_options(lambda: 60_000)[None].batchnorm_group == 6000


@pytest.mark.parametrize("data_size", [60_000, 100_303, 100_309])
def test_ten_percent_batch_gives_ten_steps_per_epoch(data_size):
    batch = max(recipe.batch_size for recipe in build_recipes("keskar-gap", "F1", data_size).values())
    assert 10 * (batch - 1) < data_size <= 10 * batch


def test_the_warm_start_restarts_from_every_epoch():
    small, *warm = (variant for variant in load_built_in("keskar-warm-start").variants if variant.task == "C1")
    assert [round(100 * variant.config.start_at, 6) for variant in warm] == list(range(101))
    assert {variant.warm_start for variant in warm} == {small}
    assert len(small.snapshots) == 101


def test_the_bc_studies_follow_the_post():
    recipes = (
        build_recipes("bc-ablation", "CNN10")
        | build_recipes("bc-large-batch", "CNN10")
        | build_recipes("bc-alpha", "CNN10")
    )
    assert {recipe.epochs for recipe in recipes.values()} == {250}
    assert recipes["1024, step 128",].methods[0].partners == 8
    best = recipes["1024, decay, augmented, linear, alpha 0.5",]
    assert (best.batch_size, best.optimizer.lr, best.methods[-1].alpha, best.schedule.warmup) == (1024, 8e-3, 0.5, 0)
    assert best.methods[1].fill == "edge"
    assert best == build_recipes("close-the-gap", "CNN10")["1024, decay, augmented, linear, alpha 0.5",]
    assert [round(250 * fraction) for fraction in best.schedule.milestones] == [100, 150, 200]
    assert recipes["1024, decay, sqrt",].optimizer.lr == pytest.approx(8**0.5 * 1e-3)
    assert recipes["1024, rate 8e-3", 1.0] == recipes["1024, decay, linear",]
    fine = [recipe.methods[0].alpha for key, recipe in recipes.items() if key[0].endswith("fine")]
    assert fine == [0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]


def test_batch_growth_keeps_smiths_noise_scale():
    recipes = build_recipes("batch-growth", "ResNet-18").values()
    noise_scales = [recipe.optimizer.lr / recipe.batch_size / (1 - recipe.optimizer.momentum) for recipe in recipes]
    assert noise_scales == pytest.approx([0.1 / 128 / 0.1] * 4)


def test_reproduce_lists_and_prints_the_studies(cli, tmp_path):
    assert list(cli("reproduce", "--json").json) == STUDIES
    (tmp_path / "copy.toml").write_text(cli("reproduce", "bc-alpha", "--print").out, encoding="utf-8")
    copied = load_study(tmp_path / "copy.toml")
    assert [variant.key for variant in copied.variants] == [
        variant.key for variant in load_built_in("bc-alpha").variants
    ]
    assert copied.sources == load_built_in("bc-alpha").sources
    misspelled = cli("reproduce", "keskar-gaps")
    assert (misspelled.code, "Did you mean 'keskar-gap'" in misspelled.err) == (2, True)


def test_a_quick_study_runs_on_real_data(cli, real_data_directory):
    options = "--quick", "--networks", "f1", "--no-download", "--data-dir", real_data_directory, "--json"
    result = cli("reproduce", "keskar-gap", *options).json
    small = result["rows"][0]
    assert (small["task"], small["arm"]) == ("F1", "small")
    assert small["values"]["test_accuracy"]["mean"] > 0.6
    page = Path(result["report"]).read_text(encoding="utf-8")
    assert page.count("<svg") == 3
    assert all(text in page for text in ("not a reproduction", "98.03 ± 0.07%", "205.14 ± 69.52", "Departures"))


def test_only_arms_selects_arms_and_keeps_their_result_names():
    arms = ["128, decay, augmented", "4096, advised"]
    selected = load_study(built_in("close-the-gap"), settings=[f"only_arms = {arms}"]).variants
    expected = [variant for variant in load_built_in("close-the-gap").variants if variant.arm in arms]
    assert [variant.arm for variant in selected] == arms
    assert [variant.key for variant in selected] == [variant.key for variant in expected]


@pytest.mark.parametrize(("arm", "message"), [("smal", "Did you mean 'small'"), ("large", "Add 'small' to only_arms")])
def test_only_arms_rejects_unknown_and_missing_arms(arm, message):
    with pytest.raises(BigbatchError, match=message):
        load_study(built_in("close-the-gap"), settings=[f"only_arms = {arm!r}"])
