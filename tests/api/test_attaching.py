"""A patch lives on the instance: the class stays, and the module lives, dies and is copied as without it."""

import copy
import gc
import inspect
import pickle
import weakref
from types import MethodType

import pytest
import torch
from stored_layer import Layer
from support import (
    all_calls,
    assert_on_kernels,
    assert_same,
    randn,
    randomise_norms,
    small_model,
    tokens,
    with_patched_copy,
)
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.utils import parametrize

from hf_fastnorm import patch_model, report, unpatch_model

pytestmark = pytest.mark.usefixtures("no_grad")


def layers():
    return with_patched_copy(randomise_norms(Layer()))


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_classes_and_source_stay(model_type):
    stock, patched = with_patched_copy(small_model(model_type))
    assert report(patched).fused
    for before, after in zip(stock.modules(), patched.modules(), strict=True):
        assert type(after) is type(before) and pickle.loads(pickle.dumps(type(after))) is type(before)
        assert inspect.getsource(after.forward) == inspect.getsource(before.forward)
        assert inspect.signature(after.forward) == inspect.signature(before.forward)


@pytest.mark.parametrize(
    "origin", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_deleting_the_model_frees_it_at_once(model_type, origin, no_collector):
    model = origin(patch_model(small_model(model_type, hidden_size=168, intermediate_size=168)))  # sizes not yet traced
    model(tokens())
    assert_on_kernels(model, "cpu")
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    assert not [type(each()) for each in references if each() is not None]


def test_a_kept_forward_outlives_its_module(no_collector):
    (stock, patched), x = layers(), randn(3, 8)
    for layer in (stock, patched):
        layer.norm1.eps = 0.5
    of_layer, of_norm, weight = patched.forward, patched.norm1.forward, weakref.ref(patched.norm1.weight)
    del patched, layer
    assert_same(of_layer(x), stock(x))
    del of_layer
    assert_same(of_norm(x), stock.norm1(x))
    del of_norm
    assert weight() is None


def test_a_forward_that_is_bound_again():
    (stock, patched), x = layers(), randn(3, 8)
    for module in (patched, patched.norm1):
        module.forward = MethodType(module.forward.__func__, module)
    assert_same(patched(x), stock(x))
    assert_on_kernels(patched, "cpu")
    assert_same(unpatch_model(patched)(x), stock(x))


class Doubling:
    """Wraps a `forward` as other libraries do: it keeps the bound method, and calls it."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return 2 * self.inner(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("unpatch", [False, True])
def test_a_copy_of_a_wrapped_module_uses_its_own_weights(duplicate, unpatch):
    (stock, patched), x = layers(), randn(3, 8)
    for layer in (stock, patched):
        layer.norm1.forward = Doubling(layer.norm1.forward)
    twins = [duplicate(stock), duplicate(unpatch_model(patched) if unpatch else patched)]
    for twin in twins:
        twin.norm1.weight.mul_(3)
    assert_same(twins[1](x), twins[0](x))
    assert_same(patched(x), stock(x))


def test_a_wrapper_runs_the_code_that_it_kept():
    (stock, patched), x = layers(), randn(3, 8)
    for layer in (stock, patched):
        layer.forward = Doubling(layer.forward)
    assert_same(patched(x), stock(x))
    assert all_calls(patched) == {"cpu": 1}  # the norm's, without the add
    for layer in (stock, patched):
        layer.forward = layer.forward.inner
    assert_same(patched(x), stock(x))
    assert all_calls(patched) == {"cpu": 1, "cpu with add": 1}
    patched.forward = Doubling(patched.forward)
    assert_same(unpatch_model(patched)(x), 2 * stock(x))


@pytest.mark.parametrize("duplicate", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_its_own_attributes(duplicate):
    (stock, patched), x = layers(), randn(3, 8)
    twins = [duplicate(stock), duplicate(patched)]
    for twin in twins:
        twin._modules = {**twin._modules, "linear": nn.Tanh()}
    assert_same(twins[1](x), twins[0](x))
    assert_same(patched(x), stock(x))
    assert all_calls(patched) == {"cpu with add": 2}


def test_a_norm_that_is_parametrised_and_then_copied():
    (stock, patched), x = layers(), randn(3, 8)
    patched(x)
    twins = []
    for layer in (stock, patched):
        parametrize.register_parametrization(layer.norm1, "weight", nn.Softplus())
        twins.append(copy.deepcopy(layer))
        twins[-1].norm1.bias.add_(1)
    assert_same(twins[1](x), twins[0](x))
    assert_same(patched(x), stock(x))
    for twin in twins:
        parametrize.remove_parametrizations(twin.norm1, "weight")
    assert_same(twins[1](x), twins[0](x))
    assert type(twins[1].norm1) is nn.LayerNorm and all_calls(twins[1])["cpu with add"] >= 1


class WithItsOwnState(nn.LayerNorm):
    def __getstate__(self):
        return [super().__getstate__()]

    def __setstate__(self, state):
        self.__dict__ = dict(state[0])


class WithItsOwnReduce(nn.LayerNorm):
    def __reduce__(self):
        return WithItsOwnReduce, (8, 0.25)


def test_a_class_that_pickles_itself_is_asked():
    x, patched = randn(3, 8), patch_model(randomise_norms(WithItsOwnState(8)))
    twin = pickle.loads(pickle.dumps(patched))
    assert_same(twin(x), patched(x))
    assert all_calls(twin) == {"cpu": 1}
    assert pickle.loads(pickle.dumps(patch_model(WithItsOwnReduce(8)))).eps == 0.25


def test_one_compilation_serves_all_layers():
    counts = []
    for model in with_patched_copy(small_model("llama", num_hidden_layers=10)):
        torch._dynamo.reset()
        expected, counter = model(tokens(), use_cache=False)[0], CompileCounter()
        for layer in model.model.layers:
            layer.compile(backend=counter)
        assert_same(model(tokens(), use_cache=False)[0], expected)
        counts.append(counter.frame_count)
    assert counts[0] == counts[1] >= 1


def test_compiled_code_walks_over_patched_modules():
    stock, patched = with_patched_copy(small_model("llama").model.layers[0])

    def total(layer):
        return sum(parameter.sum() for parameter in layer.parameters())

    assert_same(torch.compile(total, backend="eager", fullgraph=True)(patched), total(stock))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_names_the_same_parameters_and_modules(strict):
    x, found = randn(3, 8), []
    for layer in layers():
        program = torch.export.export(nn.Sequential(layer), (x,), strict=strict)
        stacks = [node.meta.get("nn_module_stack", {}).values() for node in program.graph.nodes]
        found.append((list(program.state_dict), [[path for path, _ in stack] for stack in stacks]))
        assert_same(torch.export.unflatten(program)(x), layer(x))
    assert found[0] == found[1]
