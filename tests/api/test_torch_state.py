"""Regions and the loss notice saved-tensor hooks, overridden operators and replaced functions."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import all_calls, assert_on_kernels, assert_same, randn, run_python, small_model, tokens
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from hf_fastnorm import ops, patch_model, report

pytestmark = pytest.mark.filterwarnings(
    "ignore:`gradient_checkpointing_enable", "ignore:Warning only once for all operators"
)


def models(device, model_type="qwen3", dtype=torch.float32):
    stock = small_model(model_type, dtype, device)
    return stock, patch_model(copy.deepcopy(stock), backend=device, replay=False)


def step(model, context=contextlib.nullcontext):
    ids = tokens(model.device)
    torch.manual_seed(1)
    with context():
        loss = model(ids, labels=ids, use_cache=False).loss
    return loss, *torch.autograd.grad(loss, [*model.parameters()])


def rounded(tensor):
    return tensor.to(torch.float8_e5m2).to(tensor.dtype) if tensor.is_floating_point() else tensor.detach()


def dithered(tensor):
    """Its random numbers also show the order in which tensors are saved."""
    return tensor * (1 + torch.rand(()).item() / 8) if tensor.is_floating_point() else tensor.detach()


LOSSY = {
    "packing": lambda: saved_tensors_hooks(rounded, lambda tensor: tensor),
    "unpacking": lambda: saved_tensors_hooks(torch.Tensor.detach, rounded),
    "at random": lambda: saved_tensors_hooks(dithered, lambda tensor: tensor),
}


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("hooks", LOSSY.values(), ids=LOSSY)
def test_hooks_that_change_saved_tensors(hooks, warm, device, deterministic):
    stock, patched = models(device, dtype=torch.bfloat16)
    if warm:
        step(patched)
    assert_same(step(patched, hooks), step(stock, hooks))
    assert "saved-tensor hooks" in str(report(patched))
    before = all_calls(patched)[device]
    assert_same(step(patched), step(stock))
    assert all_calls(patched)[device] > before


@pytest.mark.parametrize("checkpoints", [False, True])
def test_kernels_run_under_torchs_own_hooks(checkpoints, device, deterministic):
    """Around a checkpoint, hooks get only its inputs. The last norm is outside."""
    stock, patched = models(device)
    for model in (stock, patched) * checkpoints:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    hooks = LOSSY["packing"] if checkpoints else save_on_cpu
    assert_same(step(patched, hooks), step(stock, hooks))
    assert_on_kernels(patched.model.layers, device)


def test_hooks_do_not_matter_without_gradients(device):
    norm, x = patch_model(nn.LayerNorm(64).to(device).requires_grad_(False)), randn(4, 64, device=device)
    with LOSSY["packing"]():
        assert_same(norm(x), F.layer_norm(x, (64,), norm.weight, norm.bias))
    assert_on_kernels(norm, device)


@contextlib.contextmanager
def overriding(name, function, key):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, function, key)
        yield


def wide_mean(x, dim, keepdim=False, dtype=None):
    return (x.double().sum(dim, keepdim) / x.shape[-1] * 1.01).to(x.dtype)


OVERRIDES = {
    "mean.dim": wide_mean,
    "rsqrt": lambda x: 1.01 / x.sqrt(),
    "silu": torch.tanh,
    "neg": lambda x: x * -2,
    "_log_softmax": lambda x, dim, half_to_float: x - x.logsumexp(dim, True) * 1.01,
    "silu_backward": lambda grad, x: grad * x,
}


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", OVERRIDES)
def test_an_overridden_operator(name, warm, device, deterministic):
    stock, patched = models(device, dtype=torch.bfloat16)
    plain = step(patched if warm else stock)
    with overriding(name, OVERRIDES[name], device.upper()):
        assert_same(step(patched), expected := step(stock))
    assert not torch.equal(expected[1], plain[1]) and f"aten::{name} has been overridden" in str(report(patched))
    before = all_calls(patched)[device]
    assert_same(step(patched), plain)
    assert all_calls(patched)[device] > before


@pytest.mark.parametrize("is_freed", [False, True])
def test_one_registration_takes_the_place_of_another(is_freed, device, no_grad):
    x, weight = randn(4, 64, device=device), randn(64, device=device)
    own = torch.library.Library("fastnorm_test", "FRAGMENT")
    own.impl(own.define(f"same_{is_freed}_{device}(Tensor x) -> Tensor"), torch.clone, "CPU")
    plain = ops.rms_norm(x, weight)
    own._destroy()
    if is_freed:
        del own
    with overriding("mean.dim", wide_mean, device.upper()):
        assert not torch.equal(ops.rms_norm(x, weight), plain)


def test_overrides_that_no_region_meets(device, no_grad):
    stock, patched = models(device)
    with (
        overriding("mm", lambda a, b: (a[:, :, None] * b).sum(1), device.upper()),
        overriding("mean.dim", wide_mean, "XLA"),
    ):
        assert_same(patched(tokens(device)).logits, stock(tokens(device)).logits)
    assert_on_kernels(patched, device)


@pytest.mark.parametrize(
    ("owner", "name"), [(F, "nll_loss"), (F, "log_softmax"), (F, "cross_entropy"), (torch._C._nn, "cross_entropy_loss")]
)
def test_a_replaced_part_of_the_loss(owner, name, device, deterministic, monkeypatch):
    stock, patched = models(device)
    own = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: own(*args, **kwargs) * 2)
    assert_same(step(patched), step(stock))
    assert any(label.startswith("original code") for label in all_calls(patched, "loss")) == ("cross" in name)


class Head(nn.Module):
    def forward(self, logits, target, **options):
        return F.cross_entropy(logits, target, **options)


@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": None}, {"label_smoothing": ""}, {"reduction": None}, {"reduction": []}, {"ignore_index": 1.0}],
    ids=str,
)
def test_a_bad_argument_of_the_loss_raises_as_in_stock(options):
    errors = []
    for head in (Head(), patch_model(Head())):
        head(randn(5, 9), torch.arange(5))
        with pytest.raises((TypeError, ValueError)) as caught:
            head(randn(5, 9), torch.arange(5), **options)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1] and all_calls(head, "loss")["torch in pieces"] == 1


def test_a_child_that_is_forked_after_a_forward_pass_trains():
    """Where there is a GPU, a run of autograd's engine makes it raise in any later child."""
    code = """
        import os, torch
        from support import all_calls, assert_same, small_model, tokens, with_patched_copy
        torch.set_num_threads(1)
        stock, patched = with_patched_copy(small_model("qwen3", torch.bfloat16), backend="cpu")
        engine, torch.autograd.Variable._execution_engine = torch.autograd.Variable._execution_engine, None
        patched(tokens(), labels=tokens())
        torch.autograd.Variable._execution_engine = engine
        assert all(label.startswith("cpu") for label in all_calls(patched)), all_calls(patched)
        if not os.fork():
            losses = {model: model(tokens(), labels=tokens()).loss for model in (stock, patched)}
            assert_same(*(torch.autograd.grad(loss, [*model.parameters()]) for model, loss in losses.items()))
            print(all_calls(patched), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert "cpu backward" in run_python(code)
