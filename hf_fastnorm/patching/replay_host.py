"""Tells replay what the patches inside a layer mean."""

from __future__ import annotations

import weakref
from collections import Counter
from functools import partial
from typing import Any

from torch import nn

from ..hooks import has_hooks
from ..replay.counting import Counters
from ..replay.interception import ForwardOf, own_forward
from ..replay.replayer import Host, Replayer
from ..replay.stack import Stack
from ..replay.watcher import LayerWatcher
from ..runtime.guard import Check
from ..runtime.watching import calls
from ..runtime.watching.recorder import Source
from ..runtime.watching.standins import StandIn, role_of
from .patch import Role, Settings, patch_of
from .site_steps import SiteStep, call_forward
from .sites import LiftedSite, RotarySite, add_norm, sum_and_norm
from .weak_forward import is_own_forward


def new_replayer(settings: Settings) -> Replayer:
    stack = settings.stack or Stack(settings.replay is True, ())
    return Replayer(stack, Host(_PatchedLayerWatcher, _counters, _observed_code))


def _observed_code(layer: nn.Module) -> ForwardOf:
    """A site hides the calls that it makes. So where one of those is likely to be a gap, the sites stand aside."""
    inner = [each for each in layer.modules() if each is not layer and not each._modules]  # what sites call
    is_wrapped = not all(is_own_forward(each, vars(each).get("forward")) for each in inner)
    return own_forward if is_wrapped or any(map(has_hooks, inner)) else _rewritten_forward


def _rewritten_forward(module: nn.Module) -> Any:
    patch, forward = patch_of(module), own_forward(module)
    is_rewritten = patch is not None and patch.active and patch.role is Role.BLOCK
    return (patch and is_rewritten and patch.rewritten.guard_and_copy(forward)[1]) or forward


def _counters(layer: nn.Module) -> Counters:
    return partial(_counters_in, weakref.ref(layer))


def _counters_in(reference: weakref.ref[nn.Module]) -> list[Counter[str]]:
    patches = filter(None, map(patch_of, layer.modules() if (layer := reference()) is not None else ()))
    return [region.calls for patch in patches for region in list(patch.regions.values())]


class _PatchedLayerWatcher(LayerWatcher):
    """A region's code is watched like any other, but the script calls its site instead, which runs the kernel."""

    def call_patched(self, module: StandIn, patch: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, own_code = self.recorder, partial(super().call_patched, module, patch, args, kwargs)
        recorder.pin(recorder.attribute(patch, "active"))
        recorder.require(Check.SAME, options := recorder.attribute(patch, "options"), options.value)
        if not patch.value.active or patch.value.role is Role.OWN_CODE:
            return own_code()
        if patch.value.role is not Role.BLOCK:
            return self.writer.as_one_step(SiteStep(call_forward), (module, *args), kwargs, own_code)

        forward = role_of(calls.type_of(self, module).forward).source
        guard, rewritten = patch.value.rewritten.guard_and_copy(forward.value)
        if rewritten is None:
            return own_code()
        recorder.include(guard, forward)
        return self.follow_as_forward(self.stand_in(recorder.constant(rewritten, "forward")), (module, *args), kwargs)

    def call(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = role_of(callee).source
        site = source.value
        if site is LiftedSite.may_wait:
            site, *others = (role_of(each).source.value if type(each) is StandIn else each for each in args)
            return site.may_wait(*others)
        if site is LiftedSite.project:  # without gradients it only calls the projection
            return args[2](args[3])
        if site is add_norm:
            code = partial(self._follow, sum_and_norm, *args)
        elif type(site) is RotarySite:
            code = partial(args[1], *args[2:], **kwargs)
        elif type(site) is LiftedSite:
            code = partial(self._follow, site.function, *args)
        else:
            return super().call(callee, args, kwargs)
        return self.writer.as_one_step(SiteStep(self.recorder.pin(source)), args, kwargs, code)

    def _follow(self, function: Any, *args: Any) -> Any:
        return self.follow_as_forward(self.stand_in(self.recorder.constant(function, "forward")), args, {})
