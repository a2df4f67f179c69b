"""Runs the operations that a watched layer asks for, and writes them down as steps."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import count
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..errors import Declined, raise_if_foreign
from ..runtime.guard import Check, Read
from ..runtime.operands import autocast_dtype
from ..runtime.watching import tensors
from ..runtime.watching.standins import NO_SLOT, StandIn, map_nested, role_of
from ..runtime.watching.watcher import is_immutable
from .drafts import Draft, completed, slot_variable
from .flags import flags_for
from .observation import leaves
from .operators import OperatorCheck, storage_of
from .script import Gap, Method, Script, Step, Variable, used_by, variables_in

if TYPE_CHECKING:
    from .watcher import LayerWatcher

# A script serves one set of shapes and strides, so the code may ask about those.
_QUERIES = {*tensors.KIND_QUERIES, "size", "numel", "nelement", "__len__", "stride", "is_contiguous"}


class Writer:
    VIEW_FIELDS = ("T", "mT", "data", "real", "imag")

    def __init__(self, watcher: LayerWatcher, device: torch.device) -> None:
        self._watcher, self._device = watcher, device
        self._drafts, self._numbers = [Draft()], count()
        self._made: dict[int, tuple[Variable, Tensor]] = {}  # by the `id` of each result, which this keeps alive
        self._storages: set[int] = set()  # that the steps made
        self._asked: set[Callable[[], Any]] = set()  # the settings that an earlier guard checks
        self._modes = self._current_modes()

    def script(self, result: Any) -> Script:
        return completed(self._drafts, result, self._watcher.recorder)

    def operate(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watcher, name, draft = self._watcher, operation.__name__, self._drafts[-1]
        if name in tensors.VALUE_READS:
            watcher.refuse("what it does depends on the values in a tensor")
        if name in tensors.HIDDEN_EFFECTS:
            watcher.refuse(f"it calls `{name}` on a tensor")
        self._require_same_modes()
        args, kwargs = map_nested(self._with_real_numbers, (args, kwargs))
        real_args, real_kwargs = map_nested(self._probe, (args, kwargs))
        given = [each for each in leaves((real_args, real_kwargs)) if isinstance(each, Tensor)]
        try:
            with OperatorCheck(self._device, self._storages) as seen:
                result = operation(*real_args, **real_kwargs)
        except Declined as refusal:
            watcher.refuse(str(refusal))
        except Exception as error:
            raise_if_foreign(error)
            watcher.refuse(tensors.describe_error(error))

        if (name in _QUERIES and not isinstance(result, Tensor)) or result is NotImplemented:
            return result
        results = list(result) if isinstance(result, tuple | list) else [result] * (name != "__setitem__")
        if not all(isinstance(each, Tensor) for each in results):
            watcher.refuse(f"it calls `{name}`, which has an effect or tells of a tensor's memory or values")
        if name == "tensor_split" and len(given) > 1:  # it reads the sizes without calling an operator
            watcher.refuse("what it does depends on the values in a tensor")
        if not given and kwargs.get("device") is None:
            watcher.refuse(f"it calls `{name}` for the default device")
        # With these strides and dtypes, an operation such as `contiguous` does nothing.
        if seen.written or not any(result is each for each in given):
            positional, named = self._part((args, kwargs))
            new = {*map(storage_of, results)} - {*map(storage_of, given)}
            self._storages |= new
            draft.storages |= new
            draft.names.update(seen.names, [name])
            variables = tuple(None if any(each is old for old in given) else self._name(each) for each in results)
            targets = variables if isinstance(result, tuple | list) else next(iter(variables), None)
            changes_input = not draft.storages.issuperset(seen.written)
            draft.steps.append(Step(operation, positional, named, targets, seen.computes, changes_input))
        return map_nested(lambda each: each if each is None else watcher.stand_in_for_result(each), result)

    def field(self, tensor: StandIn, name: str) -> Any:
        value = getattr(self._probe(tensor), name)
        if name == "shape":
            return value
        self._drafts[-1].steps.append(Step(getattr, (self._part(tensor), name), {}, self._name(value), False))
        return self._watcher.stand_in_for_result(value)

    def check(self, tensor: StandIn) -> None:
        """Notes that the script goes by this tensor's dtype, device, shape and strides."""
        self._drafts[-1].checked[self._part(tensor)] = None

    def as_one_step(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], follow: Callable[[], Any]
    ) -> Any:
        """For a real function that gives the same as the code that `follow` watches, but faster.

        Before the code's arguments it gets all the tensors that the code meets, and the context variables.
        """
        draft = self._drafts[-1]
        start, result = len(draft.steps), follow()
        if draft is not self._drafts[-1]:
            return result
        steps, results = draft.steps[start:], self._part(result)
        made = {each for step in steps for each in variables_in(step.results)}
        flat = list(leaves(results))
        if len(flat) == len(made.intersection(flat)) and not any(step.changes_input for step in steps):
            given = [
                each for each in leaves((args, kwargs)) if type(each) is StandIn and role_of(each).probe is not None
            ]
            for each in given:
                self.check(each)
            used = (each for step in steps for each in used_by(step) if each not in made and each in draft.checked)
            tensors = tuple(dict.fromkeys((*map(self._part, given), *used)))
            positional = (tensors, *self._part((self._watcher.context, *args)))
            draft.steps[start:] = [Step(function, positional, self._part(kwargs), results)]
        return result

    def gap(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._require_same_modes()
        # Were the script to write to what a gap got, `resume` could not tell that from the gap's own writing.
        probes = (role_of(each).probe for each in leaves((args, kwargs)) if type(each) is StandIn)
        self._storages -= {storage_of(each) for each in probes if each is not None}
        source = role_of(callee).source
        name = getattr(source.value, "__qualname__", type(source.value).__name__)
        self._drafts[-1].gap = Gap._make((*self._part((callee, args, kwargs, self._watcher.context)), name))
        self._guard_settings()
        self._drafts.append(Draft())
        if isinstance(source.value, nn.Module):  # its hooks might change them
            self._asked.clear()

    def guard_autocast(self) -> None:
        """A gap runs outside any `with` of the code's, which is right only while that changes nothing."""
        recorder = self._watcher.recorder
        for question in (torch.is_autocast_enabled, torch.get_autocast_dtype):
            recorder.pin(recorder.read(Read.ASK, None, partial(question, self._device.type)))

    def finish(self, result: Any) -> Any:
        self._guard_settings()
        return self._part(result)

    def _guard_settings(self) -> None:
        draft, recorder = self._drafts[-1], self._watcher.recorder
        flags = flags_for(draft.names, self._device)
        for question in {torch.get_default_dtype, *flags} - self._asked if draft.steps else ():
            self._asked.add(question)
            answer = recorder.read(Read.ASK, None, question)
            recorder.require(Check.SAME, answer, answer.value)

    def _current_modes(self) -> tuple[Any, ...]:
        return torch.is_grad_enabled(), autocast_dtype(self._device.type)

    def _require_same_modes(self) -> None:
        if self._watcher.scopes and self._current_modes() != self._modes:
            self._watcher.refuse("it changes autocast or grad mode")

    def _name(self, tensor: Tensor) -> Variable:
        self._made[id(tensor)] = Variable(f"made{next(self._numbers)}"), tensor
        return self._made[id(tensor)][0]

    def _with_real_numbers(self, value: Any) -> Any:
        if type(value) is slice:
            return slice(*map(self._watcher.number, (value.start, value.stop, value.step)))
        return self._watcher.number(value)

    def _probe(self, value: Any) -> Any:
        if type(value) is not StandIn:
            return value
        _, source, probe = role_of(value)
        if probe is None:
            self._watcher.refuse(f"it computes with `{source.name}`, which changes from call to call or is unusual")
        self.check(value)
        return probe

    def _part(self, value: Any) -> Any:
        """The value as a script has it."""
        if type(value) is list and (source := self._watcher.stored_lists.get(id(value))):
            return slot_variable(source.slot)
        if type(value) is dict:
            return {self._leaf(key): self._part(each) for key, each in value.items()}
        return type(value)(map(self._part, value)) if type(value) in (tuple, list) else self._leaf(value)

    def _leaf(self, value: Any) -> Any:
        kind, watcher = type(value), self._watcher
        is_pinned = kind in (type, ContextVar) or kind.__module__ == "numpy"  # the code gets the real ones of these
        if kind is StandIn:
            _, source, probe = role_of(value)
            if source.slot == NO_SLOT and probe is not None:
                return self._made[id(probe)][0]
            if watcher.is_pinned(source.value):
                return source.value
            if source.slot != NO_SLOT:
                return slot_variable(source.slot)
        elif kind is MethodType:
            return Method(self._leaf(value.__func__), self._leaf(value.__self__))
        elif is_pinned or is_immutable((value.start, value.stop, value.step) if kind is slice else value):
            return value
        watcher.refuse(f"it hands on a {kind.__name__} that it has made")
