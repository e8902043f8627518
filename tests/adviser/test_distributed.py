import pytest
from two_ranks import run_on_two_ranks

import bigbatch as bb


@pytest.mark.parametrize("batch_size", [64, None])
def test_two_ranks_give_the_advice_that_one_process_does(make_task, recipe, tmp_path, batch_size):
    def advise(out):
        advice = bb.advise(
            make_task(has_batchnorm=True, train_size=320),
            recipe.replace(epochs=2),
            batch_size,
            budget=4,
            seeds=2,
            out=out,
        )
        return advice.recipe, {name: arm.scores for name, arm in advice.arms.items()}

    def advise_distributed():
        with bb.distributed():
            return advise(tmp_path / "store")

    expected = advise(None)
    assert run_on_two_ranks(advise_distributed, tmp_path) == [expected, expected]
