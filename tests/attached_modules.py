"""A norm, a layer and a model with a loss: each is attached to in another way."""

import pytest
import torch
import torch.nn.functional as F
from stored_layer import Layer
from support import assert_on_kernels, assert_same, randomise_norms
from support import with_patched_copy as pair
from torch import nn


class Classifier(nn.Module):
    """It has a loss, so its `forward` must be served when it is called directly."""

    def __init__(self):
        super().__init__()
        self.layer, self.head = Layer(), nn.Linear(8, 5)

    def forward(self, x, labels=None):
        """Gives the loss."""
        labels = torch.arange(len(x)) if labels is None else labels
        return F.cross_entropy(self.head(self.layer(x)), labels)


class Norm(nn.LayerNorm):
    def __init__(self):
        super().__init__(8)

    def forward(self, x):
        return F.layer_norm(x, (8,), self.weight, self.bias, self.eps)


@pytest.fixture(params=[Norm, Layer, Classifier])
def cls(request):
    return request.param


@pytest.fixture
def modules(cls):
    stock, patched = pair(randomise_norms(cls()))
    assert_same(patched(X), stock(X))
    assert_on_kernels(patched, "cpu")
    return stock, patched


X = torch.linspace(-2, 3, 24).view(3, 8).sin()
CALLS = pytest.mark.parametrize("call", [lambda m: m(X), lambda m: m.forward(X)], ids=["called", "forward"])
