"""The inline cache serves a call that is just like a recent one. csrc/host/inline_cache.cpp does the same, faster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import native
from ..backends.interface import Launch
from .operands import modes

Operands = tuple[Tensor, ...]
NO_KEYWORDS: dict[str, Any] = {}


class Plan(NamedTuple):
    """How calls with operands of given shapes and strides are served. The extension reads the fields by position."""

    label: str  # for the report: the back end, or why the original code runs
    # Gives the results, or None, having changed nothing, if a tensor is less aligned than it was planned for.
    run: Callable[[Operands], Any] | None = None
    # For calls that need gradients: takes the operands, what `run` gave and the counts, and gives the results.
    attach: Callable[[Operands, Any, Counter[str]], Any] | None = None
    modes: tuple[int, ...] = ()  # what the mode probes gave
    matches: Callable[..., bool] = bool  # whether other operands are like the planned ones


class InlineCache(NamedTuple):
    operands: Callable[..., Operands | None]  # a guard's
    mode_probes: tuple[Callable[[], int], ...]
    recent: list[Plan]  # the newest first. Like regions share it, so only the first layer to see a shape misses.


def _call_cached(
    cache: InlineCache | None, calls: Counter[str], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The results; or None if the original code must run; or NotImplemented if this call has to take the slow path."""
    operands = cache and cache.operands(function, args, kwargs)
    for plan in tuple(cache.recent) if cache and operands else ():
        if operands and plan.modes == modes() and plan.matches(*operands):
            results = plan.run(operands) if plan.run else None
            if plan.run and results is None:
                break
            calls[plan.label] += 1
            return plan.attach(operands, results, calls) if plan.attach else results
    return NotImplemented


def _bind_run(allocators: tuple[Callable[[], Tensor], ...], launch: Launch, alone: bool) -> Callable[[Operands], Any]:
    """A plan's `run`, which gives the new tensors, or the first of them `alone`."""

    def run(given: Operands) -> Any:
        results = tuple(allocate() for allocate in allocators)
        return (results[0] if alone else results) if launch(*given, *results) else None

    return run


call_cached = native.extension.call_cached if native.extension else _call_cached
bind_run = native.extension.bind_run if native.extension else _bind_run
