"""Other people's kernels, as modules that stand where ours do."""

from __future__ import annotations

import copy
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import patch_model, report
from ..patching.layers import repeated_layers
from .timing import OURS, STOCK

LIGER, TORCH_RMS, COMPILED = "Liger", "F.rms_norm", "torch.compile"
COMPILED_WHOLE = "torch.compile, whole model"


def has_liger(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def liger_norm(weight: Tensor, bias: Tensor | None, eps: float, *, adds: bool = False) -> nn.Module:
    import liger_kernel.transformers as liger

    if bias is not None:
        norm = liger.LigerLayerNorm(len(weight), eps, bias=True)
        norm.bias = _parameter(bias)
    else:
        cls = liger.LigerFusedAddRMSNorm if adds else liger.LigerRMSNorm
        norm = cls(len(weight), eps, offset=0.0, casting_mode="llama")
    norm.weight = _parameter(weight)
    return norm


def liger_gated(activation: str) -> Callable[[Tensor, Tensor], Tensor]:
    from liger_kernel.ops import LigerGELUMulFunction, LigerSiLUMulFunction

    return {"silu": LigerSiLUMulFunction, "gelu": LigerGELUMulFunction}[activation].apply


def liger_rotary(attention: nn.Module) -> Callable[..., tuple[Tensor, Tensor]]:
    """With the module's Q and K norms in front, if it has them."""
    from liger_kernel.transformers import liger_rotary_pos_emb

    norms: list[Any] = list(attention.children())
    q_norm, k_norm = [liger_norm(each.weight, None, each.variance_epsilon) for each in norms] or [nn.Identity()] * 2
    return lambda query, key, cos, sin: liger_rotary_pos_emb(
        q_norm(query).transpose(1, 2), k_norm(key).transpose(1, 2), cos, sin
    )


def torch_rms_norm(weight: Tensor, eps: float) -> nn.Module:
    norm = nn.RMSNorm(len(weight), eps)
    norm.weight = _parameter(weight)
    return norm


def _parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, tensor.requires_grad)


def sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def compiled_in_parts(stock: Any) -> nn.Module:
    """The layers, the norms outside them and the loss, each compiled by itself.

    Compiled whole, a model cannot tell that it needs no attention mask, and so gets a much slower attention kernel.
    """
    torch.compiler.reset()
    model: Any = sharing_weights(stock)
    layers = [*repeated_layers(model)]
    inside = {module for layer in layers for module in layer.modules()}
    norms = [each for each in model.modules() if each not in inside and type(each).__name__.endswith("Norm")]
    for part in (*layers, *norms):
        part.compile()
    if model.can_generate():
        model.loss_function = torch.compile(model.loss_function)
    return model


def _with_norms(model: nn.Module, names: Iterable[str], make: Callable[[Any], nn.Module]) -> nn.Module:
    other = sharing_weights(model)
    for name in names:
        other.set_submodule(name, make(other.get_submodule(name)))
    return other


def with_all_of_liger(stock: Any) -> tuple[nn.Module, Callable[[], AbstractContextManager[Any]]]:
    """Liger's defaults for this type of model: norms, rotary embedding, gated activation and loss.

    Liger also replaces globals of the model's file. The other contenders must not see that, so they are in place only
    inside the context that comes with the model.
    """
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    model, namespace = sharing_weights(stock), vars(sys.modules[type(stock).__module__])
    before = dict(namespace)
    try:
        _apply_liger_kernel_to_instance(model)
        ligers = {name: namespace[name] for name, value in before.items() if namespace[name] is not value}
    finally:
        namespace.update(before)

    @contextmanager
    def with_ligers_globals() -> Iterator[None]:
        namespace.update(ligers)
        try:
            yield
        finally:
            namespace.update({name: before[name] for name in ligers})

    return model, with_ligers_globals


def _called_inside(model: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> nn.Module:
    stack = ExitStack()
    model.register_forward_pre_hook(lambda *_: stack.enter_context(context()))
    model.register_forward_hook(lambda *_: stack.close(), always_call=True)
    return model


def model_contenders(model: Any, device: torch.device) -> dict[str, nn.Module]:
    """One of ARCHITECTURES, with each contender's kernels. All share its weights."""
    contenders = {STOCK: model, OURS: patch_model(sharing_weights(model))}
    norms, config = report(contenders[OURS]).patched, model.config
    if config.model_type == "bert":  # Liger has no patch for it, only a LayerNorm
        if has_liger(device):
            contenders[LIGER] = _with_norms(model, norms, lambda norm: liger_norm(norm.weight, norm.bias, norm.eps))
        return contenders

    if has_liger(device):
        contenders[LIGER] = _called_inside(*with_all_of_liger(model))
    return contenders
