"""The self-checks notice faults that are written into the real CUDA kernels. Both of torch's merges are served."""

import functools

import cuda_programs
import numpy as np
import pytest
import summing_orders as orders
import torch
from cuda_programs import case_of, program_of, task_of
from test_selfcheck_mutations import LAYER_NORMS, MEANS, RMS_NORMS, passes

from hf_fastnorm.backends import cuda, selfcheck, stepcheck, triton
from hf_fastnorm.backends.cuda import column_sums, log_softmax, nvrtc
from hf_fastnorm.backends.cuda.formulas import Formulas

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
QUADS, RAGGED = (128, 512, 768, 4096), (130, 1543)
FUSED_NORM = [cuda_programs.layer_norm]
MERGED_SQUARES = "fmaf(delta * delta * high.count, low_share, squares)"

# The file, its text, the fault, the programs, and widths at which the fault has an effect.
FAULTS = {
    "the other merge of means": ("moments.cuh", "kMergesByDelta ?", "!kMergesByDelta ?", LAYER_NORMS, QUADS),
    "a third merge of means": (
        *("moments.cuh", "kMergesByDelta ? shifted : weighted", "fmaf(-delta, high_share, low.mean)"),
        *(LAYER_NORMS, QUADS),
    ),
    "the mean's update divides": ("moments.cuh", "mean = kQuads ?", "mean = !kQuads ?", LAYER_NORMS, (512, 768, 1543)),
    "squares are not fused": (
        *("moments.cuh", "fmaf(delta, __fsub_rn(value, mean), squares)", "squares + __fmul_rn(delta, value - mean)"),
        *(LAYER_NORMS, (512, 768, 1543)),
    ),
    "merged squares are not fused": (
        *("moments.cuh", MERGED_SQUARES, "squares + __fmul_rn(delta * delta * high.count, low_share)"),
        *(LAYER_NORMS, (100, 768)),
    ),
    "the variance by a reciprocal": (
        *("moments.cuh", "all.squares / kMeasuredWidth", "all.squares * (1.f / kMeasuredWidth)"),
        *(LAYER_NORMS, (768, *RAGGED)),
    ),
    "the mean square by a reciprocal": (
        *("moments.cuh", ".value / kMeasuredWidth", ".value * (1.f / kMeasuredWidth)", RMS_NORMS, (576, 768)),
    ),
    "an exact root": ("moments.cuh", "rsqrtf(", "1.f / sqrtf(", [*LAYER_NORMS, *RMS_NORMS], (128, 768, 130)),
    "the weight first": (
        *("operations.cuh", "fmaf(weight, __fsub_rn(x, mean) * rstd, bias)", "fmaf(weight * rstd, x - mean, bias)"),
        *(FUSED_NORM, (64, 130)),
    ),
    "a quad backwards": (
        *("row_sum.cuh", "total += running[i];", "total += running[kLaneVector - i];"),
        *([*MEANS, cuda_programs.gradient], (*QUADS, 130)),
    ),
    "the mean divides": (
        *("row_sum.cuh", "__fmul_rn(sum, row.job.mean_factor)", "sum / kMeasuredWidth", MEANS, (576, *RAGGED)),
    ),
    "no head": ("row_sum.cuh", "kExact ? row.number * kMeasuredWidth % 4 : 0", "0", MEANS, RAGGED),
    "the tail joins the last sum": (
        *("row_sum.cuh", "running[0] = __fadd_rn(running[0], term(", "running[3] = __fadd_rn(running[3], term("),
        *(MEANS, RAGGED),
    ),
    "another maths library": ("operations.cuh", "+ expf(-x)", "+ __expf(-x)", [cuda_programs.gated], (8,)),
}  # fmt: skip


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_FASTNORM_CACHE", str(tmp_path))
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    for module, names in (
        (cuda, ["_kernel", "_function"]),
        (column_sums, ["_function", "_has_eager_order"]),
        (log_softmax, ["_kernels", "_checked_kernels", "_agrees_in_float32"]),
        (stepcheck, ["_function_agrees", "_statistic_agrees"]),
    ):
        for name in names:
            monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))


@pytest.fixture
def mutate(monkeypatch):
    def replace(file, right, wrong):
        assert right in nvrtc.headers()[file]
        monkeypatch.setitem(nvrtc.headers(), file, nvrtc.headers()[file].replace(right, wrong))

    return replace


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_kernel_is_noticed(mutate, fault, dtype):
    *edit, kinds, widths = FAULTS[fault]
    mutate(*edit)
    tasks = [
        task_of(program_of(kinds[turn % len(kinds)], width, dtype), (300, 1)[turn // 2 % 2])
        for turn, width in enumerate(widths)
    ]
    assert not [task.program.inputs[0].width for task in tasks if passes(cuda, task)]


@pytest.mark.parametrize("kind", [*FUSED_NORM, *LAYER_NORMS, *RMS_NORMS, *MEANS])
def test_the_kernels_pass_without_a_fault(kind, dtype):
    assert all(passes(cuda, task_of(program_of(kind, width, dtype), 300)) for width in (512, 130))


@pytest.mark.parametrize(
    "edit",
    [
        ("value_of(2)) + (value_of(1)", "value_of(1)) + (value_of(2)"),
        ("sum(thread, 0) + sum(thread, 1) + sum(thread, 2)", "sum(thread, 0) + sum(thread, 2) + sum(thread, 1)"),
        ("shared.columns[taken + thread]", "shared.columns[kWorkers - kEagerThreads - taken + thread]"),
    ],
    ids=["neighbours fold first", "chains in another order", "blocks backwards"],
)  # fmt: skip
def test_a_fault_in_a_column_sum_is_noticed(mutate, edit, dtype):
    shapes = [(2048, 128), (5000, 1152), (2048, 8192)]
    assert all(column_sums._has_eager_order(*shape, dtype, GPU) for shape in shapes)
    mutate("column_sums.cu", *edit)
    column_sums._function.cache_clear()
    assert not any(column_sums._has_eager_order.__wrapped__(*shape, dtype, GPU) for shape in shapes)


@pytest.mark.parametrize(
    "edit",
    [
        ("for (int half = kWarp / 2; half; half /= 2)", "for (int half = 1; half < kWarp; half *= 2)"),
        ("add(values[i]);", "add(values[kEagerRun - 1 - i]);"),
        ("expf(", "__expf("),
        ("logit - row.largest - row.log_sum", "logit - (row.largest + row.log_sum)"),
    ],
    ids=["neighbours fold first", "runs backwards", "another exp", "one subtraction"],
)
@pytest.mark.parametrize("widened", [False, True])
def test_a_fault_in_the_loss_is_noticed(mutate, edit, widened, dtype):
    formats = dtype, torch.float32 if widened else dtype
    mutate("log_softmax.cu", *edit)
    for width in (30522, 32000, 50257, 151936):
        assert "failed the self-check" in log_softmax._checked_kernels(*formats, width, GPU)


@pytest.mark.parametrize("backend", [cuda, triton], ids=["cuda", "triton"])
@pytest.mark.parametrize(("merge", "by_delta"), [("shares", False), ("from the high mean", True)])
@pytest.mark.parametrize(("rows", "width"), [(64, 100), (300, 512), (64, 768), (300, 4096)])
def test_both_merges_of_means_are_served(monkeypatch, backend, merge, by_delta, rows, width):
    monkeypatch.setattr(backend, "formulas_for", lambda program, device: Formulas(merges_by_delta=by_delta))
    task, tensors = case_of(task_of(program_of(cuda_programs.layer_norm, width, torch.float32), rows))
    assert backend.build(task).bind(task.jobs)(*tensors)
    expected, _ = orders.gpu_moments(tensors[0].view(rows, width).cpu().numpy(), merge_of_quads=merge)
    assert np.array_equal(tensors[-2].cpu().numpy(), expected)
