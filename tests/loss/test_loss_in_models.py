"""A model that is given labels: the same loss, logits and gradients, with the loss served by us."""

import contextlib
import copy
import gc
import inspect
import pickle
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from language_models import PIECES, gradients, language_model, served, step
from support import all_calls, assert_same, tokens, with_patched_copy
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import Trainer, TrainingArguments
from transformers.loss import loss_utils

from hf_fastnorm import patch_model, report, unpatch_model
from hf_fastnorm.loss import LossTally
from hf_fastnorm.patching.losses import call_loss
from hf_fastnorm.runtime.planner import Options

pytestmark = pytest.mark.usefixtures("deterministic")


def check(stock, device="cpu", calls=None, **arguments):
    patched = patch_model(copy.deepcopy(stock))
    assert_same(step(patched, device, **arguments), step(stock, device, **arguments))
    assert all_calls(patched, "loss") == (served(device) if calls is None else calls)
    return patched


def train(model, device, autocast):
    torch.manual_seed(1)
    optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    scaler = torch.amp.GradScaler(device, enabled=autocast == torch.float16)
    for _ in range(20):
        batch = torch.randint(3, 100, (2, 8)).to(device)
        with torch.autocast(device, autocast, enabled=autocast is not None):
            losses.append(model(batch, labels=batch.masked_fill(batch % 5 == 0, -100)).loss)
        optimiser.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimiser)
        scaler.update()
    return [each.detach() for each in (*losses, *model.parameters())]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=["bf16", "autocast", "fp16 scaler"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3", "gpt2", "t5", "bert"])
def test_twenty_steps(model_type, autocast, device):
    stock, patched = with_patched_copy(
        language_model(model_type, torch.float32 if autocast else torch.bfloat16, device)
    )
    start = next(stock.parameters()).clone()
    assert_same(train(patched, device, autocast), train(stock, device, autocast))
    assert not torch.equal(next(stock.parameters()), start)
    assert all_calls(patched, "loss") == served(device, 20, 20)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    model.enable_input_require_grads()
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_trainer_with_uneven_accumulation_lora_checkpointing_and_metrics(mixed_precision, device, tmp_path):
    base = language_model("llama", torch.float32, device)
    stock, patched = with_patched_copy(with_lora(base, target_modules=["q_proj", "down_proj"], lora_dropout=0.1))
    rows = enumerate(tokens(batch=7))  # the last step of an epoch has one batch, and each has another count of labels
    data = [{"input_ids": row, "labels": row.masked_fill(torch.arange(9) < n, -100), "unused": 0} for n, row in rows]
    histories = []
    for model in (stock, patched):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=20,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=3,
            learning_rate=1e-2,
            gradient_checkpointing=True,
            bf16=mixed_precision,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=device == "cpu",
            disable_tqdm=True,
        )
        trainer = Trainer(
            model, arguments, train_dataset=data, compute_metrics=lambda found: {"sum": float(found.predictions.sum())}
        )
        assert trainer.model_accepts_loss_kwargs
        trainer.train()
        metrics = trainer.evaluate(data)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        histories.append([*losses, metrics["eval_loss"], metrics["eval_sum"]])
    assert len(histories[0]) == 22 and histories[0] == histories[1]
    assert_same([each.detach() for each in patched.parameters()], [each.detach() for each in stock.parameters()])
    assert all_calls(patched, "loss") == served(device, 49, 48)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_logits_feed_other_losses_and_may_be_edited(model_type, device):
    def objective(output):
        output.logits.retain_grad()
        first = output.logits.float().logsumexp(-1).square().mean()
        return output.loss + first + output.logits.sigmoid().mean()

    check(language_model(model_type, device=device), device, objective=objective)
    check(language_model(model_type, device=device), device, objective=lambda out: out.loss + out.logits.div_(3).mean())


@pytest.mark.parametrize(
    "arguments",
    [
        lambda device: {"num_items_in_batch": 11},
        lambda device: {"num_items_in_batch": torch.tensor(11)},
        lambda device: {"shift_labels": tokens(device).flip(1)},
        lambda device: {"ignore_index": int(tokens()[0, 3])},
        lambda device: {"labels": torch.full_like(tokens(device), -100)},
        lambda device: {"labels": torch.full_like(tokens(device), -100), "num_items_in_batch": 0},
        lambda device: {"labels": tokens(device)[:, -4:], "logits_to_keep": 4},
        lambda device: {"labels": tokens("cpu")},
    ],
)
def test_arguments(arguments, device):
    check(language_model(device=device), device, **arguments(device))


@pytest.mark.parametrize("model_type", ["cohere", "granite", "gemma2", "mixtral"])
def test_scaled_and_capped_logits_and_a_routers_loss(model_type, device):
    check(language_model(model_type, device=device), device)


def test_a_head_with_a_bias_a_hook_or_lora(device):
    model, seen = language_model(device=device), []
    model.lm_head.bias = nn.Parameter(torch.randn_like(model.lm_head.weight[:, 0]))
    check(model, device)
    handle = model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output) or output * 2)
    check(model, device)
    assert_same(*seen)
    handle.remove()
    check(with_lora(model, target_modules=["lm_head"]), device)


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_loss_scaled_by_65536_in_float16_and_differentiated_twice(model_type, device):
    def objective(output):
        (output.loss * 65536).backward(retain_graph=True)
        return output.loss * 65536

    check(language_model(model_type, torch.float16, device), device, served(device, 1, 2), objective=objective)


@pytest.mark.parametrize("vocabulary", [7, 1000, 50257])
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_vocabularies_and_bad_labels(model_type, vocabulary):
    stock, patched = with_patched_copy(language_model(model_type, vocabulary=vocabulary).eval())
    batch = tokens() % 7
    for model in (stock, patched):
        model(batch, labels=batch).loss.backward()
    assert_same(gradients(patched), gradients(stock))
    assert all_calls(patched, "loss") == served()
    for labels in (batch * 0 - 1, batch * 0 + vocabulary, batch[:, 1:].contiguous(), batch.int(), batch.float()):
        errors = []
        for model in (stock, patched):
            with pytest.raises((IndexError, ValueError, RuntimeError)) as caught:
                model(batch, labels=labels)
            errors.append((caught.type, str(caught.value)))
        assert errors[0] == errors[1]


def test_the_users_own_loss_function_runs_unchanged(monkeypatch):
    def own(logits, labels, vocab_size, **kwargs):
        assert type(logits) is torch.Tensor
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    stock, patched = with_patched_copy(language_model())
    assert patched.loss_function is stock.loss_function
    stock.loss_function = patched.loss_function = own
    assert_same(step(patched), step(stock))
    assert all_calls(patched, "loss") == {"original code: the loss function is the user's own": 1}

    def replaced(source, target, *args, **kwargs):
        assert type(source) is torch.Tensor
        return source.mean()

    for owner, name, reason in (
        (loss_utils, "fixed_cross_entropy", "the loss function is the user's own"),
        (F, "cross_entropy", "something has replaced F.cross_entropy"),
    ):
        monkeypatch.setattr(owner, name, replaced)
        check(language_model(), calls={f"original code: {reason}": 1})


class Head(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.embedding, self.criterion = nn.Embedding(30, 30), criterion

    def forward(self, batch, labels):
        logits = self.embedding(batch).tanh().flatten(0, 1)
        loss = self.criterion(logits, labels.flatten()) + F.cross_entropy(input=logits, target=labels.flip(0).flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


class Doubled(nn.CrossEntropyLoss):
    def forward(self, logits, target):
        return super().forward(logits * 2, target)


def hooked():
    criterion = nn.CrossEntropyLoss()
    criterion.register_forward_pre_hook(lambda module, args: (args[0] * 2, args[1]))
    return criterion


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: nn.CrossEntropyLoss(ignore_index=4, reduction="sum"), None),
        (lambda: nn.CrossEntropyLoss(label_smoothing=0.1), "label smoothing"),
        (lambda: nn.CrossEntropyLoss(torch.rand(30)), "class weights"),
        (Doubled, "the user's own"),
        (hooked, "hooks"),
    ],
)
def test_a_module_of_the_users(make, reason):
    stock, patched = with_patched_copy(Head(make()))
    assert_same(step(patched), step(stock))
    calls = all_calls(patched, "loss")
    assert calls[PIECES] == (1 if reason else 2)
    assert not reason or any(label.startswith("original code: ") and reason in label for label in calls)


def test_a_loss_function_that_does_more_with_the_logits_gets_real_ones():
    def function(logits, labels):
        wide = logits.float()
        flat = wide.view(-1, wide.size(-1))
        assert (flat.dtype, flat.shape, flat.device) == (torch.float32, (18, 30), logits.device)
        wide[..., 0] = -1.0
        return F.cross_entropy(flat, labels.view(-1)) + torch.stack([flat, flat]).mean()

    theirs = type(function)(function.__code__, {"__name__": "transformers.loss.made_up", "F": F, "torch": torch})
    logits, calls = torch.randn(2, 9, 30).bfloat16(), Counter()
    assert_same(call_loss(theirs, (logits, tokens()), {}, LossTally(Options(), calls)), function(logits, tokens()))
    assert calls == {"original code: it is not a cross-entropy of the logits themselves": 1}


@pytest.mark.parametrize("counts", ["forward", "backward"])
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_checkpoint_around_the_loss_with_a_mode_in_one_pass(model_type, counts):
    models = with_patched_copy(language_model(model_type), fuse="loss")
    for model in models:
        torch.manual_seed(1)
        with FlopCounterMode(display=False) if counts == "forward" else contextlib.nullcontext():
            options = {"use_cache": False} if model_type == "llama" else {}
            loss = checkpoint(model, tokens(), labels=tokens(), use_reentrant=False, **options).loss
        with FlopCounterMode(display=False) if counts == "backward" else contextlib.nullcontext():
            loss.backward()
    assert_same(*map(gradients, models))


def test_no_float32_copy_of_the_logits_is_made(device):
    vocabulary, batch = 32000, tokens(device, 4, 64)
    stock, patched = with_patched_copy(language_model(device=device, vocabulary=vocabulary))
    largest = []
    for model in (stock, patched):
        model(batch, labels=batch).loss.backward()  # the first call checks the kernel
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            model(batch, labels=batch).loss.backward()
        sizes = (max(each.self_cpu_memory_usage, each.self_device_memory_usage) for each in profile.events())
        largest.append(max(sizes) / (batch.numel() * vocabulary))
    assert largest[0] >= 4 and largest[1] < 2.5


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_logits_that_are_dropped_are_freed_before_the_backward_pass(model_type):
    model, memories = patch_model(language_model(model_type)), []
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda module, args, logits: memories.append(StorageWeakRef(logits.untyped_storage())))
    loss = model(tokens(), labels=tokens()).loss
    assert memories[0].expired()
    loss.backward()
    assert all_calls(model, "loss")["torch in pieces backward"] == 1


def test_strict_raises_for_a_loss_that_is_not_served():
    model = patch_model(Head(nn.CrossEntropyLoss()), strict=True)
    step(model)
    model.criterion.label_smoothing = 0.1
    with pytest.raises(RuntimeError, match=r"strict=True forbids: .*label smoothing"):
        step(model)


def test_what_is_patched():
    for options in ({"fuse": ("norm", "rotary", "activation")}, {"exclude": "*"}):
        assert "forward" not in vars(patch_model(language_model(), **options))
    assert "forward" not in vars(patch_model(language_model("bert", task="SequenceClassification")))
    model = patch_model(language_model(), fuse="loss", replay=False)
    assert [name for name, module in model.named_modules() if "forward" in vars(module)] == [""]
    step(model)
    assert not report(model).patched and f"1 call with {PIECES}" in repr(report(model))


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_the_whole_model_stays_what_it_was(model_type, tmp_path):
    stock = language_model(model_type, torch.float32)
    before = set(vars(stock))
    patched, expected = patch_model(copy.deepcopy(stock), fuse="loss"), step(copy.deepcopy(stock))
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_same(step(twin), expected)
        assert all_calls(twin, "loss") == served() and not all_calls(patched, "loss")
    patched.save_pretrained(tmp_path)
    assert_same(step(type(stock).from_pretrained(tmp_path).train())[:2], expected[:2])
    assert set(vars(unpatch_model(twin))) == before

    gc.disable()
    try:
        step(patched)
        alive = weakref.ref(patched)
        del patched
        assert alive() is None
    finally:
        gc.enable()


def test_under_torch_compile_the_original_code_runs():
    stock, patched = with_patched_copy(language_model(), fuse="loss")
    compiled = (torch.compile(model, fullgraph=True, backend="eager") for model in (patched, stock))
    assert_same(*(step(model, use_cache=False) for model in compiled))
    assert not all_calls(patched, "loss")
