"""A rotation inside a larger autograd graph: other consumers, second derivatives, checkpoints."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from regions import (
    assert_same_both_ways,
    assert_served,
    kernel_calls,
    noise_like,
    rotary_inputs,
    rotating,
)
from support import all_calls, assert_same
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hf_fastnorm import report


def used_before(model, q, k, cos, sin):
    return q * 3, *model(q, k, cos, sin)


def used_after(model, q, k, cos, sin):
    return *model(q, k, cos, sin), q * 3, k * 5


def used_on_both_sides(model, q, k, cos, sin):
    q = q * 1.5
    return q * 7, *model(q, k, cos, sin), q * 3


def freed_after_an_earlier_use(model, q, k, cos, sin):
    q = q * 1.5
    earlier = q * 7
    q, k = model(q, k, cos, sin)
    return earlier, q, k


def freed_after_a_later_use(model, q, k, cos, sin):
    q = q * 1.5
    return *model(q, k, cos, sin), q * 3


def rotated_twice(model, q, k, cos, sin):
    return *model(q, k, cos, sin), *model(q, k, sin, cos)


def one_tensor_as_both(model, q, k, cos, sin):
    q = q * 1.5
    return model(q, q, cos, sin)


def only_queries(model, *inputs):
    return model(*inputs)[0]


def only_keys(model, *inputs):
    return model(*inputs)[1]


def summed(model, *inputs):
    return sum(each.sum() for each in model(*inputs))


def changed_afterwards(model, q, k, cos, sin):
    q, k = q * 1.5, k * 1.5
    results = model(q, k, cos, sin)
    q.mul_(2), results[0].mul_(3)
    return *results, q


@pytest.mark.parametrize(
    "use",
    [
        used_before,
        used_after,
        used_on_both_sides,
        freed_after_an_earlier_use,
        freed_after_a_later_use,
        rotated_twice,
        one_tensor_as_both,
        only_queries,
        only_keys,
        summed,
        changed_afterwards,
    ],
)
def test_gradients_beside_other_consumers(use, device):
    original, patched = rotating()
    for _ in range(2):
        assert_same_both_ways(patched, original, rotary_inputs(device=device), learning=2, call=use)
    calls = all_calls(patched, "rotary")
    assert calls.keys() == {device, f"{device} backward"}


def test_only_the_queries_need_gradients(device):
    original, patched = rotating()
    q, *others = rotary_inputs(device=device)
    assert [each.requires_grad for each in patched(q.requires_grad_(), *others)] == [True, False]
    assert_same_both_ways(patched, original, (q, *others), learning=1, call=only_queries)
    assert_served(patched, "rotary", device, forward=2, backward=1)


def test_tables_that_need_gradients():
    original, patched = rotating()
    assert_same_both_ways(patched, original, rotary_inputs())
    assert "two of its results" in report(patched).regions[""]


def test_a_table_changed_before_backward_raises_as_it_would():
    for model in rotating():
        q, k, cos, sin = rotary_inputs()
        result = model(q.requires_grad_(), k, cos, sin)[0]
        cos.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    assert_served(model, "rotary", "cpu", forward=1)


def test_second_derivatives_and_a_second_backward(device):
    def twice(model, q, k, cos, sin):
        loss = sum((each * each * noise_like(each)).sum() for each in model(q, k, cos, sin))
        first = torch.autograd.grad(loss, (q, k), retain_graph=True)
        assert_same(torch.autograd.grad(loss, (q, k), retain_graph=True), first)
        return torch.autograd.grad(loss, (q, k), create_graph=True)

    original, patched = rotating()
    assert_same_both_ways(patched, original, rotary_inputs(device=device), learning=2, call=twice)
    assert kernel_calls(patched, "rotary", device) == (1, 0)
    assert all_calls(patched, "rotary")[f"{device} backward"] >= 4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("counted", [False, True])
def test_checkpointing(reentrant, counted, device):
    inputs, found = rotary_inputs(device=device), []
    for model in rotating():
        q, k = (each.detach().requires_grad_() for each in inputs[:2])
        with FlopCounterMode(display=False) if counted else nullcontext():
            results = checkpoint(partial(used_on_both_sides, model), q, k, *inputs[2:], use_reentrant=reentrant)
        torch.autograd.backward(results, [noise_like(each) for each in results])
        found.append((results, q.grad, k.grad))
    assert_same(*found)
    assert all_calls(model, "rotary")[f"{device} backward"] == (0 if counted and not reentrant else 2)
