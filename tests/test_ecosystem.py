"""Patched models inside the libraries that people use them with."""

import copy

import pytest
import torch
from support import SMOLLM, all_calls, assert_on_kernels, assert_same, randn, small_model, tokens, with_patched_copy
from torch import nn
from transformers import AutoModelForCausalLM, pipeline

from hf_fastnorm import patch_model, report, unpatch_model, verify

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.hub
def test_pipeline():
    generator = pipeline("text-generation", SMOLLM, device="cpu")
    options = {"max_new_tokens": 8, "do_sample": False}
    expected = generator("Gravity is", **options)
    with pytest.raises(TypeError, match=r"pass its `\.model`"):
        patch_model(generator)
    patch_model(generator.model)
    assert generator("Gravity is", **options) == expected
    assert_on_kernels(generator.model, "cpu")


@pytest.mark.hub
def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model, sentences = (
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"),
        ["One.", "And another."],
    )
    expected = model.encode(sentences, convert_to_tensor=True)
    assert_same(patch_model(model).encode(sentences, convert_to_tensor=True), expected)
    assert_on_kernels(model, "cpu")
    assert not report(model).skipped


@pytest.mark.parametrize("order", ["patch first", "wrap first"])
def test_peft_with_modules_to_save(order, device):
    from peft import LoraConfig, get_peft_model

    def wrapped(model):
        torch.manual_seed(1)
        config = LoraConfig(
            target_modules=["q_proj"], init_lora_weights=False, modules_to_save=["post_attention_layernorm"]
        )
        model = get_peft_model(model, config)
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.mul_(1.5)
        return model

    base = small_model("llama", device=device)
    stock = wrapped(copy.deepcopy(base))
    patched = wrapped(patch_model(base)) if order == "patch first" else patch_model(wrapped(base))
    assert_same(patched(tokens(device)).logits, stock(tokens(device)).logits)
    with patched.disable_adapter(), stock.disable_adapter():
        assert_same(patched(tokens(device)).logits, stock(tokens(device)).logits)
    assert_on_kernels(patched, device)
    assert not report(patched).skipped


def device_map(device):
    main = 0 if device == "cuda" else "cpu"
    everything = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head"], main)
    return {**everything, "model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": "disk"}


@pytest.mark.parametrize("order", ["patch first", "offload first"])
@pytest.mark.parametrize("where", ["device_map", "cpu_offload"])
def test_offload(order, where, device, tmp_path):
    from accelerate import cpu_offload, dispatch_model
    from accelerate.hooks import remove_hook_from_submodules

    def offloaded(model):
        if where == "cpu_offload":
            return cpu_offload(model, torch.device(device))
        return dispatch_model(model, device_map(device), offload_dir=tmp_path)

    model = small_model("llama")
    expected = copy.deepcopy(model).to(device)(tokens(device)).logits
    model = offloaded(patch_model(model)) if order == "patch first" else patch_model(offloaded(model))
    assert model.model.norm.weight.is_meta
    assert_same(model(tokens(device)).logits, expected)
    assert_on_kernels(model, device)
    assert verify(model, tokens(device)).identical

    assert_same(unpatch_model(model)(tokens(device)).logits, expected)
    remove_hook_from_submodules(patch_model(model))
    assert len(report(patch_model(model)).patched) == 5
    assert all(module.forward.__self__ is module for module in unpatch_model(model).modules())


def test_loading_with_a_device_map(device, tmp_path):
    small_model("llama").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=device_map(device), offload_folder=tmp_path / "offload"
    )
    assert verify(patch_model(model), tokens(device)).identical
    assert_on_kernels(model, device)


def test_a_hook_that_supplies_the_weight():
    stock, patched = with_patched_copy(small_model("llama"))
    norm = patched.model.layers[0].post_attention_layernorm
    weight = norm.weight
    del norm.weight
    norm.register_forward_pre_hook(lambda module, _: setattr(module, "weight", weight.detach()))
    norm.register_forward_hook(lambda module, *_: delattr(module, "weight"))
    assert_same(patched(tokens()).logits, stock(tokens()).logits)
    assert_on_kernels(patched, "cpu")


def test_data_parallel_replicas_use_their_own_weights():
    patched, x = patch_model(nn.LayerNorm(64)), randn(3, 64)
    patched(x)
    replica = patched._replicate_for_data_parallel()
    replica.weight, replica.bias = randn(64), randn(64)
    assert_same(replica(x), nn.functional.layer_norm(x, (64,), replica.weight, replica.bias))
    assert all_calls(patched) == {"cpu": 2}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_see_the_original_operations():
    stock, patched = with_patched_copy(small_model("llama").model.norm)
    x, other = randn(3, 192), randn(3, 192)
    patched(x)
    assert_same(torch.jit.trace(patched, x, check_trace=False)(other), stock(other))
    assert_same(torch.fx.symbolic_trace(nn.Sequential(patched))(other), stock(other))
