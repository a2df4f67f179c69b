"""What traced code may call. Python functions are followed; of all else, only what the tracer has a rule for."""

from __future__ import annotations

import enum
from collections import OrderedDict, defaultdict
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

from . import attributes, containers, functions, library, modules, tensors
from .guard import Read
from .proxies import BINARY_METHODS, Proxy, Referent, map_nested, referent_of
from .sizes import specialised
from .state import C_METHODS, State

# From the first `torch.compile` on, this is `nn.Module.__init__`. It only adds the module to a weak table.
_DYNAMOS_INIT = ("torch._dynamo.mutation_guard", "patched_init")
_PLAIN_BASES = (object, dict, OrderedDict)  # the classes written in C of which the code may make an instance


def call(tracer: State, callee: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    referent = referent_of(callee)
    source, kind, recorder = referent.source, referent.cls, tracer.recorder
    if source is not None:
        function = source.value
        if handler := library.HANDLERS.get(id(function)):
            recorder.pin(source)
            return handler(tracer, *args, **kwargs)
        if tensors.is_operation(function):
            referent.call = partial(tensors.operate, tracer, recorder.pin(source))
            return referent.call(args, kwargs)
        if kind is FunctionType and (function.__module__, function.__name__) == _DYNAMOS_INIT:
            recorder.pin(source)
            return modules.initialise(tracer, *args, **kwargs)
        if kind is FunctionType:
            referent.call = partial(functions.call_copy, tracer, source, functions.copy_of(tracer, source))
            return referent.call(args, kwargs)
        if kind in C_METHODS:
            return _call_c_method(tracer, function, args, kwargs)
        if kind is partial:
            inner, first, named = (tracer.wrap(recorder.attribute(source, key)) for key in ("func", "args", "keywords"))
            return inner(*first, *args, **{**named, **kwargs})
        if kind is attributes.CachedFunction:
            return library.call_cached(tracer, recorder.pin(source), args, kwargs)
        if any(function is base.__new__ for base in _PLAIN_BASES):
            return _new_object(tracer, tracer.real(args[0]))
    method = attributes.find_in_class(tracer, kind, "__call__")
    if method is None or not (type(method.value) is FunctionType or method.value is vars(type)["__call__"]):
        tracer.refuse(f"it calls `{referent.name}`, which may have effects of its own")
    return tracer.wrap(method)(callee, *args, **kwargs)


def special_method(tracer: State, owner: Proxy, name: str, args: tuple[Any, ...], kwargs: Any = None) -> Any:
    referent = referent_of(owner)
    if method := attributes.find_in_class(tracer, referent.cls, name):
        return attributes.bind(tracer, method, owner, referent.cls)(*args, **kwargs or {})
    if name == "__bool__":
        return attributes.find_in_class(tracer, referent.cls, "__len__") is None or len(owner) > 0
    if name == "__radd__" and referent.cls is list and type(args[0]) is list:
        return args[0] + containers.items_of(tracer, owner)
    if name not in BINARY_METHODS:
        tracer.refuse(f"it uses `{referent.name}` in a way that a {referent.cls.__name__} does not support")
    return NotImplemented


def _call_c_method(tracer: State, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, base, (owner, *rest) = method.__name__, method.__objclass__, args
    if type(owner) is not Proxy:
        tracer.refuse(f"it calls `{base.__name__}.{name}`, which may have effects of its own")
    referent = referent_of(owner)
    if name == "__getattribute__" and base in attributes.USUAL:
        return attributes.get_as_usual(tracer, owner, *rest)
    if name in ("__setattr__", "__delattr__"):
        if base not in (object, SimpleNamespace) or issubclass(referent.cls, type | type(enum)):
            tracer.refuse(f"it changes `{referent.name}.{rest[0]}`")
        return attributes.set_as_usual(tracer, owner, *rest)
    if base in (dict, OrderedDict) or (base is defaultdict and name != "__missing__"):
        return containers.call_dict_method(tracer, name, *args, **kwargs)
    if base in (list, tuple):
        return containers.call_list_method(tracer, name, *args, **kwargs)
    if base in (set, frozenset):
        return containers.call_set_method(tracer, name, *args)
    if name in ("__eq__", "__ne__", "__hash__") and base in (object, type(len)):
        for side in args:
            tracer.keep_apart(side)
        return getattr(object, name)(*args)
    if base is object and name == "__init__" and not rest:
        return None
    if base is type and name == "__call__":
        return _instantiate(tracer, owner, tuple(rest), kwargs)
    if referent.source is not None and issubclass(referent.cls, type) and name in ("__str__", "__repr__", "__format__"):
        return tracer.wrap(tracer.recorder.read(Read.APPLY, referent.source, str))
    if issubclass(referent.cls, enum.Enum) or (base is type and name in ("__or__", "__ror__")):
        return method(*map_nested(tracer.real, specialised(args)))
    tracer.refuse(f"it calls `{referent.name}.{name}`, which may have effects of its own")


def _instantiate(tracer: State, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    made = cls.__new__(cls, *args, **kwargs) if _has_python_new(tracer, cls) else _new_object(tracer, tracer.real(cls))
    if type(made) is Proxy and issubclass(referent_of(made).cls, tracer.real(cls)):
        special_method(tracer, made, "__init__", args, kwargs)
    return made


def _has_python_new(tracer: State, cls: Any) -> bool:
    maker = attributes.find_in_class(tracer, tracer.real(cls), "__new__")
    return maker is not None and tracer.recorder.pin_type(maker) is staticmethod


def _new_object(tracer: State, cls: type) -> Any:
    """It is the code's own, so its attributes need no guard. If it gets out, each play builds it again."""
    is_plain = all(base in _PLAIN_BASES or not base.__flags__ & attributes.IMMUTABLE_TYPE for base in cls.__mro__)
    maker = attributes.find_in_class(tracer, cls, "__new__")
    is_plain = is_plain and maker is not None and (maker.is_constant or type(maker.value) is staticmethod)
    has_layout = cls.__dictoffset__ and not getattr(cls, "__abstractmethods__", ())
    if not is_plain or not has_layout or attributes.find_in_class(tracer, cls, "__del__"):
        tracer.refuse(f"it makes a {cls.__name__}, which may have effects of its own")
    referent = Referent(tracer, cls, cls.__name__)
    referent.attributes, referent.items = {}, {} if issubclass(cls, dict) else None
    return referent.proxy()
