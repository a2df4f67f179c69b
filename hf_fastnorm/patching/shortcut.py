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
from .recognise import Match

MOST_SHORTCUTS = 4  # the Q and K norms of a prompt and of a decoding step


class Shortcut(NamedTuple):
    """csrc/cpu/shortcut.cpp reads the fields by position."""

    probes: tuple[Callable[[], Any], ...]
    answers: tuple[Any, ...]  # what the probes must give
    read: Callable[[nn.Module], Any]
    values: Any  # what `read` must give
    input_count: int
    parameters: tuple[str, ...]
    matches: Callable[..., bool]
    run: Callable[[Sequence[Tensor]], list[Tensor] | None]
    label: str


# The newest first. Like modules share them, so when the shapes change only the first layer takes the long way.
Shortcuts = tuple[Shortcut, ...]


def with_route(known: Shortcuts, route: Route, match: Match, original: type[nn.Module], input_count: int) -> Shortcuts:
    """`known`, and a shortcut for this route if it can have one."""
    settings = match.settings
    if route.run is None or route.modes is None or route.attach is not None or settings.absent:
        return known
    if any(shortcut.run is route.run for shortcut in known):
        return known
    shortcut = Shortcut(
        (*MODE_PROBES, partial(getattr, original, "forward")),
        (*route.modes, settings.forward),
        settings.read,
        settings.values,
        input_count,
        tuple(match.parameters),
        route.matches,
        route.run,
        route.label,
    )
    return (shortcut, *known)[:MOST_SHORTCUTS]


# Gives the results and counts the call, or gives None, having run nothing.
take_shortcut: Callable[[Shortcuts, nn.Module, tuple[Any, ...], Counter[str]], list[Tensor] | None] = (
    native.extension.take_shortcut if native.extension else lambda *arguments: None
)
