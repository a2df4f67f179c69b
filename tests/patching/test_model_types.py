"""Every type in tiny_models.json gives the same outputs, strides and gradients, with its regions on kernels."""

import contextlib
import copy
import random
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
    runs_on_kernel,
)
from packaging.version import Version
from replaying import generated, replayed_calls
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
# Only these may skip with the pinned versions, so that coverage cannot drain unseen.
STOCK_WAVERS = set()  # it does not repeat its own output
STOCK_DOES_NOT_TRAIN = set()
STOCK_FAILS_AT_RANDOM = set()  # with a mask, or at some shapes


@pytest.fixture
def deterministic(device):
    """Or the stock model would not repeat its own gradients on a GPU."""
    torch.use_deterministic_algorithms(device == "cuda", warn_only=True)
    with sdpa_kernel(SDPBackend.MATH) if device == "cuda" else contextlib.nullcontext():
        yield
    torch.use_deterministic_algorithms(False)


def skip(model_type, expected, reason):
    assert not CONFIGS_FIT or model_type in expected, reason
    pytest.skip(reason)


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
        skip(model_type, STOCK_WAVERS, "the stock model does not repeat its own output")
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
        skip(model_type, STOCK_DOES_NOT_TRAIN, f"the outputs are equal, but the stock model does not train: {error}")
    if device == "cuda" and not all(map(same_bits, trained(stock), expected)):
        pytest.skip("the outputs are equal, but the stock model does not repeat its own gradients")
    assert_same(trained(patched), expected)
    assert_regions_ran(stock.eval(), patched, inputs, model_type, device)


def scale_in_place(model, chance):
    chance.choice([each for each in model.parameters() if each.ndim == 2]).mul_(1.25)


def give_new_data(model, chance):
    for weight in chance.sample([*model.parameters()], 3):
        weight.data = weight.data * 0.75


def add_a_hook(model, chance):
    projection = chance.choice([each for each in model.modules() if type(each).__name__ in ("Linear", "Conv1D")])
    projection.register_forward_hook(lambda module, args, output: output * 0.5)


@torch.no_grad()
def random_run(model, names, seed):
    """The outputs over shapes, masks and changes to the model that depend only on the seed."""
    chance, outputs, generates = random.Random(seed), [], model.can_generate()
    changes = chance.sample([scale_in_place, give_new_data, add_a_hook], 2)
    for turn in range(3 if generates else 12):
        if turn and (generates or turn % 4 == 0):
            changes.pop()(model, chance)
        batch, length = chance.randint(1, 3), chance.randint(4, 12)
        ids = torch.tensor([chance.choices(range(3, 30), k=length) for _ in range(batch)], device=model.device)
        mask = torch.ones_like(ids)
        mask[0, : chance.choice([0, 1, 2]) if generates else turn // 6] = 0
        if generates:
            outputs += generated(model, 7, input_ids=ids, attention_mask=mask)
        else:
            outputs.append(model(**dict.fromkeys(names, ids), attention_mask=mask.flip(1))[0])
    return outputs


@pytest.mark.parametrize("model_type", sorted(ENTRIES.keys() - CANNOT_GENERATE))
def test_replay(model_type, device, monkeypatch):
    monkeypatch.setattr("hf_fastnorm.replay.linear.MIN_WEIGHT_SIZE", 0)  # so that a CPU's products are ours too
    monkeypatch.setattr("hf_fastnorm.replay.linear.CALLS_BEFORE_A_CHECK", 2)
    is_half = device == "cuda" and model_type not in GENERATES_ONLY_IN_FLOAT32
    stock, inputs = built(model_type, torch.bfloat16 if is_half else torch.float32, device)
    patched = patch_model(copy.deepcopy(stock))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN's wavers
        try:
            expected = random_run(stock, inputs, model_type)
        except Exception as error:
            skip(model_type, STOCK_FAILS_AT_RANDOM, f"the stock model fails: {error}")
        assert_same(random_run(patched, inputs, model_type), expected)
    assert replayed_calls(patched), report(patched)
