"""Norms are known by what they compute, whatever they are called."""

import collections
import types

import pytest
import torch
import torch.nn.functional as F
from support import all_calls, assert_on_kernels, assert_same, eager_rms_norm, randn, unit, with_patched_copy
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from hf_fastnorm import patch_model, report

WIDTH = 256


def module_of(function, name="Custom", width=WIDTH, **attributes):
    """A user's own class, with a weight called `gain`."""

    def initialise(self):
        nn.Module.__init__(self)
        self.gain = nn.Parameter(torch.randn(width))
        vars(self).update(attributes)

    return type(name, (nn.Module,), {"__init__": initialise, "forward": function})()


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def in_place_steps(self, x):
    wide = x.float()
    variance = (wide * wide).mean(dim=-1, keepdim=True)
    variance += 1e-5
    return (wide * variance.rsqrt_()).type_as(x) * self.gain


def by_pow(self, x):
    wide = x.float()
    return (wide * torch.pow(wide.pow(2).mean(-1, keepdim=True) + 1e-6, -0.5) * self.gain.float()).type_as(x)


def grouped(values, size):
    return unit(values.unflatten(-1, (-1, size)), 1e-6).flatten(-2)


NORMS = {
    "llama": (lambda: LlamaRMSNorm(WIDTH), "RMSNorm (llama)"),
    "gemma": (lambda: GemmaRMSNorm(WIDTH), "RMSNorm (gemma)"),
    "t5": (lambda: T5LayerNorm(WIDTH), "RMSNorm (t5)"),
    "olmo2": (lambda: Olmo2RMSNorm(WIDTH), "RMSNorm (fp32)"),
    "by pow": (lambda: module_of(by_pow), "RMSNorm (fp32)"),
    "weightless": (lambda: module_of(lambda self, x: unit(x, 1e-5).to(x.dtype)), "without a weight"),
    "cohere": (lambda: CohereLayerNorm(WIDTH), "norm (mean, sub, pow"),
    "cohere by head": (lambda: CohereLayerNorm((3, WIDTH)), "norm (mean, sub, pow"),
    "olmo": (lambda: OlmoLayerNorm(WIDTH), "LayerNorm without a weight"),
    "nemotron": (lambda: NemotronLayerNorm1P(WIDTH), "LayerNorm"),
    "nn.LayerNorm": (lambda: nn.LayerNorm(WIDTH), "LayerNorm"),
    "nn.LayerNorm without bias": (lambda: nn.LayerNorm(WIDTH, bias=False), "LayerNorm"),
    "nn.RMSNorm": (lambda: nn.RMSNorm(WIDTH), "rms"),
    "nn.RMSNorm without weight": (lambda: nn.RMSNorm(WIDTH, 1e-5, elementwise_affine=False), "without a weight"),
    "own words": (lambda: module_of(in_place_steps), "RMSNorm (llama)"),
    "grouped": (lambda: module_of(lambda self, x: self.gain * grouped(x, 64).to(x.dtype)), "norm (pow, mean"),
    "only the rsqrt": (
        lambda: module_of(lambda self, x: torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)),
        "norm (pow, mean, add, rsqrt) without a weight",
    ),
    "sums": (
        lambda: module_of(lambda self, x: self.gain * x * torch.rsqrt(x.float().pow(2).sum(-1, keepdim=True) + 1e-6)),
        "sum",
    ),
    "other offset": (
        lambda: module_of(lambda self, x: (unit(x, 1e-6) * (2.0 + self.gain.float())).to(x.dtype)),
        "norm",
    ),
    "clamps": (lambda: module_of(lambda self, x: eager_rms_norm(x, self.gain).clamp(-1.5, 1.5)), "clamp"),
}


@pytest.mark.parametrize("name", NORMS)
def test_recipes(name, device, dtype, no_grad):
    make, words = NORMS[name]
    stock, patched = with_patched_copy(randomised(make()).to(device, dtype))
    assert words.lower() in report(patched).patched[""].lower()
    for x in (
        randn(7, 3, WIDTH, dtype=dtype, device=device),
        randn(3, 2, WIDTH, dtype=dtype, device=device).transpose(0, 1),
    ):
        assert_same(patched(x), stock(x))
    assert_on_kernels(patched, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", NORMS)
def test_gradients_of_recipes(name, device, dtype):
    stock, patched = with_patched_copy(randomised(NORMS[name][0]()).to(device, dtype))
    x = randn(7, 3, WIDTH, dtype=dtype, device=device).requires_grad_()
    grad = randn(7, 3, WIDTH, dtype=(stock(x) + x).dtype, device=device)

    def gradients(model):
        found = torch.autograd.grad(model(x) + x, [x, *model.parameters()], grad, allow_unused=True)
        return [each for each in found if each is not None]

    assert_same(gradients(patched), gradients(stock))
    assert_on_kernels(patched, device)
    uses_torchs_backward = "LayerNorm" in NORMS[name][1] or (name.startswith("nn.") and device == "cuda")
    assert uses_torchs_backward or all_calls(patched)[f"{device} backward"] == 1


def test_torch_rms_norm_at_an_odd_width(device, dtype, no_grad):
    stock, patched = with_patched_copy(randomised(nn.RMSNorm(769, 1e-6)).to(device, dtype))
    x = randn(7, 769, dtype=dtype, device=device)
    assert_same(patched(x), stock(x))
    assert_on_kernels(patched, device)


GATED = {
    "mamba2": lambda self, x, gate: self.gain * unit(x.float() * F.silu(gate.float()), 1e-6).to(x.dtype),
    "grouped": lambda self, x, gate: self.gain * grouped(x * F.silu(gate.float()), 128).to(x.dtype),
    "qwen3_next": lambda self, x, gate: (eager_rms_norm(x, self.gain) * F.silu(gate.float())).to(x.dtype),
    "sigmoid": lambda self, x, gate: (self.gain.float() * unit(x, 1e-6) * gate.float().sigmoid()).to(x.dtype),
}


@pytest.mark.parametrize("name", GATED)
def test_gated_recipes(name, device, dtype, no_grad):
    stock, patched = with_patched_copy(module_of(GATED[name]).to(device, dtype))
    x, gate = randn(2, 50, WIDTH, dtype=dtype, device=device), 8 * randn(2, 50, 3 * WIDTH, dtype=dtype, device=device)
    assert_same(patched(x, gate[..., :WIDTH]), stock(x, gate[..., :WIDTH]))
    assert_same(patched(gate=gate[..., -WIDTH:], x=x), stock(x, gate[..., -WIDTH:]))
    assert_on_kernels(patched, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", GATED)
def test_gradients_of_gated_recipes(name, device, dtype):
    stock, patched = with_patched_copy(module_of(GATED[name]).to(device, dtype))
    x, gate, grad = (randn(2, 50, WIDTH, dtype=dtype, device=device).requires_grad_() for _ in range(3))
    assert_same(*(torch.autograd.grad(each(x, gate) + x, [x, gate, each.gain], grad) for each in (patched, stock)))
    assert all_calls(patched) == {device: 1, f"{device} backward": 1}


def counting(self, x):
    self.count += 1
    return eager_rms_norm(x, self.gain)


def recording(self, x):
    self.seen.append(1)
    return eager_rms_norm(x, self.gain)


IMPOSTORS = {
    "std": (lambda self, x: self.gain * x / x.std(-1, keepdim=True), "no kernel has the operation `std`"),
    "other axis": (
        lambda self, x: self.gain * (x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)),
        "over other dimensions than the last",
    ),
    "reads values": (
        lambda self, x: x if x.abs().max() > 100 else eager_rms_norm(x, self.gain),
        "depends on the values",
    ),
    "drops out": (lambda self, x: F.dropout(eager_rms_norm(x, self.gain), 0.1), "random numbers"),
    "writes its input": (lambda self, x: eager_rms_norm(x.mul_(1), self.gain), "writes to its input"),
    "returns two": (lambda self, x: (eager_rms_norm(x, self.gain), x), "returns its input"),
    "counts": (counting, "changes `self.count`"),
    "records deeper": (lambda self, x: self.nested["a"].append(x) or eager_rms_norm(x, self.gain), "changes `self.nes"),
    "queues": (lambda self, x: self.queue.append(1) or eager_rms_norm(x, self.gain), "uses `self.queue`, a deque"),
    "calls back": (lambda self, x: self.callback(1) or eager_rms_norm(x, self.gain), "calls `self.callback`"),
    "records": (recording, "changes `self.seen`"),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_impostors_are_skipped_with_the_reason(name):
    function, words = IMPOSTORS[name]
    seen, queue = [], collections.deque()
    module = module_of(
        function, "HonestRMSNorm", count=0, seen=seen, nested={"a": seen}, queue=queue, callback=seen.append
    )
    cls, state = type(module), torch.get_rng_state()
    found = report(patch_model(module))
    assert not found.patched and words in found.skipped[""]
    assert type(module) is cls and (module.count, seen, len(queue)) == (0, [], 0)
    assert torch.equal(torch.get_rng_state(), state)


def test_other_normalisations_are_reported_and_other_modules_are_not():
    anonymous = module_of(IMPOSTORS["std"][0], "Scaler")
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.LayerNorm((4, 8)), anonymous, nn.Linear(8, 8), nn.GELU(), nn.Dropout())
    assert list(report(patch_model(model)).skipped) == ["0", "1", "2"]


def test_code_that_branches_on_how_it_is_called(no_grad):
    def forward(self, x):
        if x.dtype == torch.float16 or x.ndim == 2:
            return x * self.gain
        return eager_rms_norm(x, self.gain, rounding="fp32" if x.ndim == 4 else "llama")

    stock, patched = with_patched_copy(module_of(forward).bfloat16())
    for shape, dtype in [
        ((2, 3), torch.bfloat16),
        ((2, 3), torch.float16),
        ((3,), torch.bfloat16),
        ((2, 2, 3), torch.bfloat16),
    ]:
        x = randn(*shape, WIDTH, dtype=dtype)
        assert_same(patched(x), stock(x))
    assert all_calls(patched)["cpu"] == 2


def test_code_that_branches_on_sizes(no_grad):
    def forward(self, x):
        output = eager_rms_norm(x, self.gain, rounding="fp32" if x.shape[1] == 1 else "llama")
        return -output if len(x) == 9 else output

    stock, patched = with_patched_copy(module_of(forward).bfloat16())
    for shape in [(4, 5), (4, 1), (9, 5), (1, 9)]:
        x = randn(*shape, WIDTH, dtype=torch.bfloat16)
        assert_same(patched(x), stock(x))
    assert all_calls(patched) == {"cpu": 3, "original code: for this shape it computes something else": 1}


def test_other_modules_are_neither_run_nor_registered():
    registry, runs = {}, []

    class Registered(nn.Module):
        def __init_subclass__(cls, *, key):
            registry[key] = cls

    class Tap(Registered, key="tap"):
        def forward(self, x):
            runs.append(x)
            return x

    class Norm(Registered, key="norm"):
        def forward(self, x):
            return eager_rms_norm(x, None)

    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.UninitializedParameter()

    assert list(report(patch_model(nn.Sequential(Tap(), Norm(), Lazy()))).patched) == ["1"]
    assert registry == {"tap": Tap, "norm": Norm} and not runs


@pytest.mark.parametrize("method", ["forward", "_norm"])
def test_a_method_that_is_replaced_on_the_class(method, monkeypatch, no_grad):
    stock, patched = with_patched_copy(randomised(GemmaRMSNorm(WIDTH)))
    x = randn(3, WIDTH)
    patched(x)
    monkeypatch.setattr(GemmaRMSNorm, method, lambda self, x: x.tanh())
    assert_same(patched(x), stock(x))
    assert not report(patch_model(GemmaRMSNorm(WIDTH))).patched


def test_settings_are_read_at_call_time(no_grad):
    def forward(self, x):
        output = eager_rms_norm(x, self.gain if self.scaled else None, self.config.epsilon)
        return output * 2 if self.training or hasattr(self, "doubles") else output

    stock, patched = with_patched_copy(
        module_of(forward, scaled=True, config=types.SimpleNamespace(epsilon=1e-6)).eval()
    )
    x = randn(3, WIDTH)
    for change in (
        lambda module: None,
        lambda module: setattr(module.config, "epsilon", 0.5),
        lambda module: setattr(module, "scaled", False),
        lambda module: module.train(),
        lambda module: module.eval(),
        lambda module: setattr(module, "doubles", True),
    ):
        change(stock), change(patched)
        assert_same(patched(x), stock(x))
    assert all_calls(patched) == {"cpu": 6}


def test_instances_of_one_class_are_told_apart(no_grad):
    stock, patched = with_patched_copy(randomised(nn.Sequential(LlamaRMSNorm(WIDTH, 1e-6), LlamaRMSNorm(WIDTH, 0.25))))
    x = randn(3, WIDTH)
    assert_same(patched(x), stock(x))
    assert_on_kernels(patched, "cpu")


def test_a_module_that_takes_a_dict_is_surveyed_without_a_warning(recwarn):
    class PooledNorm(nn.Module):
        def forward(self, features):
            return torch.nn.functional.normalize(features["token_embeddings"], dim=-1)

    torch.set_warn_always(True)
    try:
        model = patch_model(nn.Sequential(PooledNorm(), nn.LayerNorm(64)))
    finally:
        torch.set_warn_always(False)
    assert not recwarn.list and [*report(model).patched] == ["1"]
