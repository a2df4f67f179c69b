"""Tells replay's tracer what a patch means: a site or a patched norm is followed, and then becomes one fused node."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from types import MethodType
from typing import Any

import torch

from ..replay.counting import uncounted
from ..replay.fusing import fuse
from ..replay.linear import with_our_products
from ..replay.player import Call, ReplayTracer
from ..replay.replayer import Replayer
from ..runtime.region import Region
from ..trace.attributes import namespace_of
from ..trace.ir import Trace
from ..trace.proxies import Proxy, referent_of, source_of
from ..trace.recorder import Source
from .patch import LINEAR, WHOLE_FORWARD, Settings, patch_of
from .sites import LiftedSite, LossSite, RotarySite, add_norm, add_region, sum_and_norm
from .weak_forward import WeakForward


def new_replayer(settings: Settings) -> Replayer:
    return Replayer(settings.replay is True, _SiteTracer)


class _SiteTracer(ReplayTracer):
    def __init__(self, call: Call, device: torch.device, changing: set[Hashable]) -> None:
        super().__init__(call, device, changing)
        self._patch = patch_of(call.args[0])

    def optimised(self, trace: Trace) -> Trace:
        if (patch := self._patch) is None or not patch.settings.linear or self.device != torch.device("cpu"):
            return trace
        return with_our_products(trace, lambda: patch.regions.setdefault(LINEAR, Region(LINEAR, patch.options)).calls)

    def call_patched(self, forward: Any, patch: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, module, function = self.recorder, forward.__self__, forward.__func__
        recorder.pin_type(patch)
        # Its regions tell one patch from the next. The patch itself could keep a replaced module alive.
        for name in ("active", "regions"):
            recorder.pin(recorder.item(namespace_of(self, patch), name))
        source = source_of(function)
        if (
            not patch.value.active
            or source is None
            or function is not self.wrap_constant(referent_of(module).cls).forward
        ):
            return forward(*args, **kwargs)
        if region := patch.value.regions.get(WHOLE_FORWARD):
            return fuse(self, region, partial(forward, *args, **kwargs))
        if patch.value.replayer is not None:
            self.inner.append(patch.value.replayer.counts)
        guard, rewritten = patch.value.rewritten.guard_and_copy(source.value) if patch.value.rewritten else (None, None)
        if guard is not None and rewritten is not None:
            recorder.include(guard, source)
            function = self.wrap_constant(rewritten)
        return function(module, *args, **kwargs)

    def call(self, callee: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = source_of(callee)
        site: Any = source and source.value
        if source is None or not (type(site) in _SITE_CLASSES or id(site) in _SITE_FUNCTIONS):
            return super().call(callee, args, kwargs)
        if type(site) is WeakForward:
            function, module = (self.wrap(self.recorder.attribute(source, name)) for name in ("_function", "__self__"))
            return self.call_patched(
                MethodType(function, module), self.recorder.attribute(source, "_patch"), args, kwargs
            )
        self.recorder.pin(source)
        if site is LiftedSite.may_wait:
            return self._may_wait(*map(_outside, args))
        if site is LiftedSite.project:  # without gradients it only calls the projection
            return args[2](args[3])
        if type(site) is LossSite:
            self.refuse("it computes a loss, which runs on a kernel of its own")
        if site is add_norm:
            region: Region | None = add_region(_outside(args[2]), args[3])
            code = partial(self.wrap_constant(sum_and_norm), *args)
        elif type(site) is RotarySite:
            region, code = site.region(_outside(args[0])), partial(args[1], *args[2:], **kwargs)
        else:
            region, (module, called, *leaves) = site.region(_outside(args[0])), args
            if isinstance(site.inner, RotarySite):
                called = partial(self.wrap_constant(site.inner), module, called)
            code = partial(self.wrap_constant(site.function), module, called, *leaves)
        return code() if region is None else fuse(self, region, code)

    def _may_wait(self, site: LiftedSite, module: Any, *callees: Any) -> bool:
        """It needs no guard: it goes by the callees' hooks and code, which the trace is about to read anyway."""
        if module is None or None in callees or (region := site.region(module)) is None:
            return False
        with uncounted([region.calls]) as increases:
            answer = site.may_wait(module, *callees)
        self.increases += increases
        return answer


_SITE_CLASSES = {RotarySite, LiftedSite, LossSite, WeakForward}
_SITE_FUNCTIONS = {id(function) for function in (add_norm, LiftedSite.may_wait, LiftedSite.project)}


def _outside(value: Any) -> Any:
    """The real object behind a proxy, or None if the code has made it."""
    return source.value if (source := source_of(value)) else None
