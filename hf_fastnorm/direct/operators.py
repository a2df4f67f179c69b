"""The way in for `ops` and `serving`: straight to a kernel, or, when compiled, through registered operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..recipes import LAYER_RECIPES, RMS_RECIPES
from . import checks, gradients
from .request import INPUTS, TARGETS, Names, Request, evaluate, present
from .site import site

RMS_BACKWARD_INPUTS = ("x", "grad", "variance", "weight")
OPERATOR_BACKWARD_INPUTS = ("x", "grad", "rstd", "mean", "weight", "bias")


def compute(request: Request, results: Names, **operands: Tensor | None) -> Sequence[Tensor]:
    """New tensors for the named results. Operands come in the order of INPUTS."""
    names, tensors = present(operands)
    if not is_compiling():
        return site(request, names, results).allocating(tensors)

    checks.require_eps(request.eps)
    checks.require_valid(request, names, tensors)
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    wanted = _results_for_backward(request, names) if learns else results
    if wanted is None:
        return evaluate(request, names, results, *tensors)
    return torch.ops.hf_fastnorm.norm(*[operands.get(name) for name in INPUTS], " ".join(wanted), *request)[
        : len(results)
    ]


def _results_for_backward(request: Request, names: Names) -> Names | None:
    """With the sum, and a float or two for each row. None if no operator gives this call's gradients."""
    rows = TARGETS if "residual" in names else TARGETS[:1]
    if request.recipe in LAYER_RECIPES:
        return *rows, "mean", "rstd"
    if request.recipe in RMS_RECIPES and "bias" not in names and request.measured_width is None:
        return *rows, "variance"
    return None


def write(request: Request, **operands: Tensor | None) -> None:
    """Puts the results into the operands named in TARGETS, which come last and may be `x` and `residual` themselves."""
    names, tensors = present(operands)
    if not is_compiling():
        site(request, names, ()).writing(tensors)
        return

    checks.require_eps(request.eps)
    checks.require_valid(request, names, tensors)
    # An operator may not be handed one tensor both to read and to write, so an input says which target it is.
    shared = [next((target for target in TARGETS if operands.get(target) is tensor), "-") for tensor in tensors[:2]]
    inputs = dict(operands)
    for name, target in zip(names, shared, strict=False):
        if name in ("x", "residual") and target != "-":
            inputs[name] = None
    sharing = " ".join(
        [f"{name}={target}" for name, target in zip(names, shared, strict=False) if inputs[name] is None]
    )
    # Only the weight may need gradients here. Under `no_grad` instead, an exported program would not load again.
    if (weight := inputs.get("weight")) is not None:
        inputs["weight"] = weight.detach()
    torch.ops.hf_fastnorm.norm_into(*[inputs.get(name) for name in (*INPUTS, *TARGETS)], sharing, *request)


def shaped_like(results: Sequence[Tensor]) -> list[Tensor]:
    """What an operator's fake implementation gives."""
    return at_least_two([torch.empty_like(each) for each in results])


def at_least_two(results: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results. Inductor's C++ wrapper crashes on a list of one tensor, so that gets an empty second."""
    return [*results, results[0].new_empty(0)] if len(results) == 1 else [*results]


_library = torch.library.Library("hf_fastnorm", "DEF")
_OTHERS = "Tensor? residual, Tensor? weight, Tensor? bias, Tensor? row_scale"
_REQUEST = "str recipe, float eps, float scale, int? measured_width, bool same_dtype, str numerics, str backend"
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(f"norm(Tensor x, {_OTHERS}, str results, {_REQUEST}) -> Tensor[]", tags=_TAGS)
_library.define(
    f"norm_into(Tensor? x, {_OTHERS}, Tensor(a!) output, Tensor(b!)? sum, str sharing, {_REQUEST}) -> ()", tags=_TAGS
)
_library.define(
    f"rms_backward(Tensor x, Tensor grad, Tensor variance, Tensor? weight, str results, {_REQUEST}) -> Tensor[]",
    tags=_TAGS,
)

# Torch's own backward, in an operator of ours: Inductor would decompose it, and sum in another order.
_library.define(
    "operator_backward(Tensor x, Tensor grad, Tensor rstd, Tensor? mean, Tensor? weight, Tensor? bias, "
    f"str results, {_REQUEST}) -> Tensor[]",
    tags=_TAGS,
)


def _parse(slots: Names, arguments: Sequence[Any]) -> tuple[Request, Names, Names, tuple[Any, ...]]:
    """The request, the operands that are present, the words of the string before the request, and the tensors."""
    names, tensors = present(dict(zip(slots, arguments, strict=False)))
    return Request(*arguments[len(slots) + 1 :]), names, tuple(arguments[len(slots)].split()), tensors


def _norm(*arguments: Any) -> list[Tensor]:
    request, names, results, tensors = _parse(INPUTS, arguments)
    with torch.no_grad():
        return at_least_two(site(request, names, results).allocating(tensors))


def _norm_fake(*arguments: Any) -> list[Tensor]:
    request, names, results, tensors = _parse(INPUTS, arguments)
    return shaped_like(evaluate(request, names, results, *tensors))


def _norm_into(*arguments: Any) -> None:
    operands = dict(zip((*INPUTS, *TARGETS), arguments, strict=False))
    for pair in arguments[len(operands)].split():
        name, target = pair.split("=")
        operands[name] = operands[target]
    names, tensors = present(operands)
    site(Request(*arguments[len(operands) + 1 :]), names, ()).writing(tensors)


def _rms_backward(*arguments: Any) -> list[Tensor]:
    return at_least_two(gradients.of_rms_norm_on_a_kernel(*_parse(RMS_BACKWARD_INPUTS, arguments)))


def _rms_backward_fake(*arguments: Any) -> list[Tensor]:
    request, names, results, tensors = _parse(RMS_BACKWARD_INPUTS, arguments)
    return shaped_like(gradients.of_rms_norm(request, names, results, *tensors))


def _operator_backward(*arguments: Any) -> list[Tensor]:
    request, names, results, tensors = _parse(OPERATOR_BACKWARD_INPUTS, arguments)
    with torch.no_grad():
        found = gradients.of_layer_norm(request, dict(zip(names, tensors, strict=True)), results)
    return at_least_two([each.contiguous() for each in found])


def _operator_backward_fake(*arguments: Any) -> list[Tensor]:
    _, names, results, tensors = _parse(OPERATOR_BACKWARD_INPUTS, arguments)
    saved = dict(zip(names, tensors, strict=True))
    return at_least_two([saved[name].new_empty(saved[name].shape) for name in results])


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.request, ctx.names, ctx.results, tensors = _parse(INPUTS, inputs)
    ctx.mark_non_differentiable(*(tensor for name, tensor in zip_longest(ctx.results, output) if name not in TARGETS))
    known = dict(zip(ctx.names + ctx.results, (*tensors, *output), strict=False))
    known["x"] = known.get("sum", known["x"])  # what the norm read
    ctx.saved_names = tuple(name for name in ("x", "weight", "bias", "variance", "mean", "rstd") if name in known)
    ctx.save_for_backward(*(known[name] for name in ctx.saved_names))


def _backward(ctx: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    if ctx.results != _results_for_backward(ctx.request, ctx.names):
        raise RuntimeError("this graph was traced without gradients, so hf_fastnorm saved nothing for a backward pass")
    incoming = dict(zip(ctx.results, grads, strict=True))
    saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True), grad=incoming["output"])
    needed = {name for name, needs in zip(INPUTS, ctx.needs_input_grad, strict=False) if needs}
    learning: Names = tuple(
        name for name in ("x", "weight", "bias") if name in needed or (name == "x" and "residual" in needed)
    )

    if torch.is_grad_enabled():
        found = dict(zip(learning, gradients.differentiable(ctx.request, saved, learning), strict=True))
    elif ctx.request.recipe in LAYER_RECIPES:
        operands = map(saved.get, OPERATOR_BACKWARD_INPUTS)
        results = torch.ops.hf_fastnorm.operator_backward(*operands, " ".join(learning), *ctx.request)
        found = dict(zip(learning, results, strict=False))
    else:
        wanted = gradients.rms_results(ctx.request, saved["x"].dtype, "weight" in needed)
        results = torch.ops.hf_fastnorm.rms_backward(
            *map(saved.get, RMS_BACKWARD_INPUTS), " ".join(wanted), *ctx.request
        )
        found = {gradients.RMS_RESULTS[name]: result for name, result in zip(wanted, results, strict=False)}

    parts = [part for part in (incoming.get("sum"), found.get("x"), found.get("measured")) if part is not None]
    if parts:
        found["x"] = found["residual"] = reduce(torch.add, parts)
    return *(found.get(name) if name in needed else None for name in INPUTS), None, *(None for _ in ctx.request)


_library.impl("norm", _norm, "CompositeExplicitAutograd")
_library.impl("norm_into", _norm_into, "CompositeExplicitAutograd")
_library.impl("rms_backward", _rms_backward, "CompositeExplicitAutograd")
_library.impl("operator_backward", _operator_backward, "CompositeExplicitAutograd")
torch.library.register_fake("hf_fastnorm::norm", _norm_fake, lib=_library)
torch.library.register_fake("hf_fastnorm::norm_into", lambda *arguments: None, lib=_library)
torch.library.register_fake("hf_fastnorm::rms_backward", _rms_backward_fake, lib=_library)
torch.library.register_fake("hf_fastnorm::operator_backward", _operator_backward_fake, lib=_library)
torch.library.register_autograd("hf_fastnorm::norm", _backward, setup_context=_setup_context, lib=_library)
