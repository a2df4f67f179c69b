"""A gated activation's result is computed again in the backward pass, instead of being saved by the next layer."""

import contextlib

import pytest
import torch
from support import assert_same, randn, with_patched_copy
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hf_fastnorm.runtime import recompute


class MLP(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32, bias)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


@pytest.fixture
def recomputed(monkeypatch):
    """Gets an entry for each recomputation."""
    calls, compute = [], recompute._Recipe.compute
    monkeypatch.setattr(recompute, "LEAST_BYTES", 0)
    monkeypatch.setattr(recompute._Recipe, "compute", lambda recipe: calls.append(None) or compute(recipe))
    return calls


def mlps(device, bias=False, dtype=torch.bfloat16):
    return with_patched_copy(MLP(bias).to(device, dtype), backend=device)


def check(models, device, run=lambda model, x: model(x).square().sum().backward(), shape=(2, 5, 32)):
    x, found = randn(*shape, dtype=models[0].up.weight.dtype, device=device), []
    for model in models:
        run(model, leaf := x.clone().requires_grad_())
        found.append([each.grad for each in (leaf, *model.parameters()) if each.requires_grad])
    assert_same(*found)


@pytest.mark.parametrize("shape", [(2, 5, 32), (5, 32)])
@pytest.mark.parametrize("bias", [False, True])
def test_the_gradients_are_the_same(bias, shape, device, recomputed):
    check(mlps(device, bias), device, shape=shape)
    assert len(recomputed) == 1


def test_the_result_is_freed(device, recomputed, monkeypatch):
    storages, original = [], recompute.recompute_input
    weak = torch.multiprocessing.reductions.StorageWeakRef

    def spy(result, projected):
        storages.append(weak(result.untyped_storage()))
        original(result, projected)

    monkeypatch.setattr(recompute, "recompute_input", spy)
    output = mlps(device)[1](randn(2, 5, 32, dtype=torch.bfloat16, device=device))
    assert storages[0].expired() and output.grad_fn


def test_autocast_two_backward_passes_a_mode_and_a_changed_activation(device, recomputed):
    def run(model, x):
        with torch.autocast(device, torch.bfloat16):
            loss = model(x).float().square().sum()
        model.act = nn.ReLU()
        loss.backward(retain_graph=True)
        with FlopCounterMode(display=False):
            loss.backward()

    check(mlps(device, dtype=torch.float32), device, run)
    assert len(recomputed) == 2


def test_a_second_derivative_goes_through_it(device, recomputed):
    x, found = randn(5, 32, dtype=torch.bfloat16, device=device), []
    for model in mlps(device):
        (first,) = torch.autograd.grad(model(x).sum(), model.down.weight, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), model.gate.weight))
    assert_same(*found)
    assert recomputed


@pytest.mark.parametrize("case", ["hook", "frozen", "frozen gate", "checkpoint", "offload", "small"])
def test_where_the_result_is_saved_as_usual(case, device, recomputed, monkeypatch):
    def run(model, x):
        if case == "hook":
            model.down.register_forward_pre_hook(lambda module, args: args[0].data.mul_(2) is None or None)
        if case.startswith("frozen"):
            (model.down if case == "frozen" else model.gate).requires_grad_(False)
            x.requires_grad_(False)
        with torch.autograd.graph.save_on_cpu() if case == "offload" else contextlib.nullcontext():
            output = checkpoint(model, x, use_reentrant=False) if case == "checkpoint" else model(x)
        output.square().sum().backward()

    if case == "small":
        monkeypatch.setattr(recompute, "LEAST_BYTES", 1 << 20)
    check(mlps(device), device, run)
    assert not recomputed


def test_an_edited_gate_raises_as_in_stock(device, recomputed):
    for model in mlps(device):
        kept = []
        model.gate.register_forward_hook(lambda module, args, output, kept=kept: kept.append(output))
        loss = model(randn(5, 32, dtype=torch.bfloat16, device=device)).sum()
        kept[0].detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
