"""Torch's modes, without touching what other threads see."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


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
