"""From a recipe that works to one for a larger batch: scaling rules, candidates, verification and the batch limit."""

from bigbatch.adviser.advice import Advice
from bigbatch.adviser.advising import advise
from bigbatch.adviser.critical import CriticalBatch, critical_batch_size
from bigbatch.adviser.scaling import Scaling, explain_scale, scale

__all__ = ["Advice", "CriticalBatch", "Scaling", "advise", "critical_batch_size", "explain_scale", "scale"]
