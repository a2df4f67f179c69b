"""What is particular to the CPU's interpreter: its loops, tables, threads and instruction sets."""

import ast
import ctypes
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from random_programs import Case, check

from hf_fastnorm.backends import cpu
from hf_fastnorm.backends.cpu import assembler, tables
from hf_fastnorm.backends.cpu.selector import loops
from hf_fastnorm.backends.interface import Job, Operand, Task
from hf_fastnorm.errors import Declined
from hf_fastnorm.program.operations import FUNCTIONS, LARGEST_CODE, STATISTICS, Function
from hf_fastnorm.program.program import Columns, Program, Slot, Step, Store

F32, BF16 = torch.float32, torch.bfloat16
CPU = torch.device("cpu")


class Writer:
    """Writes a program with one result."""

    def __init__(self, *inputs):
        self.inputs, self.steps = list(inputs), []

    def add(self, step):
        self.steps.append(step)
        return len(self.steps) - 1

    def load(self, slot, first=0, count=None, stride=1):
        dtype, width, _ = self.inputs[slot]
        return self.add(Step("load", (), dtype, count or width, Columns(slot, first, count or width, stride)))

    def new_input(self, dtype, width, shared=False):
        self.inputs.append(Slot(dtype, width, shared))
        return self.load(len(self.inputs) - 1)

    def constant(self):
        return self.add(Step("constant", (), F32, 1, constant=sum(each.constant is not None for each in self.steps)))

    def step(self, operation, dtype, *inputs):
        width = 1 if operation in STATISTICS else max(self.steps[each].width for each in inputs)
        return self.add(Step(operation, inputs, dtype, width))

    def program(self, *pieces):
        """Each piece is (step, first, stride). By default the last step is the result."""
        pieces = pieces or [(len(self.steps) - 1, 0, 1)]
        stores = tuple(
            Store(step, Columns(len(self.inputs), first, self.steps[step].width, stride))
            for step, first, stride in pieces
        )
        result = Slot(self.steps[stores[0].step].dtype, sum(store.columns.count for store in stores))
        return Program(tuple(self.inputs), (result,), tuple(self.steps), stores)


def case_of(program, *row_counts, in_place=False):
    """Contiguous tensors, and a job for each row count. In place, the result is the first input."""
    jobs, tensors = [], []
    for rows in row_counts:
        operands = []
        for slot in program.slots:
            operands.append(Operand(len(tensors), 0, (0 if slot.shared else slot.width,), 1))
            values = torch.randn((1 if slot.shared else rows) * slot.width)
            tensors.append((values * (1 if slot.dtype.is_floating_point else 100)).to(slot.dtype))
        if in_place:
            operands[len(program.inputs)] = operands[0]
        jobs.append(Job((rows,), tuple(operands), (0.25,) * program.constant_count))
    return Case(Task(program, tuple(jobs), CPU, in_place=in_place), tensors)


def unary(operation, dtype, width):
    writer = Writer()
    writer.step(operation, dtype, writer.new_input(dtype, width))
    return writer.program()


def rotation(dtype, width, neighbours):
    writer, half = Writer(Slot(dtype, width)), width // 2
    second, stride = (1, 2) if neighbours else (half, 1)
    a, b = writer.load(0, 0, half, stride), writer.load(0, second, half, stride)
    return writer.program(
        (writer.step("sub", dtype, a, b), 0, stride), (writer.step("add", dtype, a, b), second, stride)
    )


@pytest.fixture
def assembled(monkeypatch):
    """The loops of all programs that are built during the test."""
    used, pack = [], assembler._pack
    monkeypatch.setattr(assembler, "_pack", lambda each, *rest: used.append(each.loop) or pack(each, *rest))
    cpu._kernel.cache_clear()
    return used


def program_for(loop, width):
    """The steps that a loop's text spells out."""
    writer = Writer()

    def write(node, in_function=False):
        if isinstance(node, ast.Name) and node.id == "single":
            return writer.constant() if in_function else writer.new_input(F32, 1)
        if isinstance(node, ast.Name):
            return writer.new_input(getattr(torch, node.id), width)
        operation, dtype = node.func.value.id, getattr(torch, node.func.attr)
        inputs = [write(each, operation in FUNCTIONS) for each in node.args]
        if operation == "square":
            operation, inputs = "mul", inputs * 2
        if dtype in LARGEST_CODE:
            return writer.step("quantise", dtype, writer.step(operation, F32, *inputs))
        return writer.step(operation, dtype, *inputs)

    write(ast.parse(loop.replace(":", "."), mode="eval").body)
    return writer.program()


def test_each_loop_computes_what_its_text_says(assembled):
    """Random programs seldom have the shapes of the longer ones."""
    # These are not spelled as steps are. Random programs reach them, and so do the other tests here.
    others = r"copy|interleave|look_up|moments|multiply_add|cast:float32\(single|clamp_m..:float32\(float32,float32"
    spelled = [loop for loop in loops() if not re.match(others, loop)]
    assert len(spelled) > 80
    for loop in spelled:
        for width in (3, 64, 109):
            assembled.clear()
            check(cpu, case_of(program_for(loop, width), 70))
            assert loop in assembled


@pytest.mark.parametrize("width", [5, 96, 1100])
@pytest.mark.parametrize("wide_weights", [False, True])
def test_layer_norm_takes_two_passes(assembled, dtype, width, wide_weights):
    writer = Writer()
    x, eps = writer.new_input(dtype, width), writer.constant()
    statistics = [writer.step(each, F32, x, eps) for each in ("layer_mean", "layer_rstd")]
    weights = [writer.new_input(F32 if wide_weights else dtype, width, shared=True) for _ in range(2)]
    writer.step("layer_norm", dtype, x, *statistics, eps, *weights)
    check(cpu, case_of(writer.program(), 67))
    assert not any(loop.startswith("cast") for loop in assembled)


@pytest.mark.parametrize("neighbours", [False, True])
@pytest.mark.parametrize("rows", [1, 150])
def test_in_place_reads_before_it_overwrites(dtype, neighbours, rows):
    check(cpu, case_of(rotation(dtype, 100, neighbours), rows, in_place=True))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("neighbours", [False, True])
def test_nothing_is_touched_past_the_end_of_a_tensor(dtype, neighbours):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    page = torch.frombuffer(memory, dtype=dtype, count=mmap.PAGESIZE // dtype.itemsize)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    for width in range(2, 80, 2):
        for program in (rotation(dtype, width, neighbours), unary("neg", dtype, width - 1)):
            task, tensors = case_of(program, 3)
            for slot in range(2):
                moved = list(tensors)
                moved[slot] = page[-len(tensors[slot]) :].copy_(tensors[slot])
                check(cpu, Case(task, moved))


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_the_rows_of_both_jobs(threads):
    writer = Writer()
    x = writer.new_input(F32, 1000)
    weight = writer.step("add", F32, writer.new_input(BF16, 1000, shared=True), writer.constant())
    writer.step("mul", F32, writer.step("sub", F32, x, writer.step("mean", F32, x)), weight)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(cpu, case_of(writer.program(), 131, 3))
    finally:
        torch.set_num_threads(before)


def test_one_very_wide_row_is_declined_only_if_the_order_of_its_sum_matters():
    program = unary("mean", F32, cpu.EAGER_GRAIN)
    task = case_of(program, 1).task
    with pytest.raises(Declined, match="thread count"):
        cpu.build(task)
    assert cpu.build(task._replace(exact=False)) is cpu.build(case_of(program, 2).task)
    check(cpu, case_of(program, 2))
    check(cpu, case_of(unary("neg", F32, cpu.EAGER_GRAIN), 1))


def test_what_cannot_run_is_declined():
    with pytest.raises(Declined, match="exp in float32"):
        cpu.build(case_of(unary("exp", F32, 8), 2).task)
    writer = Writer()
    value = writer.new_input(F32, 8)
    for _ in range(sys.getrecursionlimit()):
        value = writer.step("neg", F32, value)
    with pytest.raises(Declined, match="too long"):
        cpu.build(case_of(writer.program(), 2).task)


@pytest.mark.parametrize("built_flushing", [False, True])
def test_a_table_follows_the_flushing_of_denormals(assembled, built_flushing):
    case = case_of(unary("silu", BF16, 64), 1)
    case.tensors[0].copy_(torch.arange(1, 65, dtype=torch.int16).view(BF16))
    tables.table.cache_clear()
    try:
        for flush in (built_flushing, not built_flushing):
            torch.set_flush_denormal(flush)
            check(cpu, case)
            assert bool(case.tensors[1].view(torch.int16).any()) != flush  # building left the setting alone
    finally:
        torch.set_flush_denormal(False)
    assert assembled == ["look_up"]


def test_no_table_where_torch_disagrees_with_itself(monkeypatch):
    class ByLayout(Function):
        def __call__(self, values):
            return values + (0 if values.is_contiguous() else 1)

    monkeypatch.setitem(FUNCTIONS, "erf", ByLayout(torch.ops.aten.erf.default))
    assert tables.table.__wrapped__("erf", BF16) is None


@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_lesser_instruction_sets(capability):
    """Torch reads the variable once, hence a new process."""
    if torch.backends.cpu.get_cpu_capability() not in {"avx2": ["AVX512"], "default": ["AVX2", "AVX512"]}[capability]:
        pytest.skip("this processor has nothing better")
    random = f"{Path(__file__).with_name('test_programs.py')}::test_random_programs_equal_their_evaluation[cpu-0]"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, random, "-k", "not lesser"],
        env={**os.environ, "ATEN_CPU_CAPABILITY": capability, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
