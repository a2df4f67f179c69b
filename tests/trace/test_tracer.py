"""Tracing a function gives its result, and a guard that holds only for calls that would do the same."""

import collections
import contextlib
import gc
import inspect
import weakref

import pytest
import torch
from support import assert_same, randn
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama

from hf_fastnorm import patch_model
from hf_fastnorm.trace.sizes import reads_leading_sizes
from hf_fastnorm.trace.tracer import Refused, RegionCode


def traced(function, *args, **kwargs):
    code = RegionCode(function, args, kwargs, torch.Tensor.detach)
    code.example = code.run(torch.clone)
    return code


def gated(act, gate, up):
    return act(gate) * up


@pytest.mark.parametrize("name", [name for name in ACT2FN if name != "xielu"])  # that one may load a library
def test_activations_can_be_traced(name, evaluator):
    args = ACT2FN[name], randn(2, 1, 8), randn(2, 1, 8)
    for function in (gated, lambda act, gate, up: ACT2FN[name](gate) * up)[: 1 if name == "prelu" else 2]:
        found = traced(function, *args)
        assert_same(found.example, function(*args).detach())
        operands = found.guard.operands(function, (ACT2FN[name], *args[1:]), {})
        assert operands[0] is args[1] and operands[1] is args[2] and len(operands) == len(found.trace.inputs)


def test_a_module_can_be_made_after_a_compilation(evaluator):
    x = randn(2, 1, 8)
    torch.compile(lambda x: x + 1, backend="eager")(x)
    assert_same(traced(lambda x: ACT2FN["silu"](x), x).example, ACT2FN["silu"](x))


def test_a_rotary_function_can_be_traced(evaluator):
    rotary = modeling_llama.apply_rotary_pos_emb
    if isinstance(rotary, nn.Module):
        rotary = inspect.getclosurevars(type(rotary).forward).nonlocals["func"]
    q, table = randn(2, 4, 3, 8), randn(2, 3, 8)
    found = traced(rotary, q, q, table, sin=table)
    trace, guard, result = found.trace, found.guard, found.example
    assert_same(result, rotary(q, q, table, table))
    assert len(trace.inputs) == 4 and not reads_leading_sizes(trace)
    assert_same(trace.function(q, q, table, table), result)
    assert guard.operands(rotary, (q, q, table), {"sin": table})
    for args, kwargs in [((q, q, table, table), {}), ((q, q, table), {"cos": table}), ((q, q, None), {"sin": table})]:
        assert guard.operands(rotary, args, kwargs) is None


SIZE_READS = {
    **dict.fromkeys(
        ["x.shape[-1]", "x.size(-1)", "x.size(dim=2)", "x.shape[-1:]", "x.ndim", "x.view(x.size()).ndim"], False
    ),
    **dict.fromkeys(["x.shape[0]", "x.numel()", "len(x)", "[*x.shape]", "x.shape[:-1]", "x.shape == (1,)"], True),
    **dict.fromkeys(["x.flatten().shape[-1]", "(1,) + x.shape", "torch.numel(x)"], True),
}


@pytest.mark.parametrize(("expression", "leading"), SIZE_READS.items())
def test_reads_of_sizes(expression, leading):
    function, x = eval(f"lambda x: x * len(str({expression}))"), torch.ones(2, 3, 8)
    found = traced(function, x)
    assert reads_leading_sizes(found.trace) == leading
    assert_same(found.example, function(x))


INTERPOSITIONS = {
    "hook": lambda child: child.register_forward_hook(lambda *arguments: None),
    "backward hook": lambda child: child.register_full_backward_pre_hook(lambda *arguments: None),
    "global hook": lambda child: nn.modules.module.register_module_forward_pre_hook(lambda *arguments: None),
    "instance forward": lambda child: setattr(child, "forward", print) or contextlib.nullcontext(),
}


@pytest.mark.parametrize("interpose", INTERPOSITIONS.values(), ids=INTERPOSITIONS)
@pytest.mark.parametrize("patched", [False, True])
def test_a_child_is_followed_only_while_nothing_is_in_between(interpose, patched, evaluator):
    child = patch_model(nn.LayerNorm(8)) if patched else nn.LayerNorm(8)
    args = child, randn(2, 8), randn(2, 8)
    guard = traced(gated, *args).guard
    assert guard.operands(gated, args, {})[2] is child.weight
    with interpose(child):
        assert guard.operands(gated, args, {}) is None
        with pytest.raises(Refused) as refusal:
            traced(gated, *args)
        assert refusal.value.guard.operands(gated, args, {}) is not None


def test_tensors_that_are_compared_by_identity(evaluator):
    def function(a, b):
        return a if a is b else a + b

    a, b = randn(2), randn(2)
    guard = traced(function, a, b).guard
    assert guard.operands(function, (b, a), {}) and guard.operands(function, (a, a), {}) is None
    with pytest.raises(Refused, match="are one tensor"):
        traced(function, a, a)


def test_a_guard_keeps_no_module_alive(evaluator):
    def make():
        module, weight = nn.Module(), randn(8)
        module.scale = lambda x: x * weight
        return module, weakref.ref(weight)

    def function(module, x):
        return module.scale(x)

    gc.disable()
    try:
        (module, weight), (other, other_weight) = make(), make()
        guard = traced(function, module, randn(8)).guard
        del module
        assert weight() is None
    finally:
        gc.enable()
    assert guard.operands(function, (other, randn(8)), {})[1] is other_weight()


def test_a_guard_of_many_steps(evaluator):
    table = collections.OrderedDict((index, float(index)) for index in range(600))

    def function():
        return sum(table[index] for index in range(600))

    guard = traced(function).guard
    assert guard.operands(function, (), {}) == ()
    table[599] = 0.0
    assert guard.operands(function, (), {}) is None
