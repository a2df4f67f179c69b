"""Fakes for CUDA graphs and for a GPU's attention, so that replay's logic for a GPU runs without one."""

import ctypes
import subprocess

import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from torch import Tensor

from hf_fastnorm import _compat
from hf_fastnorm.bits import differing
from hf_fastnorm.replay import linear, player
from hf_fastnorm.replay.attention import buckets, kinds, padding
from hf_fastnorm.replay.counting import uncounted
from hf_fastnorm.replay.cuda import cache, decoding
from hf_fastnorm.replay.cuda.layouts import staging_for


class FakeGraph:
    """Like a real one it bakes in its numbers, its weights' memory and its shapes, and works on copies of the rest."""

    nodes = 10

    def __init__(self, function, inputs, in_place):
        self._function, self._in_place = function, in_place
        self._baked = [
            value.detach() if place in in_place else staging_for(value) if isinstance(value, Tensor) else value
            for place, value in enumerate(inputs)
        ]
        self._run(inputs)

    def is_stale(self, inputs):
        return any(inputs[place].data_ptr() != self._baked[place].data_ptr() for place in self._in_place)

    def play(self, *inputs):
        with uncounted(FakePool.counters()):
            return None if self.is_stale(inputs) else self._run(inputs)

    def _run(self, inputs):
        staged = list(self._baked)
        for place, value in enumerate(inputs):
            if isinstance(value, Tensor) and place not in self._in_place:
                assert (value.shape, value.stride()) == (staged[place].shape, staged[place].stride())
                staged[place] = torch.empty(0, dtype=value.dtype).set_(
                    value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride()
                )
        return self._function(*staged)


class FakePool:
    bytes, captures = 0, 0

    def capture(self, function, inputs, in_place):
        FakePool.captures += 1
        return FakeGraph(function, inputs, in_place)

    @staticmethod
    def counters():
        segments = filter(None, (reference() for reference in cache.GraphCache.shared().segments))
        return [counter for segment in segments for counter in segment._counters]


@pytest.fixture
def fake_graphs(monkeypatch):
    monkeypatch.setattr(player, "GRAPH_DEVICE", "cpu")
    monkeypatch.setattr(linear, "product_loop", lambda: 0)  # as on a GPU
    monkeypatch.setattr(cache, "Pool", FakePool)
    monkeypatch.setattr(cache, "current_stream", lambda device: 0)
    monkeypatch.setattr(cache, "ALIGNMENT", 64)  # as a CPU's allocator has it
    monkeypatch.setattr(cache.GraphCache, "_latest", staticmethod(lambda: None))
    monkeypatch.setattr(decoding, "is_capturing", lambda: False)
    monkeypatch.setattr(kinds, "backend_of", lambda *_: torch.nn.attention.SDPBackend.MATH)
    monkeypatch.setattr(FakePool, "captures", 0)


ON_THE_HOST = """
#define __global__
#define __grid_constant__
struct alignas(16) int4 { int x, y, z, w; };
static thread_local struct { unsigned x; } blockIdx, threadIdx, blockDim, gridDim;
#include "padding.cu"
extern "C" void launch(unsigned blocks, unsigned threads, const Arguments* arguments) {
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) padding(*arguments);
}
"""


@pytest.fixture(scope="session")
def padding_on_the_host(tmp_path_factory):
    """The kernel's own source, compiled for the CPU."""
    path = tmp_path_factory.mktemp("padding") / "padding.so"
    command = ["c++", "-O1", "-shared", "-fPIC", f"-I{ROOT}/csrc/cuda", "-xc++", "-", "-o", path]
    subprocess.run(command, input=ON_THE_HOST, text=True, check=True)
    library = ctypes.CDLL(path)
    return lambda device, blocks, arguments: library.launch(blocks, padding.THREADS, arguments)


class FakeAttention:
    """Checks the padding and strips it. The bits are wrong if the length and the padded length differ in `class_of`."""

    def __init__(self):
        self.backend, self.class_of, self.ends = kinds.CUDNN, lambda length: 0, []

    def __call__(self, query, keys, values, bias, options):
        end, length = keys.shape[2], int(values[0, 0].ne(0).any(-1).nonzero().max()) + 1
        assert (
            not values[:, :, length:].any() and not differing(keys[:, :, length:], keys[:, :, length - 1, None]).any()
        )
        assert options.is_causal or bias[..., length:].isneginf().all()
        self.ends.append(end)
        rows = length if query.shape[2] == end else query.shape[2]
        bias = None if bias is None or not bias[..., :rows, :length].any() else bias[..., :rows, :length].contiguous()
        true = query[:, :, :rows], keys[:, :, :length], values[:, :, :length], bias
        result = F.scaled_dot_product_attention(*true, **options._asdict())
        result *= 1 if self.class_of(length) == self.class_of(end) else 1.01
        return F.pad(result, (0, 0, 0, query.shape[2] - rows), value=torch.nan)

    def flash(self, query, keys, values, query_starts, key_starts, _, end, *__, scale, seqused_k):
        batch, length = len(query), int(seqused_k[0])
        assert query_starts.tolist() == [*range(batch + 1)] and key_starts.equal(query_starts * end)
        assert seqused_k.tolist() == [length] * batch and query.shape[1] > keys.shape[1]
        self.ends.append(end)
        keys, values = (each.unflatten(0, (batch, end)).transpose(1, 2)[:, :, :length] for each in (keys, values))
        return (F.scaled_dot_product_attention(query[:, :, None], keys, values, scale=scale, enable_gqa=True)[:, :, 0],)


@pytest.fixture
def fake_attention(fake_graphs, padding_on_the_host, monkeypatch, tmp_path):
    fake = FakeAttention()
    monkeypatch.setenv("HF_FASTNORM_CACHE", str(tmp_path))
    monkeypatch.setattr(padding, "launch", padding_on_the_host)
    monkeypatch.setattr(padding, "torch_attention", fake)
    monkeypatch.setattr(_compat, "flash_attention", fake.flash)
    monkeypatch.setattr(kinds, "backend_of", lambda *_: type(fake.backend)(int(fake.backend)))  # a new object
    monkeypatch.setattr(buckets, "objection", lambda kind: None)
    monkeypatch.setattr(buckets, "_platform", str)
    monkeypatch.setattr("hf_fastnorm.replay.attention.comparison.MAX_TRIALS", 2)
    buckets._shared.cache_clear()
    yield fake
    buckets._shared.cache_clear()
