"""The Triton kernels in Triton's interpreter. That shows their logic, and is no evidence of equality on a GPU.

The interpreter is chosen when Triton is imported, so each test runs a function of this file in a process of its own.
"""

import itertools

import numpy as np
import pytest
import torch
from random_programs import check, random_case
from support import all_calls, run_python, small_model, tokens, with_patched_copy

from hf_fastnorm.backends import triton as backend
from hf_fastnorm.backends.cuda.order import mean_factor, order_of
from hf_fastnorm.backends.interface import Job, Operand, Task
from hf_fastnorm.program.evaluate import evaluate
from hf_fastnorm.program.operations import ARITHMETIC, STATISTICS
from hf_fastnorm.program.program import Columns, Program, Slot, Step, Store

pytest.importorskip("triton")

DTYPES = (torch.float32, torch.float16)  # the interpreter mishandles bfloat16


def interpret(function):
    run_python(f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()", TRITON_INTERPRET="1")


def in_halves(values):
    while len(values) > 1:
        values = [low + high for low, high in zip(values, values[len(values) // 2 :], strict=False)]
    return values[0]


def one_by_one(terms, row, order):
    lanes, groups, size = order
    sums = np.zeros((groups * lanes, size), np.float32)
    head = -row * len(terms) % size
    tail = head + (len(terms) - head) // size * size
    for column, term in enumerate(terms):
        if column < head:
            sums[size - head + column, 0] += term
        elif column < tail:
            sums[(column - head) // size % len(sums), (column - head) % size] += term
        else:
            sums[column - tail, 0] += term
    totals = [sum(lane[1:], lane[0]) for lane in sums]
    return in_halves([in_halves(totals[group * lanes : (group + 1) * lanes]) for group in range(groups)])


def sum_as_on_a_gpu(x):
    order = order_of("sum", x.shape[1], len(x), True)
    return torch.tensor([[one_by_one(terms, row, order)] for row, terms in enumerate(x.numpy())])


def random_programs_with_a_gpus_sums():
    STATISTICS.update(sum=sum_as_on_a_gpu, mean=lambda x: sum_as_on_a_gpu(x) * mean_factor(*x.shape, True))
    same_on_a_cpu = (*ARITHMETIC, "quantise", "reciprocal", "sum", "mean", "largest_magnitude")

    def supports(operation, dtype):
        return operation in same_on_a_cpu and backend.supports(operation, dtype)

    cases = (random_case(seed, "cpu", supports, DTYPES) for seed in itertools.count())
    small = (case for case in cases if sum(job.rows for job in case.task.jobs) <= 20)  # the interpreter is slow
    for case in itertools.islice(small, 50):
        check(backend, case)


def test_random_programs_equal_their_evaluation():
    interpret(random_programs_with_a_gpus_sums)


def norm_program(operation, statistics, parameters, dtype, width):
    steps = [Step("load", (), dtype, width, Columns(slot, 0, width)) for slot in range(1 + parameters)]
    eps = len(steps)
    steps += [
        Step("constant", (), torch.float32, 1, constant=0),
        *(Step(s, (0, eps), torch.float32, 1) for s in statistics),
    ]
    steps += [Step(operation, (0, *range(eps + 1, len(steps)), eps, *range(1, eps)), dtype, width)]
    inputs = (Slot(dtype, width), *[Slot(dtype, width, shared=True)] * parameters)
    return Program(inputs, inputs[:1], tuple(steps), (Store(len(steps) - 1, Columns(eps, 0, width)),))


def run(program, inputs, constants, exact=True):
    """The kernel's results and statistics, and the evaluation's."""
    rows = len(inputs[0])
    expected = evaluate(program, inputs, constants, rows)
    actual = [torch.zeros_like(each) for each in expected]
    operands = [Operand(index, 0, (0 if slot.shared else slot.width,), 1) for index, slot in enumerate(program.slots)]
    jobs = (Job((rows,), tuple(operands), constants),)
    assert backend.build(Task(program, jobs, inputs[0].device, exact=exact)).bind(jobs)(*inputs, *actual)
    return actual, expected


def torchs_norms():
    forms = [("layer_norm", ("layer_mean", "layer_rstd"), count) for count in (0, 1, 2)]
    forms += [("rms_norm", ("rms_rstd",), count) for count in (0, 1)]
    for form in forms:
        for dtype, width in zip(DTYPES * 2, (768, 24, 515, 1030), strict=True):
            program = norm_program(*form, dtype, width)
            inputs = [torch.randn(1 if slot.shared else 5, width, dtype=dtype) + 0.5 for slot in program.inputs]
            torch.testing.assert_close(*run(program, inputs, (0.25,)))


def test_torchs_norms_are_close_to_the_cpus():
    interpret(torchs_norms)


def batch_invariant_means():
    for width in (96, 769, 4096):
        steps = (Step("load", (), torch.float32, width, Columns(0, 0, width)), Step("mean", (0,), torch.float32, 1))
        program = Program(
            (Slot(torch.float32, width),), (Slot(torch.float32, 1),), steps, (Store(1, Columns(1, 0, 1)),)
        )
        x = torch.randn(20, width)
        together, expected = (each[0] for each in run(program, [x], (), exact=False))
        alone = [run(program, [row.clone()], (), exact=False)[0][0] for row in x.split(1)]
        assert torch.equal(together, torch.cat(alone))
        torch.testing.assert_close(together, expected)


def test_a_batch_invariant_mean_ignores_the_other_rows():
    interpret(batch_invariant_means)


def models():
    """A CPU's order of sums is not a GPU's, so they run as batch-invariant."""
    for model_type, dtype, tolerance in (("llama", torch.float16, 2e-2), ("bert", torch.float32, 1e-5)):
        stock, patched = with_patched_copy(small_model(model_type, dtype), backend="triton", numerics="batch_invariant")
        with torch.no_grad():
            torch.testing.assert_close(patched(tokens())[0], stock(tokens())[0], atol=tolerance, rtol=tolerance)
        assert all_calls(patched) == (
            {"triton": 3, "triton with add": 2} if model_type == "llama" else {"triton with add": 5}
        )
        assert set(all_calls(patched, "rotary")) == ({"triton"} if model_type == "llama" else set())


def test_models_run_on_the_interpreted_kernels():
    interpret(models)
