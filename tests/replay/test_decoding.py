"""A decoding step as one graph, with the cache and attention inside: on fakes without a GPU, and on a real one."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
import transformers
from fake_graphs import FakeGraph
from packaging.version import Version
from replaying import Decoder, Race, generated, graphs, layers, replaying, twins, units
from support import assert_same, randomise_norms, tokens
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from hf_fastnorm import patch_model
from hf_fastnorm.replay.attention import kinds
from hf_fastnorm.replay.cuda import cache, decoding, memory
from hf_fastnorm.replay.replayer import Replayer

pytestmark = pytest.mark.usefixtures("no_grad")
WIDE = {"hidden_size": 256, "head_dim": 64}


@pytest.fixture(params=["fake", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cudnn", "no-cudnn"))])
def place(request):
    """The device and the dtype."""
    if request.param == "fake":
        request.getfixturevalue("fake_attention")
        yield "cpu", torch.float32
        return
    torch.backends.cuda.enable_cudnn_sdp(request.param == "cudnn")
    yield "cuda", torch.bfloat16
    torch.backends.cuda.enable_cudnn_sdp(True)


def step_segments():
    segments = filter(None, (reference() for reference in cache.GraphCache.shared().segments))
    return [each for each in segments if any(node.function is decoding._attend for node in each.trace.nodes)]


def launches():
    return sum(entry.launches for segment in step_segments() for entry in segment.entries.values())


@contextmanager
def launched(at_least):
    before = launches()
    yield
    assert launches() - before >= at_least, [
        (each.why_attention_is_outside, each.objection) for each in step_segments()
    ]


def layouts(decoder):
    tensors = (each for layer in decoder.cache.layers for each in (layer.keys, layer.values))
    return [(each.stride(), each.storage_offset(), each.untyped_storage().nbytes()) for each in tensors]


def assert_caches_alike(race):
    assert_same(*([(each.keys, each.values) for each in decoder.cache.layers] for decoder in race.decoders))
    assert layouts(race.decoders[0]) == layouts(race.decoders[1])


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("qwen3", {"num_key_value_heads": 1}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 40}),
        ("gemma3_text", {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_one_launch_for_a_step_and_the_cache_is_stocks(model_type, options, place):
    race = Race(*twins(model_type, *place, **WIDE, **options))
    with launched(at_least=110):
        for _ in range(130):  # over a bucket's end
            race.step()
            assert_caches_alike(race)
    assert not layers(race.models[1])[0]["without_graph"]


def test_a_deep_step_is_two_graphs(place):
    race = Race(*twins("llama", *place, **WIDE, num_hidden_layers=16))
    with launched(at_least=2 * 5):
        race.step(5)
    assert_caches_alike(race)


def test_a_real_call_can_free_the_old_cache_layer_by_layer(monkeypatch):
    """Neither beside a new trace nor after a dropped play do we hold it."""
    decoder, run, holders = Decoder(twins()[1]), Replayer._run, []

    def counting(self, call, *args, **kwargs):
        if call.args[0] is decoder.model:
            holders.append(sys.getrefcount(decoder.cache.layers[0].keys))
        return run(self, call, *args, **kwargs)

    monkeypatch.setattr(Replayer, "_run", counting)
    with replaying(decoder.model):
        for step in range(8):
            mask = torch.ones(2, decoder.cache.get_seq_length() + 1, dtype=torch.long)
            mask[0, 0] = step < 7  # the last fails a check
            decoder.step(attention_mask=mask)
    assert len(holders) >= 3 and len({*holders}) == 1


@pytest.mark.gpu
def test_without_room_for_two_caches_the_layers_are_replayed_one_by_one(monkeypatch):
    stock, patched = twins("llama", "cuda", torch.bfloat16, **WIDE, num_hidden_layers=16, max_position_embeddings=999)
    ids = tokens("cuda", 8, 250)
    one_cache = 16 * 2 * ids.numel() * stock.config.num_key_value_heads * 64 * 2
    cached = lambda device: torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # noqa: E731
    monkeypatch.setattr(memory, "free_bytes", lambda device: one_cache - cached(device))
    with sdpa_kernel(SDPBackend.MATH), replaying(patched):
        assert_same(generated(patched, 24, input_ids=ids), generated(stock, 24, input_ids=ids))
    assert units(patched) == {f"model.layers.{index}" for index in range(16)}


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}], ids=["greedy", "beams", "sampled"])
@pytest.mark.parametrize("padded", [False, True])
def test_generation(model_type, options, padded, place):
    models = twins(model_type, *place, **WIDE)
    mask = torch.ones_like(tokens(place[0]))
    mask[0, :4] = not padded
    results = []
    with launched(at_least=10):
        for model in models:
            torch.manual_seed(0)
            results.append(generated(model, 24, attention_mask=mask, **options))
    assert_same(*results)


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_an_encoder_decoder(model_type, place):
    sizes = {"vocab_size": 99, "d_model": 256, "decoder_start_token_id": 0, "forced_eos_token_id": None}
    t5 = {"d_kv": 64, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}
    parts = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    bart = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in parts.items()}
    config = AutoConfig.for_model(model_type, **sizes, **(t5 if model_type == "t5" else bart))
    stock = randomise_norms(AutoModelForSeq2SeqLM.from_config(config)).to(*place).eval()
    if stock.config._attn_implementation != "sdpa":
        pytest.skip("this Transformers has only eager attention for it")
    if model_type == "t5" and place[0] == "cuda" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("its position bias has strides that only torch's plain products take")
    patched = patch_model(copy.deepcopy(stock))
    for length in (9, 14):
        options = {"input_ids": tokens(place[0], 1, length), "num_beams": 4}
        with launched(at_least=10):
            assert_same(generated(patched, 24, **options), generated(stock, 24, **options))


def each_tensor(change):
    def edit(decoder):
        for layer in decoder.cache.layers:
            layer.keys, layer.values = change(layer.keys), change(layer.values)

    return edit


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def keep_one_row(decoder):
    each_tensor(lambda tensor: tensor[1:])(decoder)
    decoder.batch = 1


EDITS = {
    "cropped": lambda decoder: decoder.cache.crop(-5),
    "one layer cropped": lambda decoder: decoder.cache.layers[1].crop(-5),
    "reordered": each_tensor(lambda tensor: tensor.flip(0)),
    "deep-copied": lambda decoder: setattr(decoder, "cache", copy.deepcopy(decoder.cache)),
    "edited in place": each_tensor(lambda tensor: tensor.mul_(0.5)),
    "swapped": lambda decoder: decoder.restart(),
    "every other row": each_tensor(lambda tensor: tensor[:, :, ::2]),
    "expanded": each_tensor(lambda tensor: tensor[:1].expand(tensor.shape)),
    "transposed": each_tensor(lambda tensor: tensor.mT.contiguous().mT),
    "channels last": each_tensor(lambda tensor: tensor.contiguous(memory_format=torch.channels_last)),
    "unaligned": each_tensor(shifted),
    "one row kept": keep_one_row,
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_steps(name, place):
    race = Race(*twins("llama", *place, **WIDE))
    race.step(4)
    kept = [[(layer.keys, layer.values) for layer in decoder.cache.layers] for decoder in race.decoders]
    for decoder in race.decoders:
        EDITS[name](decoder)
    with launched(at_least=3):
        for _ in range(8):
            race.step()
            assert_caches_alike(race)
    assert_same(*kept)


def test_what_an_earlier_call_left_in_the_scratch_memory(place):
    race = Race(*twins("llama", *place, **WIDE))
    race.step(10)
    for value in (torch.inf, torch.nan):
        for decoder in race.decoders:
            each_tensor(lambda tensor, value=value: tensor.fill_(value))(decoder)
        race.step(3)
        for decoder in race.decoders:
            decoder.restart()
        with launched(at_least=3):
            race.step(3)
        assert race.decoders[0].step().logits.isfinite().all() and race.decoders[1].step().logits.isfinite().all()


@pytest.mark.parametrize("form", ["a row of padding", "booleans", "floats", "floats for each head"])
def test_masks(form, place):
    race = Race(*twins("llama", *place, **WIDE))
    with launched(at_least=5):
        for _ in range(16):
            length = race.decoders[0].cache.get_seq_length() + 1
            mask = torch.rand(2, 4 if "head" in form else 1, 1, length, device=place[0])
            if form == "a row of padding":
                mask = (mask[:, 0, 0] > 0.3) & torch.tensor([[True], [False]], device=place[0])
            else:
                mask = mask > 0.3 if form == "booleans" else mask.log().to(place[1])
            assert_same(*(decoder.step(attention_mask=mask).logits for decoder in race.decoders))


def test_an_optimisers_step_needs_no_new_graph(place):
    race = Race(*twins("llama", *place, **WIDE))
    race.step(4)
    before = graphs(race.models[1])
    for model in race.models:
        for parameter in model.parameters():
            parameter.mul_(1.01)
    with launched(at_least=4):
        race.step(4)
    assert graphs(race.models[1]) == before


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cudnn", "no-cudnn"], indirect=True)
def test_eight_threads(place):
    stock, patched = twins("qwen3", *place, **WIDE)
    prompts = [tokens("cuda", 1, length) for length in range(5, 120, 5)]
    with launched(at_least=400), ThreadPoolExecutor(8) as threads:
        found = [*threads.map(lambda ids: generated(patched, 40, input_ids=ids), prompts)]
    assert_same(found, [generated(stock, 40, input_ids=ids) for ids in prompts])


def test_flash_attention_is_given_the_length(fake_attention):
    fake_attention.backend = kinds.FLASH
    for shared_heads in (2, 4):
        race = Race(*twins(num_key_value_heads=shared_heads))
        with launched(at_least=5):
            race.step(8)


def test_without_a_bucket_attention_runs_between_graphs(fake_attention):
    fake_attention.class_of = lambda length: length if length <= 128 else 0
    race = Race(*twins())
    assert "attention runs between graphs" in layers(race.models[1])[0]["without_graph"][0] and not launches()
    with launched(at_least=5):
        race.step(120)
    assert not layers(race.models[1])[0]["without_graph"]


class Cached(nn.Module):
    """`between` stands after the `cat`s, and gives what attention is to read."""

    def __init__(self, between):
        super().__init__()
        self.project, self.out, self.between = nn.Linear(16, 48), nn.Sequential(*[nn.Tanh()] * 12), between

    def forward(self, x, state):
        query, keys, values = self.project(x).chunk(3, -1)
        state[:] = torch.cat([state[0], keys], dim=2), torch.cat([state[1], values], dim=2)
        return self.out(F.scaled_dot_product_attention(*self.between(query, *state, keys)))


@pytest.mark.parametrize(
    ("between", "is_inside"),
    [
        (lambda q, k, v, new: (q, k, v), True),
        (lambda q, k, v, new: (q * k.shape[3], k, v), True),
        (lambda q, k, v, new: (q / k.shape[2], k, v), False),
        (lambda q, k, v, new: (q, k[:, :, -3:], v[:, :, -3:]), False),
        (lambda q, k, v, new: (q, k, k), False),
        (lambda q, k, v, new: (q, v, k), True),
        (lambda q, k, v, new: (q + k[:, :, :1], k, v), False),
        (lambda q, k, v, new: (q, k.mul_(0.9), v), False),
        (lambda q, k, v, new: (q + new.mul_(2), k, v), False),
        (lambda q, k, v, new: (q if k.shape[2] % 7 else -q, k, v), False),
    ],
)
def test_code_between_the_cats_and_attention(between, is_inside, fake_attention):
    stock = Cached(between)
    patched, start = patch_model(copy.deepcopy(stock), replay=True), torch.randn(2, 1, 2, 3, 16)
    states = [[*start], [*start.clone()]]
    for x in torch.randn(20, 1, 2, 1, 16):
        assert_same(patched(x, states[1]), stock(x, states[0]))
        assert_same(*states)
    assert launches() or not is_inside


def test_a_rejected_graph_leaves_nothing_in_the_cache(fake_attention, monkeypatch):
    run, rejected = FakeGraph.play, []

    def with_other_bits(self, *inputs):
        rejected.append(self)
        is_copied = (
            at not in self._in_place and getattr(x, "dtype", None) == torch.float32 for at, x in enumerate(inputs)
        )
        return run(self, *(each * 1.001 if changes else each for each, changes in zip(inputs, is_copied, strict=True)))

    monkeypatch.setattr(FakeGraph, "play", with_other_bits)
    race = Race(*twins(**WIDE))
    assert rejected and not launches()
    assert_caches_alike(race)


def test_keys_that_are_too_large_for_a_graph_cost_no_search(fake_attention, monkeypatch):
    fake_attention.backend = kinds.FLASH
    monkeypatch.setattr(decoding, "MAX_BYTES", 16)
    race = Race(*twins(**WIDE))
    assert "too much" in layers(race.models[1])[0]["without_graph"][0] and not fake_attention.ends
