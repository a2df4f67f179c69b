"""Python's rules for finding an attribute, followed step by step, so that each step goes into the guard."""

from __future__ import annotations

import gc
from collections import OrderedDict
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

from torch.backends import ContextProp

from ..guard import MISSING, Read
from .recorder import Source
from .standins import NO_SLOT, StandIn, role_of

if TYPE_CHECKING:
    from .watcher import Watcher

C_METHODS = (MethodDescriptorType, WrapperDescriptorType)
C_FIELDS = (GetSetDescriptorType, MemberDescriptorType)
# Classes written in C that are known to find attributes by the usual rules. A weak proxy, for one, does not.
_USUAL = (
    *(object, type, dict, OrderedDict, int, str, tuple, set, FunctionType, BuiltinFunctionType, partial),
    *(SimpleNamespace, ContextVar),
)
_IMMUTABLE_TYPE = 1 << 8  # a bit of `type.__flags__`


def find_in_class(watcher: Watcher, cls: type, name: str, after: type | None = None) -> Source | None:
    """The entry of the first base class that has one. The caller guards that the class is `cls`, and the entry."""
    recorder, bases = watcher.recorder, cls.__mro__
    if not cls.__flags__ & _IMMUTABLE_TYPE:
        recorder.pin(recorder.field(recorder.constant(cls), type, "__mro__"))
    for base in bases[bases.index(after) + 1 if after else 0 :]:
        if base.__flags__ & _IMMUTABLE_TYPE:
            if name in vars(base):
                return recorder.constant(vars(base)[name], f"{base.__name__}.{name}")
            continue
        (namespace,) = gc.get_referents(vars(base))  # the dict itself, of which `vars` makes a new view each time
        entry = recorder.read(Read.ITEM, recorder.constant(namespace), name, f"{base.__name__}.{name}")
        if entry.value is not MISSING:
            return entry
        recorder.pin(entry)
    return None


def get(watcher: Watcher, owner: StandIn, name: str) -> Any:
    """`getattr`, for anything but a tensor."""
    source = role_of(owner).source
    cls = type(source.value)
    if issubclass(cls, ModuleType):
        return _get_from_python_module(watcher, source, name)
    try:
        method = find_in_class(watcher, cls, "__getattribute__")
        assert method is not None
        if type(method.value) is not WrapperDescriptorType:
            return bind(watcher, method, owner, cls)(name)
        if watcher.recorder.pin(method).__objclass__ not in _USUAL:
            watcher.refuse(f"it uses `{source.name}`, a {cls.__name__}, which may have effects of its own")
        return get_as_usual(watcher, owner, name)
    except AttributeError:
        if (fallback := find_in_class(watcher, cls, "__getattr__")) is None:
            raise
    return bind(watcher, fallback, owner, cls)(name)


def get_as_usual(watcher: Watcher, owner: StandIn, name: str) -> Any:
    """`object.__getattribute__`, or for a class `type.__getattribute__`."""
    source = role_of(owner).source
    cls = type(source.value)
    inherited = find_in_class(watcher, cls, name)
    if inherited is None or not _overrides_instance(watcher, inherited):
        if issubclass(cls, type):
            if own := find_in_class(watcher, source.value, name):
                return bind(watcher, own, None, source.value)
        elif source.slot == NO_SLOT:
            if name in vars(source.value):
                return vars(source.value)[name]
        elif own := find_in_instance(watcher, source, name):
            return watcher.stand_in(own)
    if inherited is None:
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    return bind(watcher, inherited, owner, cls)


def set_as_usual(watcher: Watcher, owner: StandIn, name: str, value: Any) -> None:
    """`object.__setattr__`, which the code may use only on objects that it has made."""
    _, source, probe = role_of(owner)
    inherited = find_in_class(watcher, type(source.value), name)
    if source.slot != NO_SLOT or probe is not None or (inherited and _overrides_instance(watcher, inherited)):
        watcher.refuse(f"it changes `{source.name}.{name}`")
    vars(source.value)[name] = value


def find_in_instance(watcher: Watcher, source: Source, name: str) -> Source | None:
    if source.slot == NO_SLOT or not type(source.value).__dictoffset__:
        return None
    recorder = watcher.recorder
    entry = recorder.read(Read.ITEM, recorder.read(Read.NAMESPACE, source), name, f"{source.name}.{name}")
    if entry.value is not MISSING:
        return entry
    recorder.pin(entry)
    return None


def bind(watcher: Watcher, entry: Source, owner: StandIn | None, cls: type) -> Any:
    """What an entry of a class gives when it is read from `owner`, or from the class itself if that is None."""
    recorder, kind = watcher.recorder, type(entry.value)
    if kind is FunctionType or kind in C_METHODS:
        function = watcher.stand_in(entry)
        return function if owner is None else MethodType(function, owner)

    recorder.pin_type(entry)
    if kind is staticmethod:
        return watcher.stand_in(recorder.attribute(entry, "__func__"))
    if kind is classmethod:
        return MethodType(watcher.stand_in(recorder.attribute(entry, "__func__")), watcher.stand_in_for_class(cls))
    if kind is property and owner is not None:
        getter = recorder.attribute(entry, "fget")
        if getter.value.__module__ == "torch.nn.utils.parametrize":
            watcher.refuse(f"its `{entry.name.rpartition('.')[2]}` is parametrized")
        return watcher.stand_in(getter)(owner)
    if kind in C_FIELDS and owner is not None:
        source, name = role_of(owner).source, recorder.pin(entry).__name__
        if source.slot == NO_SLOT:
            return watcher.stand_in_for_class(cls) if name == "__class__" else getattr(source.value, name)
        if name == "__dict__" and not issubclass(cls, type):
            return watcher.stand_in(recorder.read(Read.NAMESPACE, source, name=source.name))
        return stand_in_if_there(watcher, recorder.attribute(source, name))
    if getter_method := find_in_class(watcher, kind, "__get__"):
        return watcher.stand_in(getter_method)(watcher.stand_in(entry), owner, watcher.stand_in_for_class(cls))
    return watcher.stand_in(entry)


def stand_in_if_there(watcher: Watcher, entry: Source) -> Any:
    if entry.value is MISSING:
        watcher.recorder.pin(entry)
        raise AttributeError(f"there is no `{entry.name}`")
    return watcher.stand_in(entry)


def _overrides_instance(watcher: Watcher, entry: Source) -> bool:
    """Whether the entry is a data descriptor, such as a property."""
    kind = watcher.recorder.pin_type(entry)
    return hasattr(kind, "__get__") and (hasattr(kind, "__set__") or hasattr(kind, "__delete__"))


def _get_from_python_module(watcher: Watcher, source: Source, name: str) -> Any:
    recorder, module = watcher.recorder, source.value
    if name in vars(module) and not hasattr(type(module), name):
        entry = recorder.read(Read.ITEM, recorder.constant(vars(module)), name, f"{source.name}.{name}")
        return watcher.stand_in(entry)
    if type(vars(type(module)).get(name)) is ContextProp:  # a flag such as `torch.backends.cudnn.enabled`
        flag = find_in_class(watcher, type(module), name)
        assert flag is not None
        return watcher.stand_in(recorder.read(Read.ASK, None, recorder.pin(flag).getter), stored=False)
    computed = type(module) is not ModuleType or "__getattr__" in vars(module)
    # Torch computes attributes only to give a setting, an operator or a part of itself.
    if computed and module.__name__.partition(".")[0] != "torch":
        watcher.refuse(f"it reads `{source.name}.{name}`, which its module computes")
    return stand_in_if_there(watcher, recorder.attribute(source, name))
