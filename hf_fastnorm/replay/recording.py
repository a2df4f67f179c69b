"""Makes a player from an observed call, and holds it to that call before its first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..bits import same_bits
from ..errors import Declined, declining
from ..isolation import isolated
from ..modes import without_modes
from ..runtime.guard import same
from .player import Player, kind_of
from .script import Script
from .watcher import Brief, LayerWatcher

MOST_WATCHES = 12  # each finds one more gap


def record(brief: Brief, new_watcher: Callable[[Brief], LayerWatcher], on_watch: Callable[[], None]) -> Player:
    """Raises `Declined`."""
    script, places = _watched(brief, new_watcher, on_watch)
    layer, gaps = brief.observation.calls[0], [brief.observation.calls[at] for at in places]
    if brief.observation.outermost_calls({id(each.callee) for each in gaps}) != places:
        raise Declined("its code took another way when it was watched")

    with declining("its script does not run"):
        player = Player(script, kind_of(layer.args[0]))
        rehearsed = player.rehearse(layer.args, layer.kwargs, [each.result for each in gaps])
    if rehearsed is None:
        raise Declined("what its code reads changes at every call")
    played = [(each.callee, each.args, each.kwargs) for each in rehearsed[0]], rehearsed[1]
    if not is_same(played, ([(each.callee, each.args, each.kwargs) for each in gaps], layer.result)):
        raise Declined("its script did not give the bits of the call that it was made from")
    return player


def _watched(
    brief: Brief, new_watcher: Callable[[Brief], LayerWatcher], on_watch: Callable[[], None]
) -> tuple[Script, list[int]]:
    for _ in range(MOST_WATCHES):
        on_watch()
        with without_modes(), isolated(brief.device, keep_autocast=True):
            watcher = new_watcher(brief)
            try:
                script, places, culprit, refusal = watcher.script(), watcher.places, watcher.culprit, watcher.refusal
            finally:
                vars(watcher).clear()  # it is in a cycle with its stand-ins, which would keep the modules alive
        if script is not None:
            return script, places
        if culprit is None:
            break
        brief.gaps.add(culprit)
    raise Declined(refusal)


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.stride() == b.stride() and same_bits(a, b)
    if type(a) is dict:
        return is_same(list(a.items()), list(b.items()))
    if type(a) in (tuple, list):
        return len(a) == len(b) and all(map(is_same, a, b))
    return same(a, b)
