"""Other people's norms, as modules that stand where ours do."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..patching.configurations import recognised
from ..patching.forwards import norm_of
from ..patching.model import patch_model
from ..patching.recognise import Match
from .timing import OURS, STOCK

LIGER, TORCH_RMS, COMPILED = "Liger", "F.rms_norm", "torch.compile"


def has_liger(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def liger_norm(
    weight: Tensor, bias: Tensor | None, eps: float, *, gemma: bool = False, adds: bool = False
) -> nn.Module:
    import liger_kernel.transformers as liger

    if bias is not None:
        norm = liger.LigerLayerNorm(len(weight), eps, bias=True)
        norm.bias = _parameter(bias)
    else:
        cls = liger.LigerFusedAddRMSNorm if adds else liger.LigerRMSNorm
        norm = cls(len(weight), eps, offset=float(gemma), casting_mode="gemma" if gemma else "llama")
    norm.weight = _parameter(weight)
    return norm


def torch_rms_norm(weight: Tensor, eps: float) -> nn.Module:
    norm = nn.RMSNorm(len(weight), eps)
    norm.weight = _parameter(weight)
    return norm


def _parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, tensor.requires_grad)


def sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def model_contenders(model: nn.Module, device: torch.device) -> dict[str, nn.Module]:
    """The model with each contender's norms. All share its weights."""
    patched = patch_model(sharing_weights(model))
    found = {name: recognised(module)[1] for name, module in patched.named_modules() if norm_of(module)}

    def with_norms(make: Callable[[Match, Tensor, Tensor | None], nn.Module]) -> nn.Module:
        other = sharing_weights(model)
        for name, match in found.items():
            weight, *bias = (getattr(other.get_submodule(name), each) for each in match.parameters)
            other.set_submodule(name, make(match, weight, bias[0] if bias else None))
        return other

    contenders = {STOCK: model, OURS: patched}
    if has_liger(device):
        contenders[LIGER] = with_norms(
            lambda match, weight, bias: liger_norm(weight, bias, match.eps, gemma=match.recipe.weight_offset)
        )
    if all(match.recipe.kind == "rms" for match in found.values()):
        contenders[TORCH_RMS] = with_norms(
            lambda match, weight, _: torch_rms_norm(weight + 1 if match.recipe.weight_offset else weight, match.eps)
        )
    return {**contenders, "no norms": with_norms(lambda *_: nn.Identity())}
