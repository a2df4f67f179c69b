"""What only CUDA graphs can get wrong: streams, flags, memory, and other people's captures."""

import gc
import random

import pytest
import torch
from replaying import (
    Race,
    assert_generate_alike,
    graphs,
    replaying,
    twins,
)
from support import assert_same, tokens
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader
from transformers import DynamicCache

from hf_fastnorm import report

pytestmark = pytest.mark.usefixtures("no_grad")
gpu = pytest.mark.gpu


def encoders():
    """Two that give the same, with the second replayed."""
    stock, patched = twins("bert", "cuda")
    assert_encode_alike(stock, patched)
    return stock, patched


def assert_encode_alike(stock, patched):
    with replaying(patched):
        for _ in range(6):
            ids = torch.randint(3, 30, (2, 9), device="cuda")
            assert_same(patched(ids)[0], stock(ids)[0])


@gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_captures_while_a_data_loader_pins_memory():
    stock, patched = twins("bert", "cuda", replay="auto")
    rows = torch.randint(3, 30, (48, 9))
    with replaying(patched):
        for ids in DataLoader(rows, batch_size=2, num_workers=1, pin_memory=True):
            assert ids.is_pinned()
            assert_same(patched(ids.cuda())[0], stock(ids.cuda())[0])


@gpu
@pytest.mark.parametrize(
    ("name", "dtype"), [("allow_tf32", torch.float32), ("allow_bf16_reduced_precision_reduction", torch.bfloat16)]
)
def test_matrix_flags(name, dtype, monkeypatch):
    race = Race(*twins(device="cuda", dtype=dtype))
    monkeypatch.setattr(torch.backends.cuda.matmul, name, not getattr(torch.backends.cuda.matmul, name))
    race.change(id)


@gpu
def test_the_choice_of_attention_kernel():
    models = encoders()
    with sdpa_kernel(SDPBackend.MATH):
        assert_encode_alike(*models)
    assert_encode_alike(*models)


@gpu
def test_two_streams_at_once():
    stock, patched = encoders()
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs = [torch.randint(3, 30, (2, 9), device="cuda") for _ in range(40)]
    torch.cuda.synchronize()
    outputs = []
    for index, ids in enumerate(inputs):
        with torch.cuda.stream(streams[index % 2]):
            torch.cuda._sleep(2_000_000 * (index % 3))
            outputs.append(patched(ids)[0])
    torch.cuda.synchronize()
    assert_same(outputs, [stock(ids)[0] for ids in inputs])
    assert graphs(patched) == 3


@gpu
def test_inside_the_users_own_graph():
    stock, patched = encoders()
    hidden, own = torch.randn(2, 9, 192, device="cuda"), torch.cuda.CUDAGraph()
    with replaying(patched):
        for _ in range(6):
            patched.encoder(hidden)
    with torch.cuda.graph(own):
        output = patched.encoder(hidden)[0]
    for _ in range(2):
        hidden.normal_()
        own.replay()
        assert_encode_alike(stock, patched)
        assert_same(output, stock.encoder(hidden)[0])


@gpu
def test_beside_torch_compile_and_after_the_caches_are_emptied():
    race = Race(*twins(device="cuda", dtype=torch.bfloat16))
    compiled, x = torch.compile(lambda x: x @ x, backend="cudagraphs"), torch.randn(64, 64, device="cuda")
    for _ in range(3):
        compiled(x)
        race.step()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    poison = [torch.full((1 << 23,), float("nan"), device="cuda") for _ in range(8)]
    race.settle()
    assert all(each.isnan().all() for each in poison)


@gpu
def test_memory_goes_with_a_second_model():
    stock, patched = twins(device="cuda")
    reserved = []
    for _ in range(4):
        assert_generate_alike(*twins(device="cuda"))
        assert_generate_alike(stock, patched)
        gc.collect()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[1] == reserved[3]
    assert 0 < report(patched).to_dict()["replay"]["held_bytes"] < 1 << 30


@gpu
def test_a_length_is_captured_the_second_time_that_it_comes():
    stock, patched = encoders()
    counts = []
    for length in (5, 6, 5, 5, 7, 6):
        assert_same(patched(tokens("cuda", length=length))[0], stock(tokens("cuda", length=length))[0])
        counts.append(graphs(patched))
    assert counts == [1, 1, 2, 2, 2, 3]


@gpu
def test_memory_levels_off_over_many_shapes():
    stock, patched = twins("bert", "cuda", num_hidden_layers=1)
    chooser, held = random.Random(0), []
    for turn in range(2000):
        ids = torch.randint(3, 30, (chooser.randint(1, 8), chooser.randint(2, 250)), device="cuda")
        actual = [patched(ids)[0] for _ in range(3)]
        if turn % 100 == 99:
            assert_same(actual, [stock(ids)[0]] * 3)
            held.append(report(patched).to_dict()["replay"]["held_bytes"])
    assert graphs(patched) > 700 and held[-1] <= held[len(held) // 2] * 1.25 and held[-1] < 1 << 30


@gpu
def test_a_cache_that_changes_the_matrix_flags(monkeypatch):
    class Switching(DynamicCache):
        def update(self, keys, values, index, *args, **kwargs):
            if self.get_seq_length(index) > 20:
                torch.backends.cuda.matmul.allow_tf32 = index == 0
            return super().update(keys, values, index, *args, **kwargs)

    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    race = Race(*twins(device="cuda"))
    for decoder in race.decoders:
        decoder.cache.__class__ = Switching
    race.settle()
    race.step(16)
