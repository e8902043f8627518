"""Specs of the methods that a recipe can list. `bigbatch.methods` implements them and fixes their order."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from bigbatch.core.spec import Spec


class Flip(Spec):
    """Flip each image horizontally with probability 0.5."""

    name: Literal["flip"] = "flip"


class Crop(Spec):
    """Pad each image by `padding` pixels on every side, and take a random crop of the original size.

    The padding is zeros, or with `fill="edge"` the nearest pixel of the image.
    """

    name: Literal["crop"] = "crop"
    padding: int = Field(4, ge=1, le=1024)
    fill: Literal["edge"] | None = None


class RotateShift(Spec):
    """Rotate each image by up to `degrees`, and translate it by up to the fraction `shift` of its width and height."""

    name: Literal["rotate_shift"] = "rotate_shift"
    degrees: float = Field(10.0, ge=0, le=180)
    shift: float = Field(0.2, ge=0, le=1)


class BetweenClass(Spec):
    """Mix each example with one of another class, at its own ratio from Beta(alpha, alpha). `plus` is BC+.

    A batch is built from `batch_size / partners` base examples, each mixed `partners` times. Epochs count these.
    """

    name: Literal["bc"] = "bc"
    alpha: float = Field(1.0, gt=0)
    plus: bool = False
    partners: int = Field(1, ge=1)


class Mixup(Spec):
    """Mix the batch with a shuffled copy of itself, at one ratio from Beta(alpha, alpha)."""

    name: Literal["mixup"] = "mixup"
    alpha: float = Field(1.0, gt=0)


class CutMix(Spec):
    """With `probability` per batch, paste a box from a shuffled copy. Its area is drawn from Beta(alpha, alpha)."""

    name: Literal["cutmix"] = "cutmix"
    alpha: float = Field(1.0, gt=0)
    probability: float = Field(0.5, ge=0, le=1)


class LabelSmoothing(Spec):
    """Spread the fraction `amount` of each target uniformly over the classes."""

    name: Literal["label_smoothing"] = "label_smoothing"
    amount: float = Field(0.1, gt=0, lt=1)


class Adversarial(Spec):
    """Take the fraction `weight` of the loss on inputs perturbed by `epsilon` times the sign of their gradient."""

    name: Literal["adversarial"] = "adversarial"
    epsilon: float = Field(0.01, gt=0)
    weight: float = Field(0.5, gt=0, le=1)


class SharpnessAware(Spec):
    """Sharpness-aware minimization: step with the gradient at weights perturbed by `rho` in the ascent direction."""

    name: Literal["sam"] = "sam"
    rho: float = Field(0.05, gt=0)


class AdaptiveSharpnessAware(Spec):
    """Like `sam`, with the perturbation scaled by each weight's magnitude."""

    name: Literal["asam"] = "asam"
    rho: float = Field(0.5, gt=0)


class Clip(Spec):
    """Clip the full-batch gradient to an L2 norm of at most `norm`."""

    name: Literal["clip"] = "clip"
    norm: float = Field(1.0, gt=0)


class Conservative(Spec):
    """Take `steps` steps on each batch, on its loss plus `strength / 2` times the squared distance moved."""

    name: Literal["conservative"] = "conservative"
    strength: float = Field(1e-3, ge=0)
    steps: int = Field(3, ge=1, le=1000)


class Average(Spec):
    """Evaluate and save an exponential moving average of the weights.

    `half_life` is a fraction of the run, so it is independent of the batch size.
    """

    name: Literal["average"] = "average"
    half_life: float = Field(0.05, gt=0)


class GrowBatch(Spec):
    """Increase the batch size instead of decaying the learning rate. Decay resumes at `max_batch_size`."""

    name: Literal["grow_batch"] = "grow_batch"
    max_batch_size: int = Field(ge=1)


class DynamicSampling(Spec):
    """Double the batch, up to `max_batch_size`, when its gradient's standard error exceeds `theta` times its norm."""

    name: Literal["dynamic_sampling"] = "dynamic_sampling"
    max_batch_size: int = Field(ge=1)
    theta: float = Field(0.9, gt=0, lt=1)


MethodSpec = Annotated[
    Flip
    | Crop
    | RotateShift
    | BetweenClass
    | Mixup
    | CutMix
    | LabelSmoothing
    | Adversarial
    | SharpnessAware
    | AdaptiveSharpnessAware
    | Clip
    | Conservative
    | Average
    | GrowBatch
    | DynamicSampling,
    Field(discriminator="name"),
]


def grows_batch(method: MethodSpec) -> bool:
    return isinstance(method, GrowBatch | DynamicSampling)


def count_partners(methods: Iterable[MethodSpec]) -> int:
    """Return how many times each base example is used in a batch. The batch size must be a multiple of this."""
    return math.prod(method.partners for method in methods if isinstance(method, BetweenClass))
