"""A `forward` on the instance, for the callers that pass `_call_impl` by.

PEFT and accelerate's mixed precision call a model's `forward` directly, and must still reach its loss. Accelerate's
offload calls `_old_forward`. No other module gets one.
"""

from __future__ import annotations

import copy
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._compat import get_eval_frame_callback
from ..modes import never_compiled, not_compiled_itself
from .bypass import note_bypass
from .candidates import has_plain_forward
from .namespace import UnlistedKey
from .patch import Patch, patch_of


class WeakForward:
    """Passes for `MethodType(function, module)`, but runs the module's regions, and holds the module weakly."""

    __slots__ = ("__dict__", "__weakref__", "_function", "_patch")
    _function: Any
    _patch: Patch

    def __new__(cls, function: Any, module: nn.Module) -> Any:
        """Gives a true method for a module without a patch."""
        if (patch := patch_of(module)) is None:
            return MethodType(function, module)
        made = super().__new__(cls)
        made._function, made._patch, made.__dict__ = function, patch, function.__dict__
        return made

    @not_compiled_itself
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        patch, function = self._patch, self._function
        module = patch.module() if is_dynamo_compiling() else patch.owner()
        if is_dynamo_compiling():
            note_bypass(patch, module)
        elif get_eval_frame_callback() is not None:  # Dynamo is about to compile the function
            patch.bypassed.is_set = True
        elif patch.active and type(module).forward is function:
            return patch.run(patch, module, args, kwargs)
        return function(module, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return MethodType  # which `inspect` asks for

    @property
    def __self__(self) -> Any:
        return self._patch.module()

    @property
    def __func__(self) -> Any:
        """The rewritten copy, which has the function's signature and source. Mixed precision binds it anew."""
        rewritten = self._patch.rewritten
        return (rewritten and rewritten.guard_and_copy(self._function)[1]) or self._function

    @property
    def __doc__(self) -> Any:  # type: ignore[override]
        return self._function.__doc__

    @property
    def __module__(self) -> Any:  # type: ignore[override]
        return self._function.__module__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __eq__(self, other: object) -> bool:
        return as_method(self) == as_method(other)

    def __hash__(self) -> int:
        return hash(as_method(self))

    def __repr__(self) -> str:
        return repr(as_method(self))

    def __reduce__(self) -> Any:
        return as_method(self).__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return WeakForward(self._function, copy.deepcopy(self.__self__, memo))


class _WhileUnchanged(UnlistedKey):
    """The key "forward", which takes its `WeakForward` out of the dict once the class has another `forward`.

    An instance's attribute hides the class's, and a dict's comparison of keys is the only code that a look-up runs.
    So this is how `module.forward` can follow a later patch of the class, while a kept one stays what it was.
    """

    __hash__ = str.__hash__

    @never_compiled
    def __eq__(self, other: object) -> bool:
        if other is not self and other != "forward":
            return False
        forward = self.value
        module = forward._patch.module()
        if module is None or type(module).forward is forward._function or vars(module).get(self) is not forward:
            return True
        vars(module).pop(self, None)
        return False


def as_method(forward: Any) -> Any:
    """The true method that a `WeakForward` passes for. Anything else stays as it is."""
    return MethodType(forward._function, forward.__self__) if type(forward) is WeakForward else forward


def is_own_forward(module: nn.Module, forward: Any) -> bool:
    """Whether this `forward` from the instance, None if it has none, does what its class's does."""
    if type(forward) is WeakForward:
        return forward._patch.module() is module and forward._function is type(module).forward
    if type(forward) is not MethodType:
        return forward is None
    return forward.__self__ is module and forward.__func__ is type(module).forward


def runs_own_forward(patch: Patch, module: nn.Module, forward: Any) -> bool:
    """As `is_own_forward`, for a call. The module may have been offloaded since the last, or lost its `WeakForward`."""
    if type(forward) is WeakForward:
        return forward._patch is patch and forward._function is type(module).forward
    if patch.fuses_loss or "_hf_hook" in module.__dict__:
        serve_direct_calls(module, patch)
    return is_own_forward(module, forward)


def forward_name(state: dict[str, Any]) -> str:
    """The attribute that holds a module's code. An accelerate hook takes `forward`, and calls `_old_forward`."""
    return "_old_forward" if "_hf_hook" in state and isinstance(state.get("forward"), partial) else "forward"


def serve_direct_calls(module: nn.Module, patch: Patch) -> None:
    """Gives the module a `WeakForward` if it needs one, and if that would stand for the class's `forward`."""
    state, cls = vars(module), type(module)
    name = forward_name(state)
    forward = state.get(name)
    is_needed = (patch.fuses_loss or name != "forward") and type(forward) is not WeakForward
    if not (is_needed and is_own_forward(module, forward) and has_plain_forward(cls)):
        return
    if patch.fuses_loss and patch.rewritten.guard_and_copy(cls.forward)[1] is None:
        return
    made = WeakForward(cls.forward, module)
    if name not in state:
        key = name = _WhileUnchanged(name)
        key.value = made
    state[name] = made
