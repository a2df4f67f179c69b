"""Notes what went into and came out of each call that could be a gap, while a layer runs for real."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .interception import entered, has_hooks, intercepted, is_builtin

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

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.calls: list[Call] = []
        forward = type(module).forward
        self._note(forward, intercepted(forward, self._intercept), (), (module, *args), kwargs)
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
                if is_number or (type(value) is Tensor and not (value.is_nested or value.is_sparse_csr)):
                    yield (id(self.calls[index].callee), index, position), value

    def _intercept(self, callee: Any) -> Any:
        return callee if is_builtin(callee) else partial(self._call, callee)

    def _call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = callee if has_hooks(callee) else entered(callee, self._intercept, args[0] if args else None)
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
        call.can_be_gap = is_unchanged(before)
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


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict):
        for each in value.values() if type(value) is dict else value:
            yield from leaves(each)
    else:
        yield value


def contents(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each list and dict among a call's arguments, with a copy."""
    return [(each, each.copy()) for each in (*args, *kwargs.values()) if type(each) is dict or type(each) is list]


def is_unchanged(before: list[tuple[Any, Any]]) -> bool:
    for now, then in before:
        if len(now) != len(then) or not all(map(operator.is_, now, then)):
            return False
        if type(now) is dict and not all(map(operator.is_, now.values(), then.values())):
            return False
    return True
