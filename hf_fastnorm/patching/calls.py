"""A patched module's `_call_impl`: what `module(...)` runs. `module.forward` stays the class's own method."""

from __future__ import annotations

from collections.abc import Callable
from inspect import CO_VARARGS, CO_VARKEYWORDS
from sys import getrefcount
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._compat import CALL_IMPL, GLOBAL_HOOKS, get_eval_frame_callback, get_tracing_state, getframe
from ..modes import not_compiled_itself
from .bypass import note_bypass
from .forwards import run
from .namespace import OWN_REFERENCES, RUN
from .patch import Patch
from .weak_forward import runs_own_forward

_OWN_REFERENCES = OWN_REFERENCES + 1  # with a variable's
_GLOBAL_1, _GLOBAL_2, _GLOBAL_3, _GLOBAL_4 = GLOBAL_HOOKS  # testing each is faster than `any`


@not_compiled_itself  # as torch's is not
def _call_impl(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
    module = patch.module()
    if is_dynamo_compiling():
        note_bypass(patch, module)
        return type(module)._call_impl(module, *args, **kwargs)
    if getrefcount(state := module.__dict__) > _OWN_REFERENCES and (caller := _caller(module)) is not module:
        return type(caller)._call_impl(caller, *args, **kwargs)
    if get_eval_frame_callback() is not None:  # Dynamo is about to compile `forward`
        patch.bypassed.is_set = True
    elif patch.active and type(module)._call_impl is CALL_IMPL:
        forward = state.get("forward")
        if (forward is None and not patch.fuses_loss) or runs_own_forward(patch, module, forward):
            if (
                module._forward_hooks
                or module._forward_pre_hooks
                or module._backward_hooks
                or module._backward_pre_hooks
                or _GLOBAL_1
                or _GLOBAL_2
                or _GLOBAL_3
                or _GLOBAL_4
                or get_tracing_state()
            ):
                return _call_with_hooks(module, args, kwargs)
            return run(patch, module, args, kwargs)
    return type(module)._call_impl(module, *args, **kwargs)


def _run(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
    return run(patch, patch.module(), args, kwargs)


CALLING = {"_call_impl": _call_impl, RUN: _run}


@not_compiled_itself
def _caller(module: Any) -> Any:
    """The module that was called. After `other.__dict__ = module.__dict__`, our `_call_impl` is the other's too."""
    frame = getframe(2)
    caller = frame.f_locals.get("self") if frame.f_code.co_name == "_wrapped_call_impl" else None
    if caller is None or caller is module or vars(caller) is not vars(module):
        return module
    module.__dict__.remove_patch()  # one patch cannot serve both
    return caller


def _copy_of_torchs_call_impl() -> Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]:
    """It calls `RUN` in the place of `forward`, so the rules for hooks stay those of the installed torch.

    It takes `args` and `kwargs` as they are, since unpacking and packing them again costs 0.2 µs.
    """
    code = getattr(CALL_IMPL, "__code__", None)
    if code is None or CALL_IMPL.__globals__ is not vars(nn.modules.module):  # a tool had replaced it before our import
        return lambda module, args, kwargs: CALL_IMPL(module, *args, **kwargs)
    names = tuple(RUN if name == "forward" else name for name in code.co_names)
    code = code.replace(co_names=names, co_argcount=3, co_flags=code.co_flags & ~(CO_VARARGS | CO_VARKEYWORDS))
    return FunctionType(code, CALL_IMPL.__globals__)


_call_with_hooks = _copy_of_torchs_call_impl()
