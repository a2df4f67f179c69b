"""Finds the order in which torch sums one kind of matrix product, and holds our kernel to torch's result.

Rounding to 16 bits would hide nearly any difference of order. So the check has data of its own, in which each term is
cancelled by another: what is left of a sum is its rounding errors.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ... import native
from ...bits import differing, same_bits
from ...errors import Declined
from .orders import MAX_ROWS, ORDERS, SumOrder
from .products import DTYPES, PANEL, WIDTH_STEP, ProductKernel, ProductSizes, suits

ALIGNMENT = 64  # a library's order may depend on an address, but only on this much of it
DISTINCT = 64  # outputs, whose weights the others repeat. So many rows of a weight fill whole pages.
SAMPLES = 8  # of each output, at least, since two close orders often agree on one
_ROWS = MAX_ROWS + SAMPLES

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # as `F.linear` takes them


class _Data(NamedTuple):
    input: Tensor
    weight: Tensor  # [DISTINCT, width]
    bias: Tensor


def checked_product(multiply: Multiply, input: Tensor, weight: Tensor, bias: Tensor | None) -> ProductKernel:
    """For operands that lie as these do, under torch's present settings. Raises `Declined`."""
    sizes, threads = _sizes_of(input, weight, bias), torch.get_num_threads()
    candidates = [order for order in ORDERS if suits(order, sizes)]
    if not candidates:
        raise Declined("for this number of rows torch is as fast")
    # Threads take whole panels, so with few of those some idle. Only torch's float32 is fast enough for that to matter.
    if sizes.outputs < PANEL * (2 * threads if sizes.dtype == torch.float32 else max(threads // 2, 1)):
        raise Declined("it has too few outputs for this number of threads")
    kernel = None
    for operands in _probes(input, weight, bias, sizes):
        expected = multiply(*operands)
        kernel = kernel or ProductKernel(_orders_of(expected, operands, sizes, candidates), sizes, threads)
        if not (expected.stride() == dense_strides(expected.shape) and same_bits(_run(kernel, *operands), expected)):
            raise Declined("it is summed in none of the orders that we have a faster kernel for")
    assert kernel is not None
    return kernel


def is_readable(tensor: Tensor) -> bool:
    """Not if it is lazily negated, or if its storage has been freed, as offloading does."""
    return not tensor.is_neg() and tensor.untyped_storage().nbytes() > 0


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _sizes_of(input: Tensor, weight: Tensor, bias: Tensor | None) -> ProductSizes:
    outputs, width = weight.shape
    if weight.dtype not in DTYPES or width % WIDTH_STEP or not input.numel():
        raise Declined("no kernel has its dtype and sizes")
    is_plain = input.stride() == dense_strides(input.shape) and weight.stride() in ((width, 1), (1, outputs))
    if not is_plain or (bias is not None and (bias.shape, bias.stride()) != ((outputs,), (1,))):
        raise Declined("an operand is not contiguous")
    if not all(each is None or (each.dtype == weight.dtype and is_readable(each)) for each in (input, weight, bias)):
        raise Declined("an operand has another dtype, is lazily negated or has no storage")
    return ProductSizes(input.numel() // width, outputs, width, weight.dtype, weight.stride(0) == 1)


def _orders_of(
    expected: Tensor, operands: tuple[Tensor, Tensor, Tensor | None], sizes: ProductSizes, candidates: list[SumOrder]
) -> list[SumOrder]:
    """For each row, the candidate that gives the most of torch's first outputs."""
    (input, weight, bias), few = operands, sizes._replace(outputs=PANEL)
    weight = weight[:PANEL].T.contiguous().T if sizes.is_transposed else weight[:PANEL]
    results = [_run(ProductKernel([order] * few.rows, few, 1), input, weight, bias) for order in candidates]
    wrong = differing(torch.stack(results), expected[..., :PANEL]).view(len(candidates), few.rows, -1)
    return [candidates[best] for best in wrong.sum(-1).argmin(0).tolist()]


def _run(kernel: ProductKernel, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = input.new_empty((*input.shape[:-1], len(weight)))
    if not kernel(input, weight, bias, result):
        raise Declined("the processor does not round as usual")
    return result


def _probes(
    input: Tensor, weight: Tensor, bias: Tensor | None, sizes: ProductSizes
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """The same tensors each time, with new values. A large weight that is not transposed takes a 64th of the memory."""
    rows, outputs, width, dtype, is_transposed = sizes
    period = outputs if is_transposed else min(DISTINCT * -(-outputs // DISTINCT**2), outputs)
    probes = _like(input), _like(weight, period * width * dtype.itemsize), None if bias is None else _like(bias)
    count, rest = divmod(period, DISTINCT)
    repeats, last = probes[1][:period].split([period - rest, rest])
    cancelling, extreme = _data(width, dtype, bias is not None)
    for turn in range(max(SAMPLES // rows, 2) + 1):
        data = extreme if turn == 1 else cancelling
        values = data.weight.roll(turn, 0)
        values = values.T.contiguous().T if is_transposed else values
        probes[0].view(rows, width).copy_(data.input[turn * rows % SAMPLES :][:rows])
        repeats.unflatten(0, (count, DISTINCT)).copy_(values)
        last.copy_(values[:rest])
        if probes[2] is not None:
            probes[2].copy_(data.bias.roll(turn).repeat(outputs // DISTINCT + 1)[:outputs])
        yield probes


def _like(tensor: Tensor, period: int | None = None) -> Tensor:
    """With its strides and alignment. With a `period`, the same so many bytes of memory stand for all of it."""
    memory = mmap.mmap(-1, tensor.nbytes + ALIGNMENT, access=mmap.ACCESS_COPY)
    offset = tensor.data_ptr() % ALIGNMENT
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    if period is not None and period < tensor.nbytes:
        native.extension.repeat_pages(flat.data_ptr() - offset, len(memory), period)
    return flat.as_strided(tensor.shape, tensor.stride())


@lru_cache(maxsize=4)
def _data(width: int, dtype: torch.dtype, has_bias: bool) -> list[_Data]:
    both = _cancelling(width, has_bias), _extreme(width, dtype)
    return [_Data(*(tensor.to(dtype) for tensor in data)) for data in both]


def _cancelling(width: int, has_bias: bool) -> _Data:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(_ROWS + DISTINCT, width // 2, generator=generator, dtype=torch.float32, device="cpu")
    # Spread over many binades, or products of 16-bit values would add up without rounding.
    input, weight = (values * (8 * values * values + 2**-6)).split([_ROWS, DISTINCT])
    input[:, 0], bias = 16, 16 * weight[:, 0]
    input, weight = torch.cat([input, input], 1), torch.cat([weight, -weight], 1)
    if has_bias:  # it takes the place of one term
        weight[:, 0] = 0
    columns = torch.randperm(width, generator=generator, device="cpu")
    return _Data(input[:, columns], weight[:, columns], bias)


def _extreme(width: int, dtype: torch.dtype) -> _Data:
    """Sums of nothing but -0, and products that overflow unless they are fused with the add that cancels them."""
    large = 2.0**7 if dtype == torch.float16 else 2.0**64
    weight = torch.full((DISTINCT, width), -0.0, dtype=torch.float32, device="cpu")
    weight[1::2, 8], weight[1::2, (8 + WIDTH_STEP) % width] = -0.75 * large, large
    return _Data(weight.new_full((1, 1), large).expand(_ROWS, width), weight, weight[:, 0])
