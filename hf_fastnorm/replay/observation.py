"""Notes what went into and came out of each call that could be a gap, while a layer runs for real."""

from __future__ import annotations

import dis
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..hooks import has_hooks
from .interception import ForwardOf, entered, intercepted, is_builtin, is_method_of_module, own_forward

MOST_DEPTH = 6

Outline = dict[Hashable, Any]  # by where they appeared: the shapes and strides of tensors, and numbers


@dataclass
class Call:
    callee: Any  # of a method, the function
    args: tuple[Any, ...]  # with a method's owner first
    kwargs: dict[str, Any]
    result: Any = None
    end: int = 0  # the calls that it made come before this place in the list
    can_be_gap: bool = False  # it returned, and left the lists and dicts among its arguments as they were


class Observation:
    """`calls[0]` is the layer's own."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], forward_of: ForwardOf) -> None:
        self.calls: list[Call] = []
        self._forward_of = forward_of
        self._note(own_forward(module), intercepted(forward_of(module), self._intercept), (), (module, *args), kwargs)
        self.callees = {id(call.callee) for call in self.calls[1:] if call.can_be_gap}

    def outline(self) -> Outline:
        return {
            place: (value.shape, value.stride()) if isinstance(value, Tensor) else value
            for place, value in self._values()
        }

    def changing(self, earlier: Outline) -> set[int]:
        """The `id` of each tensor and number that differed in an earlier call, as a growing mask does."""
        now = self.outline()
        return {id(value) for place, value in self._values() if earlier.get(place, now[place]) != now[place]}

    def _values(self) -> Iterator[tuple[Hashable, Any]]:
        layer, *others = self.calls
        for index, part in enumerate([(layer.args, layer.kwargs), *(call.result for call in others)]):
            for position, value in enumerate(leaves(part)):
                is_number = index == 0 and type(value) in (int, float)
                if is_number or (type(value) is Tensor and value.layout == torch.strided and not value.is_nested):
                    yield (id(self.calls[index].callee), index, position), value

    def _intercept(self, callee: Any) -> Any:
        return callee if is_builtin(callee) else partial(self._call, callee)

    def _call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = (
            callee
            if has_hooks(callee)
            else entered(callee, self._intercept, args[0] if args else None, self._forward_of)
        )
        if type(callee) is MethodType:
            return self._note(callee.__func__, run, (callee.__self__,), args, kwargs)
        return self._note(callee, run, (), args, kwargs)

    def _note(self, callee: Any, run: Any, owner: tuple[Any, ...], args: tuple[Any, ...], kwargs: Any) -> Any:
        call = Call(callee, (*owner, *args), kwargs)
        self.calls.append(call)
        before = contents(args, kwargs)
        try:
            call.result = run(*args, **kwargs)
        finally:
            call.end = len(self.calls)
        call.can_be_gap = is_unchanged(before) and not _may_change_its_caller(call)
        return call.result

    def next_call(self, start: int, identity: int) -> int | None:
        return next((at for at in range(start, len(self.calls)) if id(self.calls[at].callee) == identity), None)

    def outermost_calls(self, identities: set[int]) -> list[int]:
        """The places of the calls of these callees, but for those made inside one of them."""
        places, at = [], 1
        while at < len(self.calls):
            if id(self.calls[at].callee) in identities:
                places.append(at)
            at = self.calls[at].end if places[-1:] == [at] else at + 1
        return places


def _may_change_its_caller(call: Call) -> bool:
    """`resume` runs the code before a gap again, which must then read what it read before."""
    if type(call.callee) is not FunctionType or not any(isinstance(each, nn.Module) for each in call.args):
        return False
    return is_method_of_module(call.callee, call.args[0]) or _sets_attributes(call.callee.__code__)


@lru_cache(maxsize=1024)
def _sets_attributes(code: CodeType) -> bool:
    return any(each.opname in ("STORE_ATTR", "DELETE_ATTR") for each in dis.get_instructions(code))


def _nested(value: Any, depth: int = MOST_DEPTH) -> Iterator[Any]:
    """The value and all that is in its tuples, lists and dicts, which may hold themselves."""
    yield value
    if depth and type(value) in (tuple, list, dict):
        for each in value.values() if type(value) is dict else value:
            yield from _nested(each, depth - 1)


def leaves(value: Any) -> Iterator[Any]:
    return (each for each in _nested(value) if type(each) not in (tuple, list, dict))


def contents(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each list and dict among a call's arguments, with a copy."""
    given = (each for each in (*args, *kwargs.values()) if type(each) in (tuple, list, dict))
    return [(each, each.copy()) for top in given for each in _nested(top) if type(each) in (list, dict)]


def is_unchanged(before: list[tuple[Any, Any]]) -> bool:
    for now, then in before:
        if len(now) != len(then) or not all(map(operator.is_, now, then)):
            return False
        if type(now) is dict and not all(map(operator.is_, now.values(), then.values())):
            return False
    return True
