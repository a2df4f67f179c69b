"""Remembers what running or training a model can change in it, and puts that back."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from ..bits import same_bits
from .namespace import STATE

_CONTAINERS = (dict, OrderedDict, list, set)
_OWNERS_OF_FORWARD = ("_hf_hook", STATE)  # accelerate's offload and our patch, which cannot be put back


class Snapshot:
    """Weights, gradients, and each module's plain attributes, with its tables of hooks, buffers and submodules.

    Those belong together: a flag says that a hook is installed, a list that an adapter is merged into a weight.
    Functions count too: mixed precision wraps `forward`.
    The table of parameters is left out. FSDP and offloading swap its entries, and keep records of that elsewhere.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = [_SavedModule(each) for each in model.modules()]
        named = {name: tensor for name, tensor in _named_tensors(model) if not tensor.is_meta}
        crowded = _devices_without_room(list(named.values()))
        self._tensors = {name: _SavedTensor(tensor, tensor.device in crowded) for name, tensor in named.items()}

    def changes(self) -> Iterator[tuple[str, Tensor]]:
        """The gradients, and the weights and buffers that are new or no longer as they were."""
        for name, tensor in _named_tensors(self._model):
            saved = self._tensors.get(name)
            if tensor.is_leaf and tensor.grad is not None:
                yield f"the gradient of {name}", tensor.grad
            if not tensor.is_meta and (saved is None or not saved.equals(tensor)):
                yield name, tensor

    def restore(self) -> None:
        for module in self._modules:
            module.restore()
        for tensor in self._tensors.values():
            tensor.restore()


class _SavedModule:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._class, self._attributes = module, type(module), _plain_attributes(module)
        self._contents = [(each, each.copy()) for each in self._attributes.values() if type(each) in _CONTAINERS]
        self._functions, self._owners = _functions(module), [*map(vars(module).get, _OWNERS_OF_FORWARD)]

    def restore(self) -> None:
        module = self._module
        if type(module) is not self._class:  # a lazy module has taken shape, and cannot go back
            return
        if module.training != self._attributes["training"]:
            module.train(self._attributes["training"])  # Transformers also swaps its Hub kernels there
        _put_back(module, self._attributes, _plain_attributes(module))
        if _identities([*map(vars(module).get, _OWNERS_OF_FORWARD)]) == _identities(self._owners):
            _put_back(module, self._functions, _functions(module))
        for container, contents in self._contents:
            if _identities(container) != _identities(contents):
                container.clear()
                (container.extend if type(container) is list else container.update)(contents)


class _SavedTensor:
    def __init__(self, tensor: Tensor, on_host: bool) -> None:
        self._tensor, self._device, self._requires_grad = tensor, tensor.device, tensor.requires_grad
        self._is_plain = type(tensor.data) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
        self._values = tensor.data.to("cpu", copy=True) if on_host and self._is_plain else tensor.data.clone()
        self._version = _version(tensor)
        self._grad = _SavedTensor(tensor.grad, on_host) if tensor.is_leaf and tensor.grad is not None else None

    def equals(self, tensor: Tensor) -> bool:
        if not self._is_plain:  # a sharded or quantised weight may have no way to compare
            return tensor is self._tensor and _version(tensor) == self._version
        return tensor.device == self._device and same_bits(tensor.data, self._values.to(self._device))

    def restore(self) -> Tensor:
        tensor, values = self._tensor, self._values
        if (tensor.shape, tensor.dtype, tensor.device) != (values.shape, values.dtype, self._device):
            tensor.grad, tensor.data = None, values.to(self._device, copy=True)
        elif tensor.is_sparse:  # its `data` is no view, so a copy into that would be lost
            tensor.data = values.clone()
        elif not self.equals(tensor):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(values)
        if tensor.requires_grad != self._requires_grad:
            tensor.requires_grad_(self._requires_grad)
        if tensor.is_leaf:
            tensor.grad = None if self._grad is None else self._grad.restore()
        return tensor


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not nn.parameter.is_lazy(tensor):
            yield name, tensor


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, Number | str | Tensor | None) or (type(value) in _CONTAINERS and name != "_parameters")
    }


def _functions(module: nn.Module) -> dict[str, Any]:
    """With those that a patched module does not list."""
    return {name: value for name, value in list(dict.items(vars(module))) if callable(value)}


def _put_back(module: nn.Module, saved: dict[str, Any], current: dict[str, Any]) -> None:
    for name in current.keys() - saved.keys():
        del vars(module)[name]
    vars(module).update(saved)


def _identities(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]


def _devices_without_room(tensors: list[Tensor]) -> set[torch.device]:
    """Where a copy would take over a quarter of the free memory, which the work may need."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    return {
        device
        for device in devices
        if device.type != "cuda"
        or 4 * sum(each.numel() * each.itemsize for each in tensors if each.device == device)
        > torch.cuda.mem_get_info(device)[0]
    }
