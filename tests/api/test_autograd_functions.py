"""A layer that calls an autograd function is replayed, whether torch has `apply` in Python or in C."""

import torch
from support import assert_same, with_patched_copy
from torch import nn

from hf_fastnorm import report


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(Doubling.apply(self.first(x).relu())).tanh() + x


def test_it_is_replayed(no_grad):
    stock, patched = with_patched_copy(nn.Sequential(Layer(), Layer()), replay=True)
    for rows in range(2, 12):
        x = torch.randn(rows, 8)
        assert_same(patched(x), stock(x))
    assert report(patched).to_dict()["replay"]["replayed_calls"]
