"""`verify` and `compare`."""

import copy
import random

import numpy as np
import pytest
import torch
from support import all_calls, assert_same, randn, small_model, tokens
from torch import nn

from hf_fastnorm import compare, patch_model, report, verify


def snapshot(model):
    return [
        (name, type(module), {key: id(value) for key, value in vars(module).items()})
        for name, module in model.named_modules()
    ]


def test_verify_leaves_everything_as_it_was():
    for model in (small_model("bert").train(), patch_model(small_model("bert").train())):
        before, state = snapshot(model), torch.get_rng_state()
        verdict = verify(model, tokens())
        assert (verdict.identical, verdict.max_abs_diff, verdict.first_difference, verdict.stock_repeats) == (
            True,
            0.0,
            None,
            True,
        )
        assert snapshot(model) == before and torch.equal(torch.get_rng_state(), state)


def test_verify_leaves_its_arguments_alone():
    x = randn(2, 3, 8).transpose(0, 1)
    before = x.clone()
    assert verify(nn.Sequential(nn.SiLU(inplace=True), nn.LayerNorm(8)), x).identical and torch.equal(x, before)


def test_verify_copies_a_cache():
    model = patch_model(small_model("llama"))
    output = model(tokens(), use_cache=True)
    keyword, cache = next((name, value) for name, value in output.items() if name != "logits")
    assert verify(model, tokens(length=1), **{keyword: cache}).identical
    assert cache.get_seq_length() == 9


@pytest.mark.parametrize(("wrong", "size"), [(0.5, 0.5), (-0.0, 0.0)])
def test_verify_finds_a_difference(wrong, size):
    def spoil(module, _, output):
        if all_calls(module):
            output[1, 3] = wrong

    model = patch_model(nn.Sequential(nn.LayerNorm(8)))
    model[0].register_forward_hook(spoil)
    verdict = verify(model, torch.zeros(2, 8))
    assert (verdict.identical, verdict.max_abs_diff, verdict.first_difference) == (False, size, "output at (1, 3)")


def test_verify_says_when_the_stock_model_does_not_repeat_itself():
    model, counter = patch_model(nn.LayerNorm(8)), iter(range(10))
    model.register_forward_hook(lambda module, _, output: output + next(counter))
    verdict = verify(model, randn(2, 8))
    assert not verdict.stock_repeats and "does not repeat its own output" in str(verdict)


def test_kernel_calls_are_those_of_the_patched_run(device):
    model = patch_model(small_model("llama", torch.bfloat16, device))
    for _ in range(2):
        verdict = verify(model, tokens(device))
        assert (str(verdict), verdict.kernel_calls) == ("identical", 9)


@pytest.mark.parametrize(
    ("model", "why"), [(nn.Linear(8, 8), "nothing in the model is patched"), (nn.LayerNorm(8), "float64")]
)
def test_it_says_when_no_kernel_ran(model, why):
    x = randn(2, 8).double()
    for verdict in (verify(model.double(), x), compare(model, lambda model: model(x))):
        assert verdict.identical and verdict.kernel_calls == 0
        assert all("but no kernel ran: " in text and why in text for text in (str(verdict), repr(verdict)))


def test_compare_takes_sampled_generation(device):
    def sample(model):
        return str(model.generate(tokens(device), do_sample=True, max_new_tokens=4)), random.random(), np.random.rand(2)

    model = small_model("llama", torch.bfloat16, device)
    states = torch.get_rng_state(), random.getstate()
    verdict = compare(model, sample)
    assert verdict.identical and verdict.stock_repeats and verdict.kernel_calls >= 9
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert not report(model).patched


@pytest.mark.parametrize("on_host", [False, True])
def test_compare_takes_training_and_leaves_the_model_as_it_was(device, on_host, monkeypatch):
    def train(model):
        model.train().requires_grad_()
        optimiser = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
        for _ in range(2):
            model(x).square().sum().backward()
            optimiser.step()
        model.steps = getattr(model, "steps", 0) + 1
        model[0].bias.data = model[0].bias.data + 1  # which no version counter sees
        model[1].running_var = model[1].running_var * 2
        model.half()

    if on_host:
        monkeypatch.setattr("hf_fastnorm.patching.snapshot._devices_without_room", lambda tensors: {x.device})
    x = randn(4, 8, device=device)
    model = patch_model(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.LayerNorm(8)).to(device))
    model.eval()[1].requires_grad_(False)
    grad = model[0].weight.grad = torch.ones_like(model[0].weight)
    before, attributes = copy.deepcopy(model.state_dict()), snapshot(model)
    verdict = compare(model, train)
    assert verdict.identical and verdict.stock_repeats and verdict.kernel_calls >= 2
    assert_same(list(model.state_dict().values()), list(before.values()))
    assert snapshot(model) == attributes and not model[2].training and not model[1].weight.requires_grad
    assert model[0].weight.grad is grad and grad.eq(1).all() and model[0].bias.grad is None


@pytest.mark.parametrize(
    ("spoil", "where"),
    [
        (lambda norm: norm.weight.grad[3].add_(1), "the gradient of weight at (3,)"),
        (lambda norm: norm.bias.data[2].add_(1), "bias is there, or has changed, in only one"),
    ],
)
def test_compare_finds_a_difference_that_work_does_not_return(spoil, where):
    def work(norm):
        norm(randn(2, 8)).sum().backward()
        if all_calls(norm):
            spoil(norm)

    verdict = compare(patch_model(nn.LayerNorm(8)), work)
    assert not verdict.identical and verdict.stock_repeats and verdict.first_difference.startswith(where)


@pytest.mark.parametrize(("stock", "patched", "size"), [("a", "b", float("inf")), (1.0, 1.5, 0.5), (0.0, -0.0, 0.0)])
def test_compare_reads_text_and_numbers(stock, patched, size):
    def work(norm):
        norm(randn(2, 8))
        yield {"nan": float("nan"), "answer": patched if all_calls(norm) else stock}

    verdict = compare(nn.LayerNorm(8), work)
    assert (verdict.first_difference, verdict.max_abs_diff) == (f"result[0].answer: {stock!r} became {patched!r}", size)


def test_compare_puts_back_a_flag_together_with_what_it_stands_for():
    """Transformers installs hooks at the first call that asks for hidden states, and notes that it has."""
    model = small_model("llama")
    assert compare(model, lambda model: model(tokens(), output_hidden_states=True).hidden_states).stock_repeats
    assert len(model(tokens(), output_hidden_states=True).hidden_states) == 3


def test_compare_takes_work_that_adds_and_merges_an_adapter():
    peft = pytest.importorskip("peft")

    def work(model):
        adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
        adapted(tokens(), labels=tokens()).loss.backward()
        adapted.merge_adapter()

    model = small_model("llama")
    before = copy.deepcopy(model.state_dict())
    verdict = compare(model, work)
    assert verdict.identical and verdict.stock_repeats and verdict.kernel_calls
    assert list(model.state_dict()) == list(before) and all(each.requires_grad for each in model.parameters())
    assert_same(list(model.state_dict().values()), list(before.values()))


@pytest.mark.parametrize("is_patched", [False, True])
def test_compare_takes_off_the_wrapper_of_mixed_precision(is_patched):
    accelerate = pytest.importorskip("accelerate")

    def work(model):
        prepared = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
        prepared(tokens(), labels=tokens()).loss.backward()

    model = patch_model(small_model("llama")) if is_patched else small_model("llama")
    before, attributes = model(tokens()).logits, snapshot(model)
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        verdict = compare(model, work)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert verdict.identical and verdict.stock_repeats and verdict.kernel_calls and snapshot(model) == attributes
    assert_same(model(tokens()).logits, before)


def test_a_model_that_work_has_offloaded_still_runs():
    accelerate = pytest.importorskip("accelerate")

    def work(model):
        if not hasattr(model, "_hf_hook"):
            accelerate.cpu_offload(model, torch.device("cpu"))
        return model(tokens()).logits

    model = small_model("llama")
    before = model(tokens()).logits
    assert compare(model, work).identical
    assert_same(model(tokens()).logits, before)


def test_compare_puts_back_a_sparse_gradient():
    def work(model):
        model(tokens()).square().sum().backward()

    model = nn.Sequential(nn.Embedding(40, 8, sparse=True), nn.LayerNorm(8))
    work(model)
    before = model[0].weight.grad.to_dense()
    assert compare(model, work).identical
    assert_same(model[0].weight.grad.to_dense(), before)


def test_work_that_fails_or_gives_nothing_leaves_the_model_as_it_was():
    def fail(norm):
        norm.weight.data.zero_()
        raise KeyError

    norm = nn.LayerNorm(8)
    for work, error in ((fail, KeyError), (lambda norm: None, ValueError), (randn(2, 8), TypeError)):
        with pytest.raises(error):
            compare(norm, work)
        assert norm.weight.eq(1).all() and not report(norm).patched
