"""The Triton back end: for GPUs where the CUDA one cannot run."""

from __future__ import annotations

import os
from functools import cache

import torch

from ...errors import Declined, raise_if_foreign
from ...program.program import FLOAT_DTYPES, dtype_name
from ..cuda.formulas import formulas_for
from ..cuda.nvrtc import OLDEST_GPU
from ..cuda.order import Order, order_of
from ..interface import Job, Task
from .launch import TritonKernel
from .source import EXPRESSIONS, TritonBlueprint

NAME = "triton"

WIDEST = 65536  # of a row with statistics
WIDEST_IN_PLACE = 16384  # such a row must fit into registers

# Their bits come from a maths library and from where the compiler fuses operations. Only NVIDIA's are known.
_NVIDIA_ONLY = ("exp", "erf", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh")


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def missing() -> str | None:
    try:
        from . import functions  # noqa: F401
    except ImportError as error:
        raise_if_foreign(error)
        return f"Triton does not load ({error}): install triton"
    return None if _interpreting() or torch.accelerator.is_available() else "torch sees no GPU"


def serves(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu") or (device.type == "cpu" and _interpreting())


def supports(operation: str, dtype: torch.dtype) -> bool:
    if operation == "quantise":
        return dtype == torch.int8  # Triton has float8 only on some GPUs
    if operation.removesuffix("_backward") in _NVIDIA_ONLY and (torch.version.cuda is None or _interpreting()):
        return False
    return operation in ("load", "constant") or (operation in EXPRESSIONS and dtype in (*FLOAT_DTYPES, torch.bool))


def build(task: Task) -> TritonKernel:
    program = task.program
    if task.device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(task.device) < OLDEST_GPU:
        raise Declined("Triton needs a GPU of compute capability 7.0")
    for step in program.steps:
        if not supports(step.operation, step.dtype):
            raise Declined(f"the Triton back end has no {step.operation} for {dtype_name(step.dtype)}")
    for slots, integers in ((program.inputs, torch.int32), (program.results, torch.int8)):
        if odd := [slot.dtype for slot in slots if slot.dtype not in (*FLOAT_DTYPES, integers)]:
            raise Declined(f"the Triton back end has no kernel for this use of {dtype_name(odd[0])} tensors")
    widest = WIDEST_IN_PLACE if task.in_place else WIDEST
    if (task.in_place or program.statistics) and max(slot.width for slot in program.slots) > widest:
        raise Declined(f"rows are wider than {widest}")
    return _kernel(tuple(blueprint_of(task, job) for job in task.jobs), task.device, task.aligned)


def blueprint_of(task: Task, job: Job) -> TritonBlueprint:
    steps = task.program.steps

    def order(index: int) -> Order | None:
        operation, width = steps[index].operation, steps[steps[index].inputs[0]].width
        return None if operation == "largest_magnitude" else order_of(operation, width, job.rows, task.exact)

    orders = tuple(map(order, task.program.statistics))
    return TritonBlueprint(task.program, orders, task.exact, task.in_place, formulas_for(task.program, task.device))


_kernel = cache(TritonKernel)
