"""The backward passes of compiled calls. Autograd works them out; an eager call's are its region's business."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from .. import _compat
from ..program.operations import aten
from ..recipes import RMS_RECIPES, variance
from ..runtime.autograd import BY_TORCH, Substitute
from ..runtime.inline_cache import Operands
from ..runtime.plans import Wording
from ..runtime.region import FunctionRegion
from .request import INPUTS, Names, Request, evaluate
from .site import MAX_SITES, region_of

# Whose gradient each result of hf_fastnorm::rms_backward is. "measured" is x as the variance reads it.
RMS_RESULTS = {"input_grad": "x", "measured_grad": "measured", "weight_grad": "weight"}


def rms_results(request: Request, dtype: torch.dtype, weight_learns: bool) -> Names:
    """Where the two uses of x share no cast, autograd adds their gradients one by one to the sum's own."""
    apart = dtype == torch.float32 or request.recipe == "t5"
    return ("input_grad",) + ("measured_grad",) * apart + ("weight_grad",) * weight_learns


def of_rms_norm(request: Request, names: Names, results: Names, *tensors: Tensor) -> Operands:
    """The function that is traced, and that runs where there is no kernel."""

    def measure(wide: Tensor, eps: float) -> Tensor:
        computed = variance(leaves["measured"].float() if "measured" in leaves else wide, eps)
        return Substitute.apply(computed, given["variance"])  # so the kernel need not compute it again

    # Leaving inference mode also brings autograd back inside a registered operator.
    with torch.inference_mode(False), torch.enable_grad(), _compat.DisableAutocast():
        given = {name: tensor.detach() for name, tensor in zip(names, tensors, strict=True)}
        given["measured"] = given["x"].detach()
        leaves = {RMS_RESULTS[name]: given[RMS_RESULTS[name]].requires_grad_() for name in results}
        output = RMS_RECIPES[request.recipe](given["x"], given.get("weight"), request.eps, measure)
        # A GPU's own backward thread would lack the dispatcher's state, which fake tensors need.
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(output, [*leaves.values()], given["grad"])


@lru_cache(MAX_SITES)
def _region(request: Request, names: Names, results: Names) -> FunctionRegion:
    return region_of(of_rms_norm, request, names, results, wording=Wording(" backward", BY_TORCH), has_original=False)


def of_rms_norm_on_a_kernel(request: Request, names: Names, results: Names, tensors: Operands) -> Operands:
    with torch.no_grad():
        return _region(request, names, results).call(tensors) or of_rms_norm(request, names, results, *tensors)


def of_layer_norm(request: Request, saved: Mapping[str, Tensor], learning: Names) -> list[Tensor]:
    """By torch's own kernel."""
    names = ("x", "weight", "bias")
    given = {name: each.float() if request.recipe == "layer_autocast" else each for name, each in saved.items()}
    x, weight, bias = given["x"], given.get("weight"), given.get("bias")
    # On the CPU it keeps its statistics in the parameters' dtype.
    dtype = given.get("weight", x).dtype if x.is_cpu else torch.promote_types(x.dtype, torch.float32)
    statistics = given["mean"].to(dtype), given["rstd"].to(dtype)
    wanted = [name in learning for name in names]
    found = aten.native_layer_norm_backward(given["grad"], x, x.shape[-1:], *statistics, weight, bias, wanted)
    return [found[names.index(name)].to(saved[name].dtype) for name in learning]


def differentiable(request: Request, saved: Mapping[str, Tensor], learning: Names) -> Sequence[Tensor]:
    """For a second derivative, which also goes through the statistics."""
    # Views keep autograd from following x further, to an earlier use of the same weight.
    inputs = {name: saved[name].view_as(saved[name]) for name in INPUTS if name in saved}
    output = evaluate(request, tuple(inputs), ("output",), *inputs.values())
    return torch.autograd.grad(output, [inputs[name] for name in learning], saved["grad"], create_graph=True)
