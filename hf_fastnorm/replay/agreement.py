"""Tells whether a play agrees with the real call: in its result's bits and strides, and in its effects."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from types import MethodType
from typing import Any

from torch import Tensor

from ..bits import same_bits
from ..trace.guard import same
from ..trace.state import is_immutable

Effects = Sequence[tuple[Any, ...]]  # each a method of dict, list or Tensor, the container, and the other arguments


def commit(effects: Effects) -> None:
    for method, *args in effects:
        method(*args)


def committed_to_copies(effects: Effects) -> list[tuple[Any, Any]]:
    """Each container that the effects would change, and a copy in which they have."""
    copies = {id(container): (container, _contents(container)) for _, container, *_ in effects}
    commit([(method, copies[id(container)][1], *args) for method, container, *args in effects])
    return [*copies.values()]


def agree_with_copies(copies: list[tuple[Any, Any]]) -> bool:
    return all(agree(_contents(container), copy) for container, copy in copies)


def agree(a: Any, b: Any, seen: frozenset[int] = frozenset()) -> bool:
    if a is b or type(a) is not type(b) or id(a) in seen:
        return type(a) is type(b)
    if isinstance(a, Tensor):
        layouts = [(each.device, each.stride(), each.storage_offset(), each.requires_grad) for each in (a, b)]
        return layouts[0] == layouts[1] and same_bits(a, b)
    if is_immutable(a):
        return same(a, b)
    if type(a) in (set, slice, MethodType) or type(a).__module__ == "numpy":
        return bool(a == b)
    first, second, seen = _parts(a), _parts(b), seen | {id(a)}
    return len(first) == len(second) and all(agree(x, y, seen) for x, y in zip(first, second, strict=True))


def _contents(container: Any) -> Any:
    """A plain copy, made without running any code of a subclass."""
    if isinstance(container, Tensor):
        return container.clone()
    if isinstance(container, OrderedDict):
        return OrderedDict(OrderedDict.items(container))
    return dict(dict.items(container)) if isinstance(container, dict) else list.copy(container)


def _parts(value: Any) -> list[Any]:
    parts = [*value] if isinstance(value, tuple | list) else []
    if isinstance(value, dict):
        parts += [part for pair in _contents(value).items() for part in pair]
    return [*parts, object.__getattribute__(value, "__dict__")] if type(value).__dictoffset__ else parts
