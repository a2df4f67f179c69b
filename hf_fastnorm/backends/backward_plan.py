"""Plans RMSNorm's backward pass, whose "weight_grad" takes a second step: a sum over the rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from . import column_sums, cuda
from .errors import Declined, NotNow
from .layout import has_innermost_rows
from .plan import Plan, Task, make_plan


def make_backward_plan(task: Task, tensors: Sequence[Tensor]) -> Plan:
    """As `make_plan`. If the task has a "weight_grad", that is its last result."""
    if task.results[-1] != "weight_grad":
        return make_plan(task, tensors)
    inputs = dict(zip(task.inputs, tensors, strict=True))
    grad, shape, dtype = inputs["grad"], inputs["weight"].shape, inputs["weight"].dtype

    # Eager's products are laid out like the gradient, and its sum takes their rows in memory order.
    if grad.is_cuda and len(shape) == 1 and all(grad.stride()) and has_innermost_rows(grad) and not cuda.missing():
        product = task.recipe.precisions(inputs["x"].dtype, None, dtype).product
        try:
            if chains := column_sums.checked_chains(grad.numel() // shape[0], shape[0], product, grad.device):
                plan = make_plan(task._replace(results=(*task.results[:-1], "partial_sums")), tensors, chains=chains)
                merge = column_sums.merger(chains, shape[0], grad.device)
                return _finished_by(
                    plan._replace(backend=f"{plan.backend} summing"), lambda partial: merge(partial).to(dtype)
                )
        except NotNow:
            raise
        except Declined:
            pass
    plan = make_plan(task._replace(results=(*task.results[:-1], "products")), tensors)
    return _finished_by(plan, lambda products: products.sum_to_size(shape).to(dtype))


def _finished_by(plan: Plan, finish: Callable[[Tensor], Tensor]) -> Plan:
    def run(tensors: Sequence[Tensor]) -> list[Tensor] | None:
        results = plan.run(tensors)
        return results and [*results[:-1], finish(results[-1])]

    return plan._replace(run=run)
