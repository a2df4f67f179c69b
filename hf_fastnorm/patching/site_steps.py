"""A region's call as one step of a script."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from ..runtime.guard import Guard
from ..runtime.operands import modes
from ..runtime.region import Region
from ..runtime.shortcut import Shortcut, take_shortcut
from .namespace import STATE
from .patch import WHOLE_FORWARD, patch_of
from .sites import LiftedSite, RegionCall, RotarySite, add_norm, sum_and_norm

_NO_KEYWORDS: dict[str, Any] = {}


def call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for the site of a region that is all of a module's code."""
    return module(*args, **kwargs)


class _Known(NamedTuple):
    owner: int  # the place among the site's arguments of the module that has the region
    key: Hashable  # of the region, in that module's patch
    original: Shortcut  # the region's, which like regions with the same options share
    unguarded: Shortcut  # one plan of it, whose operands are picked from the step's tensors


class SiteStep:
    """The script's guard covers all that the region's would. So after its first call it goes straight to the plan."""

    def __init__(self, site: Callable[..., Any]) -> None:
        self._site, self._has_run = site, False
        self._known: _Known | None = None

    def __call__(self, tensors: tuple[Any, ...], context: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`tensors` are all that the region's code meets, and `context` the context variables set around it."""
        if self._known is not None:
            owner, key, original, unguarded = self._known
            patch = args[owner].__dict__.get(STATE)
            region = patch and patch.regions.get(key)
            if region is not None and region.shortcut is original:
                results = take_shortcut(unguarded, region.calls, None, tensors, _NO_KEYWORDS)
                if results is not NotImplemented:
                    return results
        results = _within(context, self._site, *args, **kwargs)
        if not self._has_run:
            self._has_run, self._known = True, _within(context, self._learn, tensors, args, kwargs)
        return results

    def _learn(self, tensors: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Known | None:
        """None unless a kernel has just served the call."""
        owner, key, (*call, objection) = _region_call(self._site, args, kwargs)
        patch = patch_of(args[owner]) if isinstance(args[owner], nn.Module) else None
        region: Region | None = patch.regions.get(key) if patch and patch.active else None
        if region is None or (original := region.shortcut) is None or objection:
            return None
        operands = original.operands(*call)
        slots = {id(each): slot for slot, each in enumerate(tensors, start=1)}
        if not operands or len(slots) < len(tensors) or not all(id(each) in slots for each in operands):
            return None
        plans = [each for each in original.recent if each.run and each.modes == modes() and each.matches(*operands)]
        pick = Guard((), len(tensors), (), [slots[id(each)] for each in operands]).operands
        return _Known(owner, key, original, original._replace(operands=pick, recent=plans)) if plans else None


def _region_call(site: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, Hashable, RegionCall]:
    """With the `owner` and `key` of `_Known`."""
    if isinstance(site, RotarySite | LiftedSite):
        return 0, site, site.region_call(args[0], args[1], args[2:], kwargs)
    if site is add_norm:
        return 2, args[3], (sum_and_norm, args, kwargs, None)
    return 0, WHOLE_FORWARD, (type(args[0]).forward, args, kwargs, None)


def _within(context: dict[ContextVar[Any], Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function with these context variables set, as the code around it would have them."""
    tokens = [variable.set(value) for variable, value in context.items()]
    try:
        return function(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)
