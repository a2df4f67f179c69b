"""A patched module notices a change to anything that its code depends on, and code with effects is left alone."""

import copy
import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import all_calls, assert_on_kernels, assert_same, randn, randomise_norms, with_patched_copy
from torch import nn
from torch.nn.utils import parametrize
from transformers import LlamaConfig
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama

from hf_fastnorm import patch_model, report
from hf_fastnorm.patching.patch import patch_of
from hf_fastnorm.runtime import region
from hf_fastnorm.trace.tracer import RegionCode

WIDTH = 48

# Each test gets a Python module of its own, to change as it likes.
SOURCE = """
import math, torch, torch.nn.functional as F
from torch import nn

EPS, TABLE, ROW, LOG = 1e-6, {{"eps": [1e-6]}}, (1e-6, object()), []

def rms(self, x, eps=1e-6):
    wide = x.float()
    return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)

def by_keyword(self, x, *, eps=1e-6):
    return rms(self, x, eps)

def count():
    global EPS
    EPS += 1

def with_cell(eps):
    def read():
        return eps
    def bump():
        nonlocal eps
        eps += 1
    return read, bump

read_cell, bump_cell = with_cell(1e-6)

def quietly(function):
    try:
        function()
    except BaseException:
        pass

def imports(name):
    if name == "math":
        import math as found
    else:
        import this as found
    return found

class Base(nn.Module):
    CONSTANT = 1e-6
    @property
    def computed(self):
        return self.eps
    @staticmethod
    def static():
        return 1e-6
    @classmethod
    def of_class(cls):
        return cls.CONSTANT
    def forward(self, x):
        return rms(self, x)

class OwnNorm(Base):
    def forward(self, x):
        return {expression}
"""


def norm_computing(expression):
    code = types.ModuleType("users_code")
    exec(SOURCE.format(expression=expression), vars(code))
    norm = code.OwnNorm()
    norm.weight, norm.eps = nn.Parameter(torch.randn(WIDTH)), 1e-6
    norm.config, norm.getter = LlamaConfig(rms_norm_eps=1e-6), functools.partial(code.rms, eps=1e-6)
    norm.mode, norm.flag = code.ROW[1], 0.0
    return code, norm


def own_code(norm, x):
    return type(norm).forward(norm, x)


def as_buffer(norm):
    norm.register_buffer("weight", norm._parameters.pop("weight").detach())


def half():
    return 0.5


# What the code computes, and a change after which that is another norm.
CHANGES = {
    "global": ("rms(self, x, EPS)", "EPS = 0.5"),
    "item of a global": ("rms(self, x, TABLE['eps'][0])", "TABLE['eps'][0] = 0.5"),
    "absent item": ("rms(self, x, TABLE.get('other', 1e-6))", "TABLE['other'] = 0.5"),
    "length of a dict": ("rms(self, x, len(TABLE) / 8)", "TABLE[1] = 1"),
    "keys of a dict": ("rms(self, x, sum(len(key) for key in TABLE) / 8)", "TABLE['e'] = TABLE.pop('eps')"),
    "item of a mixed tuple": ("rms(self, x, ROW[0])", "ROW = (0.5, ROW[1])"),
    "shadowed builtin": ("rms(self, x, abs(1e-6))", "abs = lambda value: 0.5"),
    "closure": ("rms(self, x, read_cell())", "bump_cell()"),
    "default": ("rms(self, x)", "rms.__defaults__ = (0.5,)"),
    "keyword default": ("by_keyword(self, x)", "by_keyword.__kwdefaults__['eps'] = 0.5"),
    "helper": ("rms(self, x)", "rms = lambda self, x, old=rms: old(self, x, 0.5)"),
    "reloaded helper": ("rms(self, x, Base.static())", "Base.static.__code__ = half.__code__"),
    "reloaded forward": ("rms(self, x)", "OwnNorm.forward.__code__ = (lambda self, x: rms(self, x, 0.5)).__code__"),
    "class constant": ("rms(self, x, type(self).CONSTANT)", "Base.CONSTANT = 0.5"),
    "constant of a nearer class": ("rms(self, x, self.CONSTANT)", "OwnNorm.CONSTANT = 0.5"),
    "constant of the instance": ("rms(self, x, self.CONSTANT)", "norm.CONSTANT = 0.5"),
    "another base": ("rms(self, x, self.CONSTANT)", "OwnNorm.__bases__ = (type('B', (Base,), {'CONSTANT': 0.5}),)"),
    "new property": ("rms(self, x, self.eps)", "Base.eps = property(lambda self: 0.5)"),
    "inside a property": ("rms(self, x, self.computed)", "norm.eps = 0.5"),
    "class method": ("rms(self, x, self.of_class())", "OwnNorm.CONSTANT = 0.5"),
    "super": ("super().forward(x)", "Base.forward = lambda self, x: rms(self, x, 0.5)"),
    "partial": ("self.getter(self, x)", "norm.getter.keywords['eps'] = 0.5"),
    "config": ("rms(self, x, self.config.rms_norm_eps)", "norm.config.rms_norm_eps = 0.5"),
    "absent attribute": ("rms(self, x, getattr(self, 'other', 1e-6))", "norm.other = 0.5"),
    "attribute of a weight": ("rms(self, x, getattr(self.weight, 'eps', 1e-6))", "norm.weight.eps = 0.5"),
    "frozen weight": ("rms(self, x, 1e-6 if self.weight.requires_grad else 0.5)", "norm.requires_grad_(False)"),
    "class of a weight": ("rms(self, x, 1e-6 if isinstance(self.weight, nn.Parameter) else 0.5)", "as_buffer(norm)"),
    "identity": ("rms(self, x, 1e-6 if self.mode is ROW[1] else 0.5)", "norm.mode = object()"),
    "new identity": ("rms(self, x, 0.5 if self.getter is self.mode else 1e-6)", "norm.mode = norm.getter"),
    "sign of zero": ("rms(self, x, 1.0 + math.copysign(0.5, self.flag))", "norm.flag = -0.0"),
    "type of a number": ("rms(self, x, 1e-6 if type(self.flag) is float else 0.5)", "norm.flag = 0"),
    "import": ("rms(self, x, getattr(imports('math'), 'EPS', 1e-6))", "patch.setattr(math, 'EPS', 0.5, False)"),
    "torch's state": (
        "rms(self, x, 0.5 if torch.backends.cudnn.benchmark else 1e-6)",
        "patch.setattr(torch.backends.cudnn, 'benchmark', True)",
    ),
}


@pytest.mark.parametrize(("expression", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed(expression, change, evaluator, monkeypatch, no_grad):
    code, norm = norm_computing(expression)
    x = randn(3, WIDTH)
    before = own_code(patch_model(norm), x)
    assert_same([norm(x), norm(x)], [before] * 2)
    vars(code).update(norm=norm, patch=monkeypatch, as_buffer=as_buffer, half=half)
    exec(change, vars(code))
    after = own_code(norm, x)
    assert not torch.equal(after, before)
    assert_same([norm(x), norm(x)], [after] * 2)
    assert all_calls(norm) == {"cpu": 4}


@pytest.mark.parametrize(
    ("make", "owner", "name"),
    [
        (nn.LayerNorm, F, "layer_norm"),
        (nn.LayerNorm, torch, "layer_norm"),
        (nn.RMSNorm, F, "rms_norm"),
        (modeling_llama.LlamaRMSNorm, torch, "rsqrt"),
        (modeling_llama.LlamaRMSNorm, torch.Tensor, "mean"),
        (modeling_llama.LlamaRMSNorm, torch.Tensor, "__mul__"),
    ],
)
def test_a_replaced_torch_function(make, owner, name, no_grad):
    stock, patched = with_patched_copy(randomise_norms(make(WIDTH)))
    x, own = randn(3, WIDTH), getattr(owner, name)
    patched(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, functools.wraps(own)(lambda *args, **kwargs: -own(*args, **kwargs).abs()))
        assert_same(patched(x), stock(x))
    assert_same(patched(x), stock(x))
    assert all_calls(patched)["cpu"] >= 2


def test_each_kind_of_call_has_the_guard_of_its_own_trace(no_grad):
    code, norm = norm_computing("rms(self, x, EPS if x.ndim == 2 else TABLE['eps'][0])")
    patch_model(norm)
    for code.EPS, code.TABLE["eps"][0] in [(1e-6, 1e-6), (0.5, 1e-6), (0.5, 0.25)]:
        for x in (randn(3, WIDTH), randn(2, 3, WIDTH)) * 2:
            assert_same(norm(x), own_code(norm, x))
    assert all_calls(norm) == {"cpu": 12}


def test_a_setting_that_is_read_only_for_some_sizes(no_grad):
    code, norm = norm_computing("rms(self, x, EPS if len(x) == 9 else 1e-6)")
    x = randn(9, WIDTH)
    patch_model(norm)(x)
    code.EPS = 0.5
    assert_same(norm(x), own_code(norm, x))


def test_a_question_that_a_trace_answers_otherwise():
    _, norm = norm_computing("rms(self, x, 0.5 if torch.is_inference_mode_enabled() else 1e-6)")
    x = randn(3, WIDTH)
    patch_model(norm)
    for mode in (torch.no_grad, torch.inference_mode) * 2:
        with mode():
            assert_same(norm(x), own_code(norm, x))
    assert all_calls(norm)["cpu"] == 2


LEFT_ALONE = {
    "LOG.append(1)": "changes `LOG`",
    "list.append(LOG, 1)": "TypeError",
    "TABLE.clear()": "may change `TABLE`",
    "TABLE['eps'].pop()": "changes `TABLE.eps`",
    "count()": "changes `EPS`",
    "bump_cell()": "changes `eps`",
    "setattr(Base, 'CONSTANT', 2)": "changes `Base.CONSTANT`",
    "object.__setattr__(self, 'eps', 2)": "changes `self.eps`",
    "vars(self).update(eps=2)": "may change `self`",
    "self.register_buffer('last', x)": "",
    "quietly(count)": "changes `EPS`",
    "quietly(lambda: x.sum().item())": "depends on the values",
    "print('called')": "calls `print`",
    "imports('this')": "imports `this`",
    "torch.set_grad_enabled(False)": "set_grad_enabled`",
    "torch.no_grad().__enter__()": "changes autocast or grad mode",
    "torch.manual_seed(1)": "",
    "x.requires_grad_()": "requires_grad_",
    "x.is_contiguous()": "is_contiguous",
    "x.stride()": "stride",
    "x.data_ptr()": "data_ptr",
    "self.weight.grad": "`grad`",
    "id(x)": "calls `id`",
}


@pytest.mark.parametrize(("step", "words"), LEFT_ALONE.items(), ids=LEFT_ALONE)
def test_effects_and_unguarded_reads_are_left_alone(step, words, capsys):
    code, norm = norm_computing(f"({step}, rms(self, x))[1]")
    random_state = torch.get_rng_state()
    found = report(patch_model(norm))
    assert not found.patched and words in found.skipped[""]
    assert (code.LOG, code.TABLE) == ([], {"eps": [1e-6]}) and not norm._buffers
    assert code.EPS == code.read_cell() == code.Base.CONSTANT == norm.eps == 1e-6
    assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), random_state) and not capsys.readouterr().out


def test_an_effect_that_is_switched_on_later_happens_once_a_call(no_grad):
    code, norm = norm_computing("(self.flag and LOG.append(1), rms(self, x))[1]")
    x = randn(3, WIDTH)
    patch_model(norm)(x)
    norm.flag = 1.0
    for _ in range(30):
        norm(x)
    assert len(code.LOG) == 30 and all_calls(norm)["cpu"] == 1


def test_views_of_the_result(no_grad):
    squeezing = patch_model(norm_computing("rms(self, x).squeeze(0)")[1])
    for x in (randn(2, 9, WIDTH), randn(1, 9, WIDTH), randn(1, 1, WIDTH)):
        assert_same(squeezing(x), own_code(squeezing, x))
    assert all_calls(squeezing) == {"cpu": 3}
    _, norm = norm_computing("rms(self, x).view(2, 3, -1)")
    patch_model(norm)
    for x in (randn(2, 3, WIDTH), randn(3, 2, WIDTH), randn(4, 3, WIDTH)):
        assert_same(norm(x), own_code(norm, x))
    assert all_calls(norm)["cpu"] == 1


def test_a_parametrized_weight(no_grad):
    stock, patched = with_patched_copy(randomise_norms(nn.LayerNorm(WIDTH)))
    x = randn(3, WIDTH)
    patched(x)
    for norm in (stock, patched):
        parametrize.register_parametrization(norm, "weight", nn.Softplus())
    assert_same(patched(x), stock(x))
    assert "`weight` is parametrized" in report(patched).patched[""]


def test_a_setting_that_changes_at_every_call(monkeypatch, no_grad):
    _, norm = norm_computing("rms(self, x, self.eps)")
    x, traces = randn(3, WIDTH), []
    patch_model(norm)
    monkeypatch.setattr(region, "RegionCode", lambda *arguments: traces.append(1) or RegionCode(*arguments))
    for step in range(1, 900):
        norm.eps = step / 1000
        assert_same(norm(x), own_code(norm, x))
    assert len(traces) == all_calls(norm)["cpu"] == 8
    assert "changes too often" in " ".join(all_calls(norm))

    for _ in range(200):  # once it settles, the kernel comes back
        norm(x)
    assert len(traces) == 9 and all_calls(norm)["cpu"] > 100


def test_what_is_kept_for_each_epsilon_is_bounded(no_grad):
    _, norm = norm_computing("rms(self, x, self.eps)")
    plans, twin = [], patch_model(copy.deepcopy(norm))  # which keeps what like norms share alive
    for step in range(1, 2 * region.MAX_IN_A_POOL):
        norm.eps = step / 1000
        patch_model(norm)(randn(3, WIDTH))
        plans.append(weakref.ref(patch_of(norm).regions["forward"]._recent[0]))
    gc.collect()
    assert sum(each() is not None for each in plans) == region.MAX_IN_A_POOL and patch_of(twin)


def test_a_gated_norm_that_makes_its_activation_at_each_call(no_grad):
    class GatedNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, x, gate):
            return (super().forward(x) * ACT2FN[self.activation](gate.float())).to(x.dtype)

    norm, x, gate = randomise_norms(GatedNorm(WIDTH)), randn(3, WIDTH), randn(3, WIDTH)
    norm.activation = "silu"
    patch_model(norm)
    for norm.activation in ("silu", "sigmoid", "swish"):
        assert_same(norm(x, gate), GatedNorm.forward(norm, x, gate))
    assert_on_kernels(norm, "cpu")
