"""Every type in tiny_models.json gives the same outputs, strides and gradients, with its regions on kernels."""

import contextlib
import copy
import re

import pytest
import torch
import transformers
from model_types import (
    CANNOT_GENERATE,
    ENTRIES,
    GENERATES_ONLY_IN_FLOAT32,
    STOCK_FAILS,
    StockFails,
    build,
    has_gated_mlp,
    has_rotary,
    left_alone,
    repeated_outputs,
    runs_on_kernel,
)
from packaging.version import Version
from replaying import replayed_calls
from support import all_calls, assert_same
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_fastnorm import patch_model, report, verify
from hf_fastnorm.bits import same_bits

# The configs were made for this version. Older ones lack some types, and cannot build others from them.
CONFIGS_FIT = Version(transformers.__version__) >= Version("5.27")
NORMS_LEFT_ALONE = {
    "ibert": "modules inside",  # an integer LayerNorm with quantisers in it
    "inkling_text": "not the innermost",  # norms a transposed tensor, which eager sums in another order
    "inkling2_loop_text": "not the innermost|linalg_vector_norm",  # the same, and an L2 norm
}
NO_NORM_ON_KERNELS = {"ibert"}
ROTARY_LEFT_ALONE = {"deepseek_v2", "llama4_text"}  # they multiply complex numbers
if transformers.__version__.startswith("4."):
    ROTARY_LEFT_ALONE |= {"modernbert", "phimoe"}  # one rotates outside `forward`, the other looks up its positions
NOT_REPLAYED = {"mpt", "openai-gpt"}  # they generate without a cache, so no shape comes twice
if transformers.__version__.startswith("4."):
    NOT_REPLAYED |= {"albert", "gemma3n_text"}  # there the layers' own code does what a script cannot


@pytest.fixture
def deterministic(device):
    """Or the stock model would not repeat its own gradients on a GPU."""
    torch.use_deterministic_algorithms(device == "cuda", warn_only=True)
    with sdpa_kernel(SDPBackend.MATH) if device == "cuda" else contextlib.nullcontext():
        yield
    torch.use_deterministic_algorithms(False)


def built(model_type, dtype, device):
    try:
        return build(model_type, dtype, device)
    except StockFails as failure:
        assert not CONFIGS_FIT or (model_type, dtype) in STOCK_FAILS, failure
        pytest.skip(f"the stock model fails: {failure}")


def assert_regions_ran(stock, patched, inputs, model_type, device):
    reasons = left_alone(patched)
    if model_type in NORMS_LEFT_ALONE:
        assert reasons and all(re.search(NORMS_LEFT_ALONE[model_type], reason) for reason in reasons), reasons
    else:
        assert not reasons
    assert runs_on_kernel(patched, "norm", device) != (model_type in NO_NORM_ON_KERNELS)
    if has_rotary(stock, inputs):
        assert runs_on_kernel(patched, "rotary", device) != (model_type in ROTARY_LEFT_ALONE), all_calls(
            patched, "rotary"
        )
    if has_gated_mlp(stock):
        left_to_torch = device == "cpu" and any("left to torch" in each for each in left_alone(patched, "activation"))
        assert left_to_torch or runs_on_kernel(patched, "activation", device), all_calls(patched, "activation")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("model_type", ENTRIES)
def test_outputs_and_gradients(model_type, dtype, device, deterministic):
    stock, inputs = built(model_type, dtype, device)
    patched = patch_model(copy.deepcopy(stock))
    verdict = verify(patched, **inputs)
    if not verdict.stock_repeats:
        pytest.skip("the stock model does not repeat its own output")
    assert verdict.identical, verdict
    assert_regions_ran(stock, patched, inputs, model_type, device)

    def trained(model):
        torch.manual_seed(1)
        model.zero_grad()
        output = model.train()(**inputs)[0]
        output.backward(torch.randn_like(output))
        return [output.detach(), *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]

    patched = patch_model(copy.deepcopy(stock), backend=device)  # named, so that a CPU runs activations' gradients too
    try:
        expected = trained(stock)
    except RuntimeError as error:
        pytest.skip(f"the outputs are equal, but the stock model does not train: {error}")
    if device == "cuda" and not all(map(same_bits, trained(stock), expected)):
        pytest.skip("the outputs are equal, but the stock model does not repeat its own gradients")
    assert_same(trained(patched), expected)
    assert_regions_ran(stock.eval(), patched, inputs, model_type, device)


@pytest.mark.parametrize("model_type", sorted(ENTRIES.keys() - CANNOT_GENERATE))
def test_replay(model_type, device):
    is_half = device == "cuda" and model_type not in GENERATES_ONLY_IN_FLOAT32
    stock, inputs = built(model_type, torch.bfloat16 if is_half else torch.float32, device)
    try:
        expected = repeated_outputs(stock, inputs)
    except Exception as error:
        assert not CONFIGS_FIT, error
        pytest.skip(f"the stock model does not generate: {error}")
    patched = patch_model(copy.deepcopy(stock))
    assert_same(repeated_outputs(patched, inputs), expected)
    assert bool(replayed_calls(patched)) != (model_type in NOT_REPLAYED), report(patched)
