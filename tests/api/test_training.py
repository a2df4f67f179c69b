"""A training run is the same, patched or not."""

import contextlib
import copy
import pickle

import pytest
import torch
from support import (
    SMOLLM,
    all_calls,
    assert_on_kernels,
    assert_same,
    randn,
    randomise_norms,
    served_by,
    small_model,
    tokens,
    with_patched_copy,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from hf_fastnorm import ops, patch_model

PRECISIONS = {"bf16": (torch.bfloat16, False), "fp32": (torch.float32, False), "autocast": (torch.float32, True)}

pytestmark = pytest.mark.usefixtures("deterministic")


def train(model, optimiser, device, autocast=False, steps=20):
    torch.manual_seed(1)
    for _ in range(steps):
        batch = torch.randint(3, 100, (2, 12)).to(device)
        with torch.autocast(device, torch.bfloat16, autocast):
            output = model.train()(batch)[0]
            loss = torch.nn.functional.cross_entropy(output.flatten(0, 1).float(), batch.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return [parameter.detach() for parameter in model.parameters()]


def assert_same_run(stock, device, **options):
    patched, start = copy.deepcopy(stock), copy.deepcopy(stock)
    optimisers = [torch.optim.AdamW(model.parameters(), 1e-2) for model in (stock, patched)]  # built before patching
    expected = train(stock, optimisers[0], device, **options)
    assert_same(train(patch_model(patched), optimisers[1], device, **options), expected)
    assert not torch.equal(expected[-3], list(start.parameters())[-3])
    assert_on_kernels(patched, device)
    return all_calls(patched)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3", "bert"])
def test_twenty_steps(model_type, precision, device):
    dtype, autocast = PRECISIONS[precision]
    dropout = {"hidden_dropout_prob": 0.1} if model_type == "bert" else {"attention_dropout": 0.1}
    calls = assert_same_run(small_model(model_type, dtype, device, **dropout), device, autocast=autocast)
    if model_type != "bert":  # LayerNorm has torch's own backward
        assert calls[f"{device} backward"] * 2 >= calls.total() and all(label.startswith(device) for label in calls)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("model_type", ["qwen3", "bert"])
def test_gradient_checkpointing(model_type, reentrant, device):
    # A width of its own, so that the self-check runs inside the checkpoint.
    stock = small_model(model_type, torch.bfloat16, device, hidden_size=104 if reentrant else 112)
    stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = assert_same_run(stock, device, steps=3)
    in_layers, in_embeddings = (4, 1) if model_type == "bert" else (2, 0)
    assert calls[f"{device} with add"] == 3 * (2 * in_layers + in_embeddings)  # the layers ran again, backward


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


MODES = {"flop counter": lambda: FlopCounterMode(display=False), "function mode": Passing}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("watched_pass", ["forward", "backward"])
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_checkpointing_with_a_mode_in_one_pass(model_type, watched_pass, mode, device):
    def gradients(model):
        torch.manual_seed(1)
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        with mode() if watched_pass == "forward" else contextlib.nullcontext():
            loss = model(tokens(device))[0].float().square().sum()
        with mode() if watched_pass == "backward" else contextlib.nullcontext():
            loss.backward()
        return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]

    stock, patched = with_patched_copy(small_model(model_type, torch.bfloat16, device))
    assert_same(gradients(patched), gradients(stock))
    assert (all_calls(patched)[f"{device} with add"] > 0) == (watched_pass == "backward")
    patched(tokens(device))
    assert all_calls(patched)[f"{device} with add"]  # so only the mode kept the kernels from running


@pytest.mark.parametrize("watched_pass", [0, 1])
def test_checkpointed_ops_with_a_mode_in_one_pass(watched_pass, device):
    x, weight = (randn(*shape, dtype=torch.bfloat16, device=device).requires_grad_() for shape in ((5, 64), (64,)))
    modes = [contextlib.nullcontext()] * 2
    modes[watched_pass] = FlopCounterMode(display=False)
    with modes[0]:
        output = checkpoint(ops.rms_norm, x, weight, use_reentrant=False)
    with modes[1]:
        found = torch.autograd.grad(output.sum(), (x, weight))
    with served_by(device, count=2):  # forward and backward
        assert_same(found, torch.autograd.grad(ops.rms_norm(x, weight).sum(), (x, weight)))


NORMS = [
    LlamaRMSNorm,
    GemmaRMSNorm,
    Olmo2RMSNorm,
    T5LayerNorm,
    OlmoLayerNorm,
    NemotronLayerNorm1P,
    nn.LayerNorm,
    nn.RMSNorm,
]


def edit_the_input(norm, x):
    hidden = x.requires_grad_() * 2
    hidden += norm(hidden)
    return hidden


def edit_a_frozen_input(norm, x):
    output = norm(x)
    x.zero_()
    return output


def edit_the_weight(norm, x):
    output = norm(x.requires_grad_())
    with torch.no_grad():
        for parameter in norm.parameters():
            parameter += 1
    return output


def use_inference_features(norm, x):
    with torch.inference_mode():
        features = x + 1
    return norm(features)


@pytest.mark.parametrize("program", [edit_the_input, edit_a_frozen_input, edit_the_weight, use_inference_features])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("make", NORMS)
def test_what_stock_does_not_save_may_change(make, dtype, program, device):
    def gradients(norm):
        given = x.clone()
        program(norm, given).backward(seed)
        return [tensor.grad for tensor in (given, *norm.parameters()) if tensor.grad is not None]

    stock, patched = with_patched_copy(randomise_norms(make(64)).to(device, dtype))
    x, seed = (randn(5, 64, dtype=dtype, device=device) for _ in range(2))
    try:
        expected = gradients(stock)
    except RuntimeError:
        pytest.skip("stock raises too")
    assert_same(gradients(patched), expected)
    assert_on_kernels(patched, device)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = LlamaRMSNorm(64)

    def forward(self, x, residual):
        total = x + residual
        normed = self.norm(total)
        total += normed
        return total


def test_a_fused_sum_that_is_edited_afterwards(device):
    stock, patched = with_patched_copy(randomise_norms(Block()).to(device, torch.bfloat16))
    x = randn(5, 64, dtype=torch.bfloat16, device=device).requires_grad_()
    assert_same(*(torch.autograd.grad(each(x, x.flip(0)).sum(), (x, each.norm.weight)) for each in (patched, stock)))
    assert all_calls(patched)[f"{device} with add"] == 1


@pytest.mark.parametrize(("make", "dtype"), [(LlamaRMSNorm, torch.float32), (nn.LayerNorm, torch.bfloat16)])
def test_what_stock_saves_is_not_copied(make, dtype, device):
    norm, x = patch_model(make(64).to(device, dtype)), randn(5, 64, dtype=dtype, device=device).requires_grad_()
    output = norm(x)
    saved = output.grad_fn.saved_tensors
    assert {id(x), id(norm.weight)} <= {*map(id, saved)} and sum(each.shape == x.shape for each in saved) == 1
    assert_on_kernels(norm, device)


def test_second_derivatives_go_through_the_copies(device):
    def second(norm):
        (first,) = torch.autograd.grad(norm(x).float().sin().sum(), x, create_graph=True)
        return torch.autograd.grad(first.float().square().sum(), (x, norm.weight))

    stock, patched = with_patched_copy(randomise_norms(GemmaRMSNorm(64)).to(device, torch.float16))
    x = randn(5, 64, dtype=torch.float16, device=device).requires_grad_()
    torch.testing.assert_close(second(patched), second(stock), rtol=0.02, atol=0.02)
    assert_on_kernels(patched, device)


def test_disabled_saved_tensor_hooks(device):
    # A width of its own, so that the trace and the self-check run while they are disabled.
    stock = small_model("llama", torch.bfloat16, device, hidden_size=120)
    with torch.autograd.graph.disable_saved_tensors_hooks("not now"):
        assert_same_run(stock, device, steps=2)


def test_torch_func_on_a_freshly_unpickled_model(device):
    stock, patched = with_patched_copy(randomise_norms(LlamaRMSNorm(72, eps=0.03)).to(device))
    fresh, x = pickle.loads(pickle.dumps(patched)), randn(5, 72, device=device)
    assert_same(*(torch.func.grad(lambda x, norm=norm: norm(x).sin().sum())(x) for norm in (fresh, stock)))
    assert_same(fresh(x), stock(x))
    assert all_calls(fresh)[device] == 1


@pytest.mark.hub
@pytest.mark.parametrize("reentrant", [True, False])
def test_trainer_with_lora(reentrant, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(SMOLLM).float()
    base.enable_input_require_grads()
    stock, patched = with_patched_copy(
        get_peft_model(base, LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1))
    )
    data = [{"input_ids": row, "labels": row} for row in tokens(batch=20, length=6) * 37]
    losses = []
    for model in (stock, patched):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=20,
            per_device_train_batch_size=1,
            learning_rate=1e-3,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert len(losses[0]) == 20 and losses[0] == losses[1]
    assert_same([each.detach() for each in patched.parameters()], [each.detach() for each in stock.parameters()])
    assert_on_kernels(patched, "cpu")
    assert all_calls(patched)["cpu backward"] >= 20 * 60
