"""Every type in tiny_models.json gives the same outputs, with its norms on kernels."""

import copy
import re

import pytest
import torch
import transformers
from model_types import ENTRIES, StockFails, build, left_alone
from packaging.version import Version
from support import all_calls, assert_same

from hf_fastnorm import patch_model, verify

# The configs were made for this version. Older ones lack some types, and cannot build others from them.
CONFIGS_FIT = Version(transformers.__version__) >= Version("5.27")
STOCK_FAILS = {("inkling2_loop_text", torch.bfloat16)}  # multiplies float32 by bfloat16 matrices
NOT_ALL_ON_KERNELS = {
    "hy_v4": "no known recipe",  # one "RMSNorm" returns only the rsqrt
    "ibert": "modules inside",  # an integer LayerNorm with quantisers in it
    "inkling_text": "not the innermost",  # norms a transposed tensor, which eager sums in another order
    "inkling2_loop_text": "not the innermost|no known recipe",  # the same, and an L2 norm
}
NONE_ON_KERNELS = {"ibert"}
NO_EXACT_BACKWARD = {"cohere", "cohere2"}  # their LayerNorm is written out
if Version(transformers.__version__) < Version("5"):
    NOT_ALL_ON_KERNELS["gemma3n_text"] = "no known recipe"  # divides by the square root there


def built(model_type, dtype, device):
    try:
        return build(model_type, dtype, device)
    except StockFails as failure:
        assert not CONFIGS_FIT or (model_type, dtype) in STOCK_FAILS, failure
        pytest.skip(f"the stock model fails: {failure}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("model_type", ENTRIES)
def test_outputs(model_type, dtype, device):
    model, inputs = built(model_type, dtype, device)
    verdict = verify(patch_model(model), **inputs)
    if not verdict.stock_repeats:
        pytest.skip("the stock model does not repeat its own output")
    assert verdict.identical, verdict

    reasons = left_alone(model)
    if model_type in NOT_ALL_ON_KERNELS:
        assert reasons and all(re.search(NOT_ALL_ON_KERNELS[model_type], reason) for reason in reasons), reasons
    else:
        assert not reasons
    assert any(label.startswith(device) for label in all_calls(model)) or model_type in NONE_ON_KERNELS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("model_type", ENTRIES)
def test_gradients(model_type, dtype):
    stock, inputs = built(model_type, dtype, "cpu")

    def gradients(model):
        torch.manual_seed(1)
        output = model.train()(**inputs)[0]
        output.backward(torch.randn_like(output))
        return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]

    patched = patch_model(copy.deepcopy(stock))
    try:
        expected = gradients(stock)
    except RuntimeError as error:
        pytest.skip(f"the stock model does not train: {error}")
    assert_same(gradients(patched), expected)
    calls = all_calls(patched)
    on_kernels = any(label.startswith("cpu") for label in calls)
    if model_type in NO_EXACT_BACKWARD:
        assert calls and all("no exact backward" in label for label in calls), calls
    else:
        assert on_kernels or model_type in NONE_ON_KERNELS, calls
