"""`nn.Module`'s own methods. The tracer does their work itself, which is far quicker than following them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import nn

from .._compat import CALL_IMPL, GLOBAL_HOOKS, HOOKS, forward_hooks
from . import attributes
from .containers import item
from .guard import MISSING, Check, Read
from .proxies import referent_of
from .recorder import Source
from .state import State

STATE = "_fastnorm"  # a module holds its patch under this name, so rewritten code finds it on `self`


def initialise(tracer: State, module: Any) -> None:
    referent = referent_of(module)
    if referent.source is not None or module.call_super_init:
        tracer.refuse(f"it initialises `{referent.name}`")
    referent.attributes.update(vars(nn.Module()))


def get_member(tracer: State, module: Any, name: str) -> Any:
    """`nn.Module.__getattr__`."""
    referent, recorder = referent_of(module), tracer.recorder
    for table in ("_parameters", "_buffers", "_modules"):
        if referent.source is None:
            found = referent.attributes.get(table, {}).get(name, MISSING)
        else:
            members = _entry(tracer, referent.source, table)
            if recorder.pin_type(members) not in (dict, OrderedDict) or _is_written(tracer, referent.source, table):
                tracer.refuse(f"`{referent.name}` keeps its members in an unusual way")
            found = item(tracer, members, name)
        if found is not MISSING:
            return found
    raise AttributeError(f"{referent.cls.__name__!r} object has no attribute {name!r}")


def call(tracer: State, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`nn.Module.__call__`."""
    referent = referent_of(module)
    tracer.module_calls += 1
    source, in_class = referent.source, attributes.find_in_class(tracer, referent.cls, "_call_impl")
    is_torchs = in_class is not None and tracer.recorder.pin(in_class) is CALL_IMPL
    if not is_torchs or module._compiled_call_impl is not None or (source and _is_wrapped(tracer, source)):
        tracer.refuse(f"it calls `{referent.name}`, which is compiled or wrapped")
    if not (hooked := _kinds_of_hooks(tracer, module)):
        return _call_forward(tracer, module, args, kwargs)
    tracer.require_play(f"it calls `{referent.name}`, which has hooks")
    if any("backward" in name for name in hooked):
        tracer.refuse(f"it calls `{referent.name}`, which has backward hooks")
    return _call_with_hooks(tracer, module, args, kwargs)


def _call_forward(tracer: State, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    forward, source = module.forward, referent_of(module).source
    is_patched = source is not None and _entry(tracer, source, "_call_impl").value is not MISSING
    if source is None or not is_patched or type(forward) is not MethodType or forward.__self__ is not module:
        return forward(*args, **kwargs)
    return tracer.call_patched(forward, _entry(tracer, source, STATE), args, kwargs)


def _call_with_hooks(tracer: State, module: Any, args: Any, kwargs: Any) -> Any:
    """The guard goes by the hooks' places, not their numbers, so a trace serves a hook that is registered anew."""
    referent = referent_of(module)
    if referent.source is None:
        tracer.refuse(f"it makes a {referent.name}, which has hooks")
    hooks = tracer.recorder.read(Read.APPLY, referent.source, forward_hooks, f"{referent.name}.hooks")
    before, after = tracer.wrap(hooks)
    for hook, takes_keywords in before:
        if (changed := hook(module, args, kwargs) if takes_keywords else hook(module, args)) is None:
            continue
        if takes_keywords:
            args, kwargs = changed if type(changed) is tuple else ()
        else:
            args = changed if isinstance(changed, tuple) else (changed,)
    try:
        result = _call_forward(tracer, module, tuple(args), dict(kwargs))
    except Exception as error:
        tracer.notice(error)
        tracer.refuse(f"`{referent.name}`, which has hooks, raises")  # some of them would run even so
    for hook, takes_keywords in after:
        changed = hook(module, args, kwargs, result) if takes_keywords else hook(module, args, result)
        result = result if changed is None else changed
    return result


def _entry(tracer: State, module: Source, name: str) -> Source:
    return tracer.recorder.item(attributes.namespace_of(tracer, module), name)


def _is_written(tracer: State, module: Source, name: str) -> bool:
    return bool(tracer.written) and name in tracer.written.get(id(attributes.namespace_of(tracer, module).value), ())


def _kinds_of_hooks(tracer: State, module: Any) -> list[str]:
    recorder, referent = tracer.recorder, referent_of(module)
    if HOOKS not in tracer.answers:
        tracer.answers[HOOKS] = _filled(tracer, map(recorder.constant, GLOBAL_HOOKS))
    if referent.source is None:
        return [*tracer.answers[HOOKS], *filter(referent.attributes.get, HOOKS)]
    namespace = attributes.namespace_of(tracer, referent.source)
    return [*tracer.answers[HOOKS], *_filled(tracer, [recorder.item(namespace, name) for name in HOOKS])]


def _filled(tracer: State, tables: Iterable[Source]) -> list[str]:
    """The names of those that hold any hook."""
    names, recorder = [], tracer.recorder
    for name, table in zip(HOOKS, tables, strict=True):
        if id(table.value) in tracer.written:
            tracer.refuse("it adds or removes a hook")
        if recorder.pin(recorder.read(Read.LENGTH, table)):
            names.append(name)
    return names


def _is_wrapped(tracer: State, module: Source) -> bool:
    """Whether the instance has a `_call_impl` that is not its patch's."""
    recorder, method = tracer.recorder, _entry(tracer, module, "_call_impl")
    if _is_written(tracer, module, "_call_impl"):
        return True
    if method.value is MISSING:
        return False
    patch = _entry(tracer, module, STATE)
    if recorder.pin_type(method) is not MethodType or method.value.__self__ is not patch.value:
        return True
    recorder.require(Check.IS_SLOT, recorder.attribute(method, "__self__"), patch.slot)
    return False
