"""The adviser's peer: Optuna's default TPE over the adviser's axes for the baseline's optimizer, with its pruning."""

import math
from functools import partial

import optuna

from bigbatch.adviser.search.loop import should_prune
from bigbatch.adviser.search.space import SearchSpace
from bigbatch.trials import Trial


class TPESearch:
    def __init__(self, runner, batch_size: int, seed: int, *, on_validation: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.runner, self.seed, self.on_validation, self.best = runner, seed, on_validation, None
        self.space = SearchSpace(runner, batch_size, keep_optimizer=True)
        self.study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))

    def run_trial(self):
        suggestion = self.study.ask()
        point = {
            axis.name: (suggestion.suggest_int if axis.is_categorical else suggestion.suggest_float)(
                axis.name, axis.low, axis.high
            )
            for axis in self.space.axes
        }
        prune = partial(should_prune, best=self.best.curve) if self.best else None
        recipe = self.space.build_recipe(point)
        trial = Trial(recipe, self.seed, needs_validation=self.on_validation, should_prune=prune, point_count=10)
        (result,) = self.runner.run_trials([trial])
        score = result.validation_score if self.on_validation else result.score
        self.study.tell(suggestion, self.runner.sign * score if result.is_finished else -math.inf)
        if result.is_finished and self.study.best_trial.number == suggestion.number:
            self.best = result
        return result
