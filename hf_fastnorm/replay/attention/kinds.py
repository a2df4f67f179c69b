"""A kind of attention: all that a call's bits may depend on, apart from its length and its values."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ... import _compat
from ...errors import Declined
from ...trace.operators import call_without_warning

PIECE = 16  # the bytes that csrc/cuda/padding.cu moves at a time
MAX_QUERIES = 16  # unless there are as many as keys. Each number of them is another kind, with checks of its own.
CUDNN, FLASH, EFFICIENT = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


class AttentionOptions(NamedTuple):
    """The last arguments of `scaled_dot_product_attention`."""

    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


class Geometry(NamedTuple):
    """A tensor's sizes and strides at any length."""

    sizes: tuple[int, ...]  # 0 where it is the length
    strides: tuple[tuple[int, int], ...]  # each a factor, and a power of the length

    @classmethod
    def of(cls, tensor: Tensor, length_dims: Collection[int] = ()) -> Geometry:
        strides, length = [], max((tensor.shape[dim] for dim in length_dims), default=1)
        for stride in tensor.stride():
            power = sum(0 < tensor.stride(dim) * length <= stride for dim in length_dims)
            if stride % length**power:
                raise Declined("its strides do not follow its length")
            strides.append((stride // length**power, power))
        return cls(tuple(0 if dim in length_dims else size for dim, size in enumerate(tensor.shape)), tuple(strides))

    def at(self, length: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the strides."""
        return tuple(size or length for size in self.sizes), tuple(each * length**power for each, power in self.strides)


class AttentionKind(NamedTuple):
    backend: SDPBackend
    device: torch.device
    dtype: torch.dtype
    query: Geometry
    keys: Geometry
    values: Geometry
    mask: Geometry | None
    mask_dtype: torch.dtype | None
    options: AttentionOptions
    hidden_score: float = -math.inf  # what torch adds where a mask is False

    @property
    def pads_queries(self) -> bool:
        """There are as many as keys, as in a prompt or an encoder."""
        return not self.query.sizes[2]


def kind_of(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: AttentionOptions, is_step: bool = False
) -> AttentionKind:
    """Of a call that torch accepts. Raises `Declined` if it cannot be padded."""
    tensors = query, keys, values
    if any(each.ndim != 4 for each in (*tensors, query if mask is None else mask)):
        raise Declined("its tensors do not have four dimensions")
    if keys.shape != values.shape or query.shape[::3] != keys.shape[::3] or not (query.numel() and keys.numel()):
        raise Declined("its queries, keys and values differ in width or batch, or are empty")
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    if any(each.dtype != dtype for each in tensors) or (mask is not None and mask.dtype not in (torch.bool, dtype)):
        raise Declined("its tensors differ in dtype, or autocast changes them")
    if not all(map(moves_in_pieces, tensors)):
        raise Declined("its rows are not aligned")
    queries, length = query.shape[2], keys.shape[2]
    pads_queries = queries == length and not is_step
    if length < 2 or (
        mask is not None and (mask.shape[2:] not in ((1, length), (queries, length)) or options.is_causal)
    ):
        raise Declined("it has one key, or a mask of an unusual form")
    if not pads_queries and (queries > MAX_QUERIES or options.is_causal):
        raise Declined("it has many queries, but not one for each key")
    backend = backend_of(query, keys, values, mask, options)
    if backend not in (CUDNN, FLASH, EFFICIENT):
        raise Declined("torch computes it with plain products, whose bits change with their sizes")
    if backend == FLASH and (queries != 1 or mask is not None):
        raise Declined("flash attention takes a length only for a single query")
    layouts = Geometry.of(query, [2] * pads_queries), Geometry.of(keys, [2]), Geometry.of(values, [2])
    if mask is None:
        return AttentionKind(backend, query.device, dtype, *layouts, None, None, options)
    mask_layout = Geometry.of(mask, (2, 3) if pads_queries and mask.shape[2] > 1 else (3,))
    return AttentionKind(backend, query.device, dtype, *layouts, mask_layout, mask.dtype, options)


def backend_of(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: AttentionOptions) -> Any:
    return SDPBackend(call_without_warning(_compat.fused_sdp_choice, (query, keys, values, mask), options._asdict()))


def moves_in_pieces(tensor: Tensor) -> bool:
    """Whether its strides allow that. Its address is looked at in each call."""
    *outer, inner = tensor.stride()
    return inner == 1 and not any(each * tensor.element_size() % PIECE for each in (*outer, tensor.shape[3]))
