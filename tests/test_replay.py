"""Replay gives stock's results in every way of generating, and leaves the caller's things to the caller."""

import copy
import gc
import pickle
import threading
import weakref
from functools import partial

import pytest
import torch
import transformers
from replaying import (
    Decoder,
    Race,
    assert_generate_alike,
    gaps,
    generated,
    graphs,
    layer_calls,
    layers,
    repeated,
    replayed_calls,
    replaying,
    twins,
)
from support import SMOLLM, all_calls, assert_same, tokens

from hf_fastnorm import compare, patch_model, report, unpatch_model
from hf_fastnorm.patching import site_steps
from hf_fastnorm.patching.patch import patch_of
from hf_fastnorm.replay import stack

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
def test_decoding_has_gaps_only_at_the_cache_and_attention(model_type, device, dtype):
    stock, patched = twins(model_type, device, dtype, replay="auto")
    assert_generate_alike(stock, patched)
    assert {gap.rpartition(".")[2] for gap in gaps(patched)} == {"update", "sdpa_attention_forward"}
    assert replayed_calls(patched) >= 9
    assert graphs(patched) == (2 * 2 + 1 if device == "cuda" else 0)  # the rotary tables have one


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 4}, {"prompt_lookup_num_tokens": 2, "batch": 1, "count": 24}, {"penalty_alpha": None, "batch": 1}],
    ids=["beams", "prompt lookup", "one sequence"],
)
def test_modes_of_generation(options, device):
    stock, patched = twins(device=device)
    assert_generate_alike(stock, patched, **options)
    assert_generate_alike(stock, patched, num_beams=2)


def test_sampling_leaves_the_same_random_state(device):
    results = []
    for model in twins(device=device):
        torch.manual_seed(5)
        results.append((*generated(model, do_sample=True), torch.rand(4, device=device)))
    assert_same(*results)
    assert replayed_calls(model)


def test_dropout_is_a_gap_and_draws_as_stock_does(device):
    results = []
    for model in twins("bert", device):
        torch.manual_seed(5)
        results.append([model.train()(tokens(device))[0] for _ in range(7)] + [torch.rand(4, device=device)])
    assert_same(*results)
    assert replayed_calls(model) and "dropout" in " ".join(gaps(model)).lower()


def test_assisted_decoding(device):
    stock, patched = twins(device=device)
    stock_draft, patched_draft = twins(device=device, num_hidden_layers=1)
    with replaying(patched_draft):
        actual = generated(patched, 12, 1, assistant_model=patched_draft, min_new_tokens=None)
    assert_same(actual, generated(stock, 12, 1, assistant_model=stock_draft, min_new_tokens=None))


def test_a_padded_batch(device):
    mask = torch.ones(2, 9, dtype=torch.long, device=device)
    mask[0, :4] = 0
    assert_generate_alike(*twins(device=device), attention_mask=mask)


def test_a_static_cache(device):
    assert_generate_alike(*twins(device=device), cache_implementation="static", disable_compile=True)


def test_a_sliding_window_that_fills_up(device):
    assert_generate_alike(*twins("mistral", device, sliding_window=16), count=16)


def test_dynamic_rope_across_its_limit(device):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    assert_generate_alike(*twins(device=device, max_position_embeddings=16, rope_scaling=rope), count=16)


def test_experts_are_a_gap_and_the_rest_replays(device):
    stock, patched = twins("mixtral", device, num_local_experts=4)
    assert_generate_alike(stock, patched)
    assert not any("Attention" in gap for gap in gaps(patched))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_encoder_has_no_gaps(mode, device, dtype):
    stock, patched = twins("bert", device, dtype, replay="auto")
    with mode(), replaying(patched):
        for padding in range(1, 8):
            mask = (torch.arange(9, device=device) < torch.tensor([[9], [9 - padding]], device=device)).long()
            inputs = {"input_ids": torch.randint(3, 30, (2, 9), device=device), "attention_mask": mask}
            assert_same(patched(**inputs)[0], stock(**inputs)[0])
    assert not gaps(patched)


def test_what_a_call_gave_is_not_overwritten(device):
    kept = []
    for model in twins(device=device):
        decoder = Decoder(model)
        outputs = [decoder.step(output_hidden_states=step > 6) for step in range(12)]
        cache = [(layer.keys, layer.values) for layer in decoder.cache.layers]
        kept.append([[each.logits for each in outputs], [each.hidden_states for each in outputs[7:]], cache])
    assert_same(*kept)
    assert replayed_calls(model)


def test_regions_count_replayed_calls_like_any_other(device):
    counts = []
    for replay in (False, True):
        _, patched = twins(device=device, replay=replay)
        generated(patched)
        counts.append([all_calls(patched, kind) for kind in ("norm", "rotary", "activation")])
    assert counts[0] == counts[1] and replayed_calls(patched)


def test_like_layers_share_one_script(device):
    _, patched = twins(device=device, num_hidden_layers=4)
    generated(patched)
    tapes = (patch_of(layer).replayer._tapes.values() for layer in patched.model.layers)
    assert len({tape.player for each in tapes for for_one_shape in each for tape in for_one_shape}) == 1


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
def test_a_replayed_region_goes_straight_to_its_kernel(model_type, monkeypatch):
    race = Race(*twins(model_type, dtype=torch.bfloat16))
    before, sites = report(race.models[1]).to_dict()["kernel_calls"], []
    call_site = site_steps._within
    monkeypatch.setattr(site_steps, "_within", lambda *args, **kw: sites.append(args[1]) or call_site(*args, **kw))
    race.step()
    assert report(race.models[1]).to_dict()["kernel_calls"] >= before + 9
    # On a CPU a gated GELU is left to torch.
    assert [site.kind for site in sites] == ["activation"] * 2 * (model_type == "gemma3_text")


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "gpt2", "bert"])
def test_segments_are_handed_every_weight(model_type):
    """A site would find its weights through its module, but a CUDA graph checks only the addresses of its inputs."""
    _, patched = twins(model_type)
    layer = patched.get_submodule(repeated(patched)[0]["name"])
    for _ in range(4):
        patched(tokens(), use_cache=False)
    replayer, handed = patch_of(layer).replayer, set()
    ((tape,),) = (tapes := replayer._tapes).values()
    weights = tape.player.script.weights

    def noting(stretch, segment, *inputs):
        handed.update(id(each) for name, each in zip(stretch.inputs, inputs, strict=True) if name in weights)
        return segment(*inputs)

    segments = [partial(noting, *pair) for pair in zip(tape.player.script.stretches, tape.segments, strict=True)]
    tapes[next(iter(tapes))] = [tape._replace(play=tape.player.bind(segments))]
    patched(tokens(), use_cache=False)
    assert handed >= {*map(id, layer.parameters())}


def test_calls_with_gradients_and_rare_shapes_are_not_replayed(device):
    _, patched = twins("bert", device, replay="auto")
    with torch.enable_grad():
        for _ in range(6):
            patched(tokens(device))
    assert not layer_calls(patched)
    for length in [*range(5, 15)] * 4:
        patched(tokens(device, length=length))
    assert layer_calls(patched) == {"not replayed: its shape had not come often enough": 4 * 40}


def test_a_layer_counts_for_itself_once_the_others_are_not_called():
    _, patched = twins("bert", replay="auto")
    hidden = patched(tokens()).last_hidden_state
    with replaying(patched):
        for _ in range(6):
            patched.encoder.layer[1](hidden)


def test_a_part_that_runs_twice_in_a_call_does_not_hurry_the_layers():
    _, patched = twins(replay="auto")
    rotary = patched.model.rotary_emb
    patched.model.embed_tokens.register_forward_hook(lambda _, args, hidden: (rotary(hidden, args[0]), hidden)[1])
    counts = []
    for _ in range(5):
        patched(tokens(), use_cache=False)
        counts.append(replayed_calls(patched))
    assert counts == [0, 0, 0, 1, 3]


def test_a_shape_that_is_frequent_but_has_no_streak_is_replayed_in_every_layer():
    _, patched = twins("bert", replay=True)
    for length in [*range(5, 13)] * 20:
        patched(tokens(length=length))
    assert all(layer["calls"].get("replayed") for layer in repeated(patched))


def test_auto_leaves_large_inputs_alone():
    _, patched = twins("bert", replay="auto")
    for _ in range(5):
        patched(tokens(batch=32, length=32))
    assert report(patched).replay["encoder.layer.1"].endswith("too large for Python to matter x3")


def test_replay_can_be_switched_off_or_excluded():
    stock, patched = twins(replay=False)
    assert not report(patched).replay
    patched = pickle.loads(pickle.dumps(patch_model(stock, exclude=["*.0.mlp", "*.rotary_emb"])))
    assert report(patched).replay == {
        "model.layers.1": "replay; not called without gradients yet",
        "model.layers.0": "not replayed: a part is excluded by the pattern '*.0.mlp'",
        "model.rotary_emb": "not replayed: excluded by the pattern '*.rotary_emb'",
    }
    generated(patched)
    assert [layer["name"] for layer in layers(patched) if layer["calls"]] == ["model.layers.1"]
    assert not report(unpatch_model(patched)).replay


@pytest.mark.parametrize("value", ["yes", None, 1])
def test_a_bad_value_of_replay_changes_nothing(value):
    stock, _ = twins()
    with pytest.raises(ValueError, match='replay must be "auto", True or False'):
        patch_model(stock, replay=value)
    assert not report(stock).patched


def test_compare_holds_replay_against_the_models_own_code(device):
    _, patched = twins(device=device)
    with replaying(patched):
        assert compare(patched, generated).identical


def test_many_shapes_level_off(device, monkeypatch):
    monkeypatch.setattr(stack, "MOST_SHAPES", 4)
    _, patched = twins("bert", device, num_hidden_layers=1)
    replayer, held = patch_of(patched.encoder.layer[0]).replayer, []
    for length in range(200 if device == "cuda" else 8, 0, -1):
        replayer.stack.credit = stack.ALLOWANCE
        with replaying(patched):
            for _ in range(5):
                patched(tokens(device, length=length + 1))
        held.append(report(patched).to_dict()["replay"]["held_bytes"])
    assert len(replayer.stack.shapes) == 4 and graphs(patched) <= 3 * 4
    assert held[-1] == held[len(held) // 2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_carry_no_recordings_and_make_their_own(duplicate, device):
    stock, patched = twins(device=device)
    assert_generate_alike(stock, patched)
    other = duplicate(patched)
    stacks = {patch_of(layer).replayer.stack for layer in other.model.layers}
    assert not any(each.shapes for each in stacks) and not layer_calls(other)
    assert_generate_alike(stock, other)


@pytest.mark.parametrize("unpatches", [False, True])
def test_recordings_go_with_the_model_or_its_patch(unpatches, device):
    stock, patched = twins(device=device)
    Race(stock, patched)
    layer = patched.model.layers[0]
    recordings, weight = weakref.ref(patch_of(layer).replayer.stack), weakref.ref(layer.mlp.up_proj.weight)
    pool = weakref.ref(recordings().pool)
    gc.collect()
    gc.disable()
    try:
        unpatch_model(patched) if unpatches else None
        del patched, layer
        assert recordings() is None and weight() is None and pool() is None
    finally:
        gc.enable()


def test_recording_keeps_no_weights_alive_without_the_collector(device):
    gc.collect()
    gc.disable()
    try:
        _, patched = twins(device=device)
        with replaying(patched):
            generated(patched)
        weights = [weakref.ref(each) for each in patched.parameters()]
        del patched, _
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_threads_share_a_model_beside_one_that_synchronises(device):
    stock, patched = twins(device=device, replay="auto")
    expected, results, errors, stop = generated(stock), [], [], threading.Event()

    def guarded(work):
        try:
            work()
        except Exception as error:
            errors.append(error)

    def disturb():
        while not stop.wait(0.001):
            torch.multinomial(torch.rand(64, 64, device=device), 1)
            torch.cuda.synchronize() if device == "cuda" else None

    for _ in range(2):  # first with nothing recorded, then with graphs
        works = [disturb, *[lambda: results.extend(generated(patched) for _ in range(2))] * 4]
        threads = [threading.Thread(target=guarded, args=(work,)) for work in works]
        stop.clear()
        for thread in threads:
            thread.start()
        for thread in threads[1:]:
            thread.join()
        stop.set()
        threads[0].join()
        assert_generate_alike(stock, patched, count=24)
    assert not errors and len(results) == 16
    assert_same(results, [expected] * 16)


@pytest.mark.hub
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=["sampled and streamed", "beams"])
def test_smollm_on_real_weights(options, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16).to(device)
    prompt, results, texts = tokenizer("Once upon a time", return_tensors="pt").input_ids.to(device), [], []
    count = 200 if "do_sample" in options or device == "cuda" else 16

    def work(**streaming):
        torch.manual_seed(0)
        results.append(generated(model, count, input_ids=prompt, **options, **streaming))

    for _ in range(2):
        if "do_sample" in options:
            streamer = transformers.TextIteratorStreamer(tokenizer, timeout=120)
            (thread := threading.Thread(target=work, kwargs={"streamer": streamer})).start()
            texts.append("".join(streamer))
            thread.join()
        else:
            work()
        calls = layer_calls(model)
        patch_model(model)
    assert_same(*results)
    assert texts[:1] == texts[1:] and calls["replayed"] > 30 * (count - 6)
