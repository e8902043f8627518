"""An MLP-Mixer: a held-out network that is not in the zoo and that nothing was tuned for."""

from torch import nn


class Block(nn.Module):
    def __init__(self, patches, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.token_mixing = nn.Sequential(nn.Linear(patches, width), nn.GELU(), nn.Linear(width, patches))
        self.channel_mixing = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        x = x + self.token_mixing(self.norms[0](x).mT).mT
        return x + self.channel_mixing(self.norms[1](x))


class Mixer(nn.Module):
    def __init__(self, width=64, depth=3):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.blocks = nn.Sequential(*(Block(16, width) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        return self.head(self.blocks(self.patches(images).flatten(2).mT).mean(1))


def build_mixer():
    return Mixer()


def build_small_mixer():
    return Mixer(32, 2)
