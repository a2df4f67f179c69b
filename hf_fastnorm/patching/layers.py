"""Finds the modules that may be replayed, and the repeated layers that a report lists."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from .candidates import has_plain_forward, is_whole_model


def may_be_unit(module: nn.Module) -> bool:
    """Whether its call could do enough to be worth a trace: it has children, or tables as a rotary embedding has."""
    cls = type(module)
    is_own_leaf = bool(module._buffers) and not cls.__module__.startswith("torch.")
    return (bool(module._modules) or is_own_leaf) and cls.forward is not nn.Module.forward and has_plain_forward(cls)


def repeated_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules with children that stand in a list."""
    for child in model.children():
        # A pipeline's stages stand in a list too, but hold whole models.
        is_layer = isinstance(model, nn.ModuleList | nn.Sequential) and may_be_unit(child)
        yield from [child] if is_layer and not any(map(is_whole_model, child.modules())) else repeated_layers(child)
