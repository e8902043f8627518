import math

import numpy as np
import pytest
from scipy import stats

import bigbatch as bb
from bigbatch.adviser.verdict import compare_scores, estimate_difference, get_default_margin

BASELINE = [0.900, 0.901, 0.899]


def test_the_interval_is_welchs():
    first, second = [0.3, 0.5, 0.45, 0.41], [0.2, 0.21, 0.26]
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert estimate_difference(first, second).interval == pytest.approx(tuple(expected.confidence_interval(0.9)))
    judgement = compare_scores(first, second, higher_is_better=True)
    assert judgement.gain.interval == pytest.approx(tuple(expected.confidence_interval(judgement.confidence)))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([0.900, 0.899, 0.900], "matches"),
        ([0.920, 0.921, 0.919], "better"),
        ([0.880, 0.881, 0.879], "worse"),
        ([0.880, 0.900, 0.920], "cannot tell"),
        ([0.950], "unverified"),
        ([0.950, 0.950], "unverified"),
        ([0.950, 0.950, math.nan], "worse"),
    ],
)
def test_verdicts_in_both_directions(scores, verdict, sign):
    arms = ([sign * score for score in arm] for arm in (scores, BASELINE))
    assert compare_scores(*arms, higher_is_better=sign > 0, margin=0.005).verdict == verdict


def test_accuracies_that_tie_by_chance_have_the_variance_of_one_example():
    judgement = compare_scores([0.9, 0.9], [0.9, 0.9], higher_is_better=True, resolution=0.01)
    assert (judgement.verdict, judgement.gain.stderr) == ("cannot tell", pytest.approx(0.01))


def test_looking_after_every_seed_keeps_false_matches_under_five_percent():
    def ever_matches(candidate, reference):
        looks = (compare_scores(candidate[:n], reference[:n], higher_is_better=True, margin=0.02) for n in range(2, 13))
        return any(judgement.verdict == "matches" for judgement in looks)

    draws = np.random.default_rng(0).normal([[-0.02], [0]], 0.01, (600, 2, 12))
    assert 0.01 < np.mean([ever_matches(*arms.tolist()) for arms in draws]) < 0.05


def test_the_whole_procedure_keeps_false_matches_under_five_percent(recipe):
    rng = np.random.default_rng(0)

    def train(candidate, seed):
        return 0.9 - 0.01 * (candidate.batch_size > 16) + rng.normal(0, 0.005)

    options = {"higher_is_better": True, "margin": 0.01, "explain": False}
    verdicts = [bb.advise(train, recipe, 256, **options).verdict for _ in range(300)]
    assert 0 < verdicts.count("matches") + verdicts.count("better") < 15


def test_the_requested_seeds_decide_the_verdict_and_one_fewer_does_not():
    def judge(seed_count):
        offsets = 0.01 * stats.zscore(np.arange(seed_count), ddof=1)
        return compare_scores(list(0.898 + offsets), list(0.9 + offsets), higher_is_better=True, margin=0.01)

    required = 3 + judge(3).more_seeds
    assert (judge(required - 1).verdict, judge(required).verdict) == ("cannot tell", "matches")


@pytest.mark.parametrize(
    ("score", "higher_is_better", "margin"),
    [(1, True, 0.00112), (0.96, True, 0.0049), (0.8, True, 0.01), (80, True, 1), (2.3, False, 0.023), (-2, True, 0.02)],
)
def test_the_default_margin(score, higher_is_better, margin):
    assert get_default_margin(score, higher_is_better) == pytest.approx(margin, rel=0.01)
