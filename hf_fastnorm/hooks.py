"""Where torch keeps the hooks that run around a module's call."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

CALL_IMPL = nn.Module._call_impl  # calls the hooks and `forward`
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")  # dicts that a module has
GLOBAL_HOOKS = tuple(getattr(torch_module, f"_global{name}") for name in HOOKS)


def has_hooks(value: Any) -> bool:
    return isinstance(value, nn.Module) and (any(map(vars(value).get, HOOKS)) or any(GLOBAL_HOOKS))
