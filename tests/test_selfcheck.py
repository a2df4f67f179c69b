"""A kernel that is not exact is never used."""

import functools

import pytest
import torch
from support import all_calls, assert_same, randn, randomise_norms, with_patched_copy
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastnorm import reference, report
from hf_fastnorm.backends import cpu, cuda, cuda_order, errors, selfcheck
from hf_fastnorm.patching import configurations


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(errors, "_warned", {})
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    configurations._group.cache_clear()
    yield
    configurations._group.cache_clear()


class KernelInPyTorch:
    """Llama's recipe with every rounding in place, and the given way to take a mean."""

    def __init__(self, mean, variant):
        self.mean = mean

    def bind(self, geometry, eps, scale):
        def launch(*tensors):
            given = dict(zip(geometry.operands, tensors, strict=True))
            variance = self.mean(given["x"].float().pow(2)) + eps
            given["output"].copy_(given["weight"] * (given["x"].float() * variance.rsqrt()).to(given["x"].dtype))
            given.get("variance", variance).copy_(variance)
            return True

        return launch


def in_order(squares):
    return squares.mean(-1, keepdim=True)


def backwards(squares):
    return squares.flip(-1).mean(-1, keepdim=True)


def llama_norms(width, dtype, device="cpu", **options):
    return with_patched_copy(randomise_norms(LlamaRMSNorm(width)).to(device, dtype), **options)


def assert_falls_back(stock, patched, inputs):
    with pytest.warns(RuntimeWarning, match="failed the self-check") as caught:
        for x in inputs:
            assert_same(patched(x), stock(x))
    assert len(caught) == 1
    assert all(label.startswith("original code") for label in all_calls(patched))
    assert "failed the self-check" in report(patched).patched[""]


@pytest.mark.parametrize("width", [64, 576, 4096])
def test_another_order_of_the_sum_fails(monkeypatch, dtype, width, no_grad):
    monkeypatch.setattr(cpu, "_kernel", functools.cache(functools.partial(KernelInPyTorch, backwards)))
    assert_falls_back(*llama_norms(width, dtype), [randn(rows, width, dtype=dtype) for rows in (1, 1, 3, 100)])


def test_the_same_kernel_in_eagers_order_passes(monkeypatch, dtype, no_grad):
    monkeypatch.setattr(cpu, "_kernel", functools.cache(functools.partial(KernelInPyTorch, in_order)))
    stock, patched = llama_norms(576, dtype)
    x = randn(3, 576, dtype=dtype)
    assert_same(patched(x), stock(x))
    assert all_calls(patched) == {"cpu": 1}


@pytest.mark.gpu
def test_the_cuda_kernel_with_the_wrong_lanes_fails(monkeypatch, no_grad):
    monkeypatch.setattr(cuda, "order_of", lambda variant, rows: cuda_order.mean_order(512, variant.width))
    assert_falls_back(*llama_norms(4096, torch.bfloat16, "cuda"), [randn(1, 4096, dtype=torch.bfloat16, device="cuda")])


def test_a_named_back_end_raises_instead(monkeypatch, no_grad):
    monkeypatch.setattr(cpu, "_kernel", functools.partial(KernelInPyTorch, backwards))
    with pytest.raises(RuntimeError, match=r"the cpu back end cannot run: .* failed the self-check"):
        llama_norms(576, torch.float32, backend="cpu")[1](randn(3, 576))


def test_batch_invariant_numerics_take_another_order_but_no_wrong_result(monkeypatch, no_grad):
    x = randn(3, 576)
    monkeypatch.setattr(cpu, "_kernel", functools.partial(KernelInPyTorch, backwards))
    _, patched = llama_norms(576, torch.float32, numerics="batch_invariant")
    patched(x)
    assert all_calls(patched) == {"cpu": 1}
    monkeypatch.setattr(cpu, "_kernel", functools.partial(KernelInPyTorch, lambda squares: 1.1 * in_order(squares)))
    assert_falls_back(*llama_norms(576, torch.bfloat16, numerics="batch_invariant"), [x.bfloat16()])


def test_a_backward_that_autograd_disagrees_with_is_not_used(monkeypatch):
    written_out = reference.rms_backward

    def changed(*arguments, **keywords):
        results = written_out(*arguments, **keywords)
        return {**results, "input_grad": results["input_grad"] * 1.01}

    monkeypatch.setattr(reference, "rms_backward", changed)
    assert_falls_back(*llama_norms(576, torch.bfloat16), [randn(3, 576, dtype=torch.bfloat16).requires_grad_()])


def test_the_random_state_is_left_alone(device):
    _, patched = llama_norms(584, torch.float32, device)
    x = randn(2000, 584, device=device).requires_grad_()
    states = [torch.get_rng_state, *([torch.cuda.get_rng_state] if device == "cuda" else [])]
    before = [state() for state in states]
    patched(x).sum().backward()
    assert selfcheck._verdicts and all(selfcheck._verdicts.values())
    assert_same([state() for state in states], before)
