"""Python's rules for getting and setting an attribute, followed step by step, so that each step is guarded."""

from __future__ import annotations

import gc
from collections import OrderedDict, defaultdict, namedtuple
from contextvars import ContextVar
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

from torch.backends import ContextProp

from .containers import item, set_item
from .guard import MISSING, Read
from .proxies import Proxy, Referent, referent_of
from .recorder import Source
from .state import C_METHODS, State

CachedFunction = type(lru_cache(len))
C_FIELDS = (GetSetDescriptorType, MemberDescriptorType, type(vars(namedtuple("Pair", "first"))["first"]))
# Classes written in C that are known to find attributes by the usual rules. A weak proxy, for one, does not.
USUAL = (
    *(object, type, dict, OrderedDict, defaultdict, int, str, tuple, list, set, frozenset, SimpleNamespace),
    *(FunctionType, BuiltinFunctionType, CodeType, partial, CachedFunction, ContextVar),
)
IMMUTABLE_TYPE = 1 << 8  # a bit of `type.__flags__`


def find_in_class(tracer: State, cls: type, name: str, after: type | None = None) -> Source | None:
    """The entry of the first base class that has one. The caller guards that the class is `cls`, and the entry."""
    key = id(cls), name, after
    if key not in tracer.class_entries:
        tracer.class_entries[key] = _search_bases(tracer, cls, name, after)
    return tracer.class_entries[key]


def _search_bases(tracer: State, cls: type, name: str, after: type | None) -> Source | None:
    recorder, bases = tracer.recorder, cls.__mro__
    if not cls.__flags__ & IMMUTABLE_TYPE:
        recorder.pin(recorder.field(recorder.constant(cls, cls.__name__), type, "__mro__"))
    for base in bases[bases.index(after) + 1 if after else 0 :]:
        if base.__flags__ & IMMUTABLE_TYPE:
            if name in vars(base):
                return recorder.constant(vars(base)[name], f"{base.__name__}.{name}")
            continue
        (namespace,) = gc.get_referents(vars(base))  # the dict itself, of which `vars` makes a new view each time
        if (entry := recorder.item(recorder.constant(namespace, base.__name__), name)).value is not MISSING:
            return entry
    return None


def get(tracer: State, owner: Proxy, name: str) -> Any:
    """`getattr`, for anything but a tensor."""
    referent = referent_of(owner)
    cls = referent.cls
    if referent.source is not None and issubclass(cls, ModuleType):
        return _get_from_python_module(tracer, referent.source, name)
    try:
        method = find_in_class(tracer, cls, "__getattribute__")
        assert method is not None
        if type(method.value) is not WrapperDescriptorType:
            return bind(tracer, method, owner, cls)(name)
        if tracer.recorder.pin(method).__objclass__ not in USUAL:
            tracer.refuse(f"it uses `{referent.name}`, a {cls.__name__}, which may have effects of its own")
        return get_as_usual(tracer, owner, name)
    except AttributeError:
        if (fallback := find_in_class(tracer, cls, "__getattr__")) is None:
            raise
    return bind(tracer, fallback, owner, cls)(name)


def get_as_usual(tracer: State, owner: Proxy, name: str) -> Any:
    """`object.__getattribute__`, or for a class `type.__getattribute__`."""
    referent = referent_of(owner)
    cls = referent.cls
    inherited = find_in_class(tracer, cls, name)
    if inherited is None or not _overrides_instance(tracer, inherited):
        if referent.source is not None and issubclass(cls, type):
            if entry := find_in_class(tracer, referent.source.value, name):
                return bind(tracer, entry, None, referent.source.value)
        elif (own := find_in_instance(tracer, referent, name)) is not MISSING:
            return own
    if inherited is None:
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    return bind(tracer, inherited, owner, cls)


def set_as_usual(tracer: State, owner: Proxy, name: str, value: Any = MISSING) -> None:
    """`object.__setattr__`, or without a value `object.__delattr__`."""
    referent = referent_of(owner)
    inherited = find_in_class(tracer, referent.cls, name)
    if inherited and _overrides_instance(tracer, inherited):
        if type(inherited.value) is not property or value is MISSING or inherited.value.fset is None:
            tracer.refuse(f"it changes `{referent.name}.{name}`")
        tracer.wrap(tracer.recorder.attribute(inherited, "fset"))(owner, value)
        return
    if referent.example is not None or not referent.cls.__dictoffset__:
        tracer.refuse(f"it changes `{referent.name}.{name}`")
    if value is MISSING and find_in_instance(tracer, referent, name) is MISSING:
        raise AttributeError(name)
    if referent.source is not None:
        tracer.keep_apart(owner)
        set_item(tracer, tracer.wrap(namespace_of(tracer, referent.source)), name, value)
    elif value is MISSING:
        del referent.attributes[name]
    else:
        referent.attributes[name] = value


def namespace_of(tracer: State, source: Source) -> Source:
    return tracer.recorder.read(Read.NAMESPACE, source, None, source.name)


def find_in_instance(tracer: State, referent: Referent, name: str) -> Any:
    """What the code gets for this entry of the object's `__dict__`, or MISSING."""
    if referent.source is None:
        return referent.attributes.get(name, MISSING)
    return item(tracer, namespace_of(tracer, referent.source), name) if referent.cls.__dictoffset__ else MISSING


def bind(tracer: State, entry: Source, owner: Proxy | None, cls: type) -> Any:
    """What an entry of a class gives when it is read from `owner`, or from the class itself if that is None."""
    recorder, kind = tracer.recorder, type(entry.value)
    if kind is FunctionType or kind in C_METHODS or kind is CachedFunction:
        function = tracer.wrap(entry)
        return function if owner is None else MethodType(function, owner)

    recorder.pin_type(entry)
    if kind is staticmethod:
        return tracer.wrap(recorder.attribute(entry, "__func__"))
    if kind is classmethod:
        return MethodType(tracer.wrap(recorder.attribute(entry, "__func__")), tracer.wrap_constant(cls))
    if kind is ClassMethodDescriptorType:
        return MethodType(tracer.wrap(entry), tracer.wrap_constant(cls))
    if kind is property or kind in C_FIELDS:
        return tracer.wrap(entry) if owner is None else _read_descriptor(tracer, entry, owner)
    if getter := find_in_class(tracer, kind, "__get__"):
        return tracer.wrap(getter)(tracer.wrap(entry), owner, tracer.wrap_constant(cls))
    return tracer.wrap(entry)


def _read_descriptor(tracer: State, entry: Source, owner: Proxy) -> Any:
    recorder, referent, name = tracer.recorder, referent_of(owner), entry.name.rpartition(".")[2]
    if type(entry.value) is property:
        getter = recorder.attribute(entry, "fget")
        if getter.value.__module__ == "torch.nn.utils.parametrize":
            tracer.require_play(f"its `{name}` is parametrized")
        return tracer.wrap(getter)(owner)
    name = getattr(recorder.pin(entry), "__name__", name)
    if name == "__class__":
        return tracer.wrap_constant(referent.cls)
    if referent.source is None:
        if name != "__dict__":
            tracer.refuse(f"it reads `{name}` of a {referent.cls.__name__} that it has made")
        return referent.attributes
    if name == "__dict__" and not issubclass(referent.cls, type):
        return tracer.wrap(namespace_of(tracer, referent.source))
    return wrap_if_there(tracer, recorder.attribute(referent.source, name))


def wrap_if_there(tracer: State, entry: Source) -> Any:
    if entry.value is MISSING:
        tracer.recorder.pin(entry)
        raise AttributeError(f"there is no `{entry.name}`")
    return tracer.wrap(entry)


def _overrides_instance(tracer: State, entry: Source) -> bool:
    """Whether the entry is a data descriptor, such as a property."""
    kind = tracer.recorder.pin_type(entry)
    return kind is not FunctionType and hasattr(kind, "__get__") and hasattr(kind, "__set__")


def _get_from_python_module(tracer: State, source: Source, name: str) -> Any:
    recorder, module = tracer.recorder, source.value
    if name in vars(module) and not hasattr(type(module), name):
        return item(tracer, recorder.constant(vars(module), module.__name__), name)
    if type(vars(type(module)).get(name)) is ContextProp:  # a flag such as `torch.backends.cudnn.enabled`
        flag = find_in_class(tracer, type(module), name)
        assert flag is not None
        return recorder.pin_answer(recorder.pin(flag).getter)
    computed = type(module) is not ModuleType or "__getattr__" in vars(module)
    # Torch computes attributes only to give a setting, an operator or a part of itself.
    if computed and module.__name__.partition(".")[0] != "torch":
        tracer.refuse(f"it reads `{source.name}.{name}`, which its module computes")
    return wrap_if_there(tracer, recorder.attribute(source, name))
