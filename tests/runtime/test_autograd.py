"""A region's backward pass holds up under all that autograd lets a program do."""

import gc
import threading
import weakref

import pytest
import torch
from regions import BF16, WIDTH, Gated, Rotates, rotary_inputs
from support import all_calls, assert_same, randn, randomise_norms, unit, with_patched_copy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm, rotate_half

from hf_fastnorm import patch_model
from hf_fastnorm.patching.patch import patch_of


def rotate(q, k, cos, sin):
    return tuple(each * cos[:, None] + rotate_half(each) * sin[:, None] for each in (q, k))


CASES = {
    "norm": lambda: (randomise_norms(LlamaRMSNorm(WIDTH)).to(BF16), [randn(2, 9, WIDTH, dtype=BF16)]),
    "activation": lambda: (Gated("relu2"), [randn(2, 9, WIDTH, dtype=BF16) for _ in range(2)]),
    "rotary": lambda: (Rotates(rotate), list(rotary_inputs())),
}


def assert_same_outcome(kind, work):
    """`work` takes a function of one tensor, and that tensor."""
    module, (first, *others) = CASES[kind]()
    stock, patched = with_patched_copy(module, backend="cpu")

    def outcome(model):
        torch.manual_seed(1)
        return work(lambda x: model(x, *others)[0], first.detach().requires_grad_())

    assert_same(outcome(patched), outcome(stock))
    assert all_calls(patched, kind)["cpu"]


def batched(function, x):
    output = function(x)
    return torch.autograd.grad(output, x, randn(3, *output.shape, dtype=BF16), is_grads_batched=True)


def mapped(function, x):
    output = function(x)
    return torch.vmap(lambda grad: torch.autograd.grad(output, x, grad))(randn(3, *output.shape, dtype=BF16))


def backward_in_compiled_code(function, x):
    torch._dynamo.reset()
    output = checkpoint(function, x, use_reentrant=False)
    torch.compile(lambda output: (output * 2).sum().backward(), backend="eager")(output)
    return x.grad


def backward_while_another_thread_compiles(function, x):
    torch._dynamo.reset()
    output, compiling, done = checkpoint(function, x, use_reentrant=False), threading.Event(), threading.Event()

    def waiting(graph, _):
        compiling.set(), done.wait()
        return graph

    thread = threading.Thread(target=torch.compile(lambda: torch.ones(1) + 1, backend=waiting))
    thread.start(), compiling.wait()
    try:
        return torch.autograd.grad(output.sum(), x)
    finally:
        done.set(), thread.join()


@pytest.mark.parametrize("work", [batched, mapped, backward_in_compiled_code, backward_while_another_thread_compiles])
@pytest.mark.parametrize("kind", CASES)
def test_other_ways_to_run_the_backward_pass(kind, work):
    assert_same_outcome(kind, work)


def test_gradients_switched_on_inside_inference_mode():
    def work(function, x):
        function(x)
        with torch.inference_mode(), torch.enable_grad():
            return function(x + 1)

    assert_same_outcome("norm", work)


def test_a_saved_tensor_that_comes_back_otherwise_is_not_given_to_a_kernel():
    norm, x = patch_model(LlamaRMSNorm(WIDTH)), randn(9, WIDTH).requires_grad_()
    (exact,) = torch.autograd.grad(norm(x).sum(), x)
    output = norm(x)
    norm.weight.data = norm.weight.data.to(BF16)  # ones
    assert_same(torch.autograd.grad(output.sum(), x)[0], exact)

    output = norm(x)
    norm.weight.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="must match the size"):
        output.sum().backward()
    assert sum(count for label, count in all_calls(norm).items() if "another dtype or shape" in label) == 1


class Grouped(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * unit(x.view(*x.shape[:-1], 2, -1), 1e-6).view(x.shape).to(x.dtype)


def test_a_run_at_full_size_holds_no_more_than_the_original_code(monkeypatch, no_grad):
    x, alive, counts = randn(3, 999, WIDTH, dtype=BF16), weakref.WeakSet(), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.numel() == x.numel() and result.is_cpu:
                alive.add(result.untyped_storage())
                counts.append(len(alive - {x.untyped_storage()}))
            return result

    stock, patched = with_patched_copy(Grouped(WIDTH).to(BF16))
    with Counting():
        stock(x)
    most, counts[:] = max(counts), []
    monkeypatch.setattr("hf_fastnorm.runtime.plans.without_modes", Counting)
    patched(x)
    assert 0 < max(counts) <= most and all_calls(patched) == {"cpu": 1}


def test_the_probes_go_with_the_last_model():
    norm = patch_model(nn.LayerNorm(1))
    norm(randn(9, 1))
    assert all_calls(norm) == {"cpu": 1}
    plans = weakref.ref(patch_of(norm).regions["forward"]._recent[0])
    del norm
    gc.collect()
    assert plans() is None


def test_probes_that_autograd_will_not_need_keep_no_memory(no_grad):
    norm = patch_model(LlamaRMSNorm(WIDTH))
    norm(randn(9, WIDTH))
    assert all_calls(norm) == {"cpu": 1}
    traces = patch_of(norm).regions["forward"]._recent[0]._decompositions.values()
    probes = [probe for traced in traces if not traced.nodes for probe in traced.operators.log.probes]
    assert probes and not any(probe.untyped_storage().nbytes() for probe in probes)
