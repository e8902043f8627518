"""Studies: TOML files of arms, sweeps, seeds and measurements. The built-in studies use the same format."""

from bigbatch.study.estimate import estimate_study
from bigbatch.study.loading import built_in, list_built_in_studies, load_study
from bigbatch.study.results import StudyResult
from bigbatch.study.run import run_study

__all__ = ["StudyResult", "built_in", "estimate_study", "list_built_in_studies", "load_study", "run_study"]
