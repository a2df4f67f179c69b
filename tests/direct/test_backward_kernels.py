"""The backward kernels, through `ops` and single modules, against autograd."""

import pytest
import torch
from support import (
    DTYPES,
    ROUNDINGS,
    all_calls,
    assert_same,
    eager_layer_norm,
    eager_rms_norm,
    randn,
    randomise_norms,
    served_by,
    with_patched_copy,
)
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastnorm import direct, ops


def gradients(function, leaves, seeds):
    """Gradients of `function(*leaves)`, whose outputs with a seed of None stay unused."""
    leaves = [leaf.detach().requires_grad_(leaf.requires_grad) for leaf in leaves]
    used = [(output, seed) for output, seed in zip(function(*leaves), seeds, strict=True) if seed is not None]
    learning = [leaf for leaf in leaves if leaf.requires_grad]
    found = torch.autograd.grad([output for output, _ in used], learning, [seed for _, seed in used], allow_unused=True)
    return [output.detach() for output, _ in used] + [grad for grad in found if grad is not None]


def check(ours, eager, leaves, seeds, label):
    kept = [tensor.clone() for tensor in (*leaves, *seeds) if tensor is not None]
    before = direct.calls.copy()
    actual = gradients(ours, leaves, seeds)
    served = direct.calls - before
    assert_same(actual, gradients(eager, leaves, seeds))
    assert any(each.startswith(label) for each in served), served
    assert not any(each.startswith("original") for each in served), served
    assert_same([tensor.clone() for tensor in (*leaves, *seeds) if tensor is not None], kept)


def learning(*shape, dtype=torch.float32, device="cpu"):
    return randn(*shape, dtype=dtype, device=device).requires_grad_()


def check_plain(x, weight, rounding="llama", grad=None, label=None):
    """x has another use after the norm, as in every pre-norm layer."""
    output = eager_rms_norm(x, weight, rounding=rounding)
    check(
        lambda x, w: (ops.rms_norm(x, w, rounding=rounding), x * 3),
        lambda x, w: (eager_rms_norm(x, w, rounding=rounding), x * 3),
        (x, weight),
        (torch.randn_like(output) if grad is None else grad, torch.randn_like(x)),
        label or f"{x.device.type} backward",
    )


def check_added(x, residual, weight, rounding="llama", uses=(True, True), label=None):
    def eager(x, residual, weight):
        total = x + residual
        return eager_rms_norm(total, weight, rounding=rounding), total

    seeds = [
        torch.randn_like(output) if used else None
        for output, used in zip(eager(x, residual, weight), uses, strict=True)
    ]
    label = label or (f"{x.device.type} backward" if uses[0] else x.device.type)
    check(lambda *leaves: ops.add_rms_norm(*leaves, rounding=rounding), eager, (x, residual, weight), seeds, label)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_recipe_and_pair_of_dtypes(device, rounding, dtype):
    for weight_dtype in DTYPES if device == "cpu" else {dtype, torch.float32}:
        x, residual = (learning(3, 7, 256, dtype=dtype, device=device) for _ in range(2))
        weight = learning(256, dtype=weight_dtype, device=device)
        check_plain(x, weight, rounding)
        check_added(x, residual, weight, rounding)


@pytest.mark.parametrize(
    "shape", [(64,), (1, 3), (1, 4096), (3, 96), (5, 769), (9, 1152), (300, 576), (20, 8192)], ids=str
)
def test_shapes(device, shape):
    x, residual, weight = (learning(*each, device=device) for each in (shape, shape, shape[-1:]))
    check_plain(x, weight)
    check_added(x, residual, weight)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1021, 128), (70001, 128), (3, 1000, 576), (5000, 1024), (16384, 4096), (2050, 8192)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, "llama"), (torch.bfloat16, "llama"), (torch.bfloat16, "gemma")]
)
def test_weight_gradients_of_many_rows(shape, dtype, rounding):
    x, weight = learning(*shape, dtype=dtype, device="cuda"), learning(shape[-1], dtype=dtype, device="cuda")
    check_plain(x, weight, rounding, label="cuda summing backward")
    check_added(x, x.flip(0), weight, rounding, label="cuda")
    if x.ndim == 3:
        check_plain(x.transpose(0, 1), weight, rounding, label="cuda summing backward")
        check_plain(
            x, weight, rounding, x.detach().transpose(0, 1).contiguous().transpose(0, 1), "cuda summing backward"
        )


@pytest.mark.parametrize("uses", [(True, False), (False, True), (True, True)], ids=["output", "sum", "both"])
def test_loss_on_either_result(device, uses):
    x, residual = learning(20, 256, dtype=torch.bfloat16, device=device), learning(20, 256, device=device)
    check_added(x, residual, learning(256, device=device), uses=uses)


@pytest.mark.parametrize("frozen", range(3))
def test_frozen_operands(device, frozen):
    leaves = [learning(*shape, dtype=torch.bfloat16, device=device) for shape in ((20, 256), (20, 256), (256,))]
    leaves[frozen].requires_grad_(False)
    check_added(*leaves)


def test_strided_inputs_and_gradients(device):
    weight = learning(128, device=device)
    plain, transposed = learning(2, 4, 7, 128, device=device), learning(2, 7, 4, 128, device=device).transpose(1, 2)
    for x in (plain, transposed):
        for grad in (
            randn(2, 4, 7, 128, device=device),
            randn(2, 7, 4, 128, device=device).transpose(1, 2),
            randn(2, 4, 7, 256, device=device)[..., ::2],
            randn(1, 1, 1, 128, device=device).expand(x.shape),
            randn(1, device=device).expand(x.shape),
        ):
            check_plain(x, weight, grad=grad)
    check_plain(plain, weight, grad=randn(2, 4, 128, 7, device=device).mT, label="plain PyTorch backward")


def test_layer_norm(device, dtype):
    def eager(x, residual, weight, bias):
        total = x + residual
        return eager_layer_norm(total, weight, bias), total

    leaves = [learning(*shape, dtype=dtype, device=device) for shape in ((20, 200), (20, 200), (200,), (200,))]
    seeds = [randn(20, 200, dtype=dtype, device=device) for _ in range(2)]
    check(ops.add_layer_norm, eager, leaves, seeds, device)
    check(
        lambda *given: [ops.layer_norm(*given)],
        lambda *given: [eager_layer_norm(*given)],
        leaves[1:],
        seeds[:1],
        device,
    )


@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_second_derivatives(device, kind):
    def eager(x, residual, weight):
        total = x + residual
        return eager_rms_norm(total, weight) if kind == "rms" else eager_layer_norm(total, weight, None), total

    def second(function):
        def penalty(*leaves):
            output, total = function(*leaves)
            first = torch.autograd.grad((output.sin() + total.cos()).sum(), leaves, create_graph=True)
            return [sum(grad.square().sum() for grad in first)]

        return gradients(penalty, leaves, [torch.ones((), device=device)])

    leaves = [learning(*shape, device=device) for shape in ((4, 64), (4, 64), (64,))]
    ours = ops.add_rms_norm if kind == "rms" else ops.add_layer_norm
    before = direct.calls[device]
    torch.testing.assert_close(second(ours), second(eager), rtol=1e-4, atol=1e-3)
    assert direct.calls[device] == before + 1


def test_only_the_input_and_one_float_a_row_are_saved(device):
    x, weight = (
        learning(20, 256, dtype=torch.bfloat16, device=device),
        learning(256, dtype=torch.bfloat16, device=device),
    )
    output = ops.rms_norm(x, weight)
    saved = output.grad_fn.saved_tensors
    assert [tensor.shape for tensor in saved if tensor is not x and tensor is not weight] == [(20, 1)]


@pytest.mark.parametrize("function", [ops.add_rms_norm, ops.add_layer_norm])
def test_the_gradient_of_the_sum_includes_the_path_through_the_norm(device, function):
    def eager(x, residual, weight):
        total = x + residual
        return eager_rms_norm(total, weight) if function is ops.add_rms_norm else eager_layer_norm(
            total, weight, None
        ), total

    x, weight, found = learning(4, 64, device=device), learning(64, device=device), []
    for each in (function, eager):
        with served_by(device, count=int(each is function)):
            output, total = each(x, x.flip(0), weight)
        found.append(torch.autograd.grad((output * total).sum(), total))
        assert not each(x.detach(), x.detach(), weight)[1].requires_grad
    assert_same(*found)


def test_a_weight_unfrozen_after_patching(device):
    stock, patched = with_patched_copy(randomise_norms(LlamaRMSNorm(256)).to(device).requires_grad_(False))
    x = learning(20, 256, device=device)
    for model in (stock, patched):
        model(x).sum().backward()
        assert model.weight.grad is None
        model.requires_grad_()(x).square().sum().backward()
    assert_same(patched.weight.grad, stock.weight.grad)
    assert all_calls(patched) == {device: 2, f"{device} backward": 2}


def test_torch_func_and_forward_mode_run_the_original_code():
    stock, patched = with_patched_copy(nn.Sequential(randomise_norms(LlamaRMSNorm(64))).requires_grad_(False))
    x, tangent = randn(3, 64), randn(3, 64)
    patched(x)

    def forward_mode(model):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, tangent))).tangent

    for transform in (lambda f: torch.vmap(f)(x), lambda f: torch.func.jacrev(f)(x), forward_mode):
        assert_same(transform(patched), transform(stock))
    assert all_calls(patched)["cpu"] == 1
