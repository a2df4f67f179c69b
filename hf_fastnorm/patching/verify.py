"""Runs a model patched and unpatched, and compares the outputs."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..bits import differing
from .attach import SKIPPED
from .model import patch_model, require_module, unpatch_model
from .patch import patch_of


@dataclass(frozen=True)
class Verification:
    identical: bool
    max_abs_diff: float
    first_difference: str | None  # the first output that differs, and where
    stock_repeats: bool  # False if the unpatched model does not even repeat its own output

    def __bool__(self) -> bool:
        return self.identical

    def __str__(self) -> str:
        verdict = (
            "identical" if self.identical else f"different, by up to {self.max_abs_diff:.3g}: {self.first_difference}"
        )
        caveat = "; the unpatched model does not repeat its own output, so this says nothing about the patch"
        return verdict if self.stock_repeats else verdict + caveat


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Compares `model(*args, **kwargs)` patched and unpatched. The model and the random state end as they began.

    A model that is not patched is compared with what `patch_model` would make of it. Where a patch replaces a
    Hub kernel, it is compared with the model's own PyTorch code.
    """
    require_module(model)
    with _patched(model):
        with _suspended(model):
            stock, again = _run(model, args, kwargs), _run(model, args, kwargs)
        patched = _run(model, args, kwargs)
    if not stock:
        raise ValueError("the model's output holds no tensor to compare")
    differences = list(_differences(stock, patched))
    return Verification(
        identical=not differences,
        max_abs_diff=max((size for _, size in differences), default=0.0),
        first_difference=differences[0][0] if differences else None,
        stock_repeats=not any(_differences(stock, again)),
    )


@contextmanager
def _patched(model: nn.Module) -> Iterator[None]:
    """Patches the model for a while, unless it is patched already."""
    if any(patch_of(module) or SKIPPED in vars(module) for module in model.modules()):
        yield
        return
    patch_model(model)
    try:
        yield
    finally:
        unpatch_model(model)


@contextmanager
def _suspended(model: nn.Module) -> Iterator[None]:
    """For a while, every patched module runs its class's `forward`."""
    patches = [patch for module in model.modules() if (patch := patch_of(module))]
    for patch in patches:
        patch.active = False
    try:
        yield
    finally:
        for patch in patches:
            patch.active = True


def _run(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    # A call may change its arguments (a cache, a feature dict), and in training mode running statistics too.
    args, kwargs = _copied(args), _copied(kwargs)
    buffers = [
        (buffer, buffer.clone())
        for module in model.modules()
        if module.training
        for buffer in module.buffers(recurse=False)
    ]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.no_grad(), torch.random.fork_rng(gpus):
        try:
            return {path: tensor.clone() for path, tensor in _tensors(model(*args, **kwargs), "output", set())}
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)


def _copied(value: Any) -> Any:
    tensors = {id(tensor): tensor for _, tensor in _tensors(value, "", set())}
    memo = {key: copy.deepcopy(tensor.detach()) for key, tensor in tensors.items()}  # keeps strides and offsets
    return copy.deepcopy(value, memo)


def _tensors(value: Any, path: str, enclosing: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield path, torch.tensor(value)
    elif id(value) not in enclosing and not isinstance(value, nn.Module | type):
        if isinstance(value, list | tuple):
            parts = {f"{path}[{index}]": part for index, part in enumerate(value)}
        else:
            fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            parts = {f"{path}.{name}": part for name, part in fields.items()}
        for inner_path, part in parts.items():
            yield from _tensors(part, inner_path, enclosing | {id(value)})


def _differences(stock: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Iterator[tuple[str, float]]:
    for path in {**stock, **other}:
        a, b = stock.get(path), other.get(path)
        if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
            yield f"{path} differs in shape or dtype", float("inf")
        elif (unequal := differing(a, b)).any():
            sizes = (a[unequal].cpu().double() - b[unequal].cpu().double()).abs().nan_to_num(float("inf"), float("inf"))
            yield f"{path} at {tuple(unequal.nonzero()[0].tolist())}", sizes.max().item()
