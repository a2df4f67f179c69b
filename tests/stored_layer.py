"""The classes inside the pickles of tests/stored, which need them under these names."""

import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm1 = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm1(x + self.linear(x))


def apply_rotary(x, cos, sin):
    return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin


class Neighbours(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.act, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(), nn.LayerNorm(8)

    def forward(self, x):
        gated = self.act(self.gate(x)) * self.up(x)
        turned = apply_rotary(gated, x.cos(), x.sin())
        return x + self.norm(turned)
