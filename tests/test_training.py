"""A training run is the same, patched or not."""

import copy

import pytest
import torch
from support import SMOLLM, all_calls, assert_on_kernels, assert_same, small_model, tokens, with_patched_copy
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from hf_fastnorm import patch_model

PRECISIONS = {"bf16": (torch.bfloat16, False), "fp32": (torch.float32, False), "autocast": (torch.float32, True)}


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    with sdpa_kernel(SDPBackend.MATH):
        yield
    torch.use_deterministic_algorithms(False)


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
        assert calls[f"{device} backward"] * 2 == calls.total()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("model_type", ["qwen3", "bert"])
def test_gradient_checkpointing(model_type, reentrant, device):
    # A width of its own, so that the self-check runs inside the checkpoint.
    stock = small_model(model_type, torch.bfloat16, device, hidden_size=104 if reentrant else 112)
    stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = assert_same_run(stock, device, steps=3)
    fusing_layers = 4 if model_type == "bert" else 2
    assert calls[f"{device} with add"] == 2 * 3 * fusing_layers  # each ran again in the backward pass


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
