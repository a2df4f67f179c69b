"""What watched code gets in place of real objects. A stand-in passes all that is done to it on to its watcher."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .recorder import Source

if TYPE_CHECKING:
    from .watcher import Watcher

NO_SLOT = -1  # of a tensor or an object that the code itself has made

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
BINARY_METHODS = frozenset(
    [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")]
    + ["__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"]
)
_OTHER_METHODS = (
    *("__neg__", "__pos__", "__abs__", "__invert__", "__bool__", "__int__", "__float__", "__index__", "__hash__"),
    *("__len__", "__iter__", "__next__", "__reversed__", "__contains__", "__getitem__", "__setitem__", "__delitem__"),
    *("__repr__", "__str__", "__format__", "__enter__", "__exit__"),
)


class Role(NamedTuple):
    """What a stand-in stands for."""

    watcher: Watcher
    source: Source
    probe: Tensor | None = None  # if it is a tensor: what operations really run on


class StandIn:
    __slots__ = ("__weakref__", "role")

    def __init__(self, role: Role) -> None:
        object.__setattr__(self, "role", role)

    def __getattribute__(self, name: str) -> Any:
        return role_of(self).watcher.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        watcher, source, probe = role_of(self)
        if source.slot != NO_SLOT or probe is not None:
            watcher.refuse(f"it changes `{source.name}.{name}`")
        watcher.special_method(self, "__setattr__", (name, value))

    def __delattr__(self, name: str) -> None:
        watcher, source, _ = role_of(self)
        watcher.refuse(f"it deletes `{source.name}.{name}`")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return role_of(self).watcher.call(self, args, kwargs)


def role_of(stand_in: StandIn) -> Role:
    return object.__getattribute__(stand_in, "role")


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, *args: role_of(self).watcher.special_method(self, name, args)


# Python looks these up on the class, past `__getattribute__`.
for _name in (*BINARY_METHODS, *_OTHER_METHODS):
    setattr(StandIn, _name, _passing_on(_name))


class Shape:
    """A tensor's shape, which tells `on_read` the dimensions whose sizes the code has seen."""

    def __init__(self, sizes: torch.Size, on_read: Callable[[range], None]) -> None:
        self._sizes, self._on_read = sizes, on_read

    def whole(self) -> torch.Size:
        return self[:]

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        self._on_read(chosen if isinstance(chosen, range) else range(chosen, chosen + 1))
        return self._sizes[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.whole())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole(), name)

    def __radd__(self, other: Any) -> Any:
        return other + self.whole()


def _on_whole(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.whole(), name)(
        *(other.whole() if type(other) is Shape else other for other in others)
    )


for _name in ("add", "mul", "rmul", "eq", "ne", "lt", "le", "gt", "ge", "hash", "repr"):
    setattr(Shape, f"__{_name}__", _on_whole(f"__{_name}__"))


class Super:
    """What `super()` gives."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self.find = find

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "find")(name)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to all that is not a tuple, list or dict, and to all that is in those."""
    kind = type(value)  # `isinstance` would ask a stand-in for its `__class__`
    if kind is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    if kind in (tuple, list) or kind.__module__ == "torch.return_types":
        return kind([map_nested(function, item) for item in value])
    return function(value)
