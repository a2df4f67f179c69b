"""The serving forms and the quantising functions, against their formulas written out afresh."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from support import assert_same, eager_rms_norm, randn, served_by, unit
from torch import nn

from hf_fastnorm import ops, serving
from hf_fastnorm.runtime import plans

SHAPES = [(1, 4096), (3, 5, 96), (7, 769), (300, 1024)]
CODES = [torch.int8, torch.float8_e4m3fn]


@pytest.fixture(params=[*SHAPES, "strided"], ids=str)
def make(request, device, dtype):
    """Makes tensors of one shape and layout, or vectors of their width."""

    def make(vector=False, dtype=dtype, size=1):
        shape = (4, 5, 2, 256) if request.param == "strided" else request.param
        tensor = (randn(*(shape[-1:] if vector else shape), device=device) * size).to(dtype)
        return tensor[:, :, 1].transpose(0, 1) if request.param == "strided" and not vector else tensor

    return make


def with_weight(module, weight):
    module.weight = nn.Parameter(weight)
    return module


def to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def assert_values(actual, expected):
    """For results that keep the layout of the caller's buffer."""
    assert_same([tensor.contiguous() for tensor in actual], [tensor.contiguous() for tensor in expected])


@pytest.mark.parametrize("measured", [None, 7, 64, "odd"])
def test_rms_norm_module(make, device, measured, no_grad):
    x, residual, weight = make(), make(), make(vector=True)
    measured = x.shape[-1] - 3 if measured == "odd" else measured
    norm = with_weight(serving.RMSNorm(x.shape[-1], 1e-5, measured), weight)
    total = x.float() * 0.3 + residual.float()
    with served_by(device, count=2):
        assert_same(norm(x), weight * unit(x, 1e-5, measured).to(x.dtype))
        results = norm(x, residual, 0.3)
    assert results[0] is x and results[1] is residual
    assert_values(results, (unit(total, 1e-5, measured).to(x.dtype) * weight, total.to(x.dtype)))


def test_rms_norm_without_a_weight(device, dtype, no_grad):
    norm = serving.RMSNorm(64, 1e-5, None, False, dtype).to(device)
    x, residual = (randn(5, 64, dtype=dtype, device=device) for _ in range(2))
    total = x.float() + residual.float()
    with served_by(device, count=2):
        assert_same(norm(x), unit(x, 1e-5).to(dtype))
        assert_same(norm(x, residual), (unit(total, 1e-5).to(dtype), total.to(dtype)))
    assert not norm.state_dict() and norm.weight.dtype == serving.RMSNorm(64, dtype=dtype).weight.dtype == dtype
    with pytest.raises(ValueError, match=r"shape \(..., 64\)"):
        norm(x[:, :32])
    for options in ({"has_weight": None}, {"dtype": torch.int8}):
        with pytest.raises(TypeError, match="must be"):
            serving.RMSNorm(64, **options)


def test_one_trace_serves_every_eps_and_scale(device, no_grad):
    x, residual, weight = randn(3, 88, device=device), randn(3, 88, device=device), randn(88, device=device)
    with mock.patch.object(plans, "decompose", wraps=plans.decompose) as trace:
        for eps, scale in ((1e-5, 0.3), (0.5, 1.0), (0.0, -2.0), (2.0, 0.5)):
            norm, total = with_weight(serving.RMSNorm(88, eps), weight), x * scale + residual
            with served_by(device):
                assert_same(norm(x.clone(), residual.clone(), scale), (unit(total, eps) * weight, total))
    assert trace.call_count == 1


def test_gemma_module(make, device, no_grad):
    x, residual, weight = make(), make(), make(vector=True)
    norm, total = with_weight(serving.GemmaRMSNorm(x.shape[-1]), weight), x + residual
    with served_by(device, count=2):
        assert_same(norm(x), eager_rms_norm(x, weight, rounding="gemma"))
        results = norm(x, residual)
    assert results[0] is x and results[1] is residual
    assert_values(results, (eager_rms_norm(total, weight, rounding="gemma"), total))


@pytest.mark.parametrize("is_post", [False, True])
def test_residual_rms_norm(make, device, is_post):
    x, residual, weight, bias = make(), make(), make(vector=True), make(vector=True)
    biased = x + bias
    output = (unit(biased.float() + residual.float() * 1.7, 1e-5) * weight.float()).to(x.dtype)
    expected = output, output if is_post else biased + residual * 1.7
    before, buffers = (x.clone(), residual.clone()), (make(), make())
    with served_by(device, count=2):
        results = serving.residual_rms_norm(x, weight, 1e-5, 1.7, residual, bias, *buffers, is_post)
        assert results[0] is buffers[0] and results[1] is buffers[1]
        assert_values((*results, x, residual), (*expected, *before))
        results = serving.residual_rms_norm(x, weight, 1e-5, 1.7, residual, bias, is_post=is_post)
    assert results[0] is x and results[1] is residual
    assert_values(results, expected)


def test_functions_without_a_residual(make, device):
    x, weight, bias, buffer = make(), make(vector=True), make(vector=True), make()
    before, expected = x.clone(), eager_rms_norm(x, weight, 1e-5, "fp32")
    with served_by(device, count=3):
        assert_same(serving.rms_norm(x, weight), expected)
        assert serving.rms_norm(x, weight, output=buffer) is buffer
        output, passed = serving.residual_rms_norm(x, weight, residual_bias=bias, residual_output=buffer)
    assert passed is buffer
    assert_values((buffer, output, x), (expected, eager_rms_norm(x + bias, weight, 1e-5, "fp32"), before))


def test_smoothquant_norms(make, device, no_grad):
    x, residual, weight = make(), make(), make(vector=True, size=20)
    total = x + residual
    with served_by(device, count=2):
        assert_same(with_weight(serving.RMSNormQuant(x.shape[-1]), weight)(x), to_int8(unit(x, 1e-6) * weight))
        results = with_weight(serving.AddResidualRMSNormQuant(x.shape[-1]), weight)(x, residual, None)
    assert results[1] is residual
    assert_values(results, (to_int8(unit(total, 1e-6) * weight), total))


@pytest.mark.parametrize("per_token", [False, True])
def test_dequantising_modules(make, device, per_token, no_grad):
    x, residual, weight = make(dtype=torch.int32, size=3000), make(), make(vector=True, size=20)
    scale = torch.rand(x.shape[:-1].numel(), device=device) + 0.5
    factor = torch.tensor(0.0013, device=device) * (scale.view(*x.shape[:-1], 1) if per_token else 1)
    total = x.float() * factor + residual.float()
    norm = with_weight(serving.DequantAddResidualRMSNormQuant(x.shape[-1], 0.0013, per_token), weight)
    with served_by(device, count=3):
        assert_same(serving.AddResidual()(residual, residual, scale), residual + residual)
        assert_same(serving.DequantAddResidual(0.0013, per_token)(x, residual, scale), total.to(residual.dtype))
        results = norm(x, residual, scale)
    assert results[1] is residual
    assert_values(results, (to_int8(unit(total, 1e-6) * weight), total.to(residual.dtype)))


def to_codes(values, dtype):
    return to_int8(values) if dtype == torch.int8 else values.clamp(-448, 448).to(dtype)


@pytest.mark.parametrize("codes", CODES, ids=["int8", "fp8"])
def test_quantising_functions(make, device, codes):
    x, residual, weight = make(), make(), make(vector=True)
    total = x + residual
    values = unit(total, 1e-6) * weight
    scale = values.abs().amax(-1, keepdim=True) / torch.tensor(127.0 if codes == torch.int8 else 448.0, device=device)
    with served_by(device, count=3):
        assert_values(
            ops.add_rms_norm_quant(x, residual, weight, dtype=codes), (to_codes(values / scale, codes), scale, total)
        )
        for given in (scale / 3, torch.tensor(0.02, device=device)):
            actual, returned = ops.rms_norm_quant(total, weight, dtype=codes, scale=given)
            assert returned is given
            assert_same(actual, to_codes(values / given, codes))


def test_int8_ties_go_to_even_and_saturate(device):
    weight = torch.tensor([0.5, 1.5, 2.5, 127.6, 300, 1e30, torch.inf, torch.nan], device=device)
    weight = torch.cat([weight, -weight])
    with served_by(device):
        codes, _ = ops.rms_norm_quant(torch.ones(1, 16, device=device), weight, 0.0, scale=1.0)
    assert codes.tolist() == [[0, 2, 2, 127, 127, 127, 127, 0, 0, -2, -2, -128, -128, -128, -128, 0]]


def test_every_float8_rounding(device):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device).short().view(torch.bfloat16).float()
    for part in weight.view(16, -1):
        with served_by(device):
            codes, _ = ops.rms_norm_quant(
                torch.ones(1, 4096, device=device), part, 0.0, dtype=torch.float8_e4m3fn, scale=1.0
            )
        assert_same(codes[0], to_codes(part, torch.float8_e4m3fn))


@pytest.mark.parametrize("codes", CODES, ids=["int8", "fp8"])
def test_dead_rows_and_channels_give_finite_scales(device, codes):
    x, weight = randn(3, 64, device=device), randn(64, device=device)
    x[1], weight[5] = 0, 0
    with served_by(device):
        actual, scale = ops.rms_norm_quant(x, weight, dtype=codes)
    assert scale.isfinite().all() and (scale > 0).all()
    assert not actual.float()[1].any() and not actual.float()[:, 5].any()


def test_dequant_scale_is_state_that_no_cast_rounds():
    for module in (serving.DequantAddResidualRMSNormQuant(8, 0.1234567), serving.DequantAddResidual(0.1234567)):
        state = copy.deepcopy(module.half().to(torch.bfloat16)).state_dict()
        assert_same(state["dequant_scale"], torch.tensor(0.1234567))
        module.load_state_dict({**state, "dequant_scale": torch.tensor(2.0)})
        assert module.dequant_scale == 2.0
        with pytest.raises(RuntimeError, match=r"Missing key.*dequant_scale"):
            module.load_state_dict({name: value for name, value in state.items() if name != "dequant_scale"})
    module.state_dict()["dequant_scale"].copy_(4.0)  # as vLLM loads weights
    assert module(torch.ones(1, 8, dtype=torch.int32), torch.ones(1, 8)).tolist() == [[5.0] * 8]


@pytest.mark.gpu
def test_dequantising_never_synchronises():
    norm = serving.DequantAddResidualRMSNormQuant(64, 0.01).cuda()
    arguments = randn(4, 64, device="cuda").int(), randn(4, 64, device="cuda"), torch.ones(4, device="cuda")
    norm(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with served_by("cuda"):
            norm(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_in_place_calls_advance_the_version(device):
    x, residual = randn(4, 64, device=device), randn(4, 64, device=device)
    product = (torch.ones_like(x, requires_grad=True) * residual).sum()
    versions = x._version, residual._version
    with served_by(device):
        serving.RMSNorm(64).to(device)(x, residual)
    assert x._version > versions[0] and residual._version > versions[1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_interleaved_halves_of_one_buffer_do_not_overlap(device):
    x, residual = randn(4, 128, device=device).chunk(2, -1)
    total = x + residual
    with served_by(device):
        serving.GemmaRMSNorm(64).to(device)(x, residual)
    assert_values((x, residual), (eager_rms_norm(total, None), total))


def test_the_reference_runs_where_there_is_no_kernel():
    x, residual = randn(64, 4).T, randn(64, 4).T
    total = x + residual
    with served_by("original code", count=2):
        serving.GemmaRMSNorm(64)(x, residual)
        assert serving.RMSNormQuant(64).to("meta")(x.to("meta")).dtype == torch.int8
    assert_same((x, residual), (eager_rms_norm(total, None), total))


NORM = serving.RMSNorm(8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda b: NORM(b[:4], b[4:7]), ValueError, "residual must have the shape"),
        (lambda b: NORM(b[:4, :4], b[4:, :4]), ValueError, "weight must have the shape"),
        (lambda b: NORM(b[:4], b[4:].half()), TypeError, "residual must have the input's dtype"),
        (lambda b: NORM(b[:4].double(), b[4:].double()), TypeError, "must have the dtype"),
        (lambda b: NORM(b[:4], b[4:].to("meta")), ValueError, "device meta"),
        (lambda b: NORM(b[:4], b[2:6]), ValueError, "overlap"),
        (lambda b: NORM(b, b), ValueError, "overlap"),
        (lambda b: NORM(b[:4], b[4:5].expand(4, 8)), ValueError, "overlaps itself"),
        (lambda b: NORM(b[:4], b[4:].clone().requires_grad_()), RuntimeError, "cannot track gradients"),
        (lambda b: NORM(b[:4], b[4:], "big"), TypeError, "scale must be a number"),
        (lambda b: serving.rms_norm(b[:4], b[7], output=b[4:]), ValueError, "overlaps `weight`"),
        (lambda b: serving.rms_norm(b[:4], b[7], output=b[1:5]), ValueError, "overlaps `x`"),
        (lambda b: serving.DequantAddResidual()(b[:4], b[4:]), TypeError, "int32"),
        (lambda b: serving.DequantAddResidual()(b[:4].int(), b[4:], b[0, :3]), ValueError, "one for each row"),
        (lambda b: serving.RMSNorm(8, var_hidden_size=9), ValueError, "var_hidden_size"),
        (lambda b: ops.rms_norm_quant(b, b[0], dtype=torch.uint8), TypeError, "dtype must be"),
        (lambda b: ops.rms_norm_quant(b, b[0], scale=0.0), ValueError, "scale must be positive"),
        (lambda b: ops.rms_norm_quant(b, b[0], scale=np.float32(-1)), ValueError, "scale must be positive"),
        (lambda b: ops.rms_norm_quant(b, b[0], scale="0.1"), TypeError, "scale must be a number"),
        (lambda b: serving.rms_norm(b, b[0].clone(), [1e-6], b), TypeError, "eps must be a number"),
    ],
)
def test_bad_arguments_raise_before_anything_is_written(call, error, words):
    NORM(randn(4, 8), randn(4, 8))  # a remembered route must not skip the checks
    buffer = randn(8, 8)
    before = buffer.clone()
    with pytest.raises(error, match=words):
        call(buffer)
    assert torch.equal(buffer, before)
