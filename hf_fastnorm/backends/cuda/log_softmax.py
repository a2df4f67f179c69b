"""One column of each row's `log_softmax`, and its gradient, by the kernels of csrc/cuda/log_softmax.cu."""

from __future__ import annotations

import struct
from functools import cache, lru_cache

import torch
from torch import Tensor

from ... import _compat
from ...bits import same_bits
from ...errors import BackendFailure, Declined, Mismatch
from ...isolation import isolated
from ...program.program import dtype_name
from ..interface import VECTOR_BYTES
from ..selfcheck import CHECKED_ROWS, NOT_FINITE
from . import nvrtc
from .launch import LoadedKernel

THREADS = 1024  # as in the kernel
TURN = 4 * THREADS  # columns of float32 that they take at a time
# Torch keeps a shorter row in registers or shared memory, and then adds in other orders.
LEAST_ROW_BYTES = 48 * 1024
MAX_ROWS = MAX_COLUMNS = 2**30


def source(logits_dtype: torch.dtype, softmax_dtype: torch.dtype) -> str:
    return (
        f'#include "formats.cuh"\nusing Logits = {dtype_name(logits_dtype)};\n'
        f'using Softmax = {dtype_name(softmax_dtype)};\nconstexpr int kVector = 1;\n#include "log_softmax.cu"\n'
    )


class Kernels:
    """Each takes logits of which `can_read` holds, and one target for each row, without gaps."""

    def __init__(self, text: str, device: torch.device) -> None:
        binary = nvrtc.cubin(text, nvrtc.architecture(device))
        self._forward, self._backward = (
            LoadedKernel.load(binary, name, device.index)._replace(overlaps=False) for name in ("pick", "pick_backward")
        )

    def forward(self, logits: Tensor, targets: Tensor, copy: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The log-probabilities in float32, and the two numbers for each row that `backward` needs.

        `copy` receives the logits. It is a new tensor without gaps.
        """
        picked, statistics = (logits.new_empty((len(targets), count), dtype=torch.float32) for count in (1, 2))
        _launch(self._forward, logits, targets, statistics, picked, 0 if copy is None else copy.data_ptr())
        return picked, statistics

    def backward(self, logits: Tensor, targets: Tensor, statistics: Tensor, grad: Tensor, result: Tensor) -> None:
        """`result` has no gaps. It may be `logits`."""
        _launch(self._backward, logits, targets, statistics.contiguous(), grad.float().contiguous(), result.data_ptr())


def _launch(
    function: LoadedKernel, logits: Tensor, targets: Tensor, statistics: Tensor, picked: Tensor, written: int
) -> None:
    addresses = address_of(logits), targets.data_ptr(), statistics.data_ptr(), picked.data_ptr(), written
    if logits.is_contiguous():
        strides, inner_rows = (logits.shape[-1], 0), 1
    else:
        strides, inner_rows = (logits.stride(0), logits.stride(-2)), logits.shape[1] if logits.ndim == 3 else 1
    arguments = struct.pack("5P2q2i", *addresses, *strides, inner_rows, logits.shape[-1])
    function.bind(len(targets), (THREADS, 1), arguments, ())()


def address_of(tensor: Tensor) -> int:
    """For reading. `data_ptr` would first copy memory that is shared until it is written."""
    start: int = _compat.data_address(tensor)
    return start + int(tensor.storage_offset()) * tensor.itemsize


def can_read(logits: Tensor) -> bool:
    """Eager's order depends on where each row starts, so all must start as they would without gaps."""
    if not logits.is_cuda or address_of(logits) % VECTOR_BYTES:
        return False
    if logits.is_contiguous():
        return True
    if logits.ndim not in (2, 3) or logits.stride(-1) != 1:
        return False
    gaps = (logits.stride(dim) - logits.shape[dim + 1 :].numel() for dim in range(logits.ndim - 1))
    return not any(gap * logits.itemsize % VECTOR_BYTES for gap in gaps)


def kernels_for(logits: Tensor, softmax_dtype: torch.dtype) -> Kernels:
    """Raises `Declined`."""
    width = logits.shape[-1]
    if width * softmax_dtype.itemsize < LEAST_ROW_BYTES or width > MAX_COLUMNS or logits.numel() > MAX_ROWS * width:
        raise Declined("torch has another kernel for rows of this width")
    if not can_read(logits):
        raise Declined("the rows are not aligned")
    if reason := nvrtc.missing(logits.device):
        raise BackendFailure(reason)
    found = _checked_kernels(logits.dtype, softmax_dtype, width, logits.device)
    if isinstance(found, str):
        raise Mismatch(found)
    return found


@lru_cache(maxsize=256)
def _checked_kernels(
    logits_dtype: torch.dtype, softmax_dtype: torch.dtype, width: int, device: torch.device
) -> Kernels | str:
    with isolated(device):
        kernels = _kernels(source(logits_dtype, softmax_dtype), device)
        if agrees(kernels, logits_dtype, softmax_dtype, width, device) and _agrees_in_float32(device):
            return kernels
    what = f"the loss's kernel for {dtype_name(logits_dtype)} at width {width}"
    return f"{what} failed the self-check against torch {torch.__version__}"


@cache
def _agrees_in_float32(device: torch.device) -> bool:
    """Rounding to 16 bits would hide another `exp` or `log`."""
    formats = torch.float32, torch.float32
    return agrees(_kernels(source(*formats), device), *formats, 30_000, device)


def agrees(
    kernels: Kernels, logits_dtype: torch.dtype, softmax_dtype: torch.dtype, width: int, device: torch.device
) -> bool:
    """Whether they give torch's bits on seeded data."""
    generator = torch.Generator(device).manual_seed(0)
    values = torch.empty(CHECKED_ROWS, width, dtype=torch.float32, device=device).normal_(0, 2.5, generator=generator)
    targets = torch.randint(width, (CHECKED_ROWS, 1), generator=generator, device=device)
    # Rounding the logarithm hides the last bit of a sum, unless the sum is barely above 1. So most targets tower
    # over their rows.
    towers = values.logsumexp(1, keepdim=True) + 11.5
    # The columns that a tower's own thread adds weigh about one last bit each, so that their order shows too.
    distances = torch.tensor([*range(-8, 8), *range(-4 * TURN, 4 * TURN, TURN)], device=device)
    beside = towers - values.new_empty(CHECKED_ROWS, len(distances)).uniform_(15, 17, generator=generator)
    values[16:].scatter_(1, (targets[16:] + distances) % width, beside[16:]).scatter_(1, targets[16:], towers[16:])
    values[:4] *= 16  # probabilities that underflow
    for row, value in enumerate(NOT_FINITE, 4):
        values[row, row] = value
    logits = values.to(logits_dtype)
    grad = values.new_empty(CHECKED_ROWS, 1).normal_(generator=generator).to(softmax_dtype)
    grad[8], grad[9] = 0.0, -0.0

    expected = _compat.log_softmax(logits.to(softmax_dtype), 1, False)
    incoming = torch.zeros_like(expected).scatter_(1, targets, grad)
    expected_gradient = _compat.log_softmax_backward_data(incoming, expected, 1, softmax_dtype).to(logits_dtype)
    picked, statistics = kernels.forward(logits, targets, saved := torch.zeros_like(logits))
    is_right = same_bits(picked, expected.gather(1, targets).float()) and same_bits(saved, logits)
    kernels.backward(saved, targets, statistics, grad, saved)
    return is_right and same_bits(saved, expected_gradient)


_kernels = cache(Kernels)
