"""A real int8 chain: one MLP block of SmolLM2, from the norm before it to the norm after it."""

import pytest
import torch
import torch.nn.functional as F
from support import SMOLLM, served_by
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_fastnorm import serving

CALIBRATION = [
    "The river froze early that year, and the ferry stopped running in November.",
    "To sort a list in Python, call sorted() or use the list's own sort method.",
    "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    "She asked whether the train to Lyon would leave before nine o'clock.",
]
HELD_OUT = "A small team wrote a faster kernel, and checked every bit of its output against the original, twice over."


def to_int8(values, scale):
    return (values / scale).round().clamp(-127, 127).to(torch.int8)


@pytest.mark.hub
def test_an_mlp_block_in_int8(no_grad):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOLLM).float().model, AutoTokenizer.from_pretrained(SMOLLM)
    norm, mlp, next_norm = (
        model.layers[6].post_attention_layernorm,
        model.layers[6].mlp,
        model.layers[7].input_layernorm,
    )
    seen = []
    with norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        for text in (*CALIBRATION, HELD_OUT):
            model(**tokenizer(text, return_tensors="pt"))
    calibration, residual = torch.cat(seen[:-1]), seen[-1]

    # Smoothing moves the activations' outliers into the weights. Then the norm's weight takes in the int8 scale.
    matrix, peaks = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), norm(calibration).abs().amax(0)
    smoothing = (peaks / matrix.abs().amax(0)).sqrt()
    input_scale, matrix = (peaks / smoothing).max() / 127, matrix * smoothing
    matrix_scale, down_scale = matrix.abs().amax(1) / 127, mlp.down_proj.weight.abs().max() / 127
    next_scales = next_norm(calibration + mlp(norm(calibration))).abs().amax(0) * 1.5 / 127

    first = serving.RMSNormQuant(576, norm.variance_epsilon)
    first.weight.copy_(norm.weight / smoothing / input_scale)
    last = serving.DequantAddResidualRMSNormQuant(576, down_scale.item(), eps=next_norm.variance_epsilon)
    last.weight.copy_(next_norm.weight / next_scales)
    with served_by("cpu", count=2):
        projected = torch._int_mm(first(residual), to_int8(matrix, matrix_scale[:, None]).T) * (
            input_scale * matrix_scale
        )
        gate, up = projected.chunk(2, -1)
        hidden = F.silu(gate) * up
        token_scale = hidden.abs().amax(-1) / 127
        accumulated = torch._int_mm(to_int8(hidden, token_scale[:, None]), to_int8(mlp.down_proj.weight, down_scale).T)
        codes, total = last(accumulated, residual.clone(), token_scale)

    update = mlp(norm(residual))
    # The update by itself too: the residual alone would come close to the sum.
    for actual, expected in ((total - residual, update), (codes * next_scales, next_norm(residual + update))):
        similarity = F.cosine_similarity(actual, expected).mean()
        print(f"mean cosine similarity over tokens: {similarity:.4f}")
        assert similarity >= 0.99
