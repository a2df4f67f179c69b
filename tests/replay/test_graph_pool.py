"""`Pool.capture` on functions of our own: what crosses a graph's edge, its memory, and failed captures."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from interrupting import interrupted_at, places_in
from support import assert_same
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_fastnorm.backends.cuda import nvrtc
from hf_fastnorm.errors import Declined, NotNow
from hf_fastnorm.replay.cuda import copies
from hf_fastnorm.replay.cuda.pool import MAX_STREAMS, Pool

pytestmark = pytest.mark.usefixtures("no_grad")
gpu = pytest.mark.gpu
WEIGHTS = (1, 2)


@pytest.fixture(params=["extension", "python"])
def launcher(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr("hf_fastnorm.replay.cuda.graph.native", SimpleNamespace(extension=None))


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def layer(x, weight, bias):
    return [F.linear(x, weight, bias).tanh() @ weight]


def layer_inputs(rows=8):
    return [randn(rows, 3072), randn(768, 3072) / 50, randn(768)]


def assert_plays(graph, function, inputs):
    assert_same([*graph.play(*inputs)], [*function(*inputs)])


def assert_captures(pool):
    inputs = layer_inputs()
    assert_plays(pool.capture(layer, inputs, WEIGHTS), layer, inputs)


@pytest.mark.skipif(nvrtc.missing() is not None, reason="needs NVRTC")
def test_the_copy_kernel_compiles():
    assert b"copies" in nvrtc.compile_source(copies.SOURCE, "sm_80")


def test_tensors_on_a_cpu_are_declined():
    with pytest.raises(Declined, match="one GPU"):
        Pool().capture(layer, [torch.ones(1)] * 3)


@gpu
@pytest.mark.parametrize("count", [1, 32, 33, 100])
def test_any_number_of_tensors_each_way(count, launcher):
    def function(*tensors):
        return [tensor * index for index, tensor in enumerate(tensors)]

    def inputs():
        return [randn(size + 2)[1:] for size in range(count)]

    graph = Pool().capture(function, inputs())
    given = [inputs() for _ in range(3)]
    assert_same([[*graph.play(*tensors)] for tensors in given], [function(*tensors) for tensors in given])
    assert graph.nodes == count + 2 * -(-count // copies.MAX_COPIES)


@gpu
def test_views_and_empty_tensors(launcher):
    def function(x, empty, scale):
        y = torch.cat([empty, x.t() * scale])
        return [y, y[1:].t(), y, x[2], empty + 1]

    graph = Pool().capture(function, [randn(4, 6), randn(0, 4), 3])
    outputs = graph.play(*(inputs := [randn(4, 6), randn(0, 4), 3]))
    assert_same([*outputs], function(*inputs))
    assert outputs[0] is outputs[2] and outputs[1].data_ptr() == outputs[0][1].data_ptr()
    assert outputs[3].data_ptr() == inputs[0][2].data_ptr()


@gpu
def test_a_tensor_in_place_is_written_once_by_each_play(launcher):
    total = torch.zeros(4, device="cuda")
    graph = Pool().capture(lambda total: [total.add_(1)], [total], [0])
    assert graph.play(total)[0] is total and total.tolist() == [1] * 4


@gpu
def test_when_it_does_not_play(launcher):
    x, weight, bias = inputs = layer_inputs()
    graph = Pool().capture(layer, inputs, WEIGHTS)
    moved = [x, weight.clone(), bias]
    assert graph.play(*moved) is None and graph.is_stale(moved) and not graph.is_stale(inputs)
    assert graph.play(randn(8 * 3072 + 1)[1:].view_as(x), weight, bias) is None
    with torch.cuda.stream(torch.cuda.Stream()):
        assert graph.play(*inputs) is None
    assert_plays(graph, layer, inputs)


@gpu
def test_in_threads_that_have_not_used_the_gpu(launcher):
    @torch.no_grad()
    def function(x, weight, bias, image):
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
            attended = F.scaled_dot_product_attention(image, image, image)
        return [*layer(x, weight, bias), attended, F.conv2d(image, image[..., :3, :3])]

    def in_a_new_thread(work, *arguments):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(work, *arguments).result()

    expected = function(*(inputs := [*layer_inputs(), randn(2, 4, 40, 64)]))
    graph = in_a_new_thread(Pool().capture, function, inputs, WEIGHTS)
    assert_same([*in_a_new_thread(graph.play, *inputs)], expected)


@gpu
def test_each_stream_has_its_own_memory():
    pool = Pool()
    for _ in range(MAX_STREAMS):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_captures(pool)
    with pytest.raises(NotNow, match="too many streams"):
        assert_captures(pool)


@gpu
def test_memory_levels_off_and_goes_with_the_last_graph():
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    assert_captures(Pool())
    gc.collect()
    _, *weights = layer_inputs()
    before, pool, graphs, held = reserved(), Pool(), [], []
    for rows in torch.randint(1, 100, (400,)).tolist():
        graphs = [*graphs[-20:], pool.capture(layer, inputs := [randn(rows, 3072), *weights], WEIGHTS)]
        assert_plays(graphs[-1], layer, inputs)
        held.append(pool.bytes)
    assert 0 < held[200] == held[-1] < held[0] + (44 << 20)  # the first has the workspaces of earlier tests' threads
    play, weight = graphs[-1].play, weakref.ref(weights[0])
    del pool, graphs
    assert reserved() > before
    assert_same([*play(*inputs)], layer(*inputs))
    del inputs, weights
    assert weight() is None
    del play
    assert reserved() <= before


@gpu
def test_a_stream_for_which_a_library_keeps_memory_is_not_handed_on():
    scratch = {}

    def library(x):
        key = torch.cuda.current_stream().cuda_stream
        return [scratch.setdefault(key, torch.empty_like(x)).copy_(x) + 1]

    for _ in range(2):
        Pool().capture(library, [randn(8)])
    assert len(scratch) == 2


@gpu
@pytest.mark.parametrize(
    ("fault", "answer"),
    [
        (lambda x: [x.new_empty(1 << 42)], NotNow),
        (lambda x: [x * x.sum().item()], Declined),
        (lambda x: [torch.rand_like(x)], Declined),
        (lambda x: [x, torch.ones(1)], Declined),
        (lambda x: torch.cuda.synchronize(), Declined),
    ],
)
def test_a_failed_capture_leaves_nothing(fault, answer):
    pool, x, state = Pool(), randn(8), torch.cuda.get_rng_state()
    with pytest.raises(Declined) as raised:
        pool.capture(fault, [x])
    assert raised.type is answer and torch.equal(torch.cuda.get_rng_state(), state)
    torch.cuda.synchronize()
    assert_captures(pool)


@gpu
def test_a_pools_id_outlives_measuring_it(monkeypatch):
    ids = [torch.cuda.graph_pool_handle() for _ in range(300)][-2:]  # Python shares only the integers up to 256
    numbers, pool = [max(pair) for pair in ids] * 100, Pool()
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", iter(ids).__next__)
    assert_captures(pool)
    before, held, after = sys.getrefcount(numbers[0]), pool.bytes, sys.getrefcount(numbers[0])
    assert held > 0 and after == before


@gpu
def test_not_in_the_users_memory_pool():
    pool, theirs = Pool(), torch.cuda.MemPool()
    inputs = layer_inputs()
    with torch.cuda.use_mem_pool(theirs):
        try:
            graph = pool.capture(layer, inputs, WEIGHTS)
        except NotNow:
            graph = None
    used = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
    assert graph is None or theirs.id not in used  # which of two pools wins depends on torch's version
    assert_captures(pool)


@gpu
@pytest.mark.parametrize("is_first", [True, False])
def test_an_interrupt_anywhere_in_a_capture_or_a_play(is_first, launcher):
    def work(pool):
        pool.capture(layer, inputs, WEIGHTS).play(*inputs)

    inputs, pool = layer_inputs(), Pool()
    work(pool)
    for place in range(0, places_in(partial(work, Pool() if is_first else pool)), 1 + 2 * is_first):
        interrupted_at(place, partial(work, pool := Pool() if is_first else pool))
        torch.cuda.synchronize()
        made = torch.empty(1, device="cuda").data_ptr()
        public = (part for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] == (0, 0))
        assert any(0 <= made - part["address"] < part["total_size"] for part in public)
        assert_plays(pool.capture(layer, inputs, WEIGHTS), layer, inputs)


@gpu
def test_no_finaliser_of_the_users_runs_in_a_capture():
    class Garbage:
        def __del__(self):
            count.add_(1)

    def function(x):
        return [x + len([[] for _ in range(200_000)])]

    def make_garbage_then(x):
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        return function(x)

    count, x = torch.zeros(1, device="cuda"), randn(8)
    graph = Pool().capture(make_garbage_then, [x])
    gc.collect()
    for _ in range(3):
        assert_plays(graph, function, [x])
    assert count.item() == 1
