"""Blockwise reductions over flat vectors of a model's dimension.

A float32 `norm` or `dot` of 1e8 entries can be wrong in the third digit, because it sums sequentially.
"""

import math

import torch
from torch import Tensor

_BLOCK_SIZE = 1 << 18


def dot(first: Tensor, second: Tensor) -> float:
    return float(first @ second if len(first) <= _BLOCK_SIZE else dot_rows(first[None], second)[0])


def compute_norm(vector: Tensor) -> float:
    return math.sqrt(dot(vector, vector))


def dot_rows(rows: Tensor, vector: Tensor) -> Tensor:
    """`rows @ vector`."""
    pairs = zip(rows.split(_BLOCK_SIZE, dim=1), vector.split(_BLOCK_SIZE), strict=True)
    return torch.stack([row_block @ vector_block for row_block, vector_block in pairs]).sum(0)


def dot_row_pairs(first: Tensor, second: Tensor) -> list[float]:
    """The dot product of each row of `first` with the same row of `second`."""
    if len(first) == 1:  # needs no temporary
        return [dot(first[0], second[0])]
    pairs = zip(first.split(_BLOCK_SIZE, dim=1), second.split(_BLOCK_SIZE, dim=1), strict=True)
    return torch.stack([torch.linalg.vecdot(*pair) for pair in pairs]).sum(0).tolist()


def transform_rows(rows: Tensor, matrix: Tensor) -> None:
    """Overwrite the first rows with `matrix @ rows`, without copying `rows`."""
    for block in rows.split(_BLOCK_SIZE, dim=1):
        block[: len(matrix)] = matrix @ block


def draw_rademacher(count: int, generator: torch.Generator, *, like: Tensor) -> Tensor:
    """`count` entries of +1 or -1, identical on every device. For speed, each uses one random bit."""
    words = torch.empty(-(-count // 64), dtype=torch.int64).random_(-(2**63), None, generator=generator)
    masks = (1 << torch.arange(8, device=like.device)).to(torch.uint8)[:, None]
    bits = (words.view(torch.uint8).to(like.device) & masks).clamp_(max=1).view(torch.int8)
    return bits.add_(bits).sub_(1).flatten()[:count].to(like.dtype)
