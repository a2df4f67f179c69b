"""Where a trace is cut, and which graphs are kept. A fake for CUDA graphs lets this run without a GPU."""

import weakref

import pytest
import torch
from fake_graphs import FakePool
from replaying import Race, graphs, layers, twins
from support import all_calls, assert_same, tokens
from torch import nn

from hf_fastnorm import patch_model, unpatch_model
from hf_fastnorm.errors import Declined
from hf_fastnorm.patching.patch import patch_of
from hf_fastnorm.replay.cuda import cache

pytestmark = pytest.mark.usefixtures("no_grad", "fake_graphs")


def encode_alike(stock, patched, length):
    assert_same(patched(tokens(length=length))[0], stock(tokens(length=length))[0])


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {}), ("qwen3", {"attn_implementation": "eager"}), ("mistral", {"sliding_window": 4}), ("gpt2", {})],
)
def test_a_growing_cache_stays_between_graphs(model_type, options):
    race = Race(*twins(model_type, **options))
    race.step(4)
    captures = FakePool.captures
    race.change(id, restart=True)
    race.step(20)
    assert 3 <= graphs(race.models[1]) == captures == FakePool.captures <= 7


def test_guesses_after_one_prompt_get_a_graph_for_each_length():
    race = Race(*twins())
    before = FakePool.captures
    for turn in range(30):
        guess, results = tokens(length=3 + turn % 3), []
        for decoder in race.decoders:
            results.append(decoder.model(guess, **{decoder.keyword: decoder.cache}).logits)
            decoder.cache.crop(-guess.shape[1])
        assert_same(*results)
    assert FakePool.captures == before + 3


def test_an_encoder_is_one_graph_from_the_second_time_that_a_length_comes():
    models, counts = twins("bert"), []
    for length in (9, 9, 9, 5, 6, 5, 5, 7, 6, 9):
        encode_alike(*models, length)
        counts.append(graphs(models[1]))
    assert counts == [0, 0, 0, 0, 0, 1, 1, 1, 2, 3]


def test_lengths_that_come_only_twice_are_seldom_captured():
    models = twins("bert")
    for length in range(2, 42):
        for _ in range(2):
            encode_alike(*models, length)
    assert graphs(models[1]) == 8 + 78 // 8


def test_a_number_is_part_of_the_key():
    class Offset(nn.Sequential):
        def forward(self, x, offset):
            return super().forward(x + torch.arange(8) + offset)

    model, x = patch_model(Offset(nn.Linear(8, 8), nn.Tanh())), torch.randn(2, 8)
    for offset in (1, 2, 3, 3, 3, 4, 4, 4, 3):
        assert_same(model(x, offset), model.forward(x, offset))
    assert graphs(model) == 2


def test_a_write_to_what_an_earlier_graph_gave():
    class Writing(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            part = y[0] if y.isfinite().all() else y[1]
            part.mul_(2).add_(1)
            return y * x + 1

    model = patch_model(Writing(nn.Linear(8, 8), nn.Tanh()))
    for x in torch.randn(8, 2, 8):
        assert_same(model(x), model.forward(x))
    assert graphs(model) == 2


def test_moved_weights_are_captured_again():
    race = Race(*twins())
    for _ in range(4):
        race.change(lambda model: [setattr(each, "data", each.data * 1.01) for each in model.parameters()])
    assert graphs(race.models[1]) == 4 and FakePool.captures == 4 * 5


def test_regions_count_launches_like_calls():
    counts = []
    for replay in (False, True):
        models = twins("bert", replay=replay)
        for _ in range(9):
            encode_alike(*models, 9)
        counts.append(all_calls(models[1]))
    assert counts[0] == counts[1] and graphs(models[1])


def test_the_least_recently_used_graphs_go(monkeypatch):
    monkeypatch.setattr(cache, "GRAPH_BYTES", cache.MAX_BYTES // 17)
    models = twins("bert")
    for length in range(3, 30):
        for _ in range(4):
            encode_alike(*models, length)
            encode_alike(*models, 2)
    (segment,) = patch_of(models[1]).replayer.players[0].segmented.segments
    lengths = {key[1][0][1] for key in segment.entries}
    assert lengths == {2, *range(15, 30)}


def test_a_pool_that_has_grown_too_large_is_given_up():
    models = twins("bert")
    for length in (9, 9, 9, 9, 5):
        encode_alike(*models, length)
    pool = cache.GraphCache.shared().pool
    pool.bytes = cache.MAX_BYTES
    encode_alike(*models, 5)
    assert not graphs(models[1]) and cache.GraphCache.shared().pool is not pool


def test_a_capture_that_fails_is_tried_less_and_less(monkeypatch):
    tries = []

    def fail(*_):
        tries.append(None)
        raise Declined("it cannot be")

    monkeypatch.setattr(FakePool, "capture", fail)
    models = twins("bert")
    for _ in range(40):
        encode_alike(*models, 9)
    assert len(tries) == 5 and layers(models[1])[0]["without_graph"] == ["it cannot be"]


@pytest.mark.parametrize("unpatches", [False, True])
def test_graphs_go_with_the_model_or_its_patch(unpatches, no_collector):
    stock, patched = twins()
    Race(stock, patched)
    pool = weakref.ref(cache.GraphCache.shared().pool)
    assert pool() is not None
    if unpatches:
        unpatch_model(patched)
    else:
        del patched
    assert pool() is None
