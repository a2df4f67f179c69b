"""Triton compiles the printed kernels for an H100, which needs no GPU."""

import re
from types import SimpleNamespace

import cuda_programs
import pytest
import torch
from random_programs import random_case
from test_functions import program_of

from hf_fastnorm.backends import triton as backend
from hf_fastnorm.backends.cuda.formulas import Formulas
from hf_fastnorm.backends.interface import Job, Operand, Task
from hf_fastnorm.backends.triton.source import EXPRESSIONS
from hf_fastnorm.errors import Declined
from hf_fastnorm.program.operations import FUNCTIONS
from hf_fastnorm.program.program import Columns, Program, Slot, Step, Store

triton = pytest.importorskip("triton")


@pytest.fixture
def ptx_of(monkeypatch):
    """Launches a task with a fake for the driver, and gives the PTX of its first job."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: "no device",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    compiled, run = [], triton.JITFunction.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(backend, "formulas_for", lambda program, device: Formulas())
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *given, **named: compiled.append(run(*given, **{**named, "warmup": True}))
    )

    def ptx_of(task, tensors=None):
        compiled.clear()
        tensors = tensors or [torch.empty(1, dtype=slot.dtype) for slot in task.program.slots]
        assert backend.build(task._replace(device=torch.device("cuda"))).bind(task.jobs)(*tensors)
        return compiled[0].asm["ptx"]

    return ptx_of


def plain_task(program, **options):
    operands = tuple(Operand(index, 0, (slot.width,), 1) for index, slot in enumerate(program.slots))
    return Task(program, (Job((100,), operands, (0.5,) * program.constant_count),), torch.device("cuda"), **options)


def multiply_then_add(dtype, width):
    steps = (
        Step("load", (), dtype, width, Columns(0, 0, width)),
        Step("mul", (0, 0), dtype, width),
        Step("add", (1, 0), dtype, width),
    )
    return Program((Slot(dtype, width),), (Slot(dtype, width),), steps, (Store(2, Columns(1, 0, width)),))


def test_operations_round_apart_and_move_whole_vectors(ptx_of, dtype):
    ptx = ptx_of(plain_task(multiply_then_add(dtype, 4096)))
    assert "mul.rn." in ptx and "add.rn." in ptx and "fma." not in ptx
    assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) == {"ld.global.v4.b32", "st.global.v4.b32"}


def test_neighbouring_columns_move_as_whole_vectors(ptx_of):
    slot = Slot(torch.bfloat16, 128)
    loads = tuple(Step("load", (), slot.dtype, 64, Columns(0, first, 64, 2)) for first in (0, 1))
    swapped = tuple(Store(1 - first, Columns(1, first, 64, 2)) for first in (0, 1))
    ptx = ptx_of(plain_task(Program((slot,), (slot,), loads, swapped)))
    assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) == {"ld.global.v4.b32", "st.global.v4.b32"}


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name in EXPRESSIONS])
def test_functions_keep_subnormals(ptx_of, name):
    flushing = set(re.findall(r"\S+\.ftz\S*", ptx_of(plain_task(program_of(name, torch.float32)))))
    assert flushing <= {"ex2.approx.ftz.f32", "rcp.approx.ftz.f32"}  # nvcc has these two as well


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_compile(ptx_of, seed):
    assert "st.global" in ptx_of(*random_case(seed, "cpu", backend.supports))


def test_the_formulas_of_a_newer_torch_give_other_code(ptx_of, monkeypatch):
    programs = [program_of(name, torch.float32) for name in ("hardtanh", "gelu_backward")]
    tasks = [plain_task(each) for each in (*programs, cuda_programs.program_of(cuda_programs.layer_norm, 64))]

    def instructions():
        return [re.findall(r"^\s+[a-z][\w.]+\.f32\s.*", ptx_of(task), re.MULTILINE) for task in tasks]

    older = instructions()
    monkeypatch.setattr(backend, "formulas_for", lambda program, device: Formulas(True, True, True))
    assert all(old != new for old, new in zip(older, instructions(), strict=True))


@pytest.mark.usefixtures("ptx_of")
def test_what_has_no_kernel_is_declined():
    with pytest.raises(Declined, match="no pow for float32"):
        backend.build(plain_task(program_of("pow", torch.float32)))
    with pytest.raises(Declined, match="rows are wider than"):
        backend.build(plain_task(multiply_then_add(torch.float32, 1 << 15), in_place=True))


def test_the_maths_library_is_trusted_only_on_nvidia_gpus(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert backend.supports("mul", torch.bfloat16) and not backend.supports("silu_backward", torch.bfloat16)
