"""Torch's modes, without touching what other threads see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from . import _compat
from ._compat import TorchDispatchMode
from .scope import Scope, for_each, scoped

Function = TypeVar("Function", bound=Callable[..., Any])


class ThreadLocalDispatchMode(TorchDispatchMode):
    """Enter it under `without_modes`. Torch's own sets process-wide flags, which goes wrong when threads overlap."""

    def __enter__(self) -> Any:
        _compat.push_dispatch_mode(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _compat.pop_dispatch_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import torch._dynamo, which takes a second


_STACKS = (  # of function modes and of dispatch modes: depth, push and pop
    (_compat.len_torch_function_stack, _compat.push_function_mode, _compat.pop_function_mode),
    (_compat.len_torch_dispatch_stack, _compat.push_dispatch_mode, _compat.pop_dispatch_mode),
)


@scoped
def without_modes(scope: Scope) -> None:
    """Sets this thread's function modes and dispatch modes aside. Any that an interrupt leaves inside are dropped."""
    if _compat.is_dispatch_key_included(_compat.DispatchKey.PreDispatch):  # export's, which no stack here holds
        scope.enter(_compat.ExcludeDispatchKeyGuard, _compat.DispatchKeySet(_compat.DispatchKey.PreDispatch))
    for depth, push, pop in _STACKS:
        while depth():
            scope.take(pop, push)
        scope.defer(for_each(bool, zip(iter(depth, 0), iter(pop, None), strict=False)))  # pops until the depth is 0


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, but without importing Dynamo, and free at each call.

    Inside a compiled function Dynamo takes on every frame that runs eagerly, such as a backward pass of ours.
    """
    return _skipped_by_dynamo(function, with_callees=True)


def not_compiled_itself(function: Function) -> Function:
    """Dynamo leaves its frame alone, but may compile what it calls, or inline it into a caller."""
    return _skipped_by_dynamo(function, with_callees=False)


def _skipped_by_dynamo(function: Function, with_callees: bool) -> Function:
    frames = _compat.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        callees = skip if with_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
    return function
