"""Finds the modules that are worth replaying: a model's repeated layers, and the small parts beside them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import nn

from .candidates import is_whole_model


def repeated_layers(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost modules with children that stand in a list, list by list."""
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    layers = [child for child in model.children() if is_list and _could_be_layer(child)]
    if layers:
        yield layers
    for child in model.children():
        if child not in layers:
            yield from repeated_layers(child)


def beside_layers(model: nn.Module, layers: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The other parts of a model's body, such as what makes its rotary tables. Its heads have large results."""
    bodies = [each for each in model.modules() if is_whole_model(each) and not any(map(_holds_model, each.children()))]
    for part in (child for body in bodies for child in body.children()):
        is_own_code = not type(part).__module__.startswith("torch.") and type(part).forward is not nn.Module.forward
        is_small = bool(part._modules or part._buffers) and not isinstance(part, nn.Embedding | nn.Linear)
        if is_own_code and is_small and layers and not any(each in layers for each in part.modules()):
            yield part


def _holds_model(module: nn.Module) -> bool:
    return any(map(is_whole_model, module.modules()))


def _could_be_layer(module: nn.Module) -> bool:
    """A pipeline's stages stand in a list too, but hold whole models. Torch's own layers have fast paths."""
    return bool(module._modules) and not _holds_model(module) and not type(module).__module__.startswith("torch.")


def numbering(layers: list[nn.Module]) -> set[str]:
    """The names of whole numbers that tell more than a few kinds of layer apart, as their index does."""
    values: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for layer in layers:
        for path, module in layer.named_modules():
            for name, value in vars(module).items():
                if type(value) is int:
                    values[path, name].append(value)
    return {name for (_, name), found in values.items() if 1 < len(set(found)) == len(found)}
