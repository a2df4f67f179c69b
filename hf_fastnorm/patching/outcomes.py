"""Finds the tensors, numbers and text inside any result, and says where two results differ."""

from __future__ import annotations

import copy
import math
import reprlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..bits import differing

Leaf = Tensor | str | bytes | int | float
Outcome = dict[str, Leaf]  # of one run, by where each part was found


def copied(value: Any) -> Any:
    tensors = {id(tensor): tensor for _, tensor in tensors_in(value, "")}
    memo = {key: copy.deepcopy(tensor.detach()) for key, tensor in tensors.items()}  # keeps strides and offsets
    return copy.deepcopy(value, memo)


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    return ((place, leaf) for place, leaf in leaves_in(value, path) if isinstance(leaf, Tensor))


def leaves_in(value: Any, path: str, enclosing: frozenset[int] = frozenset()) -> Iterator[tuple[str, Leaf]]:
    if isinstance(value, Leaf):
        yield path, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        yield path, torch.from_numpy(value.copy())
    elif isinstance(value, np.ndarray | np.generic):
        yield from leaves_in(value.tolist(), path, enclosing)
    elif hasattr(value, "__array_interface__"):  # an image
        yield from leaves_in(np.asarray(value), path, enclosing)
    elif id(value) not in enclosing and not isinstance(value, nn.Module | type | ModuleType):
        if isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        if isinstance(value, list | tuple | deque):
            parts = {f"{path}[{index}]": part for index, part in enumerate(value)}
        else:
            fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            parts = {f"{path}.{name}": part for name, part in fields.items()}
        for inner_path, part in parts.items():
            yield from leaves_in(part, inner_path, enclosing | {id(value)})


def differences(stock: Outcome, other: Outcome) -> Iterator[tuple[str, float]]:
    for path in {**stock, **other}:
        a, b = stock.get(path), other.get(path)
        if a is None or b is None:
            yield f"{path} is there, or has changed, in only one of the runs", math.inf
        elif isinstance(a, Tensor) and isinstance(b, Tensor):
            yield from _differences_of_tensors(path, _plain(a), _plain(b))
        elif repr(a) != repr(b):  # which tells -0.0 from 0.0, and takes any NaN for any other
            size = abs(a - b) if isinstance(a, int | float) and isinstance(b, int | float) else math.inf
            yield f"{path}: {reprlib.repr(a)} became {reprlib.repr(b)}", math.inf if math.isnan(size) else size


def _plain(tensor: Tensor) -> Tensor:
    """A sparse gradient filled in, or this rank's part of a sharded one."""
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _differences_of_tensors(path: str, a: Tensor, b: Tensor) -> Iterator[tuple[str, float]]:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        yield f"{path} differs in shape or dtype", math.inf
    elif (unequal := differing(a, b)).any():
        wide = torch.complex128 if a.is_complex() else torch.float64
        sizes = (a[unequal].cpu().to(wide) - b[unequal].cpu().to(wide)).abs().nan_to_num(math.inf, math.inf)
        yield f"{path} at {tuple(unequal.nonzero()[0].tolist())}", sizes.max().item()
