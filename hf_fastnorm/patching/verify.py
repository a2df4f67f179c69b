"""Runs a model patched and unpatched, and compares what comes out."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from . import bypass, counts
from .attach import is_patched
from .model import patch_model, require_module, unpatch_model
from .outcomes import Outcome, copied, differences, leaves_in, tensors_in
from .patch import patch_of
from .replay_report import Replays
from .report import report
from .snapshot import Snapshot

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True, repr=False)
class Verification:
    identical: bool
    max_abs_diff: float
    first_difference: str | None  # the first output that differs, and where
    stock_repeats: bool  # False if the unpatched model does not even repeat its own output
    kernel_calls: int = 0  # in the patched run, forward and backward
    _why_no_kernel: str | None = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return self.identical

    def __str__(self) -> str:
        verdict = (
            "identical" if self.identical else f"different, by up to {self.max_abs_diff:.3g}: {self.first_difference}"
        )
        if not self.stock_repeats:
            verdict += "; the unpatched model does not repeat its own output, so this says nothing about the patch"
        return f"{verdict}; but no kernel ran: {self._why_no_kernel}" if self._why_no_kernel else verdict

    def __repr__(self) -> str:
        return f"<{self} (kernel calls: {self.kernel_calls:,})>"


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Compares `model(*args, **kwargs)` patched and unpatched. The model and the random state end as they began.

    A model that is not patched is compared with what `patch_model` would make of it. Where a patch replaces a
    Hub kernel, it is compared with the model's own PyTorch code.
    """
    require_module(model)
    with _patched(model):
        return _verdict(model, partial(_call, model, args, kwargs))


def compare(model: Model, work: Callable[[Model], Any]) -> Verification:
    """As `verify`, for any `work(model)`, such as `generate()` or a training step. It runs three times.

    It compares what `work` returns, the gradients that it leaves, and the weights and buffers that it changes.
    Each run starts from the same model and random state, and both end as they began. So `work` must itself make
    whatever else it changes, such as an optimiser or a cache.
    """
    require_module(model)
    if not callable(work):
        raise TypeError(f"work must be a function that takes the model, not {type(work).__name__}")
    with _patched(model):
        return _verdict(model, partial(_do, model, work, Snapshot(model)))


def _verdict(model: nn.Module, run: Callable[[], Outcome]) -> Verification:
    with _suspended(model):
        stock = run()
        stock_repeats = not any(differences(stock, run()))
    regions = [patch.regions for _, patch in counts.patches_in(model).values()]
    Replays(model).settle()
    before = counts.totals(regions)
    unequal = list(differences(stock, run()))
    Replays(model).settle()
    after = counts.totals(regions)
    kernel_calls = after.by_backend.total() - before.by_backend.total()
    return Verification(
        identical=not unequal,
        max_abs_diff=max((size for _, size in unequal), default=0.0),
        first_difference=unequal[0][0] if unequal else None,
        stock_repeats=stock_repeats,
        kernel_calls=kernel_calls,
        _why_no_kernel=None if kernel_calls else _why_no_kernel(model, after.fallbacks - before.fallbacks),
    )


def _why_no_kernel(model: nn.Module, fallbacks: Counter[str]) -> str:
    if fallbacks:
        return fallbacks.most_common(1)[0][0]
    found = report(model).to_dict()
    if found["bypassed_by_compile"]:
        return bypass.BYPASSED
    return "no patched region was called" if found["regions"] else "nothing in the model is patched"


@contextmanager
def _patched(model: nn.Module) -> Iterator[None]:
    """Patches the model for a while, unless it is patched already."""
    if is_patched(model):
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


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    # A call may change its arguments (a cache, a feature dict), and in training mode running statistics too.
    args, kwargs = copied(args), copied(kwargs)
    buffers = [
        (buffer, buffer.clone())
        for module in model.modules()
        if module.training
        for buffer in module.buffers(recurse=False)
    ]
    with torch.no_grad(), _keeping_random_state():
        try:
            outcome: Outcome = {path: tensor.clone() for path, tensor in tensors_in(model(*args, **kwargs), "output")}
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)
    if not outcome:
        raise ValueError("the model's output holds no tensor to compare")
    return outcome


def _do(model: Model, work: Callable[[Model], Any], snapshot: Snapshot) -> Outcome:
    try:
        with _keeping_random_state():
            result = work(model)
            result = list(result) if isinstance(result, Iterator) else result  # or a generator's work is never done
        # On the host, since the next run needs the device's memory for its own gradients.
        outcome = {
            path: leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
            for path, leaf in (*leaves_in(result, "result"), *snapshot.changes())
        }
    finally:
        snapshot.restore()
    if not outcome:
        raise ValueError("there is nothing to compare: work returned no tensor, number or text, and left no gradient")
    return outcome
