"""What traced code gets in place of real objects. A proxy passes all that is done to it on to its tracer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .ir import Value
from .recorder import Source

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
BINARY_METHODS = frozenset(
    [f"__{side}{name}__" for name in (*ARITHMETIC, "matmul") for side in ("", "r", "i")]
    + [f"__{name}__" for name in COMPARISONS]
)
_OTHER_METHODS = (
    *("__neg__", "__pos__", "__abs__", "__invert__", "__bool__", "__int__", "__float__", "__index__", "__hash__"),
    *("__len__", "__iter__", "__next__", "__reversed__", "__contains__", "__getitem__", "__setitem__", "__delitem__"),
    *("__repr__", "__str__", "__format__", "__enter__", "__exit__", "__setattr__", "__delattr__"),
)


class Referent:
    """What a proxy stands for: an object from outside, which has a `source`, or one that the code has made."""

    source: Source | None = None
    value: Value | None = None  # its name in the trace, once it has one
    example: Tensor | None = None  # of a tensor: what operations really run on
    attributes: Any = None  # of an object that the code has made: a real dict
    items: Any = None  # of a dict that the code has made, or of a list from outside once it has been read
    call: Any = None  # of a function that has been called: takes the arguments and the keyword arguments

    def __init__(self, tracer: Any, cls: type, name: str) -> None:
        self.tracer, self.cls, self.name = tracer, cls, name

    def proxy(self) -> Any:
        proxy = Proxy()
        _SLOT.__set__(proxy, self)
        return proxy


class Proxy:
    __slots__ = ("referent",)

    def __getattribute__(self, name: str) -> Any:
        return referent_of(self).tracer.attribute(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        referent = referent_of(self)
        return referent.tracer.call(self, args, kwargs) if referent.call is None else referent.call(args, kwargs)


_SLOT = vars(Proxy)["referent"]
referent_of: Callable[[Proxy], Referent] = _SLOT.__get__


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, *args: referent_of(self).tracer.special_method(self, name, args)


# Python looks these up on the class, past `__getattribute__`.
for _name in (*BINARY_METHODS, *_OTHER_METHODS):
    setattr(Proxy, _name, _passing_on(_name))


def source_of(value: Any) -> Source | None:
    """None unless it is a proxy for something from outside."""
    return referent_of(value).source if type(value) is Proxy else None


def is_tensor(value: Any) -> bool:
    return type(value) is Proxy and referent_of(value).example is not None


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to all that is not a tuple, list or dict, and to all that is in those."""
    kind = type(value)  # `isinstance` would ask a proxy for its `__class__`
    if kind is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    if kind in (tuple, list) or kind.__module__ == "torch.return_types":
        return kind([map_nested(function, item) for item in value])
    return function(value)
