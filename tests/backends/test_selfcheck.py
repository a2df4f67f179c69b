"""A kernel that is not exact is never used."""

import functools
from unittest import mock

import pytest
import torch
from support import all_calls, assert_same, randn, randomise_norms, with_patched_copy
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastnorm import errors, report
from hf_fastnorm.backends import cpu, selfcheck, stepcheck
from hf_fastnorm.backends.cuda import blueprint, order
from hf_fastnorm.program import operations
from hf_fastnorm.program.evaluate import evaluate
from hf_fastnorm.runtime import region


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(errors, "_warned", {})
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(region, "_pools", {})
    monkeypatch.setattr(stepcheck, "_statistic_agrees", functools.cache(stepcheck._statistic_agrees.__wrapped__))


class KernelInPyTorch:
    """The program with every rounding in place, and the given statistics or functions in place of torch's."""

    widest_sum = 0

    def __init__(self, program, replaced):
        self.program, self.replaced = program, replaced

    def bind(self, jobs):
        (job,), count = jobs, len(self.program.inputs)

        def launch(*tensors):
            matrices = [
                tensors[operand.tensor].detach().view(-1, slot.width)
                for operand, slot in zip(job.operands, self.program.slots, strict=False)
            ]
            table = (
                operations.FUNCTIONS if self.replaced.keys() & operations.FUNCTIONS.keys() else operations.STATISTICS
            )
            with mock.patch.dict(table, self.replaced):
                results = evaluate(self.program, matrices[:count], job.constants, job.rows)
            for matrix, result in zip(matrices[count:], results, strict=False):
                matrix.copy_(result)
            return True

        return launch


def use_kernels_with(monkeypatch, **statistics):
    kernel = functools.cache(lambda program, *layout: KernelInPyTorch(program, statistics))
    monkeypatch.setattr(cpu, "_kernel", kernel)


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
    use_kernels_with(monkeypatch, mean=backwards)
    assert_falls_back(*llama_norms(width, dtype), [randn(rows, width, dtype=dtype) for rows in (1, 1, 3, 100)])


def test_the_same_kernel_in_eagers_order_passes(monkeypatch, dtype, no_grad):
    use_kernels_with(monkeypatch, mean=in_order)
    stock, patched = llama_norms(576, dtype)
    x = randn(3, 576, dtype=dtype)
    assert_same(patched(x), stock(x))
    assert all_calls(patched) == {"cpu": 1}


@pytest.mark.gpu
def test_the_cuda_kernel_with_the_wrong_lanes_fails(monkeypatch, no_grad):
    monkeypatch.setattr(blueprint, "order_of", lambda operation, width, rows, exact: order.mean_order(512, width))
    assert_falls_back(*llama_norms(4096, torch.bfloat16, "cuda"), [randn(1, 4096, dtype=torch.bfloat16, device="cuda")])


def test_a_named_back_end_raises_instead(monkeypatch, no_grad):
    use_kernels_with(monkeypatch, mean=backwards)
    with pytest.raises(RuntimeError, match=r"the cpu back end cannot run: .* failed the self-check"):
        llama_norms(576, torch.float32, backend="cpu")[1](randn(3, 576))


def test_batch_invariant_numerics_take_another_order_but_no_wrong_result(monkeypatch, no_grad):
    x = randn(3, 576)
    use_kernels_with(monkeypatch, mean=backwards)
    _, patched = llama_norms(576, torch.float32, numerics="batch_invariant")
    patched(x)
    assert all_calls(patched) == {"cpu": 1}
    use_kernels_with(monkeypatch, mean=lambda squares: 1.1 * in_order(squares))
    assert_falls_back(*llama_norms(576, torch.bfloat16, numerics="batch_invariant"), [x.bfloat16()])


def test_a_backward_that_autograd_disagrees_with_is_not_used(monkeypatch):
    use_kernels_with(monkeypatch, sum=lambda terms: terms.flip(-1).sum(-1, keepdim=True))
    models = llama_norms(576, torch.bfloat16)
    x, seed = randn(3, 576, dtype=torch.bfloat16).requires_grad_(), randn(3, 576, dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="failed the self-check") as caught:
        assert_same(*(torch.autograd.grad(model(x), (x, model.weight), seed) for model in models))
    assert len(caught) == 1
    forward, backward = all_calls(models[1])
    assert forward == "cpu" and backward.startswith("plain PyTorch backward")
    assert "failed the self-check" in report(models[1]).patched[""]


def test_the_random_state_is_left_alone(device):
    _, patched = llama_norms(584, torch.float32, device)
    x = randn(2000, 584, device=device).requires_grad_()
    states = [torch.get_rng_state, *([torch.cuda.get_rng_state] if device == "cuda" else [])]
    before = [state() for state in states]
    patched(x).sum().backward()
    assert selfcheck._verdicts and all(selfcheck._verdicts.values())
    assert_same([state() for state in states], before)
