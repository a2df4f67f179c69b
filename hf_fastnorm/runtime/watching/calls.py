"""What watched code may call. Python functions are followed; of all else, only what is listed here."""

from __future__ import annotations

import builtins
import inspect
import math
import operator
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ...hooks import CALL_IMPL, GLOBAL_HOOKS, HOOKS
from ..guard import MISSING, Check, Read
from . import attributes, functions, tensors
from .recorder import Source
from .standins import NO_SLOT, Role, Shape, StandIn, Super, map_nested, role_of

if TYPE_CHECKING:
    from .watcher import Watcher

PATCH = "_fastnorm"  # a patched module's attribute, to which its instance `_call_impl` is bound

# These reach their arguments only through attributes and special methods, so the code gets the real ones.
_PURE = (
    *(bool, int, float, str, bytes, tuple, list, dict, set, frozenset, slice, range, zip, enumerate, map, filter),
    *(reversed, len, abs, min, max, sum, all, any, round, pow, sorted, iter, next, repr, format, reduce),
    *(getattr, hasattr, setattr, delattr, nullcontext, partial),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.getitem, operator.index),
    *(torch.Size, torch.device, torch.finfo, torch.iinfo),
    *(value for value in vars(math).values() if isinstance(value, BuiltinFunctionType)),
    *(value for value in vars(builtins).values() if isinstance(value, type) and issubclass(value, BaseException)),
)
PURE_IDS = frozenset(map(id, _PURE))

_C: Any = torch._C
# Questions about torch's state. The answers to the first kind change inside a `with` of the code's own.
_MODE_QUESTIONS = (
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype),
    *(torch.is_autocast_cpu_enabled, torch.get_autocast_cpu_dtype, torch.get_autocast_gpu_dtype),
)
_OTHER_QUESTIONS = (
    *(torch.get_default_dtype, torch.is_inference_mode_enabled),
    *(_C._is_tracing, _C._get_tracing_state, _C._get_deterministic_algorithms),
)
# From the first `torch.compile` on, this is `nn.Module.__init__`. It only adds the module to a weak table.
_DYNAMOS_INIT = ("torch._dynamo.mutation_guard", "patched_init")


def call(watcher: Watcher, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = role_of(callee).source
    recorder, function, kind = watcher.recorder, source.value, type(source.value)
    if handler := _HANDLERS.get(id(function)):
        recorder.pin(source)
        return handler(watcher, *args, **kwargs)
    if tensors.is_operation(function):
        return tensors.operate(watcher, recorder.pin(source), args, kwargs)
    if kind is FunctionType and (function.__module__, function.__name__) == _DYNAMOS_INIT:
        recorder.pin(source)
        return _initialise_module(watcher, *args, **kwargs)
    if kind is FunctionType:
        return functions.copy_for_call(watcher, source, args, kwargs)(*args, **kwargs)
    if kind is partial:
        inner, first, named = (
            watcher.stand_in(recorder.attribute(source, key)) for key in ("func", "args", "keywords")
        )
        return inner(*first, *args, **{**named, **kwargs})
    if kind in attributes.C_METHODS and function.__objclass__ in (dict, OrderedDict):
        return _call_dict_method(watcher, function.__name__, *args)
    if kind is type and issubclass(function, nn.Module):
        return _new_module(watcher, source, args, kwargs)
    method = attributes.find_in_class(watcher, kind, "__call__")
    if method is None or type(method.value) is not FunctionType:
        watcher.refuse(f"it calls `{source.name}`, which may have effects of its own")
    return watcher.stand_in(method)(callee, *args, **kwargs)


def is_handled(function: Any) -> bool:
    """Whether the watcher itself stands in for it."""
    return id(function) in _HANDLERS


def _new_module(watcher: Watcher, cls: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`ACT2FN[name]` makes a module at each call. It is the code's own, so its attributes need no guard."""
    maker, finaliser = (attributes.find_in_class(watcher, cls.value, name) for name in ("__new__", "__del__"))
    if finaliser or not maker or watcher.recorder.pin(maker) is not object.__new__:
        watcher.refuse(f"it makes a {cls.value.__name__}, which may have effects of its own")
    module = StandIn(Role(watcher, Source(NO_SLOT, object.__new__(cls.value), cls.name)))
    watcher.special_method(module, "__init__", args, kwargs)
    return module


def _initialise_module(watcher: Watcher, module: Any) -> None:
    source = role_of(module).source
    if source.slot != NO_SLOT or module.call_super_init:
        watcher.refuse(f"it initialises `{source.name}`")
    vars(source.value).update(vars(nn.Module()))


def _call_module(watcher: Watcher, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`nn.Module.__call__`, which without hooks is `forward`."""
    recorder, source = watcher.recorder, role_of(module).source
    if has_hooks(watcher, source):
        watcher.refuse(f"it calls `{source.name}`, which has hooks")
    own = attributes.find_in_instance(watcher, source, "_call_impl")
    patch = own and type(own.value) is MethodType and attributes.find_in_instance(watcher, source, PATCH)
    is_patched = own and patch and own.value.__self__ is patch.value
    if own and patch and is_patched:
        recorder.pin_type(own)
        recorder.require(Check.IS_SLOT, recorder.attribute(own, "__self__"), patch.slot)
    call_impl = type_of(watcher, module)._call_impl if is_patched else module._call_impl.__func__
    if module._compiled_call_impl is not None or real(watcher, call_impl) is not CALL_IMPL:
        watcher.refuse(f"it calls `{source.name}`, which is compiled or wrapped")
    if patch and is_patched and attributes.find_in_instance(watcher, source, "forward") is None:
        return watcher.call_patched(module, patch, args, kwargs)
    return module.forward(*args, **kwargs)


def has_hooks(watcher: Watcher, module: Source) -> bool:
    recorder = watcher.recorder
    for name, global_hooks in zip(HOOKS, GLOBAL_HOOKS, strict=True):
        everyones = recorder.constant(global_hooks)
        own = attributes.find_in_instance(watcher, module, name)  # None in a module that the code has just made
        if any(recorder.pin(recorder.read(Read.LENGTH, each, None)) for each in (own, everyones) if each):
            return True
    return False


def _call_dict_method(watcher: Watcher, method: str, mapping: StandIn, *args: Any) -> Any:
    """A dict is guarded only as far as it is read."""
    recorder, source = watcher.recorder, role_of(mapping).source
    if method == "__len__":
        return watcher.stand_in(recorder.read(Read.LENGTH, source, None), stored=False)
    if method in ("__getitem__", "__contains__", "get"):
        key = map_nested(partial(real, watcher), args[0])
        entry = recorder.read(Read.ITEM, source, key, _item_name(source, key))
        is_there = entry.value is not MISSING
        if is_there and method != "__contains__":
            return watcher.stand_in(entry)
        if is_there:
            recorder.require(Check.IS_NOT_SLOT, entry, recorder.constant(MISSING).slot)
        else:
            recorder.pin(entry)
        if method != "__getitem__":
            return is_there if method == "__contains__" else (*args, None)[1]
        if attributes.find_in_class(watcher, type(source.value), "__missing__") is None:
            raise KeyError(key)
    elif method in ("__iter__", "keys", "values", "items") and type(source.value) in (dict, OrderedDict):
        keys = watcher.stand_in(recorder.read(Read.APPLY, source, tuple), stored=False)
        if method in ("__iter__", "keys"):
            return getattr(dict.fromkeys(keys), method)()
        return getattr({key: _call_dict_method(watcher, "get", mapping, key) for key in keys}, method)()
    watcher.refuse(f"it may change `{source.name}` ({method})")


def _item_name(mapping: Source, key: Any) -> str:
    """What a module keeps in dicts of its own, its user knows as attributes."""
    if key in ("_parameters", "_buffers", "_modules"):
        return mapping.name
    return f"{mapping.name}.{key}" if isinstance(key, str) else f"{mapping.name}[{key!r}]"


def real(watcher: Watcher, value: Any) -> Any:
    """The class or function behind a stand-in."""
    if type(value) is Shape:
        return value.whole()
    if type(value) is not StandIn:
        return value
    source = role_of(value).source
    if not watcher.is_pinned(source.value):
        watcher.refuse(f"it goes by the identity of `{source.name}`")
    return source.value


def _real_type(watcher: Watcher, value: Any) -> type:
    if type(value) is not StandIn:
        return torch.Size if type(value) is Shape else type(value)
    source = role_of(value).source
    return type(source.value) if source.slot == NO_SLOT else watcher.recorder.pin_type(source)


def type_of(watcher: Watcher, value: Any, *rest: Any) -> Any:
    if rest:
        watcher.refuse("it makes a class")
    return watcher.stand_in_for_class(_real_type(watcher, value))


class _IsInstance(NamedTuple):
    classes: Any

    def __call__(self, value: Any) -> bool:
        return isinstance(value, self.classes)


def _isinstance(watcher: Watcher, value: Any, classes: Any) -> bool:
    if type(value) is StandIn and (source := role_of(value).source).slot != NO_SLOT:
        # Asked again at each call: `nn.Parameter`, for one, goes by more than the type.
        question = _IsInstance(map_nested(partial(real, watcher), classes))
        return watcher.recorder.pin(watcher.recorder.read(Read.APPLY, source, question))
    return _issubclass(watcher, _real_type(watcher, value), classes)


def _issubclass(watcher: Watcher, cls: Any, classes: Any) -> bool:
    return issubclass(*map_nested(partial(real, watcher), (cls, classes)))


def _callable(watcher: Watcher, value: Any) -> bool:
    return attributes.find_in_class(watcher, _real_type(watcher, value), "__call__") is not None


def _super(watcher: Watcher, cls: Any = None, owner: Any = None) -> Super:
    if cls is None:  # as Python does, from the calling function's cell and first argument
        frame: Any = inspect.currentframe()
        while type(frame.f_globals) is not functions.Globals:
            frame = frame.f_back
        cls, owner = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    after, value = real(watcher, cls), role_of(owner).source.value
    in_classmethod = issubclass(type(value), type) and issubclass(value, after)
    start = value if in_classmethod else type(value)

    def find(name: str) -> Any:
        if (entry := attributes.find_in_class(watcher, start, name, after)) is None:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        return attributes.bind(watcher, entry, None if in_classmethod else owner, start)

    return Super(find)


class _Question(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __call__(self) -> Any:
        return self.function(*self.args)


def _ask(function: Callable[..., Any], watcher: Watcher, *args: Any) -> Any:
    question = _Question(function, map_nested(partial(real, watcher), args)) if args else function
    if watcher.scopes and function in _MODE_QUESTIONS:
        return question()
    return watcher.stand_in(watcher.recorder.read(Read.ASK, None, question, function.__name__), stored=False)


class _Scope:
    """A `with` that sets autocast or grad mode. The watcher leaves any that the code does not."""

    def __init__(
        self, cls: Callable[..., AbstractContextManager[Any]], watcher: Watcher, /, *args: Any, **kwargs: Any
    ) -> None:
        self._manager, self._scopes = cls(*args, **kwargs), watcher.scopes

    def __enter__(self) -> None:
        self._manager.__enter__()
        self._scopes.append(self._manager)

    def __exit__(self, *error: Any) -> None:
        self._scopes.remove(self._manager)
        self._manager.__exit__(*error)


_HANDLED: dict[Any, Callable[..., Any]] = {
    type: type_of,
    isinstance: _isinstance,
    issubclass: _issubclass,
    callable: _callable,
    super: _super,
    vars: lambda watcher, owner: owner.__dict__,
    object.__getattribute__: attributes.get_as_usual,
    object.__setattr__: attributes.set_as_usual,
    nn.Module.__init__: _initialise_module,
    nn.Module._wrapped_call_impl: _call_module,
    **{question: partial(_ask, question) for question in (*_MODE_QUESTIONS, *_OTHER_QUESTIONS)},
    **{cls: partial(_Scope, cls) for cls in (torch.autocast, torch.no_grad, torch.enable_grad)},
    # Kernels run only on plain tensors, and under no mode that changes what operations do.
    **dict.fromkeys(
        (_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic), lambda *args: False
    ),
}
_HANDLERS = {id(function): handler for function, handler in _HANDLED.items()}
