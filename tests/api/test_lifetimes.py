"""A patch keeps no class, closure or weight alive."""

import functools
import gc
import weakref
from unittest import mock

import attached_modules
import pytest
from attached_modules import CALLS, Classifier, X
from stored_layer import Layer
from support import assert_on_kernels, assert_same, randn, small_model, tokens
from torch import nn
from torch.nn.utils import parametrize

from hf_fastnorm import patch_model, report

pytestmark = pytest.mark.usefixtures("no_grad")
cls, modules = attached_modules.cls, attached_modules.modules  # fixtures


def survivors(references):
    gc.collect(), gc.collect()
    return sum(each() is not None for each in references)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("part", ["model.norm", "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_norm"])
def test_a_parametrised_module_goes_with_its_model(part, when):
    """Torch makes a class for it, and the class holds the module."""
    model = small_model("qwen3")
    patch_model(model) if when == "after" else None
    parametrize.register_parametrization(model.get_submodule(part), "weight", nn.Tanh())
    patch_model(model) if when == "before" else None
    model(tokens()), str(report(model))
    weights = [weakref.ref(each) for each in model.parameters()]
    del model
    assert not survivors(weights)


def test_a_class_that_is_made_in_a_function_goes_with_its_modules(cls):
    def use():
        vector = randn(8)
        local = type("Local", (cls,), {"vector": vector, "helper": lambda self: vector})
        module = patch_model(local())
        module(X), str(report(module))
        assert_on_kernels(module, "cpu")
        return [weakref.ref(vector), weakref.ref(local)]

    assert not survivors(use())


@pytest.mark.parametrize("decorate", [lambda own: lambda function: function, functools.wraps], ids=["plain", "wraps"])
@pytest.mark.parametrize("cls", [Layer, Classifier])
@CALLS
def test_replaced_forwards_go_while_the_model_lives(modules, cls, decorate, call):
    (stock, patched), own, vectors = modules, cls.forward, []

    def steered(vector):
        vectors.append(weakref.ref(vector))
        return decorate(own)(lambda self, x: own(self, x + vector))

    for _ in range(5):
        with mock.patch.object(cls, "forward", steered(randn(8))):
            for _ in range(2):
                assert_same(call(patched), call(stock))
    call(patched)
    assert not survivors(vectors)
