"""What a model's rewritten loop over its layers calls (syntax/loops.py), so that replay can join them."""

from __future__ import annotations

from collections.abc import Sequence
from inspect import isdatadescriptor
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..modes import never_compiled
from ..replay.stack import Stack
from ..replay.tail import Tail
from .patch import STATE, patch_of

Read = tuple[Any, tuple[str, ...], bool]  # an object, a chain of its attributes, and whether the last is indexed


class LoopSite:
    kind = "loop"
    EACH_LAYER = object()  # in a `Read`, for the loop's own variable

    @staticmethod
    def suits(layers: Any, hidden: Any, reads: Sequence[Read]) -> bool:
        """Any other kind of list might do something between two layers, such as loading the next one's weights."""
        if is_dynamo_compiling() or torch.is_grad_enabled() or type(layers) is not nn.ModuleList:
            return False
        if type(hidden) is not Tensor or hidden.is_nested or torch._C._is_tracing():
            return False
        stack = _stack_of(layers)
        # Joining saves a graph's launch. On a CPU it costs a little more than it saves.
        if stack is None or not (hidden.is_cuda or stack.always) or not stack.has_player(hidden.shape):
            return False
        return all(
            _runs_no_code(each, attributes, is_indexed)
            for owner, attributes, is_indexed in reads
            for each in (layers if owner is LoopSite.EACH_LAYER else (owner,))
        )

    @staticmethod
    @never_compiled
    def call(layer: nn.Module, hidden: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`hidden` may be a `Tail`, and so may the result."""
        patch = layer.__dict__.get(STATE)
        if patch is not None and patch.replayer is not None and patch.active:
            result = patch.replayer.call_in_loop(layer, hidden, args, kwargs)
            if result is not NotImplemented:
                return result
        return layer(LoopSite.finish(hidden), *args, **kwargs)

    @staticmethod
    @never_compiled
    def finish(hidden: Any) -> Any:
        return hidden.finish() if type(hidden) is Tail else hidden


def _stack_of(layers: nn.ModuleList) -> Stack | None:
    for layer in layers._modules.values():
        if layer is not None and (patch := patch_of(layer)) is not None and patch.replayer is not None:
            return patch.replayer.stack
    return None


def _runs_no_code(value: Any, attributes: Sequence[str], is_indexed: bool) -> bool:
    """A property or a container of the user's might refill a buffer that the layer before has yet to read."""
    for name in attributes:
        state = getattr(value, "__dict__", {})
        if name not in state and isinstance(value, nn.Module):
            state = {**value._parameters, **value._buffers, **value._modules}
        if name not in state or isdatadescriptor(getattr(type(value), name, None)):
            return False
        value = state[name]
    return not is_indexed or type(value) in (dict, list, tuple, Tensor, nn.Parameter)
