"""A repeated call is served by the compiled extension, which must notice every change that Python would."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from support import (
    all_calls,
    assert_on_kernels,
    assert_same,
    randn,
    randomise_norms,
    run_python,
    small_model,
    tokens,
    with_patched_copy,
)
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from hf_fastnorm import patch_model
from hf_fastnorm.patching.patch import patch_of
from hf_fastnorm.runtime.operands import matcher
from hf_fastnorm.runtime.plans import FALLBACK
from hf_fastnorm.runtime.region import Region


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(64)), 1e-6

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


@pytest.fixture
def warm(device, no_grad):
    """A stock norm, a patched one that has an inline cache, and the input that it is for."""
    stock, patched = with_patched_copy(randomise_norms(Norm()).to(device))
    x = randn(4, 64, device=device)
    patched(x)
    assert all_calls(patched) == {device: 1}
    return stock, patched, x


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "bert"])
def test_repeated_calls_take_it_and_are_counted(model_type, device, monkeypatch, no_grad):
    stock, patched = with_patched_copy(small_model(model_type, torch.bfloat16, device))
    ids = tokens(device)
    patched(ids)
    first = all_calls(patched)
    monkeypatch.delattr(Region, "slow_path")
    assert_same(patched(ids + 1)[0], stock(ids + 1)[0])
    assert all_calls(patched) == first + first and all(label.startswith(device) for label in first)


def test_only_the_first_layer_meets_new_shapes(device, monkeypatch, no_grad):
    stock, patched = with_patched_copy(small_model("qwen3", torch.bfloat16, device))
    patched(tokens(device, length=2))
    slow_calls, call = set(), Region.slow_path
    monkeypatch.setattr(Region, "slow_path", lambda region, *rest: slow_calls.add(region) or call(region, *rest))
    for length in (3, 1, 4, 5, 1, 6, 3):
        assert_same(*(model(tokens(device, length=length)).logits for model in (patched, stock)))
    patches = filter(None, map(patch_of, patched.model.layers[0].modules()))
    assert slow_calls and slow_calls <= {region for patch in patches for region in patch.regions.values()}
    assert_on_kernels(patched, device)


def test_other_options_and_settings_have_their_own(warm, device):
    stock, patched, x = warm
    invariant, wider = patch_model(copy.deepcopy(stock), numerics="batch_invariant"), copy.deepcopy(patched)
    invariant(x)
    assert patch_of(invariant).regions["forward"].inline_cache is not patch_of(patched).regions["forward"].inline_cache
    wider.eps = 0.5
    for eps, norm in [(0.5, wider), (1e-6, patched)] * 2:
        stock.eps = eps
        assert_same(norm(x), stock(x))
    assert all_calls(wider) == {device: 2} and all_calls(patched) == {device: 3}


CHANGES = {
    "eps": lambda norm: setattr(norm, "eps", 0.5),
    "a new weight": lambda norm: setattr(norm, "weight", nn.Parameter(norm.weight * 2)),
    "new data": lambda norm: setattr(norm.weight, "data", norm.weight.data * 2),
    "the weight's dtype": lambda norm: norm.half(),
    "the weight's stride": lambda norm: setattr(norm.weight, "data", norm.weight.repeat(2)[::2]),
    "a plain tensor as the weight": lambda norm: vars(norm).update(weight=norm._parameters.pop("weight") * 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_module(warm, change, device):
    stock, patched, x = warm
    change(stock), change(patched)
    for _ in range(2):
        assert_same(patched(x), stock(x))
    assert all_calls(patched) == {device: 3}


def test_a_changed_class(warm, monkeypatch):
    _, patched, x = warm
    monkeypatch.setattr(Norm, "forward", lambda self, x: x + 1)
    assert_same(patched(x), x + 1)


def test_other_inputs(warm, device):
    stock, patched, x = warm
    misaligned = randn(4 * 64 + 1, device=device)[1:].view(4, 64)
    for other in (x[:2], x[None], x.repeat(1, 2)[:, :64], misaligned):
        for each in (x, other):
            assert_same(patched(each), stock(each))
    assert all_calls(patched) == {device: 9}


def test_wrong_calls_raise_what_stock_does(warm):
    _, patched, x = warm
    for arguments, error in (((), TypeError), ((x, x), TypeError), ((None,), AttributeError)):
        with pytest.raises(error, match=r"forward\(\)|pow"):
            patched(*arguments)
    del patched.eps
    with pytest.raises(AttributeError, match="eps"):
        patched(x)


def test_gradients_are_not_skipped(warm):
    stock, patched, x = warm
    with torch.enable_grad():
        for _ in range(2):
            assert_same(*(torch.autograd.grad(norm(x).sum(), norm.weight) for norm in (patched, stock)))


@pytest.mark.parametrize("mode", [TorchFunctionMode, lambda: FlopCounterMode(display=False), forward_ad.dual_level])
def test_modes_get_the_original_code(warm, mode, monkeypatch):
    stock, patched, x = warm
    monkeypatch.setattr(TorchFunctionMode, "__torch_function__", lambda _, f, t, a=(), k=None: f(*a, **(k or {})))
    with mode():
        assert_same(patched(x), stock(x))
    assert sum(count for label, count in all_calls(patched).items() if label.startswith(FALLBACK)) == 1


def test_a_mode_is_not_mistaken_for_a_default_device(warm, device):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * 2 if function is torch.rsqrt else result

    stock, patched, x = warm
    with torch.device(device):
        patched(x), patched(x)
    assert all_calls(patched) == {device: 3}
    with Doubling():
        results = patched(x), stock(x)
    assert_same(*results)


def test_it_keeps_no_references(warm):
    _, patched, x = warm
    gc.collect()
    before = [sys.getrefcount(each) for each in (x, patched, patched.weight)]
    outputs = [weakref.ref(patched(x)) for _ in range(10)]
    assert [sys.getrefcount(each) for each in (x, patched, patched.weight)] == before
    assert all(output() is None for output in outputs)


def test_an_extension_from_an_older_build_is_not_used():
    code = """
        import sys, types
        sys.modules["hf_fastnorm._native"] = types.ModuleType("_native")
        import torch, hf_fastnorm
        print(hf_fastnorm.report(hf_fastnorm.patch_model(torch.nn.LayerNorm(8))))
    """
    assert "the compiled extension is out of date" in run_python(code)


@pytest.mark.parametrize("extension", [True, False])
def test_tensors_without_sizes_or_strides_do_not_abort(extension):
    code = """
        import sys, torch
        if sys.argv[1] == "False":
            sys.modules["hf_fastnorm._native"] = None
        from hf_fastnorm import ops, patch_model, report
        from hf_fastnorm.runtime.operands import matcher

        def outcome(function, x):
            try:
                return str(function(x)).partition(" object at ")[0]
            except Exception as error:
                return type(error)

        x = torch.randn(4, 64)
        odd = [
            torch.nested.nested_tensor([x, x[:2]]),
            torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
            x.to_sparse(), x.to_sparse_csr(), x.to_sparse_bsc((2, 2)), x.to_mkldnn(),
            torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        ]
        matches = matcher([x])
        assert matches(x) and not any(map(matches, odd))
        norm = patch_model(torch.nn.LayerNorm(64))
        for tensor in odd * 2:
            torch.set_grad_enabled(not torch.is_grad_enabled())
            norm(x), norm(x), ops.rms_norm(x, norm.weight)
            assert outcome(norm, tensor) == outcome(lambda x: type(norm).forward(norm, x), tensor)
            outcome(lambda x: ops.rms_norm(x, norm.weight), tensor)
        print("survived", report(norm).patched[""])
    """
    printed = run_python(code, extension)
    assert "survived" in printed and ("cpu x" in printed) == extension


@pytest.mark.parametrize("gradients", [False, True])
def test_without_torchs_tensor_guards_calls_still_match(gradients, device, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    stock, patched = with_patched_copy(randomise_norms(type("Unshared", (Norm,), {})()).to(device))
    x, slow_calls, call = randn(4, 64, device=device), [], Region.slow_path
    monkeypatch.setattr(Region, "slow_path", lambda *args: slow_calls.append(None) or call(*args))
    with torch.set_grad_enabled(gradients):
        for number, each in enumerate((x, x[:3], x[None], x.repeat(1, 2)[:, :64]), start=1):
            for _ in range(3):
                assert_same(patched(each), stock(each))
            assert len(slow_calls) == number
    assert all_calls(patched) == {device: 12}
    matches = matcher([x])
    assert matches(x + 1) and not any(
        map(matches, (x.half(), x.to_sparse(), x.to("meta"), nn.Parameter(x), x._neg_view()))
    )
    with torch.autocast(device):
        assert not matches(x)
