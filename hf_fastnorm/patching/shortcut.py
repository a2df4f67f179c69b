"""Lets the compiled extension serve a patched norm's call, if it is just like a recent one.

Eager decoding waits for the host, so these checks, the same as `NormPatch.run` makes, show in a model's speed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..backends import native
from ..backends.routing import MODE_PROBES, Route
from ..runtime.checkpoints import saving_hooks
from ..runtime.guard import Guard

MOST_SHORTCUTS = 4  # the Q and K norms of a prompt and of a decoding step


class Shortcut(NamedTuple):
    """csrc/host/shortcut.cpp reads the fields by position, and those of `Shortcuts` too."""

    modes: tuple[int, ...]  # what the mode probes must give
    matches: Callable[..., bool]
    run: Callable[[Sequence[Tensor]], list[Tensor] | None]
    attach: Callable[..., list[Tensor]] | None
    label: str


class Shortcuts(NamedTuple):
    """Like modules share them, so when the shapes change only the first layer takes the long way."""

    parameters: Callable[..., Any]  # a guard's `operands`
    argument_count: int  # how many of the inputs `forward` takes: a residual is not among them
    input_count: int
    mode_probes: tuple[Callable[[], int], ...]
    recent: tuple[Shortcut, ...]  # the newest first


def with_route(known: Shortcuts | None, route: Route, guard: Guard, input_count: int) -> Shortcuts | None:
    """`known`, and a shortcut for this route if it can have one."""
    recent = known.recent if known else ()
    if route.run is None or route.modes is None:
        return known
    if any(shortcut.run is route.run for shortcut in recent):
        return known
    matches = route.matches if route.attach is None else partial(_matches_outside_checkpoints, route.matches)
    recent = (Shortcut(route.modes, matches, route.run, route.attach, route.label), *recent)[:MOST_SHORTCUTS]
    return Shortcuts(guard.operands, guard.argument_count - 1, input_count, MODE_PROBES, recent)


def _matches_outside_checkpoints(matches: Callable[..., bool], *tensors: Tensor) -> bool:
    """Inside one, a call that saves tensors must go into its journal."""
    return saving_hooks() is None and matches(*tensors)


# Gives the results and counts the call, or gives None, having run nothing.
take_shortcut: Callable[[Shortcuts | None, nn.Module, tuple[Any, ...], Counter[str]], list[Tensor] | None] = (
    native.extension.take_shortcut if native.extension else lambda *arguments: None
)
