"""What a patched module runs in the place of its class's `forward`, as that is at the time of the call."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from torch import is_grad_enabled, nn

from ..call_site import call_as_torch_does
from ..replay.replayer import NOT_REPLAYED
from ..runtime.inline_cache import NO_KEYWORDS, call_cached
from .candidates import has_plain_forward
from .patch import WHOLE_FORWARD, Patch, Role, Settings
from .replay_host import new_replayer
from .sites import RotarySite, add_norm, sites_for
from .syntax.find import Targets
from .syntax.rewrite import Rewritten

WITH_GRADIENTS, IN_TRAINING = "gradients were on", "the model was training"
_WITH_GRADIENTS, _IN_TRAINING = NOT_REPLAYED + WITH_GRADIENTS, NOT_REPLAYED + IN_TRAINING

# By the function's `id`. Like modules share one, and it goes with the last of them, since it holds the function.
_shared: WeakValueDictionary[tuple[int, Targets], Rewritten] = WeakValueDictionary()


def new_patch(cls: type[nn.Module], settings: Settings) -> Patch:
    patch = Patch(settings)
    patch.run = run
    if settings.role is not Role.BLOCK:
        return patch
    patch.replayer = new_replayer(settings) if settings.replay else None
    patch.rewritten = rewritten(cls.forward, settings.targets)
    sites = patch.rewritten.bound.values()
    patch.fuses_add = any(site is add_norm or site.kind == "norm" for site in sites)
    patch.fuses_loss = any(site is not add_norm and site.kind == "loss" for site in sites)
    if settings.takes_hub_functions:
        patch.hub_functions = {site.function_name for site in sites if isinstance(site, RotarySite)}
    return patch


def rewritten(function: Callable[..., Any], targets: Targets) -> Rewritten:
    """The function's copy that calls sites, brought up to date."""
    if (found := _shared.get((id(function), targets))) is None:
        found = _shared[id(function), targets] = Rewritten(function, targets, sites_for)
    found.current()
    return found


def sites_of(cls: type[nn.Module], targets: Targets) -> dict[str, Any]:
    """What the class's rewritten `forward` calls. Nothing, if it has no regions or cannot be rewritten."""
    return rewritten(cls.forward, targets).bound


def run(patch: Patch, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives what the class's `forward` would."""
    function = type(module).forward
    if function is not patch.class_forward() and not _adopt_forward(patch, type(module)):
        return module.forward(*args, **kwargs)
    if patch.rewritten is not None:
        check, current = patch.rewritten.latest
        if check(function, (), NO_KEYWORDS) is None:  # its code has been reloaded, or it has no sites
            known = _shared.get((id(function), patch.settings.targets))
            current = function if known is None else known.current()
        if (replayer := patch.replayer) is not None:
            if replayer.skipped is not None:
                replayer.skipped.times += 1
            elif is_grad_enabled():
                replayer.counts.calls[_IN_TRAINING if module.training else _WITH_GRADIENTS] += 1
            else:
                return replayer(module, current, args, kwargs)
        return call_as_torch_does(current, module, args, kwargs)
    given = (module,) + args  # noqa: RUF005  (faster than unpacking)
    if region := patch.regions.get(WHOLE_FORWARD):
        results = call_cached(region.inline_cache, region.calls, function, given, kwargs)
        if results is NotImplemented:
            results = region.slow_path(function, given, kwargs)
        if results is not None:
            return results
    return function(*given, **kwargs)


def _adopt_forward(patch: Patch, cls: type[nn.Module]) -> bool:
    """Follows a replaced `forward`, or a replaced class. False if it is no plain function."""
    if not has_plain_forward(cls):
        return False
    function = cls.forward
    if patch.rewritten is not None and (found := rewritten(function, patch.settings.targets)).bound:
        patch.rewritten = found
    patch.class_forward = weakref.ref(function)
    return True
