"""A patched module's `_call_impl`: what `module(...)` runs. `module.forward` stays the class's own method."""

from __future__ import annotations

import sys
from sys import getrefcount
from types import FunctionType
from typing import Any

from torch import nn
from torch._C import _get_tracing_state
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling, is_exporting

from ..hooks import CALL_IMPL, GLOBAL_HOOKS
from ..modes import not_compiled_itself
from . import bypass
from .forwards import run
from .namespace import OWN_REFERENCES, RUN
from .patch import Patch
from .weak_forward import WeakForward, is_own_forward, serve_direct_calls

_GLOBAL_1, _GLOBAL_2, _GLOBAL_3, _GLOBAL_4 = GLOBAL_HOOKS  # testing each is faster than `any`


@not_compiled_itself  # as torch's is not
def _call_impl(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
    module = patch.module()
    if is_dynamo_compiling():
        if is_exporting():
            bypass.restore_path(module)
        else:
            bypass.note_bypass(patch)
        return type(module)._call_impl(module, *args, **kwargs)
    if getrefcount(module.__dict__) > OWN_REFERENCES and (caller := _caller(module)) is not module:
        return type(caller)._call_impl(caller, *args, **kwargs)
    if get_eval_frame_callback() is not None:  # Dynamo is about to compile `forward`
        patch.bypassed.is_set = True
    elif patch.active and type(module)._call_impl is CALL_IMPL and not _get_tracing_state():
        forward = module.__dict__.get("forward")
        if (forward is None and not patch.fuses_loss) or _runs_own_forward(patch, module, forward):
            if (
                module._forward_hooks
                or module._forward_pre_hooks
                or module._backward_hooks
                or module._backward_pre_hooks
                or _GLOBAL_1
                or _GLOBAL_2
                or _GLOBAL_3
                or _GLOBAL_4
            ):
                return _call_with_hooks(module, *args, **kwargs)
            return run(patch, module, args, kwargs)
    return type(module)._call_impl(module, *args, **kwargs)


def _run(patch: Patch, /, *args: Any, **kwargs: Any) -> Any:
    return run(patch, patch.module(), args, kwargs)


CALLING = {"_call_impl": _call_impl, RUN: _run}


def _runs_own_forward(patch: Patch, module: nn.Module, forward: Any) -> bool:
    if type(forward) is not WeakForward and (patch.fuses_loss or "_hf_hook" in module.__dict__):
        serve_direct_calls(module, patch)  # it may have been offloaded since, or have lost its `WeakForward`
    return is_own_forward(module, forward)


@not_compiled_itself
def _caller(module: Any) -> Any:
    """The module that was called. After `other.__dict__ = module.__dict__`, our `_call_impl` is the other's too."""
    frame = sys._getframe(2)
    caller = frame.f_locals.get("self") if frame.f_code.co_name == "_wrapped_call_impl" else None
    if caller is None or caller is module or vars(caller) is not vars(module):
        return module
    module.__dict__.remove_patch()  # one patch cannot serve both
    return caller


def _reading(function: Any, old: str, new: str) -> Any:
    """A copy of the function that reads the attribute `new` wherever it read `old`."""
    names = tuple(new if name == old else name for name in function.__code__.co_names)
    return FunctionType(function.__code__.replace(co_names=names), function.__globals__, closure=function.__closure__)


_call_with_hooks = _reading(CALL_IMPL, "forward", RUN)  # so the rules for hooks stay the installed torch's
