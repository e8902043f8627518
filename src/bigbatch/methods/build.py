"""Build `Method` objects from a recipe's method specs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from bigbatch.core import methods as specs
from bigbatch.core.errors import BigbatchError
from bigbatch.core.recipe import Recipe
from bigbatch.methods.augment import Crop, Flip, RotateShift
from bigbatch.methods.average import WeightAverage
from bigbatch.methods.batch_growth import DynamicSampling, build_grow_batch, get_max_batch_size
from bigbatch.methods.gradient_methods import AdversarialTraining, ConservativeTraining, GradientClipping
from bigbatch.methods.method import Method, MethodContext
from bigbatch.methods.mixing import BetweenClass, CutMix, LabelSmoothing, Mixup, centre_inputs
from bigbatch.methods.sam import SAM
from bigbatch.methods.transform import Transform, get_inputs, make_batch_error

# In order of application. Methods in the same stage are mutually exclusive.
STAGES: tuple[dict[str, Callable[..., Method]], ...] = (
    {"grow_batch": build_grow_batch, "dynamic_sampling": DynamicSampling},
    {"rotate_shift": RotateShift},
    {"crop": Crop},
    {"flip": Flip},
    {"bc": BetweenClass, "mixup": Mixup, "cutmix": CutMix},
    {"label_smoothing": LabelSmoothing},
    {"adversarial": AdversarialTraining},
    {"sam": SAM, "asam": partial(SAM, adaptive=True)},
    {"conservative": ConservativeTraining},
    {"clip": GradientClipping},
    {"average": WeightAverage},
)


def build_methods(context: MethodContext) -> list[Method]:
    """Build the recipe's methods in order of application. Raises if one is incompatible with the task."""
    methods = []
    for stage in STAGES:
        stage_specs = [spec for spec in context.recipe.methods if spec.name in stage]
        if len(stage_specs) > 1:
            raise BigbatchError(f"methods contains {' and '.join(spec.name for spec in stage_specs)}. Use only one.")
        methods += [_build_method(stage[spec.name], spec, context) for spec in stage_specs]
    for method in methods:
        if isinstance(method, Transform):
            method(context.sample_batch, generator=torch.Generator())  # a dry run, to fail before training starts
    adapt_model(context.recipe, context.model)
    return methods


def adapt_model(recipe: Recipe, model: nn.Module) -> None:
    """Register the input preprocessing that the recipe's methods require, so that `model` accepts raw inputs."""
    if any(isinstance(spec, specs.BetweenClass) and spec.plus for spec in recipe.methods):
        centre_inputs(model)


def _build_method(factory: Callable[..., Method], spec: specs.MethodSpec, context: MethodContext) -> Method:
    recipe, options = context.recipe, spec.model_dump(exclude={"name"})
    match spec:
        case specs.GrowBatch():
            return factory(spec, recipe, context.data_size)
        case specs.RotateShift() | specs.Crop() | specs.Flip():
            return factory(**options)
        case specs.BetweenClass() | specs.Mixup() | specs.CutMix() | specs.LabelSmoothing():
            if isinstance(spec, specs.BetweenClass):
                _validate_between_class(spec, context)
            return factory(context.class_count, **options)
        case specs.DynamicSampling():
            if recipe.batch_size < 4:
                raise BigbatchError(f"dynamic_sampling requires batch_size >= 4; got {recipe.batch_size}.")
            options["max_batch_size"] = get_max_batch_size(spec, recipe.batch_size, context.data_size)
            options |= {"batch_size": recipe.batch_size, "is_sum_reduction": context.is_sum_reduction}
        case specs.Adversarial() if not any(x.is_floating_point() for x in get_inputs(context.sample_batch)):
            raise make_batch_error(spec.name, "floating-point inputs", context.sample_batch, "Convert them")
        case specs.Average():
            # WeightAverage counts examples after mixing, while total_examples counts them as loaded.
            options["half_life"] = spec.half_life * context.total_examples * specs.count_partners(recipe.methods)
    return factory(context.model, **options)


def _validate_between_class(spec: specs.BetweenClass, context: MethodContext) -> None:
    batch_size, labels = context.recipe.batch_size, context.labels
    if batch_size % spec.partners or batch_size < 2 * spec.partners:
        raise BigbatchError(
            f"bc requires batch_size / partners to be an integer of at least 2; got {batch_size} / {spec.partners}."
        )
    if context.class_count and labels is not None and labels.ndim == 1 and (labels == labels[0]).all():
        raise BigbatchError(
            f"bc mixes examples of different classes, but the training data has only one class, {labels[0].item()}. "
            "Check the labels, or remove bc."
        )
