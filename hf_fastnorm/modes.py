"""Torch's modes, without touching what other threads see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])


class ThreadLocalDispatchMode(TorchDispatchMode):
    """Torch's own sets process-wide flags and restores them on leaving, which goes wrong when two threads overlap."""

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import torch._dynamo, which takes a second


@contextmanager
def without_modes() -> Iterator[None]:
    """Sets this thread's dispatch modes and function modes aside."""
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(_pop_mode_temporarily())
        yield


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, but without importing Dynamo, and free at each call.

    Inside a compiled function Dynamo takes on every frame that runs eagerly, such as a backward pass of ours.
    """
    return _skipped_by_dynamo(function, with_callees=True)


def not_compiled_itself(function: Function) -> Function:
    """Dynamo leaves its frame alone, but may compile what it calls, or inline it into a caller."""
    return _skipped_by_dynamo(function, with_callees=False)


def _skipped_by_dynamo(function: Function, with_callees: bool) -> Function:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        callees = skip if with_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
    return function
