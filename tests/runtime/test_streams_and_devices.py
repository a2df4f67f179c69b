"""What only a GPU has: streams, graphs, devices, and offsets past 32 bits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import (
    all_calls,
    assert_on_kernels,
    assert_same,
    eager_layer_norm,
    eager_rms_norm,
    randn,
    randomise_norms,
    run_python,
    served_by,
    unit,
    with_patched_copy,
)
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastnorm import direct, ops, report, serving
from hf_fastnorm.backends import cuda
from hf_fastnorm.backends.cuda import launch, nvrtc

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]
BACKENDS = ["cuda", "triton"]


def pair(width, **options):
    return with_patched_copy(randomise_norms(nn.Sequential(LlamaRMSNorm(width), nn.LayerNorm(width))).cuda(), **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_side_stream(backend):
    stock, patched = pair(256, backend=backend)
    source, x = randn(64, 256, device="cuda"), torch.zeros(64, 256, device="cuda")
    patched(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # on any other stream the kernels would read x before it is filled
        actual = patched(x.copy_(source))
    torch.cuda.synchronize()
    assert_same(actual, stock(source))
    assert_on_kernels(patched, backend)


@pytest.mark.parametrize("launcher", ["extension", "python", "triton"])
def test_a_green_context(launcher):
    """In a process of its own, so that no other test meets the context."""
    from torch.cuda import green_contexts

    if not green_contexts.SUPPORTED:
        pytest.skip("this torch has no green contexts")
    run_python(
        """
        import sys, torch
        from torch.cuda.green_contexts import GreenContext

        if sys.argv[1] == "python":
            sys.modules["hf_fastnorm._native"] = None
        from support import assert_on_kernels, assert_same, randn, randomise_norms, with_patched_copy

        backend = "triton" if sys.argv[1] == "triton" else "cuda"
        torch.set_grad_enabled(False)

        def check(width):
            stock, patched = with_patched_copy(randomise_norms(torch.nn.LayerNorm(width)).cuda(), backend=backend)
            source, x = randn(64, width, device="cuda"), torch.zeros(64, width, device="cuda")
            patched(x)
            torch.cuda._sleep(50_000_000)  # in another context the kernel would read x before it is filled
            assert_same(patched(x.copy_(source)), stock(source))
            assert_on_kernels(patched, backend)

        check(256)
        context = GreenContext.create(num_sms=16, device_id=0)
        context.set_context()
        check(256), check(264)  # a kernel that was loaded before, and a new one
        context.pop_context()
        check(264)
        """,
        launcher,
    )


def test_threads_make_a_kernels_first_call_together():
    stock, patched = pair(288)
    inputs, start = [randn(rows, 288, device="cuda") for rows in range(16, 24)], threading.Barrier(8)

    @torch.no_grad()
    def first_call(x):
        start.wait()
        return patched(x)

    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(first_call, inputs)), [stock(x) for x in inputs])
    assert_on_kernels(patched, "cuda")


def test_a_long_chain_of_overlapping_launches():
    stock, patched = pair(4096)
    for rows in (1, 3000):
        actual = expected = randn(rows, 4096, device="cuda")
        patched(actual)
        torch.cuda._sleep(50_000_000)  # lets the queue fill, so that the kernels run back to back
        for _ in range(100):
            actual = patched(actual)
        for _ in range(100):
            expected = stock(expected)
        assert_same(actual, expected)
    assert_on_kernels(patched, "cuda")


def replayed(model, x):
    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        output = model(static)
    static.copy_(x)
    graph.replay()
    return output


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_graph_replays_on_new_input(backend):
    stock, patched = pair(256, backend=backend)
    x = randn(8, 256, device="cuda")
    patched(x * 2)
    assert_same(replayed(patched, x), stock(x))
    assert all_calls(patched) == {backend: 4}


def test_first_use_during_capture():
    stock, patched = pair(264)
    x = randn(8, 264, device="cuda")
    expected = stock(x)
    assert_same(replayed(patched, x), expected)
    assert "first seen during CUDA graph capture" in report(patched).patched["0"]
    assert_same(patched(x), expected)
    assert all_calls(patched)["cuda"] == 2


def test_weight_and_input_on_different_devices():
    _, patched = pair(256)
    with pytest.raises(RuntimeError, match="same device"):
        patched(randn(2, 256))


def test_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    stock, patched = (model.to("cuda:1") for model in pair(256))
    x = randn(8, 256, device="cuda:1")
    assert_same(patched(x), stock(x))
    assert torch.cuda.current_device() == 0
    assert_on_kernels(patched, "cuda")


def test_launches_without_the_compiled_extension(monkeypatch):
    monkeypatch.setattr(launch, "native", SimpleNamespace(extension=None))
    stock, patched = pair(272)
    x = randn(8, 272, device="cuda")
    assert_same([patched(x), replayed(patched, x)], [stock(x)] * 2)
    assert all_calls(patched) == {"cuda": 4}


def test_triton_takes_over_without_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "missing", lambda: "NVRTC does not load")
    monkeypatch.setattr("hf_fastnorm.errors._warned", {})
    stock, patched = pair(280)
    x = randn(8, 280, device="cuda")
    with pytest.warns(RuntimeWarning, match="NVRTC does not load") as caught:
        assert_same(patched(x), stock(x))
    assert len(caught) == 1
    assert_on_kernels(patched, "triton")


def test_sequence_lengths_cause_few_compilations():
    _, patched = pair(1048)
    before = cuda._function.cache_info().misses
    for length in range(1, 401, 2):
        patched(torch.ones(length, 1048, device="cuda"))
    assert cuda._function.cache_info().misses - before <= 8
    assert_on_kernels(patched, "cuda")


def ends(tensor):
    return torch.cat([tensor[:32], tensor[-32:]])


def far_rows(form, width):
    """Rows that lie past 2^31 elements: because there are so many, or because their stride is so long."""
    if form == "many":
        return torch.empty(2**31 // width + 64, width, dtype=torch.bfloat16, device="cuda").normal_()
    return torch.empty(64, 2**25 + 2**21, dtype=torch.bfloat16, device="cuda")[:, :width].normal_()


@pytest.mark.huge
@pytest.mark.parametrize("form", ["many", "strided"])
@pytest.mark.parametrize("width", [128, 769, 4096])
def test_offsets_past_32_bits(form, width):
    x, weight = far_rows(form, width), randn(width, dtype=torch.bfloat16, device="cuda")
    if form == "many" and width % 4:
        x = x[: len(x) // 4 * 4]  # the order of a ragged row's sum depends on its number modulo 4
    total = ends(x) + ends(x)
    for backend in BACKENDS:
        with served_by(backend, count=2):
            assert_same(
                [ends(each) for each in ops.add_rms_norm(x, x, weight, backend=backend)],
                (eager_rms_norm(total, weight), total),
            )
            assert_same(
                ends(ops.add_layer_norm(x, x, weight, weight, backend=backend)[0]),
                eager_layer_norm(total, weight, weight),
            )

    with torch.enable_grad():
        leaf, small, before = x.detach().requires_grad_(), ends(x).requires_grad_(), direct.calls["cuda backward"]
        (grad,) = torch.autograd.grad(ops.rms_norm(leaf, weight), leaf, x)
        assert_same(ends(grad), torch.autograd.grad(eager_rms_norm(small, weight), small, ends(x))[0])
        assert direct.calls["cuda backward"] == before + 1
        del grad

    with served_by("cuda", count=2):
        codes, _ = ops.rms_norm_quant(x, weight, scale=0.05)
        expected = unit(ends(x), 1e-6) * weight / torch.tensor(0.05, device="cuda")
        assert_same(ends(codes), expected.round().clamp(-128, 127).to(torch.int8))
        expected = eager_rms_norm(ends(x), weight, 1e-5, "fp32")
        assert_same(ends(serving.rms_norm(x, weight, output=x)), expected)
    del x, leaf, codes
    torch.cuda.empty_cache()
