"""Holds a back end's copies of torch's functions, statistics and norms against torch, one step at a time.

A kernel's self-check has few rows, and rounding to 16 bits hides most faults in a formula: a release of CUDA with
another erf changes a GELU for few inputs. A formula is the same in every kernel, so each is checked once, alone and on
far more data.
"""

from __future__ import annotations

from functools import cache, lru_cache
from itertools import product

import torch

from ..bits import same_bits
from ..errors import BackendFailure, Mismatch
from ..isolation import isolated
from ..program.evaluate import evaluate
from ..program.operations import FUNCTIONS
from ..program.program import HALF_DTYPES, Columns, Program, Slot, Step, Store, dtype_name
from . import selfcheck
from .interface import Backend, Job, Task

FLOAT = torch.float32
ROWS, WIDTH = 64, 1024  # for a function: room for every 16-bit value
# For a statistic: a width of whole quads, and another. At each, dividing often differs from multiplying by 1 / width.
SUM_WIDTHS = (132, 159)  # wide enough to be read in quads
NORM_WIDTHS = (60, 63)  # few lanes, so that each merge weighs, and unevenly filled
BATCHES, BATCH_ELEMENTS = 8, 20_000  # batches this small start no threads
# The norm that a statistic belongs to, all of that norm's statistics, and how many weights it takes.
NORM_OF = {"layer_mean": ("layer_norm", ("layer_mean", "layer_rstd"), 2), "rms_rstd": ("rms_norm", ("rms_rstd",), 1)}


def require_equal_steps(backend: Backend, task: Task) -> None:
    if task.program.statistics and not task.exact:
        return
    for job, step in product(task.jobs, task.program.steps):
        if not _step_agrees(backend, task, job, step):
            what = f"its {step.operation} for {dtype_name(step.dtype)}"
            message = f"{what} failed the self-check against torch {torch.__version__}"
            # Another back end has another maths library, but sums in the same order.
            raise BackendFailure(message) if step.operation in FUNCTIONS else Mismatch(message + selfcheck.ADVICE)


def _step_agrees(backend: Backend, task: Task, job: Job, step: Step) -> bool:
    name, on_cpu = step.operation, task.device.type == "cpu"
    inputs = [task.program.steps[each] for each in step.inputs]
    if name in selfcheck.ORDERED:
        name = "layer_mean" if name == "layer_rstd" else name  # one check serves both
        return _statistic_agrees(backend, name, *_row_to_check(name, inputs[0], on_cpu), task.device)
    if name in FUNCTIONS and not on_cpu:  # a CPU's are exact, or looked up in tables that torch fills
        arguments = tuple(None if each.constant is None else job.constants[each.constant] for each in inputs)
        return _function_agrees(backend, name, step.dtype, arguments, task.device)
    return True


def _row_to_check(name: str, given: Step, on_cpu: bool) -> tuple[torch.dtype, int]:
    """The dtype and the width of a narrow row that takes the same code in torch as the given one."""
    if name not in NORM_OF:
        return FLOAT, SUM_WIDTHS[given.width % 4 != 0]
    if on_cpu:  # each dtype has code of its own, and builds of torch differ in the columns after the last vector
        return given.dtype, 48 + given.width % 16
    return FLOAT, NORM_WIDTHS[given.width % 4 != 0]  # one template serves all dtypes, and float32 shows most


@lru_cache(maxsize=1024)
def _function_agrees(
    backend: Backend, name: str, dtype: torch.dtype, arguments: tuple[float | None, ...], device: torch.device
) -> bool:
    """`arguments` has None for each tensor. The last tensor is the function's input; one before it is a gradient."""
    program = _function_alone(name, dtype, tuple(each is None for each in arguments))
    task = _task_of(program, ROWS, tuple(each for each in arguments if each is not None), device)
    with isolated(device):
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(len(program.inputs), ROWS * WIDTH, generator=generator, dtype=FLOAT, device="cpu")
        values, codes = (4 * values).to(dtype), torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cpu")
        if dtype in HALF_DTYPES:
            values[-1] = codes.view(dtype)
        else:
            values[-1, ::16] = codes.view(torch.bfloat16)[::16]  # every binade, both zeros, inf and NaN
        inputs = values.view(-1, ROWS, WIDTH).to(device).unbind()
        expected = evaluate(program, inputs, task.jobs[0].constants, ROWS)
        actual = [torch.zeros_like(each) for each in expected]
        return backend.build(task).bind(task.jobs)(*inputs, *actual) and all(map(same_bits, actual, expected))


def _function_alone(name: str, dtype: torch.dtype, is_tensor: tuple[bool, ...]) -> Program:
    """Has a result in the dtype, and one in float32."""
    steps = [
        _load(sum(is_tensor[:place]), dtype, WIDTH) if tensor else _constant(place - sum(is_tensor[:place]))
        for place, tensor in enumerate(is_tensor)
    ]
    inputs, arguments = (Slot(dtype, WIDTH),) * sum(is_tensor), tuple(range(len(steps)))
    results = tuple(Slot(each, WIDTH) for each in dict.fromkeys((dtype, FLOAT)))
    steps += [Step(name, arguments, slot.dtype, WIDTH) for slot in results]
    stores = tuple(Store(len(arguments) + at, Columns(len(inputs) + at, 0, WIDTH)) for at in range(len(results)))
    return Program(inputs, results, tuple(steps), stores)


@cache
def _statistic_agrees(backend: Backend, name: str, dtype: torch.dtype, width: int, device: torch.device) -> bool:
    program, rows = _statistic_alone(name, dtype, width), BATCH_ELEMENTS // width
    task = _task_of(program, rows, (2.0**-20,) * program.constant_count, device)
    with isolated(device):
        kernel, generator = backend.build(task), torch.Generator().manual_seed(0)
        return all(selfcheck.agrees(kernel, task, (rows,), generator) for _ in range(BATCHES))


def _statistic_alone(name: str, dtype: torch.dtype, width: int) -> Program:
    """With the rest of torch's norm, if the statistic is part of one."""
    row = Slot(dtype, width)
    if name not in NORM_OF:
        summing = _load(0, dtype, width), Step(name, (0,), FLOAT, 1)
        return Program((row,), (Slot(FLOAT, 1),), summing, (Store(1, Columns(1, 0, 1)),))
    norm, statistics, weights = NORM_OF[name]
    steps, eps = [*(_load(slot, dtype, width) for slot in range(1 + weights)), _constant(0)], 1 + weights
    steps += [Step(each, (0, eps), FLOAT, 1) for each in statistics]
    steps.append(Step(norm, (0, *range(eps + 1, len(steps)), eps, *range(1, eps)), dtype, width))
    store = Store(len(steps) - 1, Columns(1 + weights, 0, width))
    return Program((row, *[Slot(dtype, width, shared=True)] * weights), (row,), tuple(steps), (store,))


def _load(slot: int, dtype: torch.dtype, width: int) -> Step:
    return Step("load", (), dtype, width, Columns(slot, 0, width))


def _constant(number: int) -> Step:
    return Step("constant", (), FLOAT, 1, constant=number)


def _task_of(program: Program, rows: int, constants: tuple[float, ...], device: torch.device) -> Task:
    return Task(program, (Job((rows,), selfcheck.plain_operands(program.slots, 0), constants),), device)
