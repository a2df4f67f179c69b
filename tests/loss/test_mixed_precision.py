"""A model whose `forward` accelerate has wrapped for mixed precision, before or after it was patched."""

import copy
import inspect
import itertools

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.state import AcceleratorState
from language_models import language_model, served, step
from support import all_calls, assert_same, tokens, with_patched_copy
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_fastnorm import patch_model, report, unpatch_model

pytestmark = pytest.mark.usefixtures("deterministic")


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(True)
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(True)


def test_accelerate_wraps_and_unwraps_the_forward(accelerator):
    stock, patched = map(accelerator.prepare, with_patched_copy(language_model(dtype=torch.float32)))
    assert_same(step(patched), step(stock))
    assert all_calls(patched, "loss") == served()
    assert_same(step(patch_model(patched)), step(stock))
    assert all_calls(patched, "loss") == served()
    assert_same(step(unpatch_model(copy.deepcopy(patched))), step(stock))
    assert_same(*(step(accelerator.unwrap_model(each, False)) for each in (patched, stock)))


@pytest.mark.parametrize("model_type", ["llama", "t5", "bert"])
def test_a_model_that_is_patched_after_prepare(model_type, accelerator):
    stock = accelerator.prepare(language_model(model_type, torch.float32))
    patched, wrappers = patch_model(copy.deepcopy(stock)), stock.forward.__func__
    assert stock.forward.__func__ is wrappers and inspect.signature(patched.forward) == inspect.signature(stock.forward)
    for model in (patched, copy.deepcopy(patched)):
        assert_same(step(model), step(stock))
        assert all_calls(model, "loss") == served()
    assert unpatch_model(patched).forward.__func__ is wrappers
    unwrapped = [accelerator.unwrap_model(each, keep_fp32_wrapper=False) for each in (patched, stock)]
    assert_same(step(patch_model(unwrapped[0])), step(unwrapped[1]))
    assert all_calls(unwrapped[0], "loss") == served()


def test_a_model_with_a_device_map_that_is_patched_after_prepare(accelerator):
    stock = language_model(dtype=torch.float32)
    models = [add_hook_to_module(each, AlignDevicesHook("cpu")) for each in (copy.deepcopy(stock), stock)]
    patched, stock = map(accelerator.prepare, models)
    assert_same(step(patch_model(patched)), step(stock))
    assert all_calls(patched, "loss") == served()


def test_a_model_that_is_patched_in_the_middle_of_a_trainers_run(accelerator, tmp_path):
    class Patches(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                patch_model(model)

    stock = language_model(dtype=torch.float32)
    patched, data = copy.deepcopy(stock), [{"input_ids": row, "labels": row} for row in tokens()]
    for model, callbacks in ((stock, []), (patched, [Patches])):
        arguments = TrainingArguments(tmp_path, max_steps=3, bf16=True, use_cpu=True, report_to=[], save_strategy="no")
        Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()
    assert_same(*([each.detach() for each in model.parameters()] for model in (patched, stock)))
    assert all_calls(patched, "loss") == served("cpu", 2, 2)


def test_rollouts_between_steps_are_replayed_as_grpo_makes_them(accelerator):
    """In train mode, under mixed precision, and with one more hook on the embedding each time."""
    stock, patched = map(accelerator.prepare, with_patched_copy(language_model(dtype=torch.float32)))
    name = "activation" if hasattr(stock, "activation_checkpointing_enable") else "gradient"
    optimisers, replayed = [torch.optim.AdamW(model.parameters(), 1e-2) for model in (stock, patched)], []
    for length in range(5, 11):
        results = []
        for model, optimiser in zip((stock, patched), optimisers, strict=True):
            getattr(model, f"{name}_checkpointing_disable")()
            torch.manual_seed(length)
            rollout = model.generate(tokens(length=length), do_sample=True, min_new_tokens=12, max_new_tokens=12)
            getattr(model, f"{name}_checkpointing_enable")()
            results.append([rollout, *step(model)])
            optimiser.step()
        assert_same(*results)
        replayed.append(report(patched).to_dict()["replay"]["replayed_calls"])
    assert all(after - before >= 11 for before, after in itertools.pairwise(replayed[1:]))  # all but the prompt
