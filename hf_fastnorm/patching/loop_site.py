"""What a model's rewritten loop over its layers calls (syntax/loops.py), so that replay can join them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..modes import never_compiled
from ..replay.tail import Tail
from .patch import STATE, patch_of


class LoopSite:
    kind = "loop"

    @staticmethod
    def suits(layers: Any, hidden: Any) -> bool:
        """Any other kind of list might do something between two layers, such as loading the next one's weights."""
        if is_dynamo_compiling() or torch.is_grad_enabled() or type(layers) is not nn.ModuleList:
            return False
        if type(hidden) is not Tensor or hidden.is_nested or torch._C._is_tracing():
            return False
        for layer in layers._modules.values():
            if layer is not None and (patch := patch_of(layer)) is not None and patch.replayer is not None:
                # Joining saves a graph's launch. On a CPU it costs a little more than it saves.
                stack = patch.replayer.stack
                return (hidden.is_cuda or stack.always) and stack.has_player(hidden.shape)
        return False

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
