"""Operations on batches: nested tuples, lists and mappings with one row per example, or an `OpaqueBatch`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bigbatch.core.errors import BigbatchError
from bigbatch.core.opaque_batch import OpaqueBatch, map_nested_tensors, replace_items

type Batch = Any


def _is_column(node: Any) -> bool:
    """Whether `node` holds one Python scalar per example, as collated names, texts and lengths do."""
    return isinstance(node, (tuple, list)) and bool(node) and all(isinstance(item, (str, int, float)) for item in node)


def _map_leaves(on_tensor: Callable[..., Any], on_column: Callable[..., Any], node: Any, *others: Any) -> Any:
    if isinstance(node, (Tensor, np.ndarray)):
        return on_tensor(node, *others) if node.ndim else node
    if type(node) is tuple and not others and set(map(type, node)) == {Tensor}:  # a fast path for (inputs, targets)
        return tuple([on_tensor(tensor) if tensor.ndim else tensor for tensor in node])
    if isinstance(node, Mapping):
        items = {key: _map_leaves(on_tensor, on_column, node[key], *(other[key] for other in others)) for key in node}
        return replace_items(node, items)
    if _is_column(node):
        return on_column(node, *others)
    if isinstance(node, (tuple, list)):
        children = [_map_leaves(on_tensor, on_column, *siblings) for siblings in zip(node, *others, strict=True)]
        return type(node)(*children) if hasattr(node, "_fields") else tuple(children)
    return node


def map_tensors(function: Callable[..., Any], batch: Batch, *others: Batch) -> Batch:
    """Apply `function` to each tensor of `batch`, together with the matching tensors of `others`."""
    if isinstance(batch, OpaqueBatch):
        return replace(batch, transforms=(*batch.transforms, function))
    return _map_leaves(function, lambda column, *_: column, batch, *others)


def get_collated(batch: Batch) -> Any:
    """Return the batch as user code sees it."""
    return batch.collated if isinstance(batch, OpaqueBatch) else batch


def has_example_rows(node: Any, example_count: int) -> bool:
    """Whether every leaf of a collated batch has `example_count` rows. One count alone may match by coincidence."""
    if isinstance(node, Tensor | np.ndarray):
        is_dense = not isinstance(node, Tensor) or (node.layout == torch.strided and not node.is_nested)
        return is_dense and node.shape[:1] == (example_count,)
    if _is_column(node):
        return len(node) == example_count
    if isinstance(node, Mapping | tuple | list):
        children = node.values() if isinstance(node, Mapping) else node
        return bool(node) and all(child is None or has_example_rows(child, example_count) for child in children)
    return False


def get_tensors(batch: Batch) -> list[Tensor]:
    leaves: list[Tensor] = []

    def collect_tensor(tensor: Tensor) -> Tensor:
        leaves.append(tensor)
        return tensor

    (map_nested_tensors if isinstance(batch, OpaqueBatch) else map_tensors)(collect_tensor, get_collated(batch))
    return leaves


def count_examples(batch: Batch) -> int:
    """Return the number of examples in `batch`."""
    if isinstance(batch, OpaqueBatch):
        return len(batch.examples)
    lengths: set[int] = set()
    _map_leaves(lambda tensor: lengths.add(tensor.shape[0]), lambda column: lengths.add(len(column)), batch)
    if len(lengths) != 1:
        raise BigbatchError(
            f"the tensors of a batch must all have one row per example; found lengths {sorted(lengths)}. For another "
            "layout, pass a DataLoader whose collate_fn builds it."
            if lengths
            else f"a batch must contain tensors; got {type(batch).__name__}. Wrap single examples in a DataLoader."
        )
    return lengths.pop()


def select_examples(batch: Batch, indices: slice | Tensor) -> Batch:
    """Index the first dimension. A slice returns a view, and an index tensor returns a copy."""
    if isinstance(batch, OpaqueBatch):
        all_indices = range(len(batch.examples))
        selected = all_indices[indices] if isinstance(indices, slice) else indices.tolist()
        return batch if selected == all_indices else replace(batch, examples=[batch.examples[i] for i in selected])
    if isinstance(indices, slice):
        return _map_leaves(lambda tensor: tensor[indices], lambda column: column[indices], batch)
    return _map_leaves(
        lambda tensor: tensor.index_select(0, indices.to(tensor.device)),
        lambda column: [column[index] for index in indices.tolist()],
        batch,
    )


def concatenate_batches(parts: Sequence[Batch]) -> Batch:
    def concatenate_tensors(*leaves: Tensor) -> Tensor:
        if len(shapes := {tuple(leaf.shape[1:]) for leaf in leaves}) > 1:
            raise BigbatchError(
                f"cannot concatenate batches with example shapes {sorted(shapes)}. "
                "Pad them to one shape, or use a Dataset with a length, whose collate_fn can pad each batch."
            )
        return torch.cat(leaves)

    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], OpaqueBatch):
        return replace(parts[0], examples=[example for part in parts for example in part.examples])
    return _map_leaves(concatenate_tensors, lambda *columns: [value for column in columns for value in column], *parts)


def rebatch_examples(stream: Iterable[Batch], batch_sizes: Iterable[int]) -> Iterator[Batch]:
    """Yield the examples of `stream`, in order, in batches of `batch_sizes`. The last batch may be smaller."""
    iterator = iter(stream)
    buffer: list[Batch] = []
    buffered_count = 0
    for batch_size in batch_sizes:
        while buffered_count < batch_size and (batch := next(iterator, None)) is not None:
            buffer.append(batch)
            buffered_count += count_examples(batch)
        if not buffered_count:
            return
        merged = concatenate_batches(buffer)
        yield select_examples(merged, slice(batch_size))
        buffered_count = max(0, buffered_count - batch_size)
        buffer = [select_examples(merged, slice(batch_size, None))] if buffered_count else []


def move_to_device(batch: Batch, device: torch.device, dtype: torch.dtype | None = None) -> Batch:
    """Move `batch` to `device`, and cast its floating-point tensors to `dtype`."""
    return map_tensors(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None), batch)


def count_bytes(batch: Batch) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in get_tensors(batch))


def has_equal_tensors(first: Batch, second: Batch) -> bool:
    first_tensors, second_tensors = get_tensors(first), get_tensors(second)
    return len(first_tensors) == len(second_tensors) and all(
        torch.equal(_make_dense(a), _make_dense(b)) for a, b in zip(first_tensors, second_tensors, strict=True)
    )


def _make_dense(tensor: Tensor) -> Tensor:
    return tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
