"""The residual add joins the norm where that is safe, and only there."""

import functools
import importlib.util
import sys
import traceback

import pytest
import torch
from model_types import build
from support import (
    all_calls,
    assert_same,
    jit_script,
    norm_calls,
    randn,
    randomise_norms,
    small_model,
    tokens,
    with_patched_copy,
)
from torch import nn
from transformers import AutoModel, GPT2Config, ViTConfig, WhisperConfig
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastnorm import patch_model, report, verify

pytestmark = pytest.mark.usefixtures("no_grad")


class Block(nn.Module):
    flag = True

    def __init__(self):
        super().__init__()
        self.norm, self.second, self.mlp = LlamaRMSNorm(64), nn.LayerNorm(64), nn.Linear(64, 64)
        randomise_norms(self)


def doubling(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def tripling(function):
    return lambda *args, **kwargs: 3 * function(*args, **kwargs)


class Inline(Block):
    def forward(self, x, y):
        return self.second(self.norm(x + self.mlp(y)) + y)


class Named(Block):
    def forward(self, x, y):
        h = x + y
        h = self.norm(h)
        return h


class Aliased(Block):
    def forward(self, x, y):
        x = x + self.mlp(y)
        kept = x
        x = kept + self.mlp(self.norm(x))
        return x * self.second(x), kept


class Chained(Block):
    def forward(self, x, y):
        h = x + y
        h = h + self.norm(h)
        out = self.second(h)
        return out, h


class AcrossAnIf(Block):
    def forward(self, x, y):
        h = x + y
        shift = 1
        if self.flag:
            h = h + self.mlp(self.second(h))
        kept = h
        h = self.norm(h)
        return h + shift, kept


class AcrossTheOtherBranch(AcrossAnIf):
    flag = False


class Decorated(Block):
    __scale = 3

    @doubling
    def forward(self, x, y, *, shift=1):
        return self.norm(x + y) * self.__scale + shift


class CallingSuper(Named):
    def forward(self, x, y):
        return self.second(super().forward(x, y) + y)


class Interrupted(Block):
    def forward(self, x, y):
        h = x + y
        h.mul_(2)
        return self.norm(h)


class ChangedByAnArgument(Block):
    def forward(self, x, y):
        h = x + y
        return torch.add(h.mul_(2), self.norm(h))


class InPlace(Block):
    def forward(self, x, y):
        h = x.clone()
        alias = h
        h += y
        return self.norm(h), alias


class Conditional(Block):
    def forward(self, x, y):
        h = x + y
        return h if self.flag else self.norm(h)


class Broadcasting(Block):
    def forward(self, x, y):
        return self.norm(x + y[:1]), self.second(x + 1.5)


@pytest.mark.parametrize(
    ("cls", "fused_calls"),
    [
        *[(Inline, 2), (Named, 1), (Aliased, 2), (Chained, 2), (AcrossAnIf, 2), (AcrossTheOtherBranch, 1)],
        *[(Decorated, 1), (CallingSuper, 1)],
        *[(Interrupted, 0), (ChangedByAnArgument, 0), (InPlace, 0), (Conditional, 0), (Broadcasting, 2)],
    ],
)
def test_written_forms(cls, fused_calls):
    stock, patched = with_patched_copy(cls())
    x, y = randn(3, 64), randn(3, 64)
    assert_same(patched(x, y), stock(x, y))
    assert all_calls(patched)["cpu with add"] == fused_calls


@pytest.mark.parametrize(
    "model_type",
    ["llama", "qwen3", "gemma2", "gemma3_text", "gpt2", "whisper", "distilbert", "mpnet", "albert", "bart"],
)
def test_model_families(model_type):
    model, inputs = build(model_type, torch.float32, "cpu")
    assert verify(patch_model(model), **inputs).identical
    assert all_calls(model)["cpu with add"] >= 2


def test_vision_speech_and_cross_attention(device):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    whisper = {
        "d_model": 64,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
    }
    cases = [
        (ViTConfig(**sizes, intermediate_size=64, image_size=32), {"pixel_values": randn(2, 3, 32, 32)}, 2),
        (
            GPT2Config(**sizes, add_cross_attention=True),
            {"input_ids": tokens(), "encoder_hidden_states": randn(2, 3, 64)},
            2,
        ),
        (
            WhisperConfig(**whisper, max_source_positions=10),
            {"input_features": randn(2, 80, 20), "decoder_input_ids": tokens()},
            4,
        ),
    ]
    for config, inputs, least in cases:
        model = patch_model(randomise_norms(AutoModel.from_config(config)).to(device).eval())
        assert verify(model, **{name: tensor.to(device) for name, tensor in inputs.items()}).identical
        assert all_calls(model)[f"{device} with add"] >= least, config.model_type


@pytest.mark.parametrize(
    "register",
    [
        lambda norm: norm.register_forward_hook(lambda module, args, output: output * 2),
        lambda norm: norm.register_forward_pre_hook(lambda module, args: args[0].mul_(2) + 1),
        lambda norm: nn.modules.module.register_module_forward_hook(
            lambda module, args, out: out * 2 if module is norm else out
        ),
    ],
    ids=["after", "before", "global"],
)
def test_hooks_on_the_norm_still_fire(register):
    stock, patched = with_patched_copy(Chained())
    x, y = randn(3, 64), randn(3, 64)
    with register(stock.norm), register(patched.norm):
        assert_same(patched(x, y), stock(x, y))
    assert "add not fused: it calls `norm`, which has hooks x1; cpu x1" in report(patched).patched["norm"]


def test_a_norm_that_is_replaced_or_wrapped_later():
    stock, patched = with_patched_copy(Inline())
    for model in (stock, patched):
        model.norm = nn.Tanh()
        model.second.forward = lambda x, inner=model.second.forward: inner(x) + 1
    x, y = randn(3, 64), randn(3, 64)
    assert_same(patched(x, y), stock(x, y))


def test_a_forward_that_is_replaced_on_the_class(monkeypatch):
    stock, patched = with_patched_copy(Inline())
    x, y = randn(3, 64), randn(3, 64)
    monkeypatch.setattr(Inline, "forward", Named.forward)
    assert_same(patched(x, y), stock(x, y))
    assert verify(patch_model(patched), x, y).identical and all_calls(patched) == {"cpu with add": 1}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_gets_the_original_code():
    stock, patched = with_patched_copy(Inline())
    x, y = randn(3, 64), randn(3, 64)
    assert_same(jit_script(patched)(x, y), jit_script(stock)(x, y))


def test_fusion_can_be_switched_off():
    model = patch_model(small_model("llama"), fuse_residual=False)
    model(tokens())
    assert not report(model).fused and all_calls(model) == {"cpu": 5}


def test_tracebacks_point_at_the_source():
    with pytest.raises(RuntimeError) as caught:
        patch_model(Aliased())(randn(3, 64), randn(3, 5))
    frames = [(frame.filename, frame.name, frame.line) for frame in traceback.extract_tb(caught.tb)]
    assert (__file__, "forward", "x = x + self.mlp(y)") in frames


SOURCE = """
import torch
from torch import nn
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.twice = nn.LayerNorm(64), False
    def forward(self, x, a=1, b=2):
        x = self.norm(x + x * 2)
        if self.twice:
            x = x * 2
        x = x + a - b
        try:
            x = torch.clamp(x, min=-0.0)
        except TypeError:
            pass
        return x + 1
"""
EDITS = {
    "operator": ("x + x * 2", "x + x / 2"),
    "indentation": ("        x = x + a", "            x = x + a"),
    "keyword": ("min=", "max="),
    "sign of zero": ("-0.0", "0.0"),
    "type of a constant": ("x + 1", "x + 1.0"),
    "order of parameters": ("a=1, b=2", "b=1, a=2"),
}


def imported(path, text):
    path.write_text(text)
    specification = importlib.util.spec_from_file_location("layer", path)
    source = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(source)
    return source


@pytest.mark.parametrize("fate", ["kept", "deleted", *EDITS])
def test_only_the_source_that_was_imported_is_rewritten(tmp_path, fate):
    path = tmp_path / "layer.py"
    source = imported(path, SOURCE)
    if fate == "deleted":
        path.unlink()
    elif fate != "kept":
        path.write_text(SOURCE.replace(*EDITS[fate]))
    model = patch_model(source.Layer())
    assert verify(model, randn(3, 64)).identical
    assert all_calls(model) == {"cpu with add" if fate == "kept" else "cpu": 1}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_annotations_that_name_nothing(tmp_path):
    text = SOURCE.replace("x, a=1, b=2):", "x: Missing, a=1, b=2) -> Missing:").replace("nn.LayerNorm(", "Norm(")
    text += "class Norm(nn.LayerNorm):\n    def forward(self, x: Missing):\n        return super().forward(x)\n"
    model = patch_model(imported(tmp_path / "layer.py", text).Layer())
    assert verify(model, randn(3, 64)).identical and all_calls(model) == {"cpu with add": 1}


def wrapped_cell(wrapper):
    return wrapper.__closure__[wrapper.__code__.co_freevars.index("function")]


@pytest.mark.parametrize(
    ("change", "still_fused"),
    [
        (lambda outer, inner: setattr(inner, "__code__", Inline.forward.__code__), True),
        (lambda outer, inner: setattr(inner, "__defaults__", (5,)), True),
        (lambda outer, inner: setattr(inner, "__kwdefaults__", {"shift": 5}), True),
        (lambda outer, inner: inner.__kwdefaults__.update(shift=5), True),
        (lambda outer, inner: setattr(outer, "__code__", tripling(inner).__code__), True),
        (lambda outer, inner: setattr(wrapped_cell(outer), "cell_contents", Named.forward), False),
    ],
    ids=["code", "defaults", "keyword defaults", "a keyword default", "the decorator", "what it wraps"],
)
def test_rewritten_code_follows_changes_to_its_original(change, still_fused):
    class Changing(Block):
        @doubling
        def forward(self, x, y, scale=2, *, shift=1):
            return self.norm(x + y) * scale + shift

    stock, patched = with_patched_copy(Changing())
    x, y = randn(3, 64), randn(3, 64)
    before = patched(x, y)
    change(Changing.forward, Changing.forward.__wrapped__)
    assert not torch.equal(stock(x, y), before)
    assert_same(patched(x, y), stock(x, y))
    assert norm_calls(patched)["norm"]["cpu with add"] == 1 + still_fused
