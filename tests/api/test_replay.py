"""Replay gives stock's results in every way of generating, and leaves the caller's things to the caller."""

import copy
import gc
import pickle
import threading
import weakref
from contextlib import nullcontext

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
    python_calls,
    replayed_calls,
    replaying,
    twins,
    units,
    without_python,
)
from support import SMOLLM, all_calls, assert_same, randomise_norms, tokens

from hf_fastnorm import compare, patch_model, report, unpatch_model

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "gpt2"])
def test_a_decoder_is_replayed_whole(model_type, device, dtype):
    stock, patched = twins(model_type, device, dtype, replay="auto")
    assert_generate_alike(stock, patched)
    for length in (5, 8, 6, 7):
        generated(patched, 1, input_ids=tokens(device, length=length))
    with without_python():
        actual = generated(patched, 20, input_ids=tokens(device, 2, length=13))
    assert_same(actual, generated(stock, 20, input_ids=tokens(device, 2, length=13)))
    assert units(patched) == {""} and not gaps(patched)


def test_a_longer_cache_takes_no_more_graphs(device):
    race = Race(*twins(device=device, num_hidden_layers=3))
    before = graphs(race.models[1])
    race.step(20)
    race.change(id, restart=True)
    assert graphs(race.models[1]) == before
    assert before in ((4, 5) if device == "cuda" else (0,))  # around each attention, and maybe one for the embedding


def test_a_vision_transformer_is_replayed_whole(device):
    config = transformers.ViTConfig(
        hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=96, image_size=32, patch_size=8
    )
    stock = randomise_norms(transformers.ViTModel(config)).to(device).eval()
    patched = patch_model(copy.deepcopy(stock))
    with replaying(patched):
        for batch in (1, 2, 3, 2, 2, 5):
            pixels = torch.randn(batch, 3, 32, 32, device=device)
            assert_same(patched(pixels).to_tuple(), stock(pixels).to_tuple())
    assert units(patched) == {""}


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


def test_dropout_runs_its_own_python_and_draws_as_stock_does(device):
    results = []
    for model in twins("bert", device):
        torch.manual_seed(5)
        results.append([model.train()(tokens(device))[0] for _ in range(7)] + [torch.rand(4, device=device)])
    assert_same(*results)
    assert replayed_calls(model) and "draws random numbers" in report(model).replay["encoder.layer.0"]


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
    assert_generate_alike(*twins(device=device), count=16, cache_implementation="static", disable_compile=True)


def test_an_encoder_decoder_with_beams(device):
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=96, num_layers=2, decoder_start_token_id=0)
    stock = randomise_norms(transformers.T5ForConditionalGeneration(config)).to(device).eval()
    patched = patch_model(copy.deepcopy(stock))
    for length in (9, 5):
        assert_generate_alike(stock, patched, count=16, num_beams=2, input_ids=tokens(device, length=length))


def test_a_sliding_window_that_fills_up(device):
    assert_generate_alike(*twins("mistral", device, sliding_window=16), count=16)


def test_dynamic_rope_across_its_limit(device):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    assert_generate_alike(*twins(device=device, max_position_embeddings=16, rope_scaling=rope), count=16)


def test_a_loop_over_experts_runs_its_python_and_the_rest_replays(device):
    stock, patched = twins("mixtral", device, num_local_experts=4, experts_implementation="eager")
    assert_generate_alike(stock, patched, count=20)
    assert gaps(patched) and not any("attn" in gap for gap in gaps(patched))
    assert any(label.startswith("replayed in parts: ") for label in layer_calls(patched))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_encoder_is_replayed_whole(mode, device, dtype):
    stock, patched = twins("bert", device, dtype, replay="auto")
    with mode(), replaying(patched):
        for padding in range(1, 8):
            mask = (torch.arange(9, device=device) < torch.tensor([[9], [9 - padding]], device=device)).long()
            inputs = {"input_ids": torch.randint(3, 30, (2, 9), device=device), "attention_mask": mask}
            assert_same(patched(**inputs)[0], stock(**inputs)[0])
    assert units(patched) == {""}


def test_an_encoder_at_sizes_that_it_was_not_traced_at(device):
    stock, patched = twins("bert", device, max_position_embeddings=32)
    for _ in range(3):
        patched(tokens(device, 4, 4))  # as many rows and tokens as it has heads
    for batch, length in [(1, 2), (4, 5), (3, 4), (2, 32)]:
        ids = tokens(device, batch, length)
        for given in (ids, ids.T.contiguous().T, torch.cat([ids, ids], 1)[:, 1 : length + 1]):
            with without_python():
                actual = patched(given).to_tuple()
            assert_same(actual, stock(given).to_tuple())
    assert_same(patched(tokens(device, 1, 1)).to_tuple(), stock(tokens(device, 1, 1)).to_tuple())
    for ids in (tokens(device, 1, 33), tokens(device, 0, 4), tokens(device, 2, 0)):
        outcomes = []
        for model in (stock, patched):
            try:
                outcomes.append(model(ids)[0].shape)
            except (RuntimeError, IndexError) as error:
                outcomes.append((type(error), str(error)))
        assert outcomes[0] == outcomes[1]


def test_padded_and_unpadded_batches_in_turn(device):
    stock, patched = twins("bert", device)
    for turn in range(80):
        ids = tokens(device, length=5 + turn % 3)
        mask = torch.ones_like(ids)
        mask[0, -1] = turn % 2
        with without_python() if turn > 74 else nullcontext():
            actual = patched(ids, mask)[0]
        assert_same(actual, stock(ids, mask)[0])


def test_a_result_has_the_aliases_of_stock(device):
    _, patched = twins("bert", device)
    for _ in range(8):
        patched(tokens(device), output_hidden_states=True)
    with without_python():
        first, second = (patched(tokens(device), output_hidden_states=True) for _ in range(2))
    assert first.hidden_states[-1] is first.last_hidden_state is first["last_hidden_state"] is first[0]
    assert type(first).__name__.startswith("BaseModelOutput") and first is not second
    assert first[0].data_ptr() != second[0].data_ptr() and first.attentions is None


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


def test_a_call_with_labels_keeps_its_loss_and_replays_the_rest(device):
    stock, patched = twins(device=device)
    with replaying(patched):
        for _ in range(8):
            assert_same(*(model(tokens(device), labels=tokens(device)).loss for model in (patched, stock)))
    assert all_calls(patched, "loss").total() == 8 and units(patched) == {"model"}


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its Mamba needs an older `kernels`")
def test_a_recurrent_state_is_written_as_in_stock(device):
    config = transformers.MambaConfig(vocab_size=64, hidden_size=32, num_hidden_layers=2, state_size=4)
    stock = randomise_norms(transformers.MambaForCausalLM(config)).to(device).eval()
    assert_generate_alike(stock, patch_model(copy.deepcopy(stock)), count=16)


def test_calls_with_gradients_are_not_replayed(device):
    _, patched = twins("bert", device, replay="auto")
    with torch.enable_grad():
        for _ in range(6):
            patched(tokens(device))
    assert layer_calls(patched) == {"not replayed: gradients were on": 12}


def test_the_third_call_is_traced_and_the_fourth_played():
    _, patched = twins(replay="auto")
    counts = []
    for length in range(5, 10):
        patched(tokens(length=length))
        counts.append(replayed_calls(patched))
    assert counts == [0, 0, 0, 2, 4]


def test_prompts_between_replies_are_traced_only_once_they_have_cost_as_much():
    _, patched = twins(replay="auto")
    for turn in range(40):
        with python_calls(type(patched.model.layers[0].mlp.act_fn).forward) as calls:
            generated(patched, 4, input_ids=tokens(length=5 + turn))
        assert turn in (0, 32, 33, 34) or len(calls) == (2 if turn < 32 else 0)


def test_a_part_is_replayed_when_it_is_called_by_itself():
    _, patched = twins("bert", replay="auto")
    hidden = patched(tokens()).last_hidden_state
    with replaying(patched):
        for _ in range(6):
            patched.encoder.layer[1](hidden)
    assert units(patched) == {None, "encoder.layer.1"}


def test_a_module_that_generates_in_its_forward_does_not_hold_its_model_back():
    class Chat(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids):
            return generated(self.model, input_ids=ids)

    stock, patched = map(Chat, twins())
    with replaying(patch_model(patched)):
        assert_same(patched(tokens()), stock(tokens()))
    assert units(patched) == {"model"}


def test_auto_leaves_large_inputs_alone():
    _, patched = twins("bert", replay="auto")
    for _ in range(5):
        patched(tokens(batch=64, length=64))
    assert report(patched).replay["encoder.layer.1"].endswith("too large for Python to matter x5")


def test_the_small_parts_of_a_large_call_are_not_traced():
    _, patched = twins(replay="auto", intermediate_size=8192)  # its attention alone would count as small
    for _ in range(5):
        with python_calls(torch.nn.Linear.forward) as calls:
            patched(tokens(batch=4, length=32))
    assert len(calls) == sum(isinstance(module, torch.nn.Linear) for module in patched.modules())


def test_replay_can_be_switched_off_or_excluded():
    stock, patched = twins(replay=False)
    assert not report(patched).replay
    patched = pickle.loads(pickle.dumps(patch_model(stock, exclude=["*.0.mlp"])))
    assert report(patched).replay["model.layers.1"] == "replay; not called yet"
    assert report(stock).replay["model.layers.0"] == "not replayed: a part is excluded by the pattern '*.0.mlp'"
    with python_calls(type(stock.model.layers[0].mlp.act_fn).forward) as calls:
        generated(patched, 20)
    assert 20 <= len(calls) < 40 and units(patched) - {None} == {"model.layers.1"}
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


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_carry_no_traces_and_make_their_own(duplicate, device):
    stock, patched = twins(device=device)
    assert_generate_alike(stock, patched)
    other = duplicate(patched)
    assert not layer_calls(other) and not graphs(other)
    assert_generate_alike(stock, other)


def test_tracing_keeps_no_weights_alive_without_the_collector(device):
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

    for _ in range(2):  # first with nothing traced, then with graphs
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
