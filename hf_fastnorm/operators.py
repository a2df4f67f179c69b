"""The way in for `ops` and `serving`: straight to a kernel, or, when compiled, through registered operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import autograd, direct
from .backends.plan import Task
from .direct import INPUTS, TARGETS, Request

BACKWARD_INPUTS = ("x", "grad", "variance", "weight")
OPERATOR_BACKWARD_INPUTS = ("x", "grad", "rstd", "mean", "weight", "bias")


def compute(request: Request, results: tuple[str, ...], **operands: Tensor | None) -> Sequence[Tensor]:
    """New tensors for the named results. Operands come in the order of INPUTS."""
    names, tensors = present(operands)
    if not is_compiling():
        return direct.site(request, names, results).allocating(tensors)

    task = direct.task_of(request, names, results)
    direct.check(task, request.same_dtype, tensors)
    learns = autograd.needs_gradients(tensors)
    if learns and not autograd.has_backward(task):
        evaluated = task.evaluate(**dict(zip(names, tensors, strict=True)))
        return [evaluated[name] for name in results]
    wanted = autograd.saving_for_backward(task).results if learns else results
    return torch.ops.hf_fastnorm.norm(*[operands.get(name) for name in INPUTS], " ".join(wanted), *request)[
        : len(results)
    ]


def write(request: Request, **operands: Tensor | None) -> None:
    """Puts the results into the operands named in TARGETS, which come last and may be `x` and `residual` themselves."""
    names, tensors = present(operands)
    if not is_compiling():
        direct.site(request, names, ()).writing(tensors)
        return

    direct.check(direct.task_of(request, names, ()), request.same_dtype, tensors)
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


def present(operands: Mapping[str, Tensor | None]) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The names and the tensors of the operands that were given."""
    given = {name: tensor for name, tensor in operands.items() if tensor is not None or name == "x"}
    return tuple(given), tuple(given.values())


def at_least_two(results: list[Tensor]) -> list[Tensor]:
    """An operator's results. Inductor's C++ wrapper crashes on a list of one tensor, so that gets an empty second."""
    return [*results, results[0].new_empty(0)] if len(results) == 1 else results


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


def _parse(
    slots: tuple[str, ...], arguments: Sequence[Any]
) -> tuple[Request, tuple[str, ...], tuple[str, ...], tuple[Any, ...]]:
    """The request, the words of the string before it, and the names and tensors of the operands that are present."""
    names, tensors = present(dict(zip(slots, arguments, strict=False)))
    return Request(*arguments[len(slots) + 1 :]), tuple(arguments[len(slots)].split()), names, tensors


def _norm(*arguments: Any) -> list[Tensor]:
    request, results, names, tensors = _parse(INPUTS, arguments)
    with torch.no_grad():
        computed = direct.site(request, names, results).allocating(tensors)
    # An operator's results may not be one another, as the reference's can.
    return at_least_two(
        [each.clone() if index and each is computed[0] else each for index, each in enumerate(computed)]
    )


def _norm_fake(*arguments: Any) -> list[Tensor]:
    request, results, names, tensors = _parse(INPUTS, arguments)
    return at_least_two(direct.task_of(request, names, results).shaped_results(dict(zip(names, tensors, strict=True))))


def _norm_into(*arguments: Any) -> None:
    operands = dict(zip((*INPUTS, *TARGETS), arguments, strict=False))
    for pair in arguments[len(operands)].split():
        name, target = pair.split("=")
        operands[name] = operands[target]
    names, tensors = present(operands)
    direct.site(Request(*arguments[len(operands) + 1 :]), names, ()).writing(tensors)


def _backward_task(arguments: Sequence[Any]) -> tuple[Task, dict[str, Tensor]]:
    request, results, names, tensors = _parse(BACKWARD_INPUTS, arguments)
    return direct.task_of(request, (), results)._replace(inputs=names), dict(zip(names, tensors, strict=True))


def _rms_backward(*arguments: Any) -> list[Tensor]:
    task, inputs = _backward_task(arguments)
    with torch.no_grad():
        results = autograd.run_backward(task, inputs, direct.calls)
    return at_least_two([results[name] for name in task.results])


def _rms_backward_fake(*arguments: Any) -> list[Tensor]:
    return at_least_two(Task.shaped_results(*_backward_task(arguments)))


def _operator_backward(*arguments: Any) -> list[Tensor]:
    request, results, names, tensors = _parse(OPERATOR_BACKWARD_INPUTS, arguments)
    saved = dict(zip(names, tensors, strict=True))
    with torch.no_grad():
        found: Any = autograd.operator_backward(direct.task_of(request, (), ()), saved, set(results), saved["grad"])
    return at_least_two([found[name].contiguous() for name in results])


def _operator_backward_fake(*arguments: Any) -> list[Tensor]:
    _, results, names, tensors = _parse(OPERATOR_BACKWARD_INPUTS, arguments)
    saved = dict(zip(names, tensors, strict=True))
    return at_least_two([saved[name].new_empty(saved[name].shape) for name in results])


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.request, results, names, tensors = _parse(INPUTS, inputs)
    ctx.task = direct.task_of(ctx.request, names, results)
    ctx.mark_non_differentiable(*(tensor for name, tensor in zip_longest(results, output) if name not in TARGETS))
    saved = dict(zip(names + results, (*tensors, *output), strict=False))
    autograd.save(ctx, {**saved, "x": saved.get("sum", saved["x"])})


def _backward(ctx: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    task: Task = ctx.task
    if not autograd.has_backward(task) or task.results != autograd.saving_for_backward(task).results:
        raise RuntimeError("this graph was traced without gradients, so hf_fastnorm saved nothing for a backward pass")
    incoming = dict(zip(task.results, grads, strict=True))
    needed = {name for name, needs in zip(INPUTS, ctx.needs_input_grad, strict=False) if needs}
    through_norm = needed | {"x"} if "residual" in needed else needed
    if task.recipe.is_torch_operator and not torch.is_grad_enabled():
        found = _run_operator_backward(ctx, through_norm, incoming["output"])
    else:
        found = autograd.backward(ctx, task, through_norm, incoming["output"], partial(_run_registered, ctx.request))
    parts = [part for part in (incoming.get("sum"), found.get("x"), found.get("measured")) if part is not None]
    found["x"] = found["residual"] = reduce(torch.add, parts) if parts else None
    return *(found.get(name) if name in needed else None for name in INPUTS), None, *(None for _ in ctx.request)


def _run_registered(request: Request, task: Task, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    results = torch.ops.hf_fastnorm.rms_backward(*map(inputs.get, BACKWARD_INPUTS), " ".join(task.results), *request)
    return dict(zip(task.results, results, strict=False))


def _run_operator_backward(ctx: Any, needed: set[str], grad: Tensor) -> dict[str, Tensor | None]:
    inputs = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True), grad=grad)
    names = [name for name in ("x", "weight", "bias") if name in needed]
    operands = map(inputs.get, OPERATOR_BACKWARD_INPUTS)
    results = torch.ops.hf_fastnorm.operator_backward(*operands, " ".join(names), *ctx.request)
    return dict(zip(names, results, strict=False))


_library.impl("norm", _norm, "CompositeExplicitAutograd")
_library.impl("norm_into", _norm_into, "CompositeExplicitAutograd")
_library.impl("rms_backward", _rms_backward, "CompositeExplicitAutograd")
_library.impl("operator_backward", _operator_backward, "CompositeExplicitAutograd")
torch.library.register_fake("hf_fastnorm::norm", _norm_fake, lib=_library)
torch.library.register_fake("hf_fastnorm::norm_into", lambda *arguments: None, lib=_library)
torch.library.register_fake("hf_fastnorm::rms_backward", _rms_backward_fake, lib=_library)
torch.library.register_fake("hf_fastnorm::operator_backward", _operator_backward_fake, lib=_library)
torch.library.register_autograd("hf_fastnorm::norm", _backward, setup_context=_setup_context, lib=_library)
