"""A patched module's `__dict__`, which does not list what the patch has put into it.

Programs copy modules by hand, with `vars(new).update(vars(old))`. Our methods are bound to the old module, so the
copy must not get them. It comes out as a plain module.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from .. import native
from ..trace.modules import STATE

Class = TypeVar("Class", bound=type)

RUN = "_fastnorm_run"  # what a call with hooks runs in the place of `forward`
OWN_REFERENCES = 3  # to a namespace: its module, its patch, and the argument of `sys.getrefcount`
_METHODS = frozenset(
    (RUN, "_call_impl", "extra_repr", "named_modules", "__reduce_ex__", "__deepcopy__", "_replicate_for_data_parallel")
)


class UnlistedKey(str):
    """A key that is left out of the listing for as long as it has this value."""

    value: Any


def _as_fast_as_dict(cls: Class) -> Class:
    """In a subclass made by Python, `in` and `[]` take 25 ns longer. Torch does six to find a module's child."""
    if not hasattr(native.extension, "dict_subclass"):
        return cls
    made: Class = native.extension.dict_subclass()
    for name, member in vars(cls).items():
        if callable(member):
            setattr(made, name, member)
    return made


@_as_fast_as_dict
class Namespace(dict[str, Any]):
    """Looking a name up finds our entries. Listing, copying and comparing leave them out."""

    def copy(self) -> dict[str, Any]:
        patch = self.get(STATE)
        return {
            str(name) if isinstance(name, UnlistedKey) else name: value
            for name, value in list(dict.items(self))
            if not _is_ours(name, value, patch)
        }

    def remove_patch(self) -> None:
        patch = self.get(STATE)
        for name, value in list(dict.items(self)):
            if _is_ours(name, value, patch):
                del self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def keys(self) -> Any:
        return KeysView(self)

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def __eq__(self, other: object) -> bool:
        return self.copy() == other

    def __ne__(self, other: object) -> bool:
        return self.copy() != other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.copy().items())


def _is_ours(name: str, value: Any, patch: Any) -> bool:
    if isinstance(name, UnlistedKey):
        return value is name.value
    return name == STATE or (type(value) is MethodType and value.__self__ is patch and name in _METHODS)


def set_namespace(module: nn.Module, state: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", state)


def with_irreplaceable_namespace(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Those whose `__dict__` is of someone else's class, or is shared, as after `a.__dict__ = b.__dict__`."""
    found, held_elsewhere = set(), []
    for module in modules:
        if type(vars(module)) not in (dict, Namespace):
            found.add(module)
        elif sys.getrefcount(module.__dict__) > OWN_REFERENCES - (STATE not in module.__dict__):
            held_elsewhere.append(module)
    if held_elsewhere:  # searching all objects takes a tenth of a second
        owners = Counter(id(each.__dict__) for each in gc.get_objects() if issubclass(type(each), nn.Module))
        found.update(module for module in held_elsewhere if owners[id(vars(module))] > 1)
    return found
