"""A small causal transformer over characters."""

import torch
from pydantic import Field
from torch import Tensor, nn

from bigbatch.zoo.base import NetworkSpec, Shape


class Transformer(NetworkSpec):
    """Pre-norm blocks with learned positions. It maps (batch, time) indices to (batch, time, classes) logits."""

    hidden: int = Field(64, ge=1, le=65_536)
    depth: int = Field(2, ge=1, le=1000)
    heads: int = Field(4, ge=1, le=1024)

    input_kind = "tokens"

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        size = self.heads * max(1, round(self.scale_width(self.hidden) / self.heads))
        blocks = (Block(size, self.heads) for _ in range(self.depth))
        return nn.Sequential(Embedding(outputs, shape[0], size), *blocks, nn.LayerNorm(size), nn.Linear(size, outputs))


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, context: int, size: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, size), nn.Embedding(context, size)
        for table in self.tokens, self.positions:
            nn.init.normal_(table.weight, std=size**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]


class Block(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size, bias=False))
        self.combine = nn.Linear(size, size)
        self.mlp = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size))

    def forward(self, x: Tensor) -> Tensor:
        # Attention is written out because torch's fused kernels have no second derivative.
        batch, time, size = x.shape
        queries, keys, values = (
            self.project(x).view(batch, time, 3, self.heads, -1).permute(2, 0, 3, 1, 4).flatten(1, 2)
        )
        causal_mask = queries.new_full((time, time), -torch.inf).triu(1)
        scores = torch.baddbmm(causal_mask, queries, keys.mT, alpha=(size // self.heads) ** -0.5)
        attended = (scores.softmax(-1) @ values).unflatten(0, (batch, self.heads)).transpose(1, 2).flatten(2)
        x = x + self.combine(attended)
        return x + self.mlp(x)
