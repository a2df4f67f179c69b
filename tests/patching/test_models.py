"""The main job: Llama, Gemma and BERT give the same bits, on the kernels."""

import pytest
import torch
import transformers
from support import (
    SMOLLM,
    all_calls,
    assert_on_kernels,
    assert_same,
    small_model,
    tokens,
    with_patched_copy,
)
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from hf_fastnorm import report
from hf_fastnorm.bits import same_bits

pytestmark = pytest.mark.usefixtures("no_grad")

DECODING = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True},
    "beam": {"do_sample": False, "num_beams": 3},
}
SENTENCES = ["The same bits, only sooner.", "A second sentence, which is longer than the first one was."]


def assert_same_generation(stock, patched, inputs, **options):
    results = []
    for model in (stock, patched):
        torch.manual_seed(1)
        generated = model.generate(
            **inputs, **options, min_new_tokens=8, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
        )
        results.append((generated.sequences, *generated.logits))
    assert len(results[0]) == 9
    assert_same(*results)


def assert_same_hidden_states(stock, patched, inputs):
    assert_same(*(model(**inputs, output_hidden_states=True).hidden_states for model in (patched, stock)))


@pytest.mark.parametrize("model_type", ["llama", "gemma"])
def test_decoders(model_type, target, dtype):
    device, backend = target
    stock, patched = with_patched_copy(small_model(model_type, dtype, device), backend=backend)
    inputs = {"input_ids": tokens(device), "attention_mask": torch.ones_like(tokens(device))}
    for options in DECODING.values():
        assert_same_generation(stock, patched, inputs, **options)
    assert all_calls(patched)[f"{backend} with add"] * 5 == all_calls(patched).total() * 2
    assert_same_hidden_states(stock, patched, inputs)  # Transformers 4 wraps each layer's own `forward` for these
    assert_on_kernels(patched, backend)
    assert len(report(patched).patched) == 5


def test_bert(target, dtype):
    device, backend = target
    stock, patched = with_patched_copy(small_model("bert", dtype, device), backend=backend)
    assert_same_hidden_states(stock, patched, {"input_ids": tokens(device)})
    assert_on_kernels(patched, backend)
    # Transformers 4 adds the position embeddings in place, inside a branch.
    assert all_calls(patched)[f"{backend} with add"] == (4 if transformers.__version__.startswith("4.") else 5)
    assert {"encoder.layer.0.attention.output", "encoder.layer.0.output"} <= set(report(patched).fused)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "bert", "olmo"])
def test_autocast(model_type, device):
    stock, patched = with_patched_copy(small_model(model_type, device=device))
    for enabled in (False, True, False):
        with torch.autocast(device, torch.bfloat16, enabled):
            assert_same_hidden_states(stock, patched, {"input_ids": tokens(device)})
    assert_on_kernels(patched, device)


def test_batch_invariant_numerics(target):
    device, backend = target
    stock, patched = with_patched_copy(small_model("llama", device=device), numerics="batch_invariant", backend=backend)
    torch.testing.assert_close(patched(tokens(device)).logits, stock(tokens(device)).logits)
    x = torch.randn(40, 192, device=device)
    assert same_bits(patched.model.norm(x[3:4]), patched.model.norm(x)[3:4])
    assert_on_kernels(patched, backend)


@pytest.mark.hub
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_pretrained_decoder(dtype):
    stock, patched = with_patched_copy(AutoModelForCausalLM.from_pretrained(SMOLLM).to(dtype))
    inputs = AutoTokenizer.from_pretrained(SMOLLM)(SENTENCES[0], return_tensors="pt")
    assert_same_generation(stock, patched, inputs, do_sample=False)
    assert_on_kernels(patched, "cpu")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"])
def test_pretrained_encoder(name, device, dtype):
    stock, patched = with_patched_copy(AutoModel.from_pretrained(name).to(device, dtype))
    inputs = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt").to(device)
    assert_same_hidden_states(stock, patched, inputs)
    assert_on_kernels(patched, device)
