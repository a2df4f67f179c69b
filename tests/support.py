"""What the tests share: small models, exact comparison, and proof that a kernel ran."""

import copy
import os
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_fastnorm import direct, patch_model
from hf_fastnorm.patching.report import entries

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ROUNDINGS = ("llama", "fp32", "gemma", "t5")
ROOT = Path(__file__).parent.parent
# Torch 2.16 has these only in private modules.
jit_script, jit_trace = torch.jit._script.script, torch.jit._trace.trace

_SIZES = {
    "vocab_size": 128,
    "hidden_size": 192,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def randomise_norms(model):
    """Ones and zeros would hide a wrong recipe."""
    with torch.no_grad():
        for module in model.modules():
            if "norm" in type(module).__name__.lower():
                for parameter in module.parameters(recurse=False):
                    parameter.add_(torch.randn_like(parameter) * 0.3)
    return model


def small_model(model_type, dtype=torch.float32, device="cpu", **overrides):
    encoder = model_type == "bert"
    sizes = _SIZES if encoder else {**_SIZES, "num_key_value_heads": 2, "head_dim": 48}
    config = AutoConfig.for_model(model_type, **{**sizes, "pad_token_id": 0, **overrides})
    model = (AutoModel if encoder else AutoModelForCausalLM).from_config(config)
    return randomise_norms(model).to(device, dtype).eval()


def with_patched_copy(model, **options):
    return model, patch_model(copy.deepcopy(model), **options)


def tokens(device="cpu", batch=2, length=9):
    return torch.randint(3, 30, (batch, length), generator=torch.Generator().manual_seed(length), device="cpu").to(
        device
    )


def region_calls(model, kind):
    """How the regions of this kind were served, by module name."""
    return {entry.module: entry.calls for entry in entries(model) if entry.kind == kind}


def norm_calls(model):
    return region_calls(model, "norm")


def all_calls(model, kind="norm"):
    return sum(region_calls(model, kind).values(), Counter())


def assert_on_kernels(model, backend):
    """Every patched norm ran, and only ever on this back end."""
    calls = norm_calls(model)
    assert calls
    for name, counts in calls.items():
        served = {label.split()[0] for label in counts if "not fused: " not in label and "backward" not in label}
        assert served == {backend}, (name, counts)


@contextmanager
def served_by(label, count=1):
    """The direct calls inside were all served by routes whose label starts so."""
    before = direct.calls.copy()
    yield
    new = direct.calls - before
    assert all(each.startswith(label) for each in new) and new.total() == count, new


def assert_same(actual, expected):
    """The same bits, dtypes and strides. -0 is not +0, but any NaN equals any NaN."""
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.stride() == expected.stride() or not expected.numel()
    if expected.dtype == torch.float8_e4m3fn:
        actual, expected = actual.float(), expected.float()
    assert torch.equal(actual.isnan(), expected.isnan())
    differing = ((actual != expected) | (actual.signbit() != expected.signbit())) & ~expected.isnan()
    assert not differing.any(), f"{differing.sum()} of {differing.numel()} values differ"


def unit(values, eps, measured=None):
    wide = values.float()
    return wide * torch.rsqrt((wide if measured is None else wide[..., :measured]).pow(2).mean(-1, keepdim=True) + eps)


def eager_rms_norm(x, weight, eps=1e-6, rounding="llama"):
    """The recipes as models write them, apart from the package's reference."""
    if rounding == "t5":
        normed = x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)
        if weight is None:
            return normed
        return weight * (normed if weight.dtype == torch.float32 else normed.to(weight.dtype))
    normed = unit(x, eps)
    if weight is None:
        return normed.to(x.dtype)
    if rounding == "llama":
        return weight * normed.to(x.dtype)
    return (normed * (1.0 + weight.float()) if rounding == "gemma" else weight * normed).to(x.dtype)


def eager_layer_norm(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def randn(*shape, dtype=torch.float32, device="cpu"):
    return (torch.randn(*shape, device=device) * 2 + 0.5).to(dtype)


def run_python(code, *arguments, **environment):
    """Runs code in a fresh process that can import the tests' modules, and returns what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": path, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
