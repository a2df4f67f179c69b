"""The CUDA back end as far as it goes without a GPU: blueprints, source, and compiling for every architecture."""

import itertools
import math

import cuda_programs
import pytest
import torch
from cuda_programs import KINDS, Writer, program_of, task_of
from random_programs import SCALARS, random_case

from hf_fastnorm.backends import cuda
from hf_fastnorm.backends.cuda import column_sums, nvrtc
from hf_fastnorm.backends.cuda.arguments import Packer, _level
from hf_fastnorm.backends.cuda.blueprint import blueprint_of
from hf_fastnorm.backends.cuda.printer import source
from hf_fastnorm.backends.cuda.stages import stages_of
from hf_fastnorm.errors import BackendFailure, Declined
from hf_fastnorm.program.operations import ARITHMETIC, FUNCTIONS, NORMS, STATISTICS
from hf_fastnorm.program.program import FLOAT_DTYPES

ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100"]
# Between them these take every way to sum a row: in a warp, across warps, staged, ragged, and read twice.
SIZES = [(1, 4096), (1000, 64), (1000, 4096), (3, 770), (1000, 1152), (9, 65536), (1000, 100)]


@pytest.fixture
def compiles():
    pytest.importorskip("cuda.bindings")
    assert nvrtc.missing() is None
    return lambda text, architecture="sm_90": nvrtc.compile_source(text, architecture).startswith(b"\x7fELF")


def every_function(w):
    x = w.load(w.input())
    for name, function in FUNCTIONS.items():
        x = w.step(name, *(w.constant() if each in SCALARS else x for each in function.parameters))
    w.result(x)


def test_every_operation_is_covered():
    assert all(cuda.supports(name, dtype) for name in ARITHMETIC | FUNCTIONS | NORMS for dtype in FLOAT_DTYPES)
    assert all(cuda.supports(name, torch.float32) for name in STATISTICS)
    assert not cuda.supports("add", torch.float64) and not cuda.supports("cumsum", torch.float32)


def test_int8_is_declined_on_a_gpu_without_its_instructions(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.raises(Declined, match="lacks the instructions for int8") as caught:
        cuda.build(task_of(program_of(cuda_programs.quantising, 72), 8))
    assert not isinstance(caught.value, BackendFailure)  # which would warn, or raise


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kind_compiles(compiles, architecture):
    kinds = [*KINDS, cuda_programs.quantising_to_float8]
    cases = [
        *zip(kinds, itertools.cycle(SIZES)),
        *itertools.product(KINDS[:2], SIZES),
        (cuda_programs.summing_gradient, (4096, 1024)),
        (every_function, (1, 2)),
    ]
    assert compiles(column_sums.source(2), architecture)
    for (kind, (rows, width)), dtype in zip(cases, itertools.cycle(FLOAT_DTYPES)):
        assert compiles(source(blueprint_of(task_of(program_of(kind, width, dtype), rows))), architecture)


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_compile_and_take_the_packed_arguments(compiles, seed):
    task = random_case(seed, "cpu", cuda.supports).task
    try:
        blueprint = blueprint_of(task) or blueprint_of(task._replace(jobs=task.jobs[:1]))
    except Declined:
        pytest.skip("there is no kernel for this program")
    size = len(Packer(blueprint.program, blueprint.layout).pack(task.jobs[0], 1, 1.0))
    assert compiles(f"{source(blueprint)}static_assert(sizeof(Job) == {size});")


def test_an_unknown_architecture_names_the_cause(compiles):
    with pytest.raises(BackendFailure, match="NVRTC cannot compile for sm_999"):
        compiles(column_sums.source(2), "sm_999")


def test_every_launch_shape_meets_the_kernels_assumptions():
    widths = [*range(1, 300), *range(300, 70000, 388), *(2**power for power in range(9, 17))]
    for kind, dtype, width in itertools.product(KINDS[:4], FLOAT_DTYPES[1:], widths):
        program = program_of(kind, width, dtype)
        for rows in (1, 2, 4, 8, 16, 1000):
            blueprint = blueprint_of(task_of(program, rows))
            shape, order, case = blueprint.shape, blueprint.order, (kind.__name__, dtype, width, rows, blueprint.shape)
            step, block = shape.threads * shape.vector, shape.threads * shape.rows_per_block
            lanes = order.lanes * order.groups
            assert width % shape.vector == 0 and block % 32 == 0 and block <= 1024 and shape.least_blocks >= 1, case
            if shape.vector < order.lane_vector:
                assert shape.threads == lanes and not shape.resident, case
            elif step > order.round_width:
                assert shape.threads >= max(lanes, 32) and shape.rows_per_block * width * 4 <= 40000, case
                assert kind is not cuda_programs.layer_norm and order.lane_vector == 4, case
            else:
                assert order.round_width % step == 0 and (shape.resident or step == order.round_width), case
                in_registers = shape.threads <= 32 and step // order.lane_vector <= order.lanes
                assert in_registers or (shape.threads % 32 == 0 and lanes % 32 == 0), case


@pytest.mark.parametrize("kind", KINDS)
def test_sequence_lengths_cause_few_compilations(kind):
    program = program_of(kind, 1048)
    assert len({blueprint_of(task_of(program, rows)) for rows in range(1, 4000, 7)}) <= 6


def test_the_narrowest_value_waits_in_registers():
    w = Writer(4096, torch.bfloat16)
    total = w.step("add", w.load(w.input()), w.load(w.input()))
    wide = w.step("cast", total, dtype=torch.float32)
    w.result(w.step("mul", wide, w.rstd(wide)))
    w.result(total)
    first, last = stages_of(w.program(), resident=True, holds_shared=False)
    assert first.held == (0, 1, total) and [store.step for store in first.stores] == [total]
    assert last.held == ()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_only_numbers_that_16_bits_hold_are_applied_in_pairs(dtype):
    task = task_of(program_of(lambda w: w.result(w.step("mul", w.load(w.input()), w.constant())), 64, dtype), 8)
    near_ends = [
        sign * size * 2.0**power
        for sign in (1, -1)
        for size in (1, 3, 255, 257, 2047, 2049)
        for power in (-134, -133, -25, -24, 0, 5, 6, 116)
    ]
    for number in (0.0, 0.1, math.nan, *near_ends):
        blueprint = blueprint_of(task._replace(jobs=(task.jobs[0]._replace(constants=(number,)),)))
        is_exact = torch.tensor(number, dtype=torch.float64).to(dtype).item() == number
        assert ("repeat<" in source(blueprint)) == is_exact, number


def test_division_by_multiplication():
    for size in (1, 2, 3, 7, 641, 4096, 65537, 2**31 - 1):
        _, multiplier, shift = _level(size)
        for number in (0, size - 1, size, 2**31 - 1, (2**31 - 1) // size * size - 1):
            assert multiplier < 2**32 and ((number * multiplier >> 32) + number) >> shift == number // size


def test_a_race_in_place_is_declined():
    w = Writer(4096, torch.float32)
    slot = w.input()
    w.result(w.step("mul", w.load(slot), w.load(slot, 5, 1)))
    assert blueprint_of(task_of(w.program(), 8))
    with pytest.raises(Declined, match="overwrite columns that it still needs"):
        blueprint_of(task_of(w.program(), 8, in_place=True))
