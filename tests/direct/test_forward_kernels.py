"""The forward kernels, through `ops`, against eager PyTorch."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, ROUNDINGS, assert_same, eager_layer_norm, eager_rms_norm, randn, served_by

from hf_fastnorm import ops
from hf_fastnorm.bits import same_bits

pytestmark = pytest.mark.usefixtures("no_grad")


def check_rms(x, weight, backend, residual=None, eps=1e-6, rounding="llama"):
    before = [tensor.clone() for tensor in (x, weight, residual) if tensor is not None]
    with served_by(backend):
        if residual is None:
            assert_same(
                ops.rms_norm(x, weight, eps, rounding=rounding, backend=backend),
                eager_rms_norm(x, weight, eps, rounding),
            )
        else:
            total = x + residual
            expected = eager_rms_norm(total, weight, eps, rounding), total
            assert_same(ops.add_rms_norm(x, residual, weight, eps, rounding=rounding, backend=backend), expected)
    assert_same([tensor.clone() for tensor in (x, weight, residual) if tensor is not None], before)


def check_layer(x, weight, bias, backend, residual=None, eps=1e-5):
    with served_by(backend):
        if residual is None:
            assert_same(ops.layer_norm(x, weight, bias, eps, backend=backend), eager_layer_norm(x, weight, bias, eps))
        else:
            total = x + residual
            expected = eager_layer_norm(total, weight, bias, eps), total
            assert_same(ops.add_layer_norm(x, residual, weight, bias, eps, backend=backend), expected)


def check_all(x, backend, residual=None, eps=1e-6):
    weight, bias = (randn(x.shape[-1], dtype=x.dtype, device=x.device) for _ in range(2))
    for other in (None, torch.randn_like(x) if residual is None else residual):
        check_rms(x, weight, backend, other, eps)
        check_layer(x, weight, bias, backend, other, eps)


@pytest.mark.parametrize("width", [1, 3, 17, 64, 96, 128, 130, 312, 384, 576, 769, 1536, 3584, 4096, 5120, 8192, 16384])
def test_widths_and_row_counts(target, width):
    device, backend = target
    for rows in (1, 5, 300) if backend == "triton" else (1, 2, 5, 9, 33, 300):
        check_all(randn(rows, width, device=device) + 5, backend)
    check_all(randn(301, width, dtype=torch.bfloat16, device=device), backend)


@pytest.mark.parametrize("width", [32768, 65537])
def test_very_wide_rows(device, width):
    check_all(randn(3, width, device=device), device)


def test_one_very_wide_row_runs_in_pytorch_on_the_cpu():
    x = randn(1, 65537)
    with served_by("original code: eager's sum of a single row"):
        assert_same(ops.rms_norm(x), eager_rms_norm(x, None))


@pytest.mark.parametrize("rows", [65535, 65536, 70000])
def test_many_rows(target, rows):
    check_all(randn(rows, 24, device=target[0]), target[1])


def test_no_rows(device):
    x, weight = randn(2, 0, 64, device=device), randn(64, device=device)
    assert_same(ops.add_rms_norm(x, x, weight), (eager_rms_norm(x, weight), x))
    assert_same(ops.layer_norm(x, weight, weight), eager_layer_norm(x, weight, weight))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_pair_of_dtypes(target, rounding, dtype):
    device, backend = target
    for weight_dtype in (*DTYPES, None):
        weight = weight_dtype and randn(256, dtype=weight_dtype, device=device)
        check_rms(randn(20, 256, dtype=dtype, device=device), weight, backend, rounding=rounding)


def test_sums_of_mixed_dtypes(target):
    device, backend = target
    weight = randn(256, device=device)
    for first, second in itertools.permutations(DTYPES, 2):
        x, residual = randn(20, 256, dtype=first, device=device), randn(20, 256, dtype=second, device=device)
        check_rms(x, weight, backend, residual)
        check_layer(x, weight, weight, backend, residual)


def test_layer_norm_with_and_without_parameters(target, dtype):
    device, backend = target
    x, weight = randn(20, 200, dtype=dtype, device=device), randn(200, dtype=dtype, device=device)
    check_layer(x, weight, None, backend)
    check_layer(x, None, None, backend)
    if device == "cpu":  # only there does torch take float32 parameters with half-precision input
        check_layer(x, weight.float(), weight.float(), backend)


def test_layer_norm_under_autocast(target):
    device, backend = target
    x, weight = randn(20, 256, dtype=torch.bfloat16, device=device), randn(256, device=device)
    with torch.autocast(device, torch.bfloat16):
        check_layer(x, weight, weight, backend)


@pytest.mark.parametrize("size", [0.001, 16])
def test_gemma_weights_of_extreme_size(target, size):
    device, backend = target
    weight = (size * (1 + torch.randn(256, device=device) / 8)).bfloat16()
    check_rms(randn(20, 256, dtype=torch.bfloat16, device=device), weight, backend, rounding="gemma")


def test_awkward_values(target, dtype):
    device, backend = target
    limits = torch.finfo(dtype)
    x = randn(20, 256, device=device)
    x[0] = 1000 + x[0] / 20
    x[1], x[2] = 0, 3
    x[3, 5], x[4, 7], x[5, 9] = torch.inf, -torch.inf, torch.nan
    x[6] *= limits.smallest_normal / 16
    x[7] *= limits.max**0.5 * 4
    x[8] = limits.max * 0.75
    x[9] *= 1e-20
    x = x.to(dtype)
    for eps in (1e-12, 0.0):
        check_all(x, backend, residual=x.clone(), eps=eps)


LAYOUTS = {
    "heads of a packed QKV": lambda make: make(2, 7, 3, 4, 128)[:, :, 1],
    "transposed heads": lambda make: make(2, 7, 4, 128).transpose(1, 2),
    "transposed heads of one token": lambda make: make(2, 1, 4, 128).transpose(1, 2),
    "transposed odd rows": lambda make: make(5, 7, 131).transpose(0, 1),
    "one batch of a transposed tensor": lambda make: make(7, 1, 128).transpose(0, 1),
    "last token": lambda make: make(1, 7, 128)[:, -1:],
    "stepped rows": lambda make: make(40, 128)[::2],
    "stepped columns": lambda make: make(20, 256)[:, ::2],
    "odd row stride": lambda make: make(20, 131)[:, :128],
    "expanded": lambda make: make(1, 7, 128).expand(3, 7, 128),
    "one dimension": lambda make: make(128),
    "five dimensions with gaps": lambda make: make(3, 4, 4, 4, 136)[:2, :3, :3, :3, :128],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout):
    device, backend = target
    for dtype in (torch.float32,) if backend == "triton" else (torch.float32, torch.bfloat16):
        x = LAYOUTS[layout](lambda *shape: randn(*shape, dtype=dtype, device=device))  # noqa: B023
        check_all(x, backend, residual=randn(*x.shape, dtype=dtype, device=device))


def test_rows_that_are_not_innermost(device):
    x, weight = randn(128, 20, device=device).T, randn(128, device=device)
    check_layer(x, weight, weight, device)
    with served_by("original code: the normalised dimension is not the innermost"):
        assert_same(ops.rms_norm(x, weight), eager_rms_norm(x, weight))


@pytest.mark.parametrize("shifted", range(3))
def test_misaligned_tensor_after_an_aligned_call(target, shifted):
    device, backend = target
    buffers = [randn(size + 1, device=device) for size in (20 * 256, 256, 256)]
    for offset in (0, 1, 0):
        x, weight, bias = (each[1:] if offset and index == shifted else each[:-1] for index, each in enumerate(buffers))
        x = x.view(20, 256)
        check_rms(x, weight, backend)
        with served_by("original code: a tensor does not start" if offset and device == "cuda" else backend):
            assert_same(ops.layer_norm(x, weight, bias, backend=backend), eager_layer_norm(x, weight, bias))


def test_float64_runs_in_pytorch(device):
    x, weight = randn(4, 64, dtype=torch.float64, device=device), randn(64, dtype=torch.float64, device=device)
    with served_by("original code: there are no kernels for float64", count=2):
        assert_same(ops.rms_norm(x, weight), eager_rms_norm(x, weight))
        assert_same(ops.layer_norm(x, weight, weight), eager_layer_norm(x, weight, weight))


@st.composite
def views(draw, shape, dtype, device):
    """A tensor of this shape, cut from a larger one whose leading dimensions lie in any order."""
    order = [*draw(st.permutations(range(len(shape) - 1))), len(shape) - 1]
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    margins = [draw(st.sampled_from([0, 0, 8])) for _ in shape]
    whole = randn(*(shape[dim] * steps[dim] + margins[dim] for dim in order), dtype=dtype, device=device)
    whole = whole.permute([order.index(dim) for dim in range(len(shape))])
    return whole[tuple(slice(0, size * step, step) for size, step in zip(shape, steps, strict=True))]


@pytest.mark.parametrize("rounding", [*ROUNDINGS, "layer"])
def test_any_shape_stride_and_dtype(device, rounding):
    @settings(max_examples=150 if device == "cpu" else 25)
    @given(st.data())
    def check(data):
        width = data.draw(st.integers(2, 700) | st.integers(1, 160).map(lambda n: 8 * n))
        shape = (*data.draw(st.lists(st.integers(1, 5), max_size=3)), width)
        dtype, weight_dtype = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from(DTYPES))
        x = data.draw(views(shape, dtype, device))
        residual = data.draw(st.none() | views(shape, dtype, device))
        if rounding == "layer":
            weight, bias = (randn(width, dtype=dtype, device=device) for _ in range(2))
            check_layer(x, weight, bias, device, residual)
        else:
            check_rms(x, randn(width, dtype=weight_dtype, device=device), device, residual, rounding=rounding)

    check()


@pytest.mark.parametrize("width", [64, 769, 4096])
def test_batch_invariance(target, width):
    device, backend = target
    x, weight = randn(300, width, device=device), randn(width, device=device)
    for norm in (ops.rms_norm, ops.layer_norm):
        with served_by(backend, count=7):
            whole = norm(x, weight, numerics="batch_invariant", backend=backend)
            for part in (slice(7, 8), slice(1, 3), slice(2, 7), slice(9, 18), slice(3, 103)):
                assert same_bits(norm(x[part], weight, numerics="batch_invariant", backend=backend), whole[part])
            assert same_bits(norm(x.T.contiguous().T, weight, numerics="batch_invariant", backend=backend), whole)
        torch.testing.assert_close(whole, norm(x, weight))


def test_thread_count_changes_nothing():
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            check_all(randn(1001, 576), "cpu")
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, w: ops.rms_norm(x, w[:5]), ValueError, r"weight must have the shape \(8,\)"),
        (lambda x, w: ops.rms_norm(x.long(), w), TypeError, "input must have the dtype"),
        (lambda x, w: ops.rms_norm([1.0], w), TypeError, "x must be a tensor"),
        (lambda x, w: ops.rms_norm(None, w), TypeError, "x must be a tensor"),
        (lambda x, w: ops.rms_norm(x[0, 0], w), ValueError, "hidden"),
        (lambda x, w: ops.rms_norm(x, w, -1.0), ValueError, "eps must be zero or more"),
        (lambda x, w: ops.rms_norm(x, w, "1e-6"), TypeError, "eps must be a number"),
        (lambda x, w: ops.rms_norm(x, w, rounding="best"), ValueError, "rounding must be one of"),
        (lambda x, w: ops.rms_norm(x, w, numerics="fast"), ValueError, "numerics must be one of"),
        (lambda x, w: ops.rms_norm(x, w.to("meta")), ValueError, "weight is on the device meta"),
        (lambda x, w: ops.add_rms_norm(x, x[:1], w), ValueError, "residual must have the shape"),
        (lambda x, w: ops.add_layer_norm(x, None, w), TypeError, "residual must be a tensor"),
        (lambda x, w: ops.layer_norm(x, w, w[:5]), ValueError, "bias must have the shape"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(randn(3, 8), randn(8))
