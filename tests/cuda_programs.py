"""One program of each kind, written out, for tests of the CUDA back end that need a given shape or layout."""

import torch
from random_programs import Case

from hf_fastnorm.backends.interface import Job, Operand, Task
from hf_fastnorm.program.program import Columns, Program, Slot, Step, Store

FLOAT = torch.float32
CONSTANT = 2.0**-7  # every constant of these programs


class Writer:
    def __init__(self, width, dtype):
        self.width, self.dtype = width, dtype
        self.inputs, self.results, self.steps, self.stores = [], [], [], []

    def input(self, dtype=None, width=None, shared=False):
        self.inputs.append(Slot(dtype or self.dtype, width or self.width, shared))
        return len(self.inputs) - 1

    def load(self, slot, first=0, count=None, stride=1):
        count = count or self.inputs[slot].width
        return self.add(Step("load", (), self.inputs[slot].dtype, count, Columns(slot, first, count, stride)))

    def constant(self):
        return self.add(Step("constant", (), FLOAT, 1, constant=sum(step.constant is not None for step in self.steps)))

    def step(self, operation, *inputs, dtype=None):
        return self.add(Step(operation, inputs, dtype or self.dtype, max(self.steps[each].width for each in inputs)))

    def statistic(self, operation, *inputs):
        return self.add(Step(operation, inputs, FLOAT, 1))

    def add(self, step):
        self.steps.append(step)
        return len(self.steps) - 1

    def result(self, *pieces, stride=1):
        """Side by side, or interleaved. After all inputs."""
        step, slot = self.steps[pieces[0]], len(self.inputs) + len(self.results)
        self.results.append(Slot(step.dtype, step.width * len(pieces), step.operation == "column_sum"))
        for number, piece in enumerate(pieces):
            first = number * (step.width if stride == 1 else 1)
            self.stores.append(Store(piece, Columns(slot, first, step.width, stride)))

    def rstd(self, x):
        mean = self.statistic("mean", self.step("mul", x, x, dtype=FLOAT))
        return self.step("rsqrt", self.step("add", mean, self.constant(), dtype=FLOAT), dtype=FLOAT)

    def program(self):
        return Program(tuple(self.inputs), tuple(self.results), tuple(self.steps), tuple(self.stores))


def add_rms_norm(w):
    total = w.step("add", w.load(w.input()), w.load(w.input()))
    w.result(w.step("mul", w.load(w.input(shared=True)), w.step("mul", total, w.rstd(total))))
    w.result(total)


def layer_norm(w):
    x, eps = w.load(w.input()), w.constant()
    statistics = [w.statistic(name, x, eps) for name in ("layer_mean", "layer_rstd")]
    w.result(w.step("layer_norm", x, *statistics, eps, w.load(w.input(shared=True)), w.load(w.input(shared=True))))


def quantising(w, code=torch.int8):
    x = w.load(w.input())
    unit = w.step("mul", x, w.rstd(x), dtype=FLOAT)
    scale = w.step("mul", w.statistic("largest_magnitude", unit), w.constant(), dtype=FLOAT)
    w.result(w.step("quantise", w.step("div", unit, scale, dtype=FLOAT), dtype=code))
    w.result(scale)


def quantising_to_float8(w):
    quantising(w, torch.float8_e4m3fn)


def gradient(w, sums_columns=False):
    x, grad, saved = w.load(w.input()), w.load(w.input()), w.load(w.input(FLOAT, 1))
    weighted = w.step("mul", grad, w.load(w.input(shared=True)))
    total = w.statistic("sum", w.step("mul", weighted, x, dtype=FLOAT))
    w.result(w.step("add", w.step("mul", weighted, saved), w.step("mul", x, total)))
    products = w.step("mul", grad, x)
    w.result(w.step("column_sum", products, dtype=FLOAT) if sums_columns else products)


def summing_gradient(w):
    gradient(w, sums_columns=True)


def gated(w):
    w.result(w.step("mul", w.step("silu", w.load(w.input())), w.load(w.input())))


def rotary(w, stride=1, normalises=False):
    half = w.width // 2
    slots = [w.input() for _ in range(3)]
    x, cos, sin = ([w.load(slot, first, half, stride) for first in (0, half if stride == 1 else 1)] for slot in slots)
    if normalises:
        rstd = w.rstd(w.load(slots[0]))
        x = [w.step("mul", each, rstd) for each in x]
    turned = w.step("neg", x[1]), x[0]
    pieces = [w.step("add", w.step("mul", x[i], cos[i]), w.step("mul", turned[i], sin[i])) for i in range(2)]
    w.result(*pieces, stride=stride)


def neighbours(w):
    rotary(w, stride=2)


def normalised_rotary(w):
    rotary(w, normalises=True)


KINDS = (add_rms_norm, layer_norm, quantising, gradient, gated, rotary, neighbours, normalised_rotary)


def program_of(kind, width, dtype=torch.bfloat16):
    writer = Writer(width, dtype)
    kind(writer)
    return writer.program()


def task_of(program, *rows, device="cuda:0", pitch=None, in_place=False):
    """A job for each row count, and a tensor for each of its slots. `pitch` is the row stride of the first."""
    slots, jobs = program.slots, []
    for number, count in enumerate(rows):
        strides = [0 if slot.shared else slot.width for slot in slots]
        strides[0] = pitch or strides[0]
        operands = [Operand(number * len(slots) + index, 0, (stride,), 1) for index, stride in enumerate(strides)]
        if in_place:
            operands[len(program.inputs)] = operands[0]
        jobs.append(Job((count,), tuple(operands), (CONSTANT,) * program.constant_count))
    return Task(program, tuple(jobs), torch.device(device), in_place=in_place)


def case_of(task):
    tensors = []
    for job in task.jobs:
        for index, (slot, operand) in enumerate(zip(task.program.slots, job.operands, strict=True)):
            count = (job.rows - 1) * operand.row_strides[0] + slot.width
            tensor = torch.zeros(count, dtype=slot.dtype, device=task.device)
            tensors.append(tensor.normal_() if index < len(task.program.inputs) else tensor)
    return Case(task, tensors)
