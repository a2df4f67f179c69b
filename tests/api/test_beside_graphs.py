"""The rest of a program is not disturbed by our CUDA graphs: its memory, its threads, its own captures."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from support import all_calls, assert_same, run_python, small_model, tokens, with_patched_copy

from hf_fastnorm import report

pytestmark = pytest.mark.gpu
CALLS = 14  # enough for a trace and a capture
WIDE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}  # so cuBLASLt uses its workspace


def pair(model_type="bert", **overrides):
    return with_patched_copy(small_model(model_type, torch.bfloat16, "cuda", **overrides))


def graphs(model):
    return sum(layer["graphs"] for layer in report(model).to_dict()["replay"]["layers"])


@torch.no_grad()
def called(model, ids, calls=CALLS):
    return [model(ids)[0] for _ in range(calls)]


def assert_alike(models, length=9, batch=2, calls=CALLS):
    assert_same(*(called(model, tokens("cuda", batch, length), calls) for model in reversed(models)))
    return models


def assert_captured(models, **options):
    """More calls may be needed after a time without captures."""
    for _ in range(40):
        if graphs(assert_alike(models, **options)[1]):
            return models
    pytest.fail(str(report(models[1])))


def in_a_fresh_process(function, **environment):
    code = f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()"
    run_python(code, **environment)


def use_after_the_workspaces_are_cleared():
    def use(models):
        for length in (2, 8, 32):
            assert_captured(models, length=length, batch=1, calls=30)
        return models

    use(pair(**WIDE))
    gc.collect()
    torch.cuda.empty_cache()
    models = use(pair(**WIDE))
    with ThreadPoolExecutor(1) as executor:  # it has a handle, and so workspaces, of its own
        third = executor.submit(use, pair(**WIDE)).result()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    canaries = [torch.full((size,), 3.0, device="cuda") for size in [1 << 18] * 128 + [1 << 23] * 8]
    use(models)
    use(third)
    assert all((canary == 3).all() for canary in canaries)


@pytest.mark.parametrize(
    "environment",
    [
        {"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "0"},
        {"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "1"},
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ],
    ids=str,
)
def test_a_graph_writes_only_to_its_own_workspaces(environment):
    in_a_fresh_process(use_after_the_workspaces_are_cleared, **environment)


def use_without_graphs():
    model = assert_alike(pair(), calls=30)[1]
    assert not graphs(model) and "allocator" in str(report(model))


@pytest.mark.parametrize(
    "environment",
    [{"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}],
    ids=str,
)
def test_no_graphs_with_another_allocator(environment):
    in_a_fresh_process(use_without_graphs, **environment)


def use_near_the_memory_fraction():
    models, room = pair(), 300 << 20
    called(models[0], tokens("cuda"))
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + room + (8 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    assert not graphs(assert_alike(models)[1])
    torch.cuda.empty_cache()
    torch.empty(room, dtype=torch.uint8, device="cuda")
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert_captured(models)


def test_a_program_that_just_fits_its_memory_fraction():
    in_a_fresh_process(use_near_the_memory_fraction)


@contextmanager
def sync_debug_mode(level):
    torch.cuda.set_sync_debug_mode(level)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*synchronizing CUDA operation")
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("level", ["warn", "error"])
@pytest.mark.parametrize("calls_before", [0, 1, 4, CALLS])
def test_under_the_sync_debug_mode(level, calls_before):
    stock, patched = models = pair(hidden_size=200 + 8 * calls_before + 4 * (level == "warn"))  # a new self-check
    expected = called(stock, ids := tokens("cuda"))
    called(patched, ids, calls_before)
    with sync_debug_mode(level):
        actual = called(patched, ids)
    assert_same(actual, expected)
    assert_captured(models)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_training_under_the_sync_debug_mode(part):
    def gradients(model, level):
        hidden, weight = inputs.clone().requires_grad_(), model.model.norm.weight
        with sync_debug_mode(level if part == "forward" else "default"):
            loss = model.model.layers[0].mlp(model.model.norm(hidden)).float().square().sum()
        with sync_debug_mode(level):
            return torch.autograd.grad(loss, (hidden, weight))

    stock, patched = pair("llama", hidden_size=(width := 136 + 8 * len(part)))
    inputs = torch.randn(2, 9, width, device="cuda", dtype=torch.bfloat16)
    for level in ("error", "default"):
        assert_same(gradients(patched, level), gradients(stock, level))
    assert all_calls(patched)["cuda"]


@contextmanager
def capturing_a_sum():
    x, own = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(own):
        y = x + 1
        yield
        y += 1
    own.replay()
    assert y.tolist() == [3] * 8


@pytest.mark.parametrize("how", ["deleted", "collected", "deleted by another thread"])
def test_a_model_goes_during_the_users_capture(how):
    holder = [*assert_captured(pair())]
    with ThreadPoolExecutor(1) as executor, capturing_a_sum():
        if how == "collected":
            holder.append(holder)
            del holder
        elif how == "deleted":
            holder.clear()
        else:
            executor.submit(holder.clear).result()
        gc.collect()
    assert_captured(pair())


def test_first_calls_while_another_thread_captures():
    stock, patched = models = pair(hidden_size=176)
    ids, stream = tokens("cuda"), torch.cuda.Stream()

    def call(model):
        with torch.cuda.stream(stream):
            return called(model, ids)

    with ThreadPoolExecutor(1) as executor:
        expected = executor.submit(call, stock).result()
        with capturing_a_sum():
            executor.submit(call, stock).result()  # it now finds its memory cached
            actual = executor.submit(call, patched).result()
    torch.cuda.synchronize()
    assert_same(actual, expected)
    assert_captured(models)


JOBS = {
    "synchronises": torch.cuda.synchronize,
    "synchronises the accelerator": torch.accelerator.synchronize,
    "empties the cache": lambda: (torch.empty(1 << 24, device="cuda").shape, torch.cuda.empty_cache()),
    "empties the accelerator's cache": lambda: (
        torch.empty(1 << 24, device="cuda").shape,
        torch.accelerator.empty_cache(),
    ),
    "pins memory": lambda: (torch.empty(1 << 16).pin_memory().shape, torch._C._host_emptyCache()),
    "samples": lambda: torch.multinomial(torch.ones(64, device="cuda"), 1).item(),
}


@pytest.mark.parametrize("names", [*([name] for name in JOBS), [*JOBS]], ids=" and ".join)
def test_captures_beside_threads(names):
    def keep_doing(job):
        count = 0
        while not stop.wait(0.001):
            job()
            count += 1
        return count

    stop, entry_points = threading.Event(), dict(vars(torch._C))
    with ThreadPoolExecutor(len(names)) as executor:
        jobs = [executor.submit(keep_doing, JOBS[name]) for name in names]
        try:
            for _ in range(3):
                assert_captured(pair())
        finally:
            stop.set()
        assert all(job.result() for job in jobs)
    assert all(getattr(torch._C, name) is function for name, function in entry_points.items() if callable(function))


def test_threads_that_start_on_a_fresh_model():
    stock, patched = pair()
    inputs = [tokens("cuda", length=length) for length in (5, 9, 9, 12)]

    def serve(ids):
        results = called(patched, ids, 60)
        torch.cuda.synchronize()
        return results

    with ThreadPoolExecutor(len(inputs)) as executor:
        assert_same([*executor.map(serve, inputs)], [called(stock, ids, 60) for ids in inputs])
    assert graphs(patched)
