"""Gradients for the kernels, equal bit for bit to what autograd gives for the reference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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


def choose_route(task: Task, tensors: Sequence[Tensor], stock: Stock | None = None) -> Route:
    """The route for a call, with gradients if it needs them. Raises `Declined`."""
    if not needs_gradients(tensors):
        return Route.of(make_plan(task, tensors, stock))
    if not has_backward(task):
        raise Declined(f"gradients are needed, and {task.recipe} has no exact backward kernel")

    saving = saving_for_backward(task)
    route = Route.of(make_plan(saving, tensors, stock))
    if not task.recipe.is_torch_operator:
        _require_backward_kernel(task, dict(zip(task.inputs, tensors, strict=True)))
    route.attach = partial(_attach, task, saving.results)
    return route


def has_backward(task: Task) -> bool:
    return task.recipe.has_backward and (task.recipe.is_torch_operator or "bias" not in task.inputs)


def needs_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def saving_for_backward(task: Task) -> Task:
    """The task with the further results that `backward` reads: the sum, and a float or two for each row."""
    statistics = {"rms": ("variance",), "layer": ("mean", "rstd"), "torch_rms": ("rstd",)}[task.recipe.kind]
    return task._replace(results=("output", *(("sum",) if "residual" in task.inputs else ()), *statistics))


def _attach(
    task: Task, names: tuple[str, ...], tensors: Sequence[Tensor], results: list[Tensor], calls: Counter[str]
) -> list[Tensor]:
    # With x given twice, its two gradients go back apart and autograd adds them up in its own order.
    twin = (tensors[0],) if _returns_apart(task, tensors[0].dtype) else ()
    attached = _Norm.apply((task, dict(zip(names, results, strict=True)), calls), *tensors, *twin)
    return list(attached[: len(task.results)])


def _returns_apart(task: Task, dtype: torch.dtype) -> bool:
    return "residual" not in task.inputs and task.recipe.splits_gradient(dtype)


class _Norm(torch.autograd.Function):
    """Adopts results that a kernel has already written."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Task, dict[str, Tensor], Counter[str]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.task, results, ctx.calls = call
        save(ctx, dict(zip(ctx.task.inputs, tensors, strict=False)), results)
        return (results["output"], results["sum"]) if "sum" in results else (results["output"],)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, sum_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        task: Task = ctx.task
        needed = {name for name, needs in zip(task.inputs, ctx.needs_input_grad[1:], strict=False) if needs}
        grads = backward(ctx, task, needed, grad, sum_grad, partial(run_backward, calls=ctx.calls))
        names = (*task.inputs, "measured")[: len(ctx.needs_input_grad) - 1]
        return None, *map(grads.get, names)


def save(ctx: Any, inputs: Mapping[str, Tensor], results: Mapping[str, Tensor]) -> None:
    saved = {
        name: tensor for name, tensor in {**inputs, **results}.items() if name not in ("residual", "output", "sum")
    }
    saved["x"] = results.get("sum", inputs["x"])
    ctx.saved_names = tuple(saved)
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)


def backward(
    ctx: Any, task: Task, needed: set[str], grad: Tensor | None, sum_grad: Tensor | None, run: RunBackward
) -> dict[str, Tensor | None]:
    """Gradients by input name. "measured" is a second one for x, to be added after the first."""
    if grad is None:
        return {"x": sum_grad, "residual": sum_grad}
    saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
    if task.recipe.is_torch_operator:
        grads = _operator_backward(task, saved, needed, grad, sum_grad)
    else:
        grads = _rms_backward(task, saved, needed, grad, sum_grad, run)
    return {**grads, "residual": grads["x"]}


def _operator_backward(
    task: Task, saved: dict[str, Tensor], needed: set[str], grad: Tensor, sum_grad: Tensor | None
) -> dict[str, Tensor | None]:
    x, weight, bias = reference.operator_arguments(task.recipe, saved["x"], saved.get("weight"), saved.get("bias"))
    wanted = [bool(needed & {"x", "residual"}), "weight" in needed, "bias" in needed]
    grad, shape, rstd = grad.to(x.dtype), x.shape[-1:], saved["rstd"]
    if task.recipe.kind == "torch_rms":
        grads = [*torch.ops.aten._fused_rms_norm_backward(grad, x, shape, rstd, weight, wanted[:2]), None]
    else:
        # Torch's CPU kernel keeps its statistics in the parameters' dtype.
        dtype = torch.float32 if x.device.type != "cpu" else (x if weight is None else weight).dtype
        mean, rstd = saved["mean"].to(dtype), rstd.to(dtype)
        grads = list(torch.ops.aten.native_layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted))
    if wanted[0] and grads[0] is not None:
        input_grad = grads[0].to(saved["x"].dtype)
        grads[0] = input_grad if sum_grad is None else sum_grad + input_grad
    return {
        name: grad if wants else None for name, grad, wants in zip(("x", "weight", "bias"), grads, wanted, strict=True)
    }


def _rms_backward(
    task: Task, saved: dict[str, Tensor], needed: set[str], grad: Tensor, sum_grad: Tensor | None, run: RunBackward
) -> dict[str, Tensor | None]:
    if torch.is_grad_enabled():  # a second derivative will be taken, also through the variance
        saved["variance"] = reference.evaluate(task.recipe, task.eps, x=saved["x"])["variance"]
    backward_task, inputs = _backward_call(task, saved, "weight" in needed, grad, sum_grad)
    results = backward_task.evaluate(**inputs) if torch.is_grad_enabled() else run(backward_task, inputs)
    weight_grad = results["weight_grad"] if "weight" in needed else None
    return {"x": results["input_grad"], "measured": results.get("measured_grad"), "weight": weight_grad}


def _backward_call(
    task: Task, saved: Mapping[str, Tensor], weight_learns: bool, grad: Tensor, sum_grad: Tensor | None
) -> tuple[Task, dict[str, Tensor]]:
    inputs = {"x": saved["x"], "grad": grad, **saved}
    if sum_grad is not None:
        inputs["sum_grad"] = sum_grad
    if task.recipe.root == "pow":
        inputs["slope"] = reference.pow_slope(saved["variance"])
    apart = _returns_apart(task, saved["x"].dtype)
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
        backward_task, examples = _backward_call(task, saved, learns, grad, rows if "sum" in task.results else None)
        make_backward_plan(backward_task, list(examples.values()))
