"""Watches a layer's code once more, after it has run for real, and writes its script.

As for a region, the code runs on stand-ins and has no effects. A gap is not run: the observation has its result.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..runtime.guard import MISSING, Check, Read
from ..runtime.operands import why_not_plain
from ..runtime.watching import attributes, calls, tensors
from ..runtime.watching.recorder import Source
from ..runtime.watching.standins import Role, StandIn, role_of
from ..runtime.watching.watcher import Watcher, is_immutable
from . import library
from .guards import StretchRecorder
from .interception import is_container, is_method_of_module
from .observation import Observation, leaves
from .script import Script
from .writer import Writer


class Brief(NamedTuple):
    """What is known before the watch."""

    observation: Observation
    device: torch.device
    changing: set[int]  # as `Observation.changing` gives
    numbering: Collection[str]  # the attributes that tell like layers apart, such as their index
    gaps: set[int]  # the `id` of each callee that an earlier watch could not follow


class _Frame(NamedTuple):
    """A call that the watch is inside of."""

    function: Any
    may_have_gaps: bool
    may_be_gap: bool


class LayerWatcher(Watcher):
    recorder: StretchRecorder

    def __init__(self, brief: Brief) -> None:
        layer = brief.observation.calls[0]
        super().__init__(StretchRecorder(len(layer.args), tuple(layer.kwargs)), Tensor.detach)
        self.brief, self.writer = brief, Writer(self, brief.device)
        self.places: list[int] = []  # of the gaps, among the observed calls
        self.culprit: int | None = None  # after a refusal: the `id` of the innermost callee that could be a gap
        self.context: dict[ContextVar[Any], Any] = {}  # what the code has set
        self.stored_lists: dict[int, Source] = {}  # by the `id` of the copy that the code got
        self._frames: list[_Frame] = []
        self._raised: BaseException | None = None
        self._opaque: set[int] = set()  # the slots of what the code may only hand to gaps: a cache, a growing mask
        self._numbers: set[int] = set()  # of the numbering. It is guarded only if the code does more than hand it on.
        self._is_cache_result = False  # the latest gap was a method of an opaque object

    def script(self) -> Script | None:
        """None if it was refused."""
        layer = self.brief.observation.calls[0]
        result = self.run(layer.callee, layer.args, layer.kwargs)
        return None if self.refusal is not None else self.writer.script(result)

    def call(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = role_of(callee).source
        function, follow = source.value, partial(super().call, callee, args, kwargs)
        if not self._frames:
            return self._call_layer(callee, args, kwargs)
        if tensors.is_operation(function):
            return self.writer.operate(self.recorder.pin(source), args, kwargs)
        if handler := library.HANDLERS.get(id(function)):
            self.recorder.pin(source)
            return handler(self, *args, **kwargs)
        caller = self._frames[-1]
        if calls.is_handled(function):
            return follow()

        first = role_of(args[0]).source if args and type(args[0]) is StandIn else None
        is_wrapped = type(caller.function) is FunctionType and vars(caller.function).get("__wrapped__") is function
        is_modules_own = is_wrapped or is_container(function) or is_method_of_module(function, first and first.value)
        if caller.may_have_gaps and not is_wrapped:
            on_cache = first is not None and self._is_opaque(args[0]) and not isinstance(first.value, Tensor | int)
            grows = any(self._is_opaque(each) and _is_tensor(each) for each in leaves((args, kwargs)))
            hooked = isinstance(function, nn.Module) and calls.has_hooks(self, source)
            if id(function) in self.brief.gaps or hooked or (not is_modules_own and (on_cache or grows)):
                return self._gap(callee, args, kwargs, on_cache)
        return self._inside(_Frame(function, caller.may_have_gaps and is_modules_own, caller.may_have_gaps), follow)

    def follow_as_forward(self, function: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a function that stands for a part of its caller's code, and so may have gaps if that may."""
        frame = _Frame(role_of(function).source.value, self._frames[-1].may_have_gaps, False)
        return self._inside(frame, partial(super().call, function, args, kwargs))

    def attribute(self, owner: StandIn, name: str) -> Any:
        _, source, probe = role_of(owner)
        if source.slot in self._numbers:
            return getattr(self.number(owner), name)
        if probe is not None and name in ("shape", *Writer.VIEW_FIELDS):
            return self.writer.field(owner, name)
        if probe is not None and name in tensors.KIND_FIELDS:
            self.writer.check(owner)
        if source.slot in self._opaque and name != "__class__":
            found = inspect.getattr_static(source.value, name, MISSING)
            if found is not MISSING and type(found) is not FunctionType:
                self._refuse_opaque(source)
        return super().attribute(owner, name)

    def special_method(self, owner: StandIn, name: str, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        source = role_of(owner).source
        if source.slot in self._numbers:
            method = getattr(self.number(owner), name, None)
            return NotImplemented if method is None else method(*map(self.number, args))
        if source.slot in self._opaque:
            self._refuse_opaque(source)
        return super().special_method(owner, name, args, kwargs)

    def number(self, value: Any) -> Any:
        """The real one in the place of a stand-in for a layer's number. Anything else stays as it is."""
        if type(value) is not StandIn or (source := role_of(value).source).slot not in self._numbers:
            return value
        self.recorder.require(Check.SAME, source, source.value)
        return source.value

    def _call_layer(self, forward: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        patch = attributes.find_in_instance(self, role_of(args[0]).source, calls.PATCH)
        assert patch is not None
        self.writer.guard_autocast()
        result = self._inside(_Frame(None, True, False), partial(self.call_patched, args[0], patch, args[1:], kwargs))
        self.culprit = None
        if self.context:
            self.refuse("it changes a context variable")
        return result

    def _inside(self, frame: _Frame, follow: Callable[[], Any]) -> Any:
        self._frames.append(frame)
        try:
            return follow()
        except BaseException as error:
            if error is not self._raised:
                callees = (id(each.function) for each in reversed(self._frames) if each.may_be_gap)
                known = self.brief.observation.callees - self.brief.gaps
                self._raised, self.culprit = error, next((each for each in callees if each in known), None)
            raise
        finally:
            self._frames.pop()

    def _gap(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any], on_cache: bool) -> Any:
        source, observation = role_of(callee).source, self.brief.observation
        place = observation.next_call(observation.calls[self.places[-1]].end if self.places else 1, id(source.value))
        if place is None or not observation.calls[place].can_be_gap:
            self.refuse(f"it calls `{source.name}`, which must run at each call")
        self.places.append(place)
        self.writer.gap(callee, args, kwargs)
        self._is_cache_result = on_cache
        result = self.recorder.start_stretch(observation.calls[place].result, f"{source.name}(...)")
        for each in self.stored_lists.values():  # the code may still hold its copy
            self.stand_in(self.recorder.read(Read.APPLY, each, tuple), stored=False)
        return self.stand_in(result)

    def _copy(self, source: Source) -> tuple[Any, ...] | list[Any]:
        if type(source.value) is list and not is_immutable(tuple(source.value)):
            self.refuse(f"it keeps state in the list `{source.name}`")
        made = super()._copy(source)
        if type(made) is list:
            self.stored_lists[id(made)] = source
        return made

    def _new_stand_in(self, source: Source, stored: bool) -> Any:
        value, kind, recorder = source.value, type(source.value), self.recorder
        from_outside, from_gap = source.slot in recorder.from_outside, recorder.is_from_gap(source.slot)
        if isinstance(value, Tensor):
            is_opaque = id(value) in self.brief.changing or (from_gap and self._is_cache_result)
            is_opaque = is_opaque or why_not_plain(value) is not None or value.device != self.brief.device
        elif kind in (int, float):
            if kind is int and not from_outside and source.name.rpartition(".")[2] in self.brief.numbering:
                recorder.pin_type(source)
                self._numbers.add(source.slot)
                return StandIn(Role(self, source))
            is_opaque = stored and (from_gap or (from_outside and id(value) in self.brief.changing))
        else:
            is_code = isinstance(value, nn.Module | FunctionType | MethodType | ModuleType | type)
            is_opaque = from_outside and stored and not (kind is tuple or is_code or is_immutable(value))
            is_opaque = is_opaque and not self.is_pinned(value)
        if not is_opaque:
            return super()._new_stand_in(source, stored)
        recorder.pin_type(source)
        self._opaque.add(source.slot)
        self._operands.append(source)
        return StandIn(Role(self, source))

    def _is_opaque(self, value: Any) -> bool:
        return type(value) is StandIn and role_of(value).source.slot in self._opaque

    def _refuse_opaque(self, source: Source) -> None:
        self.refuse(f"it uses `{source.name}`, which changes from call to call or is no plain tensor")

    def _returned(self, result: Any) -> Any:
        return self.writer.finish(result)


def _is_tensor(stand_in: StandIn) -> bool:
    return isinstance(role_of(stand_in).source.value, Tensor)
