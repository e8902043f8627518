"""A task that is validated and prepared for one device. Runs of the same task share it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.batchnorm import find_batchnorm_layers, make_train_mode_setter
from bigbatch.core.datasets import Data, StreamData, TensorData
from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.core.forward import align_class_dim, get_target, run_model
from bigbatch.core.loss import IGNORE_INDEX, CriterionLoss, FunctionLoss, as_loss
from bigbatch.core.opaque_batch import OpaqueBatch
from bigbatch.core.recipe import Recipe
from bigbatch.core.scoring import score_batch
from bigbatch.core.seeding import use_seed
from bigbatch.core.task import Task
from bigbatch.methods.weights import get_trainable_parameters
from bigbatch.runtime import distributed, graphs, memory, tuning
from bigbatch.runtime.accumulation import create_batchnorm_memory_error
from bigbatch.runtime.data_placement import preload_to_device
from bigbatch.runtime.inspection import adapt_loss, inspect_model
from bigbatch.runtime.precision import Precision, has_bfloat16, use_full_precision
from bigbatch.store.identity import compute_data_digest, compute_digest, compute_fingerprint, is_deterministic
from bigbatch.training.checks import add_shapes_to_errors, check_finite, check_labels, check_no_shared_state
from bigbatch.training.model_state import load_weights

_PROBE_EXAMPLES = 16
_PROBE_BYTES = 1 << 30
_TOKEN_SAMPLE_SIZE = 4096
_OPAQUE_BATCH_METHODS = ("asam", "average", "clip", "conservative", "dynamic_sampling", "grow_batch", "sam")


@dataclass(frozen=True, eq=False)
class PreparedTask:
    task: Task
    device: torch.device
    dtype: torch.dtype
    splits: Mapping[str, Data]
    loss: CriterionLoss | FunctionLoss
    is_splittable: bool
    """Whether the loss of a batch can be computed from the losses of its micro-batches."""
    runs_user_code: bool
    """Whether the model or the loss has code besides stock layers, whose behavior no probe can guarantee."""
    probe_batch: Batch
    """A few training examples, on the device."""
    class_count: int | None
    has_accuracy: bool
    has_batchnorm: bool
    example_bytes: int
    weight_bytes: int

    @classmethod
    def from_task(cls, task: Task, device: torch.device) -> PreparedTask:
        if device.type == "cpu":
            memory.disable_malloc_trim()
        model = task.build(0, device)
        check_no_shared_state(model, task.build(0, device))
        set_train_mode = make_train_mode_setter(model.to(device))
        weights = get_trainable_parameters(model)
        if not weights:
            raise BigbatchError("the model has no trainable parameters. Set requires_grad=True on at least one.")
        weight_dtype = min(weights, key=torch.is_complex).dtype
        dtype = torch.promote_types(weight_dtype, torch.float32)  # targets are never rounded
        splits = {name: preload_to_device(data, device, dtype) for name, data in task.splits.items()}
        probe = batches.move_to_device(splits["train"].sample_batch(_PROBE_EXAMPLES), device, dtype)
        pair = batches.select_examples(probe, torch.arange(2) % batches.count_examples(probe))
        loss = as_loss(task.criterion, task.loss, model, probe).to(device, dtype)
        with use_seed(0, device), use_full_precision(device):
            with torch.no_grad():
                with add_shapes_to_errors(pair):
                    # Inputs are copied until the model is known not to modify them.
                    copying_loss = replace(loss, input_copy_dtype=weight_dtype)
                    class_count, copying_loss = _inspect_outputs(copying_loss, model.eval(), pair, probe)
                loss = replace(copying_loss, input_copy_dtype=loss.input_copy_dtype)
                for name, data in splits.items():
                    batch = data.data if isinstance(data, TensorData) else data.sample_batch(_PROBE_EXAMPLES)
                    description = (
                        f"the {name} split" if isinstance(data, TensorData) else f"a sample of the {name} split"
                    )
                    _validate_batch(batch, description, model, copying_loss, class_count)
                with add_shapes_to_errors(pair):
                    has_accuracy = score_batch(copying_loss, model, pair).accuracy is not None
            example_bytes = tuning.estimate_bytes_per_example(set_train_mode(), copying_loss, pair)
            has_batchnorm = any(layer.training for layer in find_batchnorm_layers(model))
            probe = batches.select_examples(probe, slice(max(3, _PROBE_BYTES // example_bytes)))
            inspection = inspect_model(
                model.eval(),
                loss if dtype == weight_dtype else copying_loss,
                pair,
                input_dtype=weight_dtype,
                load_probe=lambda size: batches.select_examples(probe, slice(size)),
                probe_size=batches.count_examples(probe),
                set_train_mode=set_train_mode,
            )
        return cls(
            task,
            device,
            dtype,
            splits,
            inspection.loss,
            inspection.is_splittable,
            not (graphs.is_stateless(model) and graphs.is_stateless(getattr(loss, "criterion", None)))
            or isinstance(probe, OpaqueBatch),
            probe,
            class_count,
            has_accuracy,
            has_batchnorm,
            example_bytes,
            sum(weight.nbytes for weight in weights),
        )

    def build_model(self, seed: int, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
        """Build a model on the device, and load `weights` if given."""
        model = self.task.build(seed, self.device).to(self.device)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with use_seed(seed, self.device), torch.no_grad():
                self.loss(model.eval(), self.probe_batch)
        if weights is not None:
            load_weights(model, weights)
        return model

    def validate_batch(self, batch: Batch, description: str, model: nn.Module) -> None:
        """Validate a batch of lazily loaded data, of which only a sample was validated initially."""
        _validate_batch(batch, description, model, self.loss, self.class_count)

    def compute_fingerprint(self, model: nn.Module) -> tuple[float, ...]:
        """The loss and gradient on the probe batch; empty for nondeterministic data. Modifies `model` in place."""
        with use_full_precision(self.device):
            return compute_fingerprint(model, self.loss, self.probe_batch) if self.has_deterministic_data else ()

    def get_data_size(self, recipe: Recipe) -> int | None:
        """None for a stream, which may be infinite, unless the recipe's length depends on where its epochs end."""
        train = self.splits["train"]
        if not isinstance(train, StreamData) or recipe.epochs is not None:
            return train.size
        return train.size if recipe.steps and train.is_shorter_than(recipe.steps * recipe.batch_size) else None

    def count_total_examples(self, recipe: Recipe) -> int:
        recipe, size = self.resolve_drop_last(recipe), self.get_data_size(recipe)
        if recipe.steps and size and self.has_batchnorm and recipe.get_epoch_size(size) % recipe.batch_size == 1 < size:
            epoch_count, step_count = divmod(recipe.steps, size // recipe.batch_size)  # that example joins a batch
            return epoch_count * size + step_count * recipe.batch_size
        return recipe.total_examples(size, recipe.tokens and self.tokens_per_example)

    def resolve_drop_last(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the training DataLoader's `drop_last`, unless it sets its own."""
        inherits = recipe.drop_last is None and self.task.splits["train"].ordering.drop_last
        return recipe.replace(drop_last=True) if inherits else recipe

    def resolve_precision(self, recipe: Recipe) -> Precision:
        """Return the precision that `recipe` trains in. No probe shows that bfloat16 is harmless over a whole run."""
        if recipe.precision != "auto":
            return recipe.precision
        return "bfloat16" if self.task.auto_bfloat16 and has_bfloat16(self.device) else "float32"

    def validate_recipe(self, recipe: Recipe) -> None:
        """Raise if `recipe` cannot train this task."""
        _ = self.score_metric  # raises if the score is misconfigured
        size = self.get_data_size(recipe)
        if size is not None and recipe.batch_size > size:
            raise BigbatchError(
                f"batch_size = {recipe.batch_size} is larger than the {size} training examples. Use {size} or less."
            )
        if size is None and recipe.stop:
            raise BigbatchError("stop counts epochs, so with streamed data the recipe must set epochs.")
        sampler = self.splits["train"].ordering.sampler
        if sampler and sampler.is_batched and recipe.batch_size % sampler.batch_size:
            raise BigbatchError(
                f"batch_size = {recipe.batch_size} would split the batches of the DataLoader's batch_sampler, which "
                f"have up to {sampler.batch_size} examples. Use a multiple of {sampler.batch_size}."
            )
        names = [method.name for method in recipe.methods if method.name not in _OPAQUE_BATCH_METHODS]
        if names and isinstance(self.probe_batch, OpaqueBatch):
            raise BigbatchError(f"{names[0]} needs one row per example, which collate_fn does not return. Remove it.")
        if not self.has_batchnorm:
            return
        group_size = min(
            recipe.batch_size, recipe.batchnorm_group or recipe.batch_size, self.count_total_examples(recipe)
        )
        if group_size == 1:
            raise BigbatchError(
                "batch_size = 1 gives BatchNorm a group of one example, which has no variance. "
                "Use 2 or more, or a per-example normalization such as LayerNorm."
            )
        if self.exceeds_host_memory(group_size // distributed.get_world_size()):
            raise create_batchnorm_memory_error(
                group_size, tuning.estimate_max_micro_batch_size(self.example_bytes, self.device)
            )

    def exceeds_host_memory(self, example_count: int) -> bool:
        """A GPU raises on out-of-memory. On a CPU the OS kills the process, so an estimate is checked in advance."""
        required_bytes = 0.6 * self.example_bytes * example_count
        return self.device.type == "cpu" and required_bytes > memory.get_available_bytes(self.device)

    def choose_micro_batch_size(self) -> int:
        """User code is split only if memory requires it, since its examples may interact."""
        return tuning.choose_micro_batch_size(self.example_bytes, self.device, splits_for_speed=not self.runs_user_code)

    def sample_examples(self, count: int) -> Batch:
        """Return one batch of at most `count` training examples, on any device."""
        train = self.splits["train"]
        return (train.with_batch_size(count) if isinstance(train, StreamData) else train).sample_batch(count)

    def estimate_memory_bytes(self, recipe: Recipe) -> int:
        """Estimated bytes for the weights, the optimizer state and one micro-batch."""
        group_size = (recipe.batchnorm_group or recipe.batch_size) if self.has_batchnorm else 0
        micro_batch_size = min(recipe.batch_size, max(group_size, self.choose_micro_batch_size()))
        return micro_batch_size * self.example_bytes + 5 * self.weight_bytes

    @cached_property
    def tokens_per_example(self) -> float:
        """The mean number of labeled positions per example, or else of positions in its first tensor."""
        train = self.splits["train"]
        batch = train.data if isinstance(train, TensorData) else self.sample_examples(_TOKEN_SAMPLE_SIZE)
        target = get_target(batch)
        if isinstance(target, Tensor) and target.ndim > 1 and not target.is_floating_point():
            owner = getattr(self.loss, "criterion", self.loss.denominator)
            token_count = int((target != getattr(owner, "ignore_index", IGNORE_INDEX)).sum())
        else:
            token_count = batches.get_tensors(batch)[0].shape[:2].numel()
        return max(1, token_count) / batches.count_examples(batch)

    @cached_property
    def score_metric(self) -> tuple[str, bool]:
        """The name of the metric that ranks runs, and whether higher is better."""
        task = self.task
        directions = {"loss": False} | ({"accuracy": True} if self.has_accuracy or "accuracy" in task.metrics else {})
        implied_name = next(iter(task.metrics), None) if task.higher_is_better is not None else None
        name = task.score or implied_name or ("accuracy" if "accuracy" in directions else "loss")
        if name not in {*directions, *task.metrics}:
            raise make_unknown_name_error("score", name, {*directions, *task.metrics})
        higher_is_better = directions.get(name) if task.higher_is_better is None else task.higher_is_better
        if higher_is_better is None:
            raise BigbatchError(f"the task must set higher_is_better to true or false for the score {name!r}.")
        return name, higher_is_better

    @cached_property
    def has_deterministic_data(self) -> bool:
        """Whether the training data is identical under the same seed."""
        return is_deterministic(self.splits["train"])

    @cached_property
    def identity(self) -> tuple[str, bool]:
        """A hash of everything but the model, and whether it covers all of the data."""
        data = {name: compute_data_digest(split, self.dtype) for name, split in self.splits.items()}
        function = self.loss.criterion if isinstance(self.loss, CriterionLoss) else self.loss.function
        is_complete = all(is_split_complete for _, is_split_complete in data.values())
        options = self.splits["train"].ordering.get_non_defaults()
        return compute_digest(data, function, self.task.metrics, self.score_metric, *options), is_complete


def _inspect_outputs(
    loss: CriterionLoss | FunctionLoss, model: nn.Module, pair: Batch, probe: Batch
) -> tuple[int | None, CriterionLoss | FunctionLoss]:
    """Return the number of classes, if the labels can be validated against it, and the adapted loss."""
    loss = adapt_loss(model, loss, pair)
    triple = batches.select_examples(probe, torch.arange(3) % batches.count_examples(probe))
    class_counts = {_count_classes(loss, model, batch) for batch in (pair, triple)}
    # With in-batch negatives, the classes are the examples of the batch.
    return class_counts.pop() if len(class_counts) == 1 else None, loss


def _count_classes(loss: CriterionLoss | FunctionLoss, model: nn.Module, batch: Batch) -> int | None:
    if not (isinstance(loss, CriterionLoss) and loss.is_classification):
        return None
    with loss.use_required_modes(model):
        output, target = run_model(model, loss.prepare_batch(batch))
    if not isinstance(output, Tensor):
        return None
    class_count = align_class_dim(output, target, loss.class_dim).shape[1]
    if class_count == 1:
        raise BigbatchError(
            "the model has one output, so cross-entropy is always zero. "
            "Give it one output per class, or pass a criterion such as nn.BCEWithLogitsLoss() or nn.MSELoss()."
        )
    return class_count


def _validate_batch(
    batch: Batch, description: str, model: nn.Module, loss: CriterionLoss | FunctionLoss, class_count: int | None
) -> None:
    @torch.no_grad()
    def compute_loss(examples: Batch) -> Tensor:
        weight = next(model.parameters())
        return loss(
            model, batches.move_to_device(examples, weight.device, torch.promote_types(weight.dtype, torch.float32))
        )

    if class_count is not None and isinstance(loss, CriterionLoss):
        ignore_index = getattr(loss.criterion, "ignore_index", IGNORE_INDEX)
        check_labels(batch, description, class_count=class_count, ignore_index=ignore_index)
    check_finite(batch, description, compute_loss)
