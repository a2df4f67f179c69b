"""Gradients for the kernels, equal bit for bit to what autograd gives for the reference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from . import reference
from .backends.backward_plan import make_backward_plan
from .backends.errors import Declined
from .backends.isolation import isolated
from .backends.plan import Stock, Task, make_plan
from .backends.routing import Route, Router, Routes

# Runs a backward task on the named tensors.
RunBackward = Callable[[Task, dict[str, Tensor]], Mapping[str, Tensor]]


def choose_route(
    task: Task, tensors: Sequence[Tensor], stock: Stock | None = None, stock_saves: Set[str] | None = None
) -> Route:
    """The route for a call, with gradients if it needs them. Raises `Declined`.

    `stock_saves` names the operands that the replaced code saves for its backward, if x needs a gradient.
    """
    if not needs_gradients(tensors):
        return Route.of(make_plan(task, tensors, stock))
    if not has_backward(task):
        raise Declined(f"gradients are needed, and {task.recipe} has no exact backward kernel")

    saving = saving_for_backward(task)
    route = Route.of(make_plan(saving, tensors, stock))
    if not task.recipe.is_torch_operator:
        _require_backward_kernel(task, dict(zip(task.inputs, tensors, strict=True)))
    copied = () if stock_saves is None else _operands_to_copy(task, tensors, stock_saves)
    route.attach = partial(_attach, task, saving.results, copied)
    return route


def _operands_to_copy(task: Task, tensors: Sequence[Tensor], stock_saves: Set[str]) -> tuple[str, ...]:
    """What stock does not save, a program may edit afterwards or may have made in inference mode. So we save a copy."""
    given = dict(zip(task.inputs, tensors, strict=True))
    if not any(given[name].requires_grad for name in ("x", "residual") if name in given):
        stock_saves = set()
    if "residual" in given and "sum" not in task.results:  # nobody else gets the sum
        stock_saves = stock_saves | {"x"}
    return tuple(name for name in ("x", "weight", "bias") if name in given and name not in stock_saves)


def has_backward(task: Task) -> bool:
    return task.recipe.has_backward and (task.recipe.is_torch_operator or "bias" not in task.inputs)


def needs_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def saving_for_backward(task: Task) -> Task:
    """The task with the further results that `backward` reads: the sum, and a float or two for each row."""
    statistics = {"rms": ("variance",), "layer": ("mean", "rstd"), "torch_rms": ("rstd",)}[task.recipe.kind]
    return task._replace(results=("output", *(("sum",) if "residual" in task.inputs else ()), *statistics))


def _attach(
    task: Task,
    names: tuple[str, ...],
    copied: tuple[str, ...],
    tensors: Sequence[Tensor],
    results: list[Tensor],
    calls: Counter[str],
) -> list[Tensor]:
    """Ties results that a kernel has already written into the graph."""
    inputs, written = dict(zip(task.inputs, tensors, strict=True)), dict(zip(names, results, strict=True))
    if "residual" in inputs:
        # A node of its own, so that whoever asks for the sum's gradient gets the part that comes through the norm.
        inputs["x"] = _Sum.apply([written.pop("sum")], inputs["x"], inputs.pop("residual"))
    if task.recipe.splits_gradient(inputs["x"].dtype):
        # With x given twice, its two gradients go back apart and autograd adds them up in its own order.
        inputs["measured"] = inputs["x"]
    for name in copied:
        written[name] = inputs[name].clone()  # with its history, through which a second derivative goes
    output = _Norm.apply((task, tuple(inputs), written, calls), *inputs.values())
    return [output, inputs["x"]][: len(task.results)]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, written: list[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        return written[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        return None, grad, grad


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Task, tuple[str, ...], dict[str, Tensor], Counter[str]], *tensors: Tensor
    ) -> Tensor:
        ctx.task, ctx.names, written, ctx.calls = call
        save(ctx, dict(zip(ctx.names, tensors, strict=True)) | written)
        return written["output"]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = {name for name, needs in zip(ctx.names, ctx.needs_input_grad[1:], strict=True) if needs}
        grads = backward(ctx, ctx.task, needed, grad, partial(run_backward, calls=ctx.calls))
        return None, *map(grads.get, ctx.names)


def save(ctx: Any, tensors: Mapping[str, Tensor]) -> None:
    """Under the name "x" goes what the norm read: the sum, if there was a residual."""
    ctx.saved_names = tuple(name for name in ("x", "weight", "bias", "variance", "mean", "rstd") if name in tensors)
    ctx.save_for_backward(*(tensors[name] for name in ctx.saved_names))


def backward(ctx: Any, task: Task, needed: set[str], grad: Tensor, run: RunBackward) -> dict[str, Tensor | None]:
    """The norm's gradients by input name. "measured" is a second one for x, to be added after the first."""
    saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
    if task.recipe.is_torch_operator:
        return operator_backward(task, saved, needed, grad)

    if torch.is_grad_enabled():  # a second derivative will be taken, also through the variance
        saved["variance"] = reference.evaluate(task.recipe, task.eps, x=saved["x"])["variance"]
    backward_task, inputs = _backward_call(task, saved, "weight" in needed, grad)
    results = backward_task.evaluate(**inputs) if torch.is_grad_enabled() else run(backward_task, inputs)
    weight_grad = results["weight_grad"] if "weight" in needed else None
    return {"x": results["input_grad"], "measured": results.get("measured_grad"), "weight": weight_grad}


def operator_backward(task: Task, saved: dict[str, Tensor], needed: set[str], grad: Tensor) -> dict[str, Tensor | None]:
    x, weight, bias = reference.operator_arguments(task.recipe, saved["x"], saved.get("weight"), saved.get("bias"))
    names = ("x", "weight", "bias")
    wanted = [name in needed for name in names]
    grad, shape, rstd = grad.to(x.dtype), x.shape[-1:], saved["rstd"]
    if task.recipe.kind == "torch_rms":
        grads = torch.ops.aten._fused_rms_norm_backward(grad, x, shape, rstd, weight, wanted[:2])
    else:
        # Torch's CPU kernel keeps its statistics in the parameters' dtype.
        dtype = torch.float32 if x.device.type != "cpu" else (x if weight is None else weight).dtype
        mean, rstd = saved["mean"].to(dtype), rstd.to(dtype)
        grads = torch.ops.aten.native_layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted)
    return {name: grad.to(saved[name].dtype) for name, grad in zip(names, grads, strict=False) if name in needed}


def _backward_call(
    task: Task, saved: Mapping[str, Tensor], weight_learns: bool, grad: Tensor
) -> tuple[Task, dict[str, Tensor]]:
    inputs = {"x": saved["x"], "grad": grad, **saved}
    if task.recipe.root == "pow":
        inputs["slope"] = reference.pow_slope(saved["variance"])
    apart = task.recipe.splits_gradient(saved["x"].dtype)
    results = ("input_grad", *(("measured_grad",) if apart else ()), *(("weight_grad",) if weight_learns else ()))
    return task._replace(inputs=tuple(inputs), results=results), inputs


def run_backward(task: Task, inputs: dict[str, Tensor], calls: Counter[str]) -> Mapping[str, Tensor]:
    router = Router(calls, "plain PyTorch backward: ")
    results = router.run(tuple(inputs.values()), _backward_routes(task), partial(_choose_backward, task))
    return task.evaluate(**inputs) if results is None else dict(zip(task.results, results, strict=True))


@lru_cache(maxsize=256)
def _backward_routes(task: Task) -> Routes:
    return {}


def _choose_backward(task: Task, tensors: Sequence[Tensor]) -> Route:
    route = Route.of(make_backward_plan(task, tensors))
    route.label += " backward"
    return route


def _require_backward_kernel(task: Task, inputs: Mapping[str, Tensor]) -> None:
    """Plans a backward like the one to come, so that its self-check has passed before the forward commits."""
    x, weight = inputs["x"], inputs.get("weight")
    dtypes = {name: tensor.dtype for name, tensor in inputs.items()}
    steps = task.recipe.precisions(x.dtype, dtypes.get("residual"), dtypes.get("weight"))
    with isolated(x.device):
        rows = x.new_empty(x.shape, dtype=steps.sum)
        saved = {"x": rows, "variance": x.new_ones((*x.shape[:-1], 1), dtype=torch.float32)}
        if weight is not None:
            saved["weight"] = weight
        grad = rows if steps.output == steps.sum else x.new_empty(x.shape, dtype=steps.output)
        learns = weight is not None and weight.requires_grad
        backward_task, examples = _backward_call(task, saved, learns, grad)
        make_backward_plan(backward_task, list(examples.values()))
