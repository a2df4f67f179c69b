"""The CUDA back end on the paths that random programs seldom take."""

import functools

import cuda_programs
import pytest
import torch
from cuda_programs import KINDS, case_of, program_of, task_of
from random_programs import Case, as_float32, check, differences

from hf_fastnorm import native
from hf_fastnorm.backends import cuda, selfcheck
from hf_fastnorm.backends.cuda import order
from hf_fastnorm.errors import Declined, Mismatch
from hf_fastnorm.program.evaluate import evaluate

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [64, 130, 1152, 4096, 16384])
def test_every_class_of_row_count(kind, width):
    for rows, dtype in [(1, torch.float32), (5, torch.float16), (33, torch.bfloat16), (301, torch.bfloat16)]:
        task = task_of(program_of(kind, width, dtype), rows)
        check(cuda, case_of(task))
        selfcheck.require_equal(cuda.build(task), task)


@pytest.mark.parametrize("kind", [cuda_programs.add_rms_norm, cuda_programs.layer_norm, *KINDS[-3:]])
@pytest.mark.parametrize("width", [128, 770, 65536])
def test_in_place(kind, width):
    check(cuda, case_of(task_of(program_of(kind, width), 301, in_place=True)))


@pytest.mark.parametrize(("rows", "launches"), [((640, 161), 1), ((16, 4), 2)])
def test_two_jobs_share_a_launch_if_their_orders_agree(rows, launches):
    task = task_of(program_of(cuda_programs.normalised_rotary, 256), *rows)
    assert isinstance(cuda.build(task), cuda.InTurn) == (launches == 2)
    check(cuda, case_of(task))
    selfcheck.require_equal(cuda.build(task), task)


@pytest.mark.parametrize(
    ("rows", "width"), [(1023, 128), (5000, 1152), (2048, 8192), (120_100, 128), (33_001, 512), (17_001, 1024)]
)
def test_column_sums(rows, width, dtype):
    task = task_of(program_of(cuda_programs.summing_gradient, width, dtype), rows)
    check(cuda, case_of(task))
    selfcheck.require_equal(cuda.build(task), task)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("operation", ["add", "sub", "mul"])
def test_any_16_bit_value_with_a_number(operation, dtype):
    """Numbers that the dtype holds exactly take other instructions than those that it does not."""

    def both_ways(w):
        x, number = w.load(w.input()), w.constant()
        w.result(w.step(operation, x, number), w.step(operation, number, x))

    task, (x, result) = case_of(task_of(program_of(both_ways, 256, dtype), 256))
    x.view(torch.int16).copy_(torch.arange(-(2**15), 2**15))
    for number in (0.5, -0.0, 3.0, 255.0, 257.0, 2049.0, 2.0**-24, 2.0**-25, 2.0**-133, 65504.0, 65536.0, 0.1):
        job = task.jobs[0]._replace(constants=(as_float32(number),))
        check(cuda, Case(task._replace(jobs=(job,)), [x, result]))


def test_many_tables_that_are_broadcast():
    def sum_of_six(w):
        w.result(functools.reduce(functools.partial(w.step, "add"), [w.load(w.input()) for _ in range(6)]))

    task, tensors = case_of(task_of(program_of(sum_of_six, 48), 3 * 5 * 7))
    (job,), whole, table = task.jobs, (5 * 7 * 48, 7 * 48, 48), (7 * 48, 0, 48)
    operands = [each._replace(row_strides=table if 0 < each.tensor < 6 else whole) for each in job.operands]
    check(cuda, Case(task._replace(jobs=(job._replace(levels=(3, 5, 7), operands=tuple(operands)),)), tensors))


def test_few_rows_leave_column_sums_to_torch():
    with pytest.raises(Declined, match="torch sums the columns"):
        cuda.build(task_of(program_of(cuda_programs.summing_gradient, 1024), 100))


def test_the_self_check_sees_another_order(monkeypatch):
    monkeypatch.setattr(order, "mean_order", lambda rows, width: order.Order(64, 1, 4))
    task = task_of(program_of(cuda_programs.add_rms_norm, 1032), 64)
    with pytest.raises(Mismatch, match="failed the self-check"):
        selfcheck.require_equal(cuda.build(task), task)


@pytest.mark.parametrize("with_extension", [True, False])
def test_a_misaligned_tensor_is_refused(monkeypatch, with_extension):
    if not with_extension:
        monkeypatch.setattr(native, "extension", None)
    case = task, (gate, up, result) = case_of(task_of(program_of(cuda_programs.gated, 256), 9))
    assert not cuda.build(task).bind(task.jobs)(gate, up.repeat(2)[1:], result)
    assert not result.any()
    check(cuda, case)


@pytest.mark.huge
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["many", "strided", "long stride"])
def test_offsets_past_32_bits(kind, form):
    width = 128
    rows, pitch = {"many": (2**24 + 64, width), "strided": (32, 2**26 + 2**23), "long stride": (2, 2**31 + 8)}[form]
    ends = min(rows, 32)
    task, tensors = case_of(task_of(program_of(kind, width), rows, pitch=pitch))
    assert cuda.build(task).bind(task.jobs)(*tensors)
    program, (job,) = task.program, task.jobs
    views = [
        tensor.as_strided((1 if slot.shared else rows, slot.width), (*operand.row_strides, 1))[-ends:]
        for tensor, slot, operand in zip(tensors, program.slots, job.operands, strict=True)
    ]
    inputs, results = views[: len(program.inputs)], views[len(program.inputs) :]
    for actual, expected in zip(results, evaluate(program, inputs, job.constants, ends), strict=True):
        assert not differences(actual, expected)
