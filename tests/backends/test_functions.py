"""Where a back end supports one of torch's elementwise functions, it gives torch's bits for every input."""

import importlib
import math

import pytest
import torch
from random_programs import SCALARS, as_float32, differences

from hf_fastnorm.backends.interface import Job, Operand, Task
from hf_fastnorm.program.evaluate import evaluate
from hf_fastnorm.program.operations import FUNCTIONS
from hf_fastnorm.program.program import Columns, Program, Slot, Step, Store

WIDTH = 1024
INCOMING_GRADIENTS = (1.0, -1.0, 0.3, -1717.0, 3e-5, 0.0, -0.0, math.inf, math.nan)
RANDOM_GRADIENTS = 6  # for each input


def inputs_of(dtype):
    """All values of a 16-bit dtype. For float32: those of both, their neighbours, any bits, and ordinary values."""
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    if dtype != torch.float32:
        return patterns.view(dtype)
    halves = torch.cat([patterns.view(each).float() for each in (torch.float16, torch.bfloat16)])
    neighbours = halves.nextafter(torch.randn_like(halves) * math.inf)
    return torch.cat([halves, neighbours, any_bits(dtype, 1 << 17), 4 * torch.randn(1 << 17)])


def any_bits(dtype, count):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def with_gradients(values):
    gradients = [torch.full_like(values, each) for each in INCOMING_GRADIENTS]
    gradients += [torch.randn_like(values) for _ in range(RANDOM_GRADIENTS)] + [any_bits(values.dtype, len(values))]
    return torch.cat(gradients), values.repeat(len(gradients))


def program_of(name, dtype):
    parameters = FUNCTIONS[name].parameters
    tensors = sum(each not in SCALARS for each in parameters)
    loads, constants = iter(range(tensors)), iter(range(tensors, len(parameters)))
    steps = (
        *(Step("load", (), dtype, WIDTH, columns=Columns(slot, 0, WIDTH)) for slot in range(tensors)),
        *(Step("constant", (), torch.float32, 1, constant=number) for number in range(len(parameters) - tensors)),
        Step(name, tuple(next(constants if each in SCALARS else loads) for each in parameters), dtype, WIDTH),
    )
    slot = Slot(dtype, WIDTH)
    return Program((slot,) * tensors, (slot,), steps, (Store(len(parameters), Columns(tensors, 0, WIDTH)),))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_equals_torch(target, name, dtype):
    device, backend_name = target
    backend = importlib.import_module(f"hf_fastnorm.backends.{backend_name}")
    if backend_name != "cuda" and not backend.supports(name, dtype):
        pytest.skip("this back end leaves it to torch")
    assert backend.supports(name, dtype)

    program, values = program_of(name, dtype), inputs_of(dtype)
    inputs = [each.view(-1, WIDTH).to(device) for each in (with_gradients(values) if program.inputs[1:] else [values])]
    rows = len(inputs[0])
    operands = tuple(Operand(slot, 0, (WIDTH,), 1) for slot in range(len(program.slots)))
    choices = [SCALARS[each] for each in FUNCTIONS[name].parameters if each in SCALARS]
    for numbers in list(zip(*choices, strict=True)) or [()]:
        job = Job((rows,), operands, tuple(map(as_float32, numbers)))
        result = torch.full_like(inputs[0], 123.0)
        assert backend.build(Task(program, (job,), result.device)).bind([job])(*inputs, result)
        fault = differences(result, evaluate(program, inputs, job.constants, rows)[0], *inputs)
        assert not fault, f"{name}{numbers or ''}: {fault}"
