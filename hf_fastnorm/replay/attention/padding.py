"""Runs attention on inputs that csrc/cuda/padding.cu has padded to a bucket's end."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ...backends.cuda import nvrtc
from ...backends.cuda.launch import LoadedKernel
from ...errors import Declined
from ...trace.operators import call_without_warning
from .kinds import FLASH, PIECE, AttentionKind, AttentionOptions, Geometry

SOURCE = '#include "padding.cu"\n'
THREADS, MAX_BLOCKS, PARTS = 256, 1056, 4
SOURCE_WORDS = 16  # in `Sources` of csrc/cuda/padding.cu
MAX_PADDED_BYTES = 1 << 30  # of each tensor, so that the kernel can count in 32 bits

_NONE, _FROM_BOOLEANS, _FROM_BIAS, _FOR_FLASH = range(4)


class Appended(NamedTuple):
    """The new rows of a decoding step. The cache and the mask are known only by their `Sources`, in memory."""

    keys: Tensor
    values: Tensor
    sources: int  # an address on the device


@cache
def kernel(device: torch.device) -> LoadedKernel:
    return LoadedKernel.load(nvrtc.cubin(SOURCE, nvrtc.architecture(device)), "padding", device.index)


def launch(device: torch.device, blocks: int, arguments: bytes) -> None:
    kernel(device).bind(blocks, (THREADS, 1), arguments, ())()


def torch_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    return call_without_warning(_compat.attention, (query, keys, values, mask), options._asdict())


def described(keys: Tensor, values: Tensor, mask: Tensor | None, length: int) -> tuple[int, ...]:
    """`Sources`, from the mask's address on."""
    of_mask = (0,) * 5 if mask is None else (mask.data_ptr(), *mask.stride())
    return of_mask[0], *_strides(keys), *_strides(values), *of_mask[1:], length


def padded_attention(
    kind: AttentionKind, end: int, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    """The result has the true shape, but any strides."""
    if (query.data_ptr() | keys.data_ptr() | values.data_ptr() | (0 if mask is None else mask.data_ptr())) % PIECE:
        raise Declined("its rows are not aligned")
    sources = keys.data_ptr(), values.data_ptr(), 0, 0, *described(keys, values, mask, keys.shape[2]), 0
    result = _attend(kind, end, query, (*sources, *[0] * 8), keys.shape[1], added=0)
    return result[:, :, : query.shape[2]] if kind.pads_queries else result


def appending_attention(kind: AttentionKind, end: int, query: Tensor, new: Appended) -> Tensor:
    """It also writes the cache with the new rows. Each of the cache's heads may stand for several of the kind's."""
    sources = *[0] * SOURCE_WORDS, new.sources, *_rows(new.keys), *_rows(new.values)
    return _attend(kind, end, query, sources, new.keys.shape[1], added=new.keys.shape[2])


def laid_out(result: Tensor, layout: Geometry, length: int) -> Tensor:
    """With the strides that torch gives it at the true length."""
    shape, strides = layout.at(length)
    if result.stride() == strides:
        return result
    if all(size == 1 or old == new for size, old, new in zip(shape, result.stride(), strides, strict=True)):
        return result.as_strided(shape, strides)
    return result.new_empty_strided(shape, strides).copy_(result)


def padded_bytes(kind: AttentionKind, end: int) -> int:
    """Of the largest padded tensor."""
    layouts = filter(None, (kind.query, kind.keys, kind.mask))
    return max(math.prod(layout.at(end)[0]) for layout in layouts) * kind.dtype.itemsize


def _attend(kind: AttentionKind, end: int, query: Tensor, sources: Sequence[int], heads: int, added: int) -> Tensor:
    batch, all_heads, _, width = kind.keys.sizes
    rows_outside = kind.pads_queries or kind.backend == FLASH
    keys, values = (_scratch(query, (batch, all_heads, end, width), rows_outside) for _ in range(2))
    queries = _scratch(query, kind.query.at(end)[0], rows_outside) if kind.pads_queries else None
    bias_sizes = kind.mask.at(end)[0][:3] if kind.mask else (1, 1, 1)
    if kind.backend == FLASH:
        form, lengths = _FOR_FLASH, query.new_empty((3, batch + 1), dtype=torch.int32)
    elif kind.options.is_causal:  # no real query sees a padded key
        form, lengths = _NONE, None
    else:
        form = _FROM_BIAS if kind.mask_dtype == kind.dtype else _FROM_BOOLEANS
        lengths = _scratch(query, (*bias_sizes, end), rows_outside=False)

    targets = [0 if each is None else each.data_ptr() for each in (keys, values, queries, lengths)]
    pieces = width * kind.dtype.itemsize // PIECE
    sizes = batch, heads, all_heads // heads, query.shape[1], pieces, added, end, rows_outside
    bias = form, *bias_sizes, kind.dtype.itemsize, _bits(kind.hidden_score, kind.dtype), _bits(-math.inf, kind.dtype)
    words = *sources, *_rows(query), *targets, *sizes, *bias
    work = max(batch * heads * pieces, math.prod(bias_sizes) // 4) * end
    launch(kind.device, PARTS * min(work // THREADS + 1, MAX_BLOCKS), struct.pack(f"{len(words)}q", *words))

    if form == _FOR_FLASH:
        assert lengths is not None
        return _flash_attention(query, keys, values, lengths, kind.options)
    return torch_attention(query if queries is None else queries, keys, values, lengths, kind.options)


def _flash_attention(query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, options: AttentionOptions) -> Tensor:
    """Flash attention takes no mask, but its form for packed sequences takes lengths."""
    # That form splits the keys among blocks, as torch's plain call does, only where heads share their keys.
    copies = 2 if query.shape[1] == keys.shape[1] else 1
    queries = query[:, :, 0].repeat_interleave(copies, dim=1) if copies > 1 else query[:, :, 0]
    packed = (each.transpose(1, 2).flatten(0, 1) for each in (keys, values))
    arguments = queries, *packed, lengths[0], lengths[1], 1, keys.shape[2], 0.0, False, False
    result: Tensor = _compat.flash_attention(*arguments, scale=options.scale, seqused_k=lengths[2, 1:])[0]
    return result[:, ::copies, None]


def _scratch(like: Tensor, shape: Sequence[int], rows_outside: bool) -> Tensor:
    """In memory of a size that is a power of two, so that a graph's pool can use it again for the next bucket."""
    _, heads, rows, width = shape
    inner = (width, heads * width) if rows_outside else (rows * width, width)
    memory = like.new_empty(1 << (math.prod(shape) - 1).bit_length())
    return memory.as_strided(shape, (heads * rows * width, *inner, 1))


@cache
def _bits(number: float, dtype: torch.dtype) -> int:
    integers = torch.int16 if dtype.itemsize == 2 else torch.int32
    return int(torch.tensor(number, dtype=dtype, device="cpu").view(integers))


def _strides(tensor: Tensor) -> list[int]:
    return [stride * tensor.element_size() // PIECE for stride in tensor.stride()[:3]]


def _rows(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *_strides(tensor)
