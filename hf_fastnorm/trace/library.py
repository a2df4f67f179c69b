"""The parts of Python and torch that are written in C, and that the tracer therefore stands in for."""

from __future__ import annotations

import builtins
import copy
import inspect
import math
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, reduce
from itertools import chain, islice, product, repeat, zip_longest
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from ..errors import raise_if_foreign
from . import attributes, modules
from .functions import Globals
from .guard import MISSING, Read
from .ir import WARNINGS_RAISE
from .operators import call_without_warning
from .proxies import Proxy, is_tensor, map_nested, referent_of, source_of
from .sizes import Number, Shape, extreme, specialised
from .state import State, is_immutable, is_pinned

# These reach their arguments only through attributes and special methods, so the code gets the real ones.
_PURE = (
    *(bool, int, float, str, bytes, tuple, list, dict, set, frozenset, slice, range, zip, enumerate, map, filter),
    *(reversed, abs, sum, all, any, round, pow, divmod, sorted, iter, next, repr, format, reduce),
    *(getattr, hasattr, setattr, delattr, nullcontext, partial, chain, islice, product, repeat, zip_longest),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.getitem, operator.index),
    *(torch.Size, torch.device, torch.finfo, torch.iinfo, OrderedDict, defaultdict),
    *(value for value in vars(math).values() if isinstance(value, BuiltinFunctionType)),
    *(value for value in vars(builtins).values() if isinstance(value, type) and issubclass(value, BaseException)),
)
PURE_IDS = frozenset(map(id, _PURE))

# Questions about torch's state. The answers to the first kind change inside a `with` of the code's own.
_MODE_QUESTIONS = (
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype),
    *(torch.is_autocast_cpu_enabled, torch.get_autocast_cpu_dtype, torch.get_autocast_gpu_dtype),
)
_OTHER_QUESTIONS = (
    *(torch.get_default_dtype, torch.is_inference_mode_enabled, _compat.is_tracing, _compat.get_tracing_state),
    *(_compat.get_deterministic_algorithms, torch.cuda.is_available, torch.cuda.get_device_capability),
    *(torch.cuda.is_current_stream_capturing, getattr(torch.xpu, "is_current_stream_capturing", None)),
)


def real_type(tracer: State, value: Any) -> type:
    kind = type(value)
    if kind is not Proxy:
        return torch.Size if kind is Shape else type(value.example) if kind is Number else kind
    referent = referent_of(value)
    return referent.cls if referent.source is None else tracer.recorder.pin_type(referent.source)


def _type(tracer: State, value: Any, *rest: Any) -> Any:
    if rest:
        tracer.refuse("it makes a class")
    return tracer.wrap_constant(real_type(tracer, value))


class _IsInstance(NamedTuple):
    classes: Any

    def __call__(self, value: Any) -> bool:
        return isinstance(value, self.classes)


def _isinstance(tracer: State, value: Any, classes: Any) -> bool:
    classes = map_nested(tracer.real, classes)
    if (source := source_of(value)) is None:
        example = referent_of(value).example if type(value) is Proxy else None
        return issubclass(real_type(tracer, value), classes) if example is None else isinstance(example, classes)
    cls = referent_of(value).cls
    spoofed = attributes.find_in_class(tracer, cls, "__class__")
    if classes is Tensor or (type(classes) is type and not is_tensor(value) and spoofed and spoofed.is_constant):
        return issubclass(cls, classes)
    # Asked again at each call: `nn.Parameter`, for one, goes by more than the type.
    return tracer.recorder.pin(tracer.recorder.read(Read.APPLY, source, _IsInstance(classes)))


def _issubclass(tracer: State, cls: Any, classes: Any) -> bool:
    return issubclass(*map_nested(tracer.real, (cls, classes)))


def _callable(tracer: State, value: Any) -> bool:
    return attributes.find_in_class(tracer, real_type(tracer, value), "__call__") is not None


def _len(tracer: State, value: Any) -> Any:
    return value.__len__() if is_tensor(value) else len(value)  # the built-in would specialise


def _id(tracer: State, value: Any) -> int:
    tracer.require_play("it calls `id`")
    if (source := source_of(value)) is None or source.is_argument:
        tracer.refuse("it goes by the identity of an object")
    return specialised(tracer.wrap(tracer.recorder.read(Read.APPLY, source, id)))


class _Super:
    def __init__(self, find: Callable[[str], Any]) -> None:
        self.find = find

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "find")(name)


def _super(tracer: State, cls: Any = None, owner: Any = None) -> _Super:
    if cls is None:  # as Python does, from the calling function's cell and first argument
        frame: Any = _compat.getframe()
        while type(frame.f_globals) is not Globals:
            frame = frame.f_back
        cls, owner = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    after, source = tracer.real(cls), source_of(owner)
    in_classmethod = source is not None and isinstance(source.value, type) and issubclass(source.value, after)
    start = tracer.real(owner) if in_classmethod else referent_of(owner).cls

    def find(name: str) -> Any:
        if (entry := attributes.find_in_class(tracer, start, name, after)) is None:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        return attributes.bind(tracer, entry, None if in_classmethod else owner, start)

    return _Super(find)


def _signature(tracer: State, callee: Any) -> inspect.Signature:
    recorder, source = tracer.recorder, source_of(callee.__func__ if type(callee) is MethodType else callee)
    if source is None or type(source.value) is not FunctionType or not is_pinned(source.value):
        tracer.refuse("it inspects something other than a plain function")
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        recorder.pin(recorder.field(source, FunctionType, name))
    if recorder.pin(recorder.read(Read.LENGTH, attributes.namespace_of(tracer, source))):
        tracer.refuse(f"it inspects `{source.name}`, which is wrapped")
    return inspect.signature(MethodType(source.value, object) if type(callee) is MethodType else source.value)


def call_cached(tracer: State, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a function under `lru_cache`. The guard calls it again, which is a look-up."""

    def fixed(argument: Any) -> Any:
        source = source_of(argument)
        if source is not None and not issubclass(type(source.value), Tensor | nn.Module):
            return tracer.recorder.pin(source)
        if not is_immutable(argument := specialised(argument)):
            tracer.refuse(f"it calls `{function.__name__}`, which has a cache, with what may change")
        return argument

    tracer.require_play(f"it calls `{function.__name__}`, which has a cache")
    if not function.cache_info().currsize:
        tracer.refuse(f"it calls `{function.__name__}`, whose cache is empty")
    question = partial(function, *map(fixed, args), **{name: fixed(value) for name, value in kwargs.items()})
    return tracer.wrap(tracer.recorder.read(Read.ASK, None, question, f"{function.__name__}(...)"))


def _ask(function: Callable[..., Any], tracer: State, *args: Any) -> Any:
    args = map_nested(tracer.real, args)
    if tracer.scopes and function in _MODE_QUESTIONS:
        return function(*args)
    if (key := (function, args)) not in tracer.answers:
        try:
            tracer.answers[key] = tracer.recorder.pin_answer(partial(function, *args) if args else function)
        except Exception as error:  # this build of torch lacks that kind of device
            raise_if_foreign(error)
            tracer.answers[key] = copy.copy(error)  # without the traceback, which holds the callers' frames
    if isinstance(answer := tracer.answers[key], Exception):
        tracer.expected_errors.append(copy.copy(answer))
        raise tracer.expected_errors[-1]
    return answer


def _apply_function(tracer: State, cls: Any, *args: Any) -> Any:
    """`torch.autograd.Function.apply`, which without gradients only calls `forward`."""
    tracer.require_play("it calls an autograd function")
    ignore = dict.fromkeys(("save_for_backward", "mark_non_differentiable", "set_materialize_grads"), lambda *_: None)
    takes_context = tracer.real(cls.setup_context) is torch.autograd.Function.setup_context
    result = cls.forward(SimpleNamespace(**ignore), *args) if takes_context else cls.forward(*args)
    if torch.is_grad_enabled() or not is_tensor(result) or any(result is argument for argument in args):
        tracer.refuse("it calls an autograd function that does more than compute a tensor")
    return result


class _Scope:
    """A `with` that sets autocast or grad mode. The tracer leaves any that the code does not."""

    def __init__(self, cls: Any, tracer: State, /, *args: Any, **kwargs: Any) -> None:
        # Autocast warns of settings that it does not support, which a play would not repeat.
        init = cls.__init__
        strict = FunctionType(
            init.__code__, init.__globals__ | WARNINGS_RAISE, None, init.__defaults__, init.__closure__
        )
        self._manager, self._scopes = object.__new__(cls), tracer.scopes
        call_without_warning(strict, (self._manager, *args), kwargs)

    def __enter__(self) -> None:
        self._scopes.append(self._manager)
        self._manager.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._manager.__exit__(*error)
        self._scopes.remove(self._manager)


class _Token(NamedTuple):
    before: Any


def _get_variable(tracer: State, proxy: Any, *default: Any) -> Any:
    variable = tracer.real(proxy)
    if variable in tracer.context:
        return tracer.context[variable]
    found = tracer.recorder.read(Read.ASK, None, partial(variable.get, MISSING), variable.name)
    if found.value is not MISSING:
        found.is_argument = True
        return tracer.wrap(found)
    tracer.recorder.pin(found)
    return default[0] if default else tracer.wrap_constant(variable.get())


def _set_variable(tracer: State, proxy: Any, value: Any) -> _Token:
    token = _Token(tracer.context.get(variable := tracer.real(proxy), MISSING))
    tracer.context[variable] = value
    return token


def _reset_variable(tracer: State, proxy: Any, token: _Token) -> None:
    tracer.context[variable := tracer.real(proxy)] = token.before
    if token.before is MISSING:
        del tracer.context[variable]


_APPLY = vars(torch.autograd.Function)["apply"]  # a class method, which torch 2.16 has in C
_HANDLED: dict[Any, Callable[..., Any]] = {
    type: _type,
    isinstance: _isinstance,
    issubclass: _issubclass,
    callable: _callable,
    len: _len,
    id: _id,
    super: _super,
    min: partial(extreme, min),
    max: partial(extreme, max),
    vars: lambda tracer, owner: owner.__dict__,
    inspect.signature: _signature,
    ContextVar.get: _get_variable,
    ContextVar.set: _set_variable,
    ContextVar.reset: _reset_variable,
    getattr(_APPLY, "__func__", _APPLY): _apply_function,
    nn.Module.__init__: modules.initialise,
    nn.Module.__getattr__: modules.get_member,
    _compat.WRAPPED_CALL_IMPL: modules.call,
    **{question: partial(_ask, question) for question in (*_MODE_QUESTIONS, *_OTHER_QUESTIONS) if question},
    **{cls: partial(_Scope, cls) for cls in (torch.autocast, torch.no_grad, torch.enable_grad)},
    # A trace is used only on plain tensors, and under no mode that changes what operations do.
    **dict.fromkeys(_compat.HAS_TORCH_FUNCTION, lambda *args: False),
}
HANDLERS = {id(function): handler for function, handler in _HANDLED.items()}
