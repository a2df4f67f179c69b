"""Small models that take labels, and a training step for them."""

from collections import Counter

import torch
import transformers
from support import randomise_norms, tokens
from transformers import AutoConfig

PIECES = "torch in pieces"
_DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_GROUPED = {**_DECODER, "num_key_value_heads": 1, "head_dim": 16}
MODELS = {
    "llama": ("CausalLM", _GROUPED),
    "gemma2": ("CausalLM", {**_GROUPED, "final_logit_softcapping": 3.0}),
    "qwen3": ("CausalLM", _GROUPED),
    "gpt2": ("CausalLM", {"n_embd": 32, "n_layer": 1, "n_head": 2}),
    "t5": ("Seq2SeqLM", {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0}),
    "bert": ("MaskedLM", _DECODER),
    "cohere": ("CausalLM", {**_DECODER, "eos_token_id": 1}),
    "granite": ("CausalLM", {**_DECODER, "logits_scaling": 3.0}),
    "mixtral": ("CausalLM", {**_GROUPED, "num_local_experts": 4, "output_router_logits": True}),
}
GPU_VOCABULARIES = {"gpt2": 50257, "bert": 30522}  # the kernel needs wide rows


def language_model(model_type="llama", dtype=torch.bfloat16, device="cpu", vocabulary=None, task=None):
    usual_task, sizes = MODELS[model_type]
    vocabulary = vocabulary or (GPU_VOCABULARIES.get(model_type, 32000) if device == "cuda" else 100)
    config = AutoConfig.for_model(model_type, **sizes, vocab_size=vocabulary, pad_token_id=0)
    model = getattr(transformers, f"AutoModelFor{task or usual_task}").from_config(config)
    return randomise_norms(model).to(device, dtype).train()


def served(device="cpu", forward=1, backward=1):
    label = "cuda" if device == "cuda" else PIECES
    return +Counter({label: forward, f"{label} backward": backward})


def gradients(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def step(model, device="cpu", objective=lambda output: output.loss, **arguments):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(tokens(device), **{"labels": tokens(device), **arguments})
    objective(output).backward()
    return [output.loss.detach(), output.logits.detach(), *gradients(model)]
