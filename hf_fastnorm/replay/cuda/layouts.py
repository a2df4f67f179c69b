"""How tensors cross a graph's edge: as copies of their memory, with the same strides and the same alignment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import storage_of
from ...errors import Declined
from ...runtime.planner import allocator

ALIGNMENT = 256  # cuBLAS picks its kernel by an address's alignment, up to this


def span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def staging_for(tensor: Tensor) -> Tensor:
    """An empty tensor that lies in memory just as this one does."""
    if tensor.is_conj() or tensor.is_neg():
        raise Declined("an input is a conjugated or negated view")
    size = tensor.element_size()
    offset = tensor.data_ptr() % ALIGNMENT // size
    return tensor.new_empty(offset + span(tensor) // size).as_strided(tensor.shape, tensor.stride(), offset)


class _View(NamedTuple):
    base: int  # its place among the new tensors and then the inputs
    # Shape, strides, and offset from the base. None for the base itself.
    geometry: tuple[torch.Size, tuple[int, ...], int] | None = None


class Outputs:
    """Makes new tensors that share memory with each other and with the inputs as the captured outputs do."""

    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Any], device: torch.device) -> None:
        if not all(isinstance(output, Tensor) and output.device == device for output in outputs):
            raise Declined("it gives something other than tensors on its GPU")
        given = {storage_of(value): place for place, value in enumerate(inputs) if isinstance(value, Tensor)}
        bases: dict[int, Tensor] = {}
        for each in outputs:
            if storage_of(each) not in given and storage_of(each) not in bases:
                bases[storage_of(each)] = _whole(each)
        places = {key: at for at, key in enumerate(bases)} | {key: len(bases) + at for key, at in given.items()}
        tensors = [*bases.values(), *inputs]
        views = [_view(each, places[storage_of(each)], tensors) for each in outputs]

        self.captured = [each.data_ptr() for each in bases.values()]
        self.sizes = [span(each) for each in bases.values()]
        self.allocators: list[Callable[[], Tensor]] = [
            allocator(tuple(each.shape), each.stride(), each.dtype, each.device) for each in bases.values()
        ]
        are_the_bases = views == [_View(at) for at in range(len(bases))]
        self.finish = None if are_the_bases else partial(_views_of, views)


def _whole(tensor: Tensor) -> Tensor:
    """The tensor itself if it reaches over all its storage, or else a flat one that does."""
    size = tensor.untyped_storage().nbytes()
    return tensor if span(tensor) == size else tensor.as_strided((size // tensor.element_size(),), (1,), 0)


def _view(tensor: Tensor, place: int, tensors: Sequence[Tensor]) -> _View:
    base = tensors[place]
    if base.dtype != tensor.dtype or tensor.is_conj() or tensor.is_neg():
        raise Declined("it gives a view in another dtype")
    offset = int(tensor.storage_offset() - base.storage_offset())
    return _View(place, None if tensor is base else (tensor.shape, tensor.stride(), offset))


def _views_of(views: Sequence[_View], new: tuple[Tensor, ...], inputs: tuple[Any, ...]) -> list[Tensor]:
    made, tensors = [], new + inputs
    for place, geometry in views:
        base = tensors[place]
        made.append(base if geometry is None else base.as_strided(*geometry[:2], base.storage_offset() + geometry[2]))
    return made
