"""Seeded random programs, each with tensors in a random layout, and the check of a back end on them."""

import itertools
import math
import random
from typing import NamedTuple

import torch

from hf_fastnorm.backends.interface import MAX_CONSTANTS, MAX_LEVELS, MAX_SLOTS, VECTOR_BYTES, Job, Operand, Task
from hf_fastnorm.program.evaluate import evaluate
from hf_fastnorm.program.operations import FUNCTIONS, LARGEST_CODE
from hf_fastnorm.program.program import FLOAT_DTYPES, Columns, Program, Slot, Step, Store

WIDTHS = (1, 2, 7, 24, 32, 64, 64, 80, 96, 128, 128, 130, 256, 515, 768, 1024, 1152, 2050, 4096, 5120, 14336)
MAX_STEPS = 48
MAX_ELEMENTS = 1 << 18  # of a slot
GUARD_BYTES = 4 * VECTOR_BYTES

NUMBERS = (1.0, -1.0, 0.5, 2.0, 0.0, -0.0, 0.044715, 1.702, -3.3, 1 / 768)
EPSILONS = (1e-5, 1e-6, 1e-12)
# Values for those parameters of FUNCTIONS that are Python numbers. The others are tensors.
SCALARS = {
    "exponent": (1.5, 4.0, -0.75, 0.3),
    "min": (-7.0, 0.0, 0.1),
    "max": (7.0, 0.0, 0.1),
    "min_val": (0.0, -1.0, -0.3),
    "max_val": (6.0, 1.0, 0.7),
    "beta": (1.0, 2.0, 0.3),
    "threshold": (20.0, 0.0, 1.1),
    "negative_slope": (0.01, 0.2, -1.5),
}


def as_float32(number):
    return torch.tensor(number, dtype=torch.float32).item()


class Case(NamedTuple):
    task: Task
    tensors: list  # flat, each with guard bytes at both ends


def random_case(seed, device, supports, dtypes=FLOAT_DTYPES):
    """A valid task that holds only steps for which `supports(operation, dtype)` is true."""
    rng = random.Random(seed)
    while True:
        writer = _Writer(rng, supports, dtypes, torch.device(device))
        program = writer.program()
        small = len(program.steps) <= MAX_STEPS and program.constant_count <= MAX_CONSTANTS
        if small and len(program.slots) <= MAX_SLOTS:
            break

    memory = _Memory(rng, aligned=rng.random() < 0.85, in_place=rng.random() < 0.1)
    jobs = tuple(memory.job(program, writer.constants) for _ in range(rng.choice((1, 1, 1, 2))))
    tensors = [buffer.to(device)[start:] for buffer, start in memory.buffers]
    return Case(Task(program, jobs, tensors[0].device, memory.aligned, True, memory.in_place), tensors)


def check(backend, case):
    """Runs the case. All its memory must then be as the evaluation in PyTorch leaves it. Raises `Declined`."""
    task, tensors = case
    program, first_result = task.program, len(task.program.inputs)
    launch = backend.build(task).bind(task.jobs)

    expected = [tensor.clone() for tensor in tensors]
    for job in task.jobs:
        views = [
            _view(expected, job, slot, operand) for slot, operand in zip(program.slots, job.operands, strict=False)
        ]
        inputs = [view.reshape(-1, view.shape[-1]).clone() for view in views[:first_result]]
        results = evaluate(program, inputs, job.constants, job.rows)
        for view, result in zip(views[first_result:], results, strict=False):
            view.copy_(result.reshape(view.shape))

    assert launch(*tensors), f"the launch refused its tensors\n{describe(task)}"
    for number, job in enumerate(task.jobs):
        for index, (slot, operand) in enumerate(zip(program.slots, job.operands, strict=False)):
            ours, theirs = (_view(each, job, slot, operand).reshape(-1, slot.width) for each in (tensors, expected))
            fault = differences(ours, theirs)
            assert not fault, f"job {number}, slot{index}: {fault}\n{describe(task)}"
    for number, (ours, theirs) in enumerate(zip(tensors, expected, strict=True)):
        fault = differences(ours, theirs)
        assert not fault, f"tensor {number} was written outside its rows: {fault}\n{describe(task)}"


def differences(actual, expected, *inputs):
    """Says where two tensors differ in their bits, with the elements of `inputs` there. Empty if nowhere."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[actual.element_size()]
    wrong = actual.view(integers) != expected.view(integers)
    wrong &= ~(actual.float().isnan() & expected.float().isnan())
    examples = [
        f"at {place}{''.join(f', of {each[place].item()!r}' for each in inputs)}: "
        f"{actual[place].float().item()!r}, not {expected[place].float().item()!r}"
        for place in map(tuple, wrong.nonzero()[:4].tolist())
    ]
    return f"{int(wrong.sum())} of {wrong.numel()} differ; {'; '.join(examples)}" if examples else ""


def describe(task):
    slots = (f"slot{index}: {slot}" for index, slot in enumerate(task.program.slots))
    options = f"aligned={task.aligned}, in_place={task.in_place}"
    return "\n".join([str(task.program), *slots, *map(str, task.jobs), options])


def _view(tensors, job, slot, operand):
    tensor = tensors[operand.tensor]
    levels = (1,) * len(job.levels) if slot.shared else job.levels
    strides = (*operand.row_strides, operand.column_stride)
    return tensor.as_strided((*levels, slot.width), strides, tensor.storage_offset() + operand.offset)


class _Writer:
    """Grows a program backwards from its stores, so that no step is dead. Values are the numbers of steps."""

    def __init__(self, rng, supports, dtypes, device):
        self.rng, self.supports, self.dtypes, self.device = rng, supports, dtypes, device
        self.width, self.main_dtype = rng.choice(WIDTHS), rng.choice(dtypes)
        self.statistics_left = rng.choice((0, 0, 1, 1, 2, 3))
        self.regular = rng.random() < 0.8  # pieces lie as in models, not just anywhere
        self.inputs, self.steps = [], []
        self.constants = []  # for each, the values that a job may give it

    def program(self):
        results = [self.result() for _ in range(self.rng.choice((1, 1, 2, 2, 3)))]
        stores = tuple(
            Store(value, Columns(len(self.inputs) + number, *piece))
            for number, (_, pieces) in enumerate(results)
            for value, piece in pieces
        )
        return Program(tuple(self.inputs), tuple(slot for slot, _ in results), tuple(self.steps), stores)

    def chance(self, probability):
        return self.rng.random() < probability

    def dtype(self):
        return self.main_dtype if self.chance(0.6) else self.rng.choice((*self.dtypes, torch.float32))

    def step(self, operation, inputs, dtype, width=None, **place):
        width = width or max(self.steps[each].width for each in inputs)
        step = Step(operation, tuple(inputs), dtype, width, **place)
        if step not in self.steps:
            self.steps.append(step)
        return self.steps.index(step)

    def cast(self, value, dtype):
        return value if self.steps[value].dtype == dtype else self.step("cast", [value], dtype)

    def constant(self, choices=NUMBERS):
        self.constants.append(choices)
        return self.step("constant", (), torch.float32, 1, constant=len(self.constants) - 1)

    def result(self):
        """A slot, and the (value, (first, count, stride)) that cover it."""
        dtype, code = self.dtype(), self.rng.choice(list(LARGEST_CODE))
        if self.chance(0.1):
            return Slot(dtype, 1), [(self.cast(self.value(1, 2), dtype), (0, 1, 1))]
        if self.chance(0.05) and self.supports("column_sum", torch.float32):
            total = self.step("column_sum", [self.value(self.width, 2)], torch.float32)
            return Slot(torch.float32, self.width, shared=True), [(total, (0, self.width, 1))]
        if self.chance(0.12) and self.supports("quantise", code):
            return Slot(code, self.width), [(self.quantised(code), (0, self.width, 1))]

        pieces = self.cut(self.width)
        depth = self.rng.choice((0, 2, 3, 4)) if len(pieces) == 1 else 2
        values = [self.cast(self.value(1 if self.chance(0.03) else count, depth), dtype) for _, count, _ in pieces]
        return Slot(dtype, self.width), list(zip(values, pieces, strict=True))

    def cut(self, width):
        half, quarter = width // 2, width // 4
        cuts = [[(0, width, 1)]] * 5
        if width % 2 == 0:
            cuts += [[(0, half, 1), (half, half, 1)], [(0, half, 2), (1, half, 2)]]
        if width % 4 == 0:
            cuts += [[(first, quarter, 1) for first in (0, quarter)] + [(half, half, 1)]]
            cuts += [[(first, quarter, 2) for first in (0, 1)] + [(half, half, 1)]]
        if width > 3 and not self.regular:
            edges = [0, *sorted(self.rng.sample(range(1, width), 2)), width]
            cuts += [[(first, end - first, 1) for first, end in itertools.pairwise(edges)]] * 3
            cuts += [[(first, len(range(first, width, 3)), 3) for first in range(3)]]
        return self.rng.choice(cuts)

    def load(self, width, integers=False):
        roomy = [
            index
            for index, slot in enumerate(self.inputs)
            if (slot.width >= width > 1 or slot.width == width) and slot.dtype.is_floating_point
        ]
        if roomy and not integers and self.chance(0.55):
            slot = self.rng.choice(roomy)
        else:
            room = self.rng.choice((width, width, max(width, self.width), 2 * width)) if width > 1 else 1
            shared = bool(self.inputs) and self.chance(0.3)
            slot = self.slot(torch.int32 if integers else self.dtype(), room, shared)

        room = self.inputs[slot].width
        places = [(first, 1) for first in range(0, room - width + 1, width)][:4]
        if room >= 2 * width > 2:
            places += [(0, 2), (1, 2)]
        if width > 1 and not self.regular:
            stride = self.rng.randint(1, min(3, (room - 1) // (width - 1)))
            places = [(self.rng.randrange(room - (width - 1) * stride), stride)]
        first, stride = self.rng.choice(places)
        return self.step("load", (), self.inputs[slot].dtype, width, columns=Columns(slot, first, width, stride))

    def slot(self, dtype, width, shared):
        self.inputs.append(Slot(dtype, width, shared))
        return len(self.inputs) - 1

    def value(self, width, depth):
        """A floating-point value of this width that is not a constant."""
        if width == 1 and self.statistics_left and self.chance(0.7) and (found := self.statistic(depth)) is not None:
            return found
        if depth <= 0:
            known = [
                index
                for index, step in enumerate(self.steps)
                if step.width == width
                and step.dtype in FLOAT_DTYPES
                and step.operation not in ("constant", "column_sum")
            ]
            if known and self.chance(0.4):
                return self.rng.choice(known)
            return self.cast(self.load(width, True), torch.float32) if self.chance(0.04) else self.load(width)
        makers = (self.binary, self.unary, self.function, self.choice, self.norm)
        found = self.rng.choices(makers, (9, 2, 4, 1, 2))[0](width, depth - 1, self.dtype())
        return self.value(width, depth - 1) if found is None else found

    def partner(self, width, depth):
        if self.chance(0.2):
            return self.constant()
        return self.value(1 if self.chance(0.6 if self.statistics_left else 0.15) else width, depth - 1)

    # Each of these returns None, having added nothing, where the back end lacks the operation.

    def unary(self, width, depth, dtype):
        operation = self.rng.choice(("cast", "neg", "abs"))
        return self.step(operation, [self.value(width, depth)], dtype) if self.supports(operation, dtype) else None

    def binary(self, width, depth, dtype):
        operation = self.rng.choice(("add", "add", "sub", "mul", "mul", "mul", "div"))
        if not self.supports(operation, dtype):
            return None
        return self.step(operation, self.rng.sample([self.value(width, depth), self.partner(width, depth)], 2), dtype)

    def choice(self, width, depth, dtype):
        comparison = self.rng.choice(("less", "less_equal", "equal"))
        if not (self.supports(comparison, torch.bool) and self.supports("where", dtype)):
            return None
        value = self.value(width, depth)
        truth = self.step(comparison, self.rng.sample([value, self.partner(width, 0)], 2), torch.bool)
        if self.chance(0.2):
            return self.step("mul", [value, truth], dtype)
        return self.step("where", [truth, *self.rng.sample([value, self.partner(width, depth)], 2)], dtype)

    def function(self, width, depth, dtype):
        names = [name for name in FUNCTIONS if self.supports(name, dtype)]
        if not names:
            return None
        name, value = self.rng.choice(names), self.cast(self.value(width, depth), dtype)
        if name in ("sqrt", "rsqrt", "pow"):  # or half of it would be NaN, and so would every statistic of it
            value = self.step("abs", [value], dtype)
        others = [
            self.constant(SCALARS[parameter]) if parameter in SCALARS else self.cast(self.value(width, 0), dtype)
            for parameter in FUNCTIONS[name].parameters[1:]
        ]
        return self.step(name, [value, *others], dtype)

    def statistic(self, depth):
        operation = self.rng.choice(("mean", "mean", "sum", "largest_magnitude"))
        if not self.supports(operation, torch.float32):
            return None
        self.statistics_left -= 1
        value = self.value(self.width if self.chance(0.85) else self.rng.choice((1, self.width // 2 or 1)), depth)
        if operation != "largest_magnitude":
            value = self.cast(value, torch.float32)
            value = self.step("mul", [value, value], torch.float32) if self.chance(0.5) else value
        return self.step(operation, [value], torch.float32, 1)

    def norm(self, width, depth, dtype):
        operation, statistics, parameters = self.rng.choice(
            [("layer_norm", ("layer_mean", "layer_rstd"), 2)] * 2 + [("rms_norm", ("rms_rstd",), 1)]
        )
        supported = self.supports(operation, dtype) and all(self.supports(each, torch.float32) for each in statistics)
        if not (supported and self.statistics_left and width == self.width > 1):
            return None
        self.statistics_left -= 1
        x, eps = self.cast(self.value(width, depth), dtype), self.constant(EPSILONS)
        found = [self.step(each, [x, eps], torch.float32, 1) for each in statistics]
        if operation == "layer_norm" and self.device.type == "cpu" and self.chance(0.2):
            weight_dtype = torch.float32  # only the CPU's kernel mixes dtypes
        else:
            weight_dtype = dtype
        weights = [
            self.step("load", (), weight_dtype, width, columns=Columns(self.slot(weight_dtype, width, True), 0, width))
            for _ in range(self.rng.choice((0, 1, parameters, parameters)))
        ]
        return self.step(operation, [x, *found, eps, *weights], dtype)

    def quantised(self, code):
        value = self.value(self.width, 2)
        if self.supports("largest_magnitude", torch.float32) and self.chance(0.5):
            largest = self.step("largest_magnitude", [value], torch.float32, 1)
            scale = self.step("div", [largest, self.constant((LARGEST_CODE[code],))], torch.float32)
        else:
            scale = self.constant((0.5, 0.03, 0.004))  # with ties, and with saturation
        return self.step("quantise", [self.step("div", [value, scale], torch.float32)], code)


class _Memory:
    """Lays out the slots of jobs in flat buffers."""

    def __init__(self, rng, aligned, in_place):
        self.rng, self.aligned, self.in_place = rng, aligned, in_place
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))
        self.gaps = rng.choice(("none", "vectors", "vectors", "any"))
        self.with_statistics = rng.random() < 0.7
        self.buffers = []  # (buffer, the element at which the launch's tensor starts)

    def job(self, program, constants):
        rng = self.rng
        levels = [rng.choice((1, 2, 3, 4, 5, 8, 17, 33)) for _ in range(rng.randint(1, MAX_LEVELS))]
        while math.prod(levels) > min(1200, MAX_ELEMENTS // max(slot.width for slot in program.slots)):
            levels[levels.index(max(levels))] //= 2

        operands = []
        for slot in program.inputs:
            twins = [each for each, other in zip(operands, program.inputs, strict=False) if other == slot]
            alias = twins and not self.in_place and rng.random() < 0.1
            operands.append(rng.choice(twins) if alias else self.operand(slot, levels, is_input=True))
        for slot in program.results:
            free = [
                each
                for each, other in zip(operands, program.inputs, strict=False)
                if other == slot and all(each.row_strides) and each.column_stride and operands.count(each) == 1
            ]
            operands.append(free[0] if self.in_place and free else self.operand(slot, levels, is_input=False))
        if self.with_statistics:
            operands += [self.operand(Slot(torch.float32, 1), levels, is_input=False) for _ in program.statistics]
        return Job(tuple(levels), tuple(operands), tuple(as_float32(rng.choice(each)) for each in constants))

    def gap(self):
        return {"none": 0, "vectors": VECTOR_BYTES * self.rng.randrange(3), "any": self.rng.randrange(6)}[self.gaps]

    def operand(self, slot, levels, is_input):
        rng = self.rng
        column_stride = rng.choice((1,) * 14 + (2, 0 if is_input else 3)) if self.gaps == "any" else 1
        order = list(reversed(range(len(levels))))
        if self.gaps != "none" and rng.random() < 0.4:
            rng.shuffle(order)
        row_strides, extent = [0] * len(levels), max(slot.width * column_stride, 1)
        for level in order:
            if not (slot.shared or (is_input and rng.random() < 0.12)):
                row_strides[level] = extent + self.gap()
                extent = row_strides[level] * levels[level]

        guard = GUARD_BYTES // slot.dtype.itemsize
        start = rng.randrange(4) if slot.width == 1 or not self.aligned else 0
        offset = guard + self.gap()
        count = start + offset + extent + guard
        if is_input:
            buffer = self.values(slot, count)
        else:
            buffer = torch.full((count * slot.dtype.itemsize,), 0x5A, dtype=torch.uint8).view(slot.dtype)
        self.buffers.append((buffer, start))
        return Operand(len(self.buffers) - 1, offset, tuple(row_strides), column_stride)

    def values(self, slot, count):
        values = torch.randn(count, generator=self.generator)
        values = values * values.abs() + 0.25  # over several binades, so that sums round
        if not slot.dtype.is_floating_point:
            return (values * self.rng.choice((100, 1e7))).to(slot.dtype)  # float32 cannot hold all of the large ones

        limits = torch.finfo(slot.dtype)
        self.scatter(values, (0.0, -0.0, 1.0, limits.tiny, limits.tiny / 4, -limits.tiny * limits.eps), count // 16)
        if not slot.shared:  # few, since each spoils the statistics of its row
            wild = (math.inf, -math.inf, math.nan, limits.max, limits.min)
            self.scatter(values, wild, min(count // (8 * slot.width), count // 64))
        return values.to(slot.dtype)

    def scatter(self, values, specials, count):
        places = torch.randperm(len(values), generator=self.generator)[:count]
        values[places] = torch.tensor(specials)[torch.randint(len(specials), (count,), generator=self.generator)]
