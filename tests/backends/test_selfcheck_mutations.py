"""The self-check notices every fault in the order or the formula of a statistic. These tests need no GPU.

Models in NumPy play both parts: torch, and a kernel with one fault. test_cuda_mutations.py edits the real kernels.
"""

import math

import cuda_programs
import numpy as np
import pytest
import summing_orders as orders
import torch
from cuda_programs import FLOAT, program_of, task_of
from support import DTYPES, randn
from test_selfcheck import KernelInPyTorch

from hf_fastnorm.backends import selection, selfcheck, stepcheck
from hf_fastnorm.backends.cuda.formulas import Formulas, formulas_for
from hf_fastnorm.errors import BackendFailure
from hf_fastnorm.program.evaluate import evaluate
from hf_fastnorm.program.operations import STATISTICS

WIDTHS = (16, 64, 100, 128, 130, 256, 384, 512, 768, 771, 1024, 4096, 8192)


def rows_of(x):
    return x.detach().float().numpy()


def column(values):
    return torch.from_numpy(np.ascontiguousarray(values))[:, None]


def sums(name, function):
    return lambda fault: {name: lambda x: column(function(rows_of(x), fault))}


def moments(function, **options):
    def statistics(fault):
        last = [None, None]  # the mean and the variance come from one pass

        def of(x):
            if last[0] is None or not torch.equal(last[0], x):
                last[:] = x.clone(), function(rows_of(x), fault, **options)
            return last[1]

        return {
            "layer_mean": lambda x, eps: column(of(x)[0]),
            "layer_rstd": lambda x, eps: column(orders.inverse_root(of(x)[1], eps, fault)),
        }

    return statistics


def mean_square(fault):
    return {
        "rms_rstd": lambda x, eps: column(orders.inverse_root(orders.gpu_mean_square(rows_of(x), fault), eps, fault))
    }


def norm_statistics(*names, adds):
    def write(w):
        x = w.step("add", w.load(w.input()), w.load(w.input())) if adds else w.load(w.input())
        eps = w.constant()
        w.result(w.step("mul", x, [w.statistic(name, x, eps) for name in names][-1]))

    return write


def rms_norm(w):
    x = w.load(w.input())
    w.result(w.step("mul", x, w.rstd(x)))


def centring(w):
    x = w.load(w.input())
    w.result(w.step("sub", x, w.statistic("mean", w.step("cast", x, dtype=FLOAT))))


LAYER_NORMS = [norm_statistics("layer_mean", "layer_rstd", adds=adds) for adds in (False, True)]
RMS_NORMS = [norm_statistics("rms_rstd", adds=adds) for adds in (False, True)]
MEANS = [rms_norm, cuda_programs.add_rms_norm, centring]
ROOT_FAULT = "the root is rounded"

# The statistics with a given fault, the faults, the programs, and the row counts.
SUBJECTS = {
    "gpu sum": (sums("sum", orders.gpu_sum), orders.GPU_SUM_FAULTS, [cuda_programs.gradient], (64, 8)),
    "gpu mean": (sums("mean", orders.gpu_mean), (*orders.GPU_SUM_FAULTS, "divided"), MEANS, (64, 4)),
    "gpu moments": (moments(orders.gpu_moments), (*orders.GPU_MOMENT_FAULTS, ROOT_FAULT), LAYER_NORMS, (64,)),
    "gpu moments by delta": (
        moments(orders.gpu_moments, merge_of_quads="from the high mean"),
        tuple(orders.MERGES_OF_MEANS),
        LAYER_NORMS,
        (64,),
    ),
    "gpu mean square": (mean_square, (*orders.GPU_MEAN_SQUARE_FAULTS, ROOT_FAULT), RMS_NORMS, (64,)),
    "cpu sum": (sums("sum", orders.cpu_sum), orders.CPU_SUM_FAULTS, [cuda_programs.gradient], (64,)),
    "cpu mean": (sums("mean", orders.cpu_mean), (*orders.CPU_SUM_FAULTS, "times the reciprocal"), MEANS, (64,)),
    "cpu moments": (moments(orders.cpu_moments), orders.CPU_MOMENT_FAULTS, LAYER_NORMS, (64,)),
}


class BackendInPyTorch:
    def __init__(self, statistics):
        self.statistics = statistics

    def build(self, task):
        return KernelInPyTorch(task.program, self.statistics)


def passes(backend, task):
    try:
        selection.checked_kernel(backend, task)
    except BackendFailure:
        return False
    return True


def statistics_on_ordinary_rows(task, statistics):
    program, (job,) = task.program, task.jobs
    generator, found = torch.Generator().manual_seed(1), []
    with pytest.MonkeyPatch.context() as patch:
        for name, function in statistics.items():
            patch.setitem(STATISTICS, name, function)
        for _ in range(4):
            shapes = [(1 if slot.shared else job.rows, slot.width) for slot in program.inputs]
            inputs = [
                torch.randn(shape, generator=generator).to(slot.dtype)
                for shape, slot in zip(shapes, program.inputs, strict=True)
            ]
            found += evaluate(program, inputs, job.constants, job.rows)[len(program.results) :]
    return torch.cat(found)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_every_fault_is_noticed(monkeypatch, subject, dtype):
    with_fault, faults, kinds, row_counts = SUBJECTS[subject]
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    if subject.startswith("gpu"):
        row_to_check = stepcheck._row_to_check
        monkeypatch.setattr(stepcheck, "_row_to_check", lambda name, given, on_cpu: row_to_check(name, given, False))
    for name, function in with_fault(None).items():
        monkeypatch.setitem(STATISTICS, name, function)
    backends = {fault: BackendInPyTorch(with_fault(fault)) for fault in (None, *faults)}
    noticed, missed = set(), []
    for turn, width in enumerate(WIDTHS):
        kind, rows = kinds[turn % len(kinds)], row_counts[turn // len(kinds) % len(row_counts)]
        task = task_of(program_of(kind, width, dtype), rows, device="cpu")
        assert passes(backends[None], task)
        right = statistics_on_ordinary_rows(task, with_fault(None))
        for fault in faults:
            if not passes(backends[fault], task):
                noticed.add(fault)
            # At some widths a fault has no effect, such as one in the tail of a row that has none.
            elif not torch.equal(statistics_on_ordinary_rows(task, with_fault(fault)), right):
                missed.append((fault, width, kind.__name__, rows))
    assert not missed
    assert noticed == set(faults)


@pytest.mark.parametrize(
    "faulty",
    [
        lambda x: x.amax(-1),
        lambda x: x[:, 1:].abs().amax(-1),
        lambda x: x[:, :-1].abs().amax(-1),
        lambda x: x.abs().nan_to_num(0.0, math.inf).amax(-1),
        lambda x: x.abs().nan_to_num(math.nan).amax(-1),
    ],
    ids=["keeps signs", "skips the first", "skips the last", "drops NaN", "saturates"],
)
def test_a_wrong_largest_magnitude_is_noticed(faulty, dtype):
    def write(w):
        w.result(w.statistic("largest_magnitude", w.load(w.input())))

    for width in WIDTHS:
        task = task_of(program_of(write, width, dtype), 64, device="cpu")
        assert passes(BackendInPyTorch({}), task)
        assert not passes(BackendInPyTorch({"largest_magnitude": lambda x: faulty(x.float())[:, None]}), task), width


def test_a_fault_in_the_tail_spares_rows_that_have_none(monkeypatch):
    """Torch's builds differ in whether the compiler fused this one."""
    with_fault = moments(orders.cpu_moments)
    for name, function in with_fault(None).items():
        monkeypatch.setitem(STATISTICS, name, function)
    faulty = BackendInPyTorch(with_fault("the tail's squares are fused"))
    tasks = {width: task_of(program_of(LAYER_NORMS[0], width, FLOAT), 64, device="cpu") for width in (72, 768, 775)}
    assert [width for width, task in tasks.items() if passes(faulty, task)] == [72, 768]


def one_bit_off(values):
    return values.nextafter(torch.zeros_like(values))


@pytest.mark.parametrize(
    ("fault", "dtypes"),
    [
        (lambda x, y: y, ()),
        (lambda x, y: torch.where((x > 0.9) & (x < 1), one_bit_off(y.float()).to(y.dtype), y), DTYPES),
        (lambda x, y: torch.where((x == 0.7109375) & (y.dtype != FLOAT), one_bit_off(y), y), DTYPES[1:]),
        (lambda x, y: y + 0.0, DTYPES),
    ],
    ids=["none", "hidden by rounding", "one 16-bit input", "loses -0"],
)
def test_a_function_that_is_seldom_wrong_is_noticed(fault, dtypes, dtype):
    faulty = BackendInPyTorch({"erf": lambda x: fault(x, x.erf())})
    assert stepcheck._function_agrees(faulty, "erf", dtype, (None,), torch.device("cpu")) == (dtype not in dtypes)


@pytest.mark.parametrize(("merge", "by_delta"), [("shares", False), ("from the high mean", True)])
def test_a_trial_call_tells_how_torch_merges_means(monkeypatch, merge, by_delta):
    monkeypatch.setitem(STATISTICS, "layer_mean", moments(orders.gpu_moments, merge_of_quads=merge)(None)["layer_mean"])
    found = formulas_for.__wrapped__(program_of(cuda_programs.layer_norm, 512), torch.device("cpu"))
    assert found == Formulas(merges_by_delta=by_delta)


@pytest.mark.parametrize("width", WIDTHS)
def test_the_models_are_torchs(device, width):
    x = randn(64, width, device=device)
    if device == "cuda":
        by_delta = formulas_for(program_of(cuda_programs.layer_norm, width), x.device).merges_by_delta
        merge = "from the high mean" if by_delta else "shares"
        modelled = sums("mean", orders.gpu_mean)(None) | moments(orders.gpu_moments, merge_of_quads=merge)(None)
    elif torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        modelled = sums("mean", orders.cpu_mean)(None) | moments(orders.cpu_moments)(None)
    else:
        pytest.skip("the models are of x86 with fused multiply-adds")
    assert torch.equal(modelled["mean"](x.cpu()), STATISTICS["mean"](x).cpu())
    assert torch.equal(modelled["layer_mean"](x.cpu(), 0.0), STATISTICS["layer_mean"](x, 0.0).cpu())
    if device == "cpu":  # a GPU's inverse root is an approximation, which the model does not have
        found = moments(orders.cpu_moments)(ROOT_FAULT)["layer_rstd"](x, 0.5)
        assert torch.equal(found, STATISTICS["layer_rstd"](x, 0.5))
