"""Sites: what a rewritten `forward` calls in the place of a region's code.

A site belongs to the class. The region, with its options and counts, belongs to each module's patch.
"""

from __future__ import annotations

import ast
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._compat import len_torch_dispatch_stack, len_torch_function_stack
from ..loss import LossTally
from ..runtime import checkpoints, recompute
from ..runtime.inline_cache import NO_KEYWORDS, call_cached
from ..runtime.operands import interception
from ..runtime.plans import Wording
from ..runtime.region import CHANGES_TOO_OFTEN, Region
from . import hub
from .candidates import runs_only_torchs_code
from .losses import call_loss
from .namespace import STATE
from .overtaking import objection_to_overtaking
from .patch import WHOLE_FORWARD, Role
from .survey import ANY_INPUT, known_call, survey_call
from .syntax.adds import FUSED
from .syntax.find import Found, Lifted
from .syntax.losses import LOSS

WITH_ADD = Wording(" with add", "add not fused: ")

_ONE_INPUT = (ANY_INPUT,)
_WORDINGS = {"activation": Wording(), "norm": WITH_ADD, "rotary": Wording(" with rotary", "norms not fused: ")}


def sites_for(found: Found, function: FunctionType) -> dict[str, Any]:
    sites: dict[str, Any] = {FUSED: add_norm} if found.adds else {}
    sites.update({name: RotarySite(function_name) for name, function_name in found.rotaries.items()})
    if found.losses:
        sites[LOSS] = LossSite()
    for name, lifted in found.lifted.items():
        module = compile(ast.Module([lifted.definition], []), function.__code__.co_filename, "exec", dont_inherit=True)
        code = next(each for each in module.co_consts if isinstance(each, CodeType))
        sites[name] = LiftedSite(lifted, FunctionType(code, function.__globals__), sites.get(lifted.inner or ""))
    return sites


def sum_and_norm(a: Any, b: Any, norm: Any, keeps_sum: bool) -> Any:
    total = a + b
    return (norm(total), total) if keeps_sum else norm(total)


def add_norm(a: Any, b: Any, norm: Any, keeps_sum: bool) -> Any:
    """The site of every add before a norm."""
    if (region := add_region(norm, keeps_sum)) is not None:
        args = a, b, norm, keeps_sum
        results = call_cached(region.inline_cache, region.calls, sum_and_norm, args, NO_KEYWORDS)
        if results is NotImplemented:
            results = region.slow_path(sum_and_norm, args, NO_KEYWORDS)
        if results is not None:
            return results
    return sum_and_norm(a, b, norm, keeps_sum)


def add_region(norm: Any, keeps_sum: bool) -> Region | None:
    """It is the norm's, which counts each call as one of its own."""
    patch = norm.__dict__.get(STATE) if not is_dynamo_compiling() and isinstance(norm, nn.Module) else None
    if patch is None or not patch.active:
        return None
    region: Region | None = patch.regions.get(keeps_sum)
    if region is None and patch.role is Role.NORM:
        whole = patch.regions[WHOLE_FORWARD]
        region = patch.regions[keeps_sum] = Region((keeps_sum, whole.likeness), whole.options, whole.calls, WITH_ADD)
    return region


class Site:
    kind: str  # as in `fuse=`
    wording = Wording()
    calls: tuple[str, ...] = ()  # the module's attributes whose work it takes over

    def region(self, module: nn.Module) -> Region | None:
        patch = None if is_dynamo_compiling() else module.__dict__.get(STATE)
        if patch is None or not patch.active:
            return None
        region: Region | None = patch.regions.get(self)
        if region is None:
            wording = self.wording._replace(subject=f"the {self.kind} region in {type(module).__name__}")
            # Guards hold classes, and a class may hold its module. So share them only where those are the same anyway.
            likeness: Any = self, type(module), *(type(module._modules.get(name)) for name in self.calls)
            region = patch.regions.setdefault(self, Region(likeness, patch.options, wording=wording))
        return region


class RotarySite(Site):
    kind = "rotary"

    def __init__(self, function_name: str) -> None:
        self.function_name = function_name

    def __call__(self, module: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if region := self.region(module):
            own, objection = hub.own_code(function)
            if (results := region.call(own, args, kwargs, objection)) is not None:
                return results
        return function(*args, **kwargs)


class LossSite(Site):
    """Its region only keeps the options and the counts: a loss is not traced into a program."""

    kind = "loss"

    def __call__(self, module: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (region := self.region(module)) is None:
            return function(*args, **kwargs)
        return call_loss(function, args, kwargs, LossTally(region.options, region.calls))


def _is_plain_linear(module: Any) -> bool:
    return type(module) is nn.Linear and runs_only_torchs_code(module)


class LiftedSite(Site):
    """For code that syntax/outline.py has lifted into a function."""

    def __init__(self, lifted: Lifted, function: FunctionType, inner: Any) -> None:
        self.kind, self.calls, self._overtaking = lifted.kind, lifted.calls, lifted.overtaking
        self.wording, self.function, self.inner = _WORDINGS[lifted.kind], function, inner
        self._rotates = isinstance(inner, RotarySite)

    def __call__(self, module: nn.Module, called: Any, *leaves: Any) -> Any:
        """`called` is the function that the code ends by calling, if it does."""
        if region := self.region(module):
            own, objection = hub.own_code(called) if self._rotates else (self.inner and sum_and_norm, None)
            if (results := region.call(self.function, (module, own, *leaves), NO_KEYWORDS, objection)) is not None:
                return results
        return self.function(module, partial(self.inner, module, called) if self._rotates else called, *leaves)

    def project(self, module: nn.Module, projection: Any, result: Any) -> Any:
        """For code that hands the region's result straight to a child, so that nothing else can have changed it."""
        projected = projection(result)
        is_large = torch.is_grad_enabled() and type(result) is Tensor and result.nbytes >= recompute.LEAST_BYTES
        if is_large and self.region(module) is not None and _is_plain_linear(projection):
            recompute.recompute_input(result, projected)
        return projected

    def may_wait(self, module: nn.Module, *callees: Any) -> bool:
        """Whether nothing could tell if these were called later than the original code calls them."""
        # Backward, the norms' sums would be over the rotation's pieces, which no program does.
        if (region := self.region(module)) is None or (self.kind == "rotary" and torch.is_grad_enabled()):
            return False
        has_hooks = checkpoints.saving_hooks() is not None
        if (entry := checkpoints.entry_for(self) if has_hooks else None) is not None and entry.is_binding:
            return bool(entry.read())
        is_watched = has_hooks or len_torch_dispatch_stack() or len_torch_function_stack()
        if reason := (is_watched and interception(())) or self._objection_to_waiting(region, module, callees):
            region.calls[self.wording.declined + reason] += 1
        if entry is not None:  # it decides the order in which tensors are saved, so a recomputation must follow it
            entry.write(not reason)
        return not reason

    def _objection_to_waiting(self, region: Region, module: nn.Module, callees: tuple[Any, ...]) -> str | None:
        holds, reason = region.overtaking
        if holds is None or holds(module, (), NO_KEYWORDS) is None:
            guard, reason = objection_to_overtaking(self._overtaking, module, self.function.__globals__)
            region.overtaking = guard.operands, reason
        if reason:
            return reason
        for index, callee in enumerate(callees):
            survey: Any = region.callee_surveys.get(index)
            is_known = survey is not None and survey.guard.operands(callee, _ONE_INPUT, NO_KEYWORDS) is not None
            if reason := survey.objection if is_known else _objection_to_callee(region, index, callee):
                return reason
        return None


def _objection_to_callee(region: Region, index: int, callee: Any) -> str | None:
    """None if calling it has no effects. The region keeps the survey, whose guard says how long it stands."""
    if reason := interception(()):
        return reason
    if (survey := known_call(callee)) is None:
        if not region.may_trace():
            return CHANGES_TOO_OFTEN
        region.traces += 1
        survey = survey_call(callee)
    region.callee_surveys[index] = survey
    return survey.objection
