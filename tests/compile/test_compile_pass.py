"""The "hf_fastnorm" back end of torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import ROUNDINGS, assert_same, eager_rms_norm, randn, run_python, served_by, small_model, tokens, unit
from torch._inductor import config
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hf_fastnorm import direct
from hf_fastnorm.compile import backend, replaced_norms


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled_call(function, *arguments, **options):
    """The result, and how many norms were replaced."""
    before = replaced_norms()
    result = torch.compile(function, backend=backend, fullgraph=True, **options)(*arguments)
    return result, replaced_norms() - before


SPELLINGS = [
    *(lambda x, w, rounding=rounding: eager_rms_norm(x, w, 1e-5, rounding) for rounding in ROUNDINGS),
    lambda x, w: eager_rms_norm(x, None, 0.25),
    lambda x, w: unit(x, 1e-12).type_as(x) * w,
    lambda x, w: (unit(x, 1e-6) * w.float()).type_as(x),
    lambda x, w: ((x.float() * x.float()).mean(x.ndim - 1, keepdim=True).add(1e-6).pow(-0.5) * x).to(x.dtype) * w,
]


@pytest.mark.parametrize("weight_is_float32", [False, True])
def test_every_spelling_gives_eagers_bits(device, dtype, weight_is_float32, no_grad):
    def all_spellings(inputs, weight):
        return [spelling(x, weight) for spelling, x in zip(SPELLINGS, inputs, strict=True)]

    shapes = [(7, 128), (2, 7, 128), (1, 9, 3, 128), (2, 2, 3, 2, 128)] * 2
    inputs = [randn(*shape, dtype=dtype, device=device) for shape in shapes]
    weight = randn(128, dtype=torch.float32 if weight_is_float32 else dtype, device=device)
    with served_by(device, count=len(SPELLINGS)):
        results, count = compiled_call(all_spellings, inputs, weight)
    assert count == len(SPELLINGS)
    assert_same(results, all_spellings(inputs, weight))


def test_a_diffusion_transformers_heads(device, no_grad):
    x, weight = (
        randn(1, 4096, 24, 128, dtype=torch.bfloat16, device=device),
        randn(128, dtype=torch.bfloat16, device=device),
    )
    result, count = compiled_call(lambda x: eager_rms_norm(x.transpose(1, 2), weight, rounding="t5"), x)
    assert count == 1
    assert_same(result, eager_rms_norm(x.transpose(1, 2), weight, rounding="t5"))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("width", [256, 4096, 250])
def test_torchs_rms_norm_gives_eagers_bits(device, dtype, width, no_grad):
    forms = [
        lambda x, w: F.rms_norm(x, (width,), w, 1e-6),
        lambda x, w: F.rms_norm(x, (width,)),
        lambda x, w: F.rms_norm(x, (width,), None, 1e-6) * w,
        lambda x, w: F.rms_norm(x, (width,), w.float(), 1e-6),
        lambda x, w: F.rms_norm(x.float(), (width,), w.float(), 1e-6).to(x.dtype),
        lambda x, w: F.rms_norm(x.float(), (width,), None, 1e-6),
        lambda x, w: F.rms_norm(x.transpose(0, 1), (width,), w, 1e-6).flatten(0, 1),
        lambda x, w: F.rms_norm(x + x.flip(0), (width,), w, 1e-6),
    ]

    def all_forms(inputs, weight):
        return [form(x, weight) for form, x in zip(forms, inputs, strict=True)]

    inputs = [randn(4, 16, width, dtype=dtype, device=device) for _ in forms]
    weight = randn(width, dtype=dtype, device=device)
    with served_by(device, count=len(forms)):
        results, count = compiled_call(all_forms, inputs, weight)
    assert count == len(forms)
    assert_same(results, all_forms(inputs, weight))


def test_torchs_rms_norm_of_channels_last_input(device, no_grad):
    x = randn(2, 8, 4, 64, device=device).contiguous(memory_format=torch.channels_last)
    result, count = compiled_call(lambda x: F.rms_norm(x, (64,)).contiguous(), x)
    assert count == 1
    assert_same(result, F.rms_norm(x, (64,)).contiguous())


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.randn(128)), 1e-3

    def forward(self, x, residual):
        total = x + residual
        early = total.flip(0)
        return eager_rms_norm(total, self.weight, self.eps), total, early, eager_rms_norm(residual + x * 2, None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_residual_add_in_front(device, dynamic, no_grad):
    layer, before = Layer().to(device, torch.bfloat16), replaced_norms()
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=dynamic)
    for rows in (5, 9, 20) if dynamic else (5,):
        x, residual = (randn(rows, 128, dtype=torch.bfloat16, device=device) for _ in range(2))
        with served_by(device, count=2):
            assert_same(compiled(x, residual), layer(x, residual))
    assert replaced_norms() - before == 2


def replaced_calls(function, *arguments):
    found = []

    def note(graph):
        found.extend(node.args for node in graph.nodes if "graph_rms_norm" in str(node.target))

    result, _ = compiled_call(function, *arguments, options={"post_grad_custom_post_pass": note})
    assert_same(result, function(*arguments))
    return found


def test_only_an_add_of_equal_shapes_is_fused(no_grad):
    def norm_of_sum(x, residual):
        return eager_rms_norm(x + residual, None)

    ((_, residual, *_),) = replaced_calls(norm_of_sum, randn(4, 64), randn(4, 64))
    assert residual is not None
    torch._dynamo.reset()
    ((_, residual, *_),) = replaced_calls(norm_of_sum, randn(4, 64), randn(64))
    assert residual is None


def test_a_mode_sees_the_operator_that_inductor_otherwise_skips(no_grad):
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], randn(4, 64)
    with served_by("cpu", count=2), Seen():
        arguments = x, None, None, "llama", 1e-6, None, False
        watched = torch.ops.hf_fastnorm.graph_rms_norm.past_the_dispatcher(*arguments)
        with _disable_current_modes():
            alone = torch.ops.hf_fastnorm.graph_rms_norm.past_the_dispatcher(*arguments)
    assert seen == [torch.ops.hf_fastnorm.graph_rms_norm.default]
    assert_same([watched[0], alone[0]], [unit(x, 1e-6)] * 2)


def test_near_misses_are_left_alone(device, no_grad):
    def near_misses(x, weight):
        variance = (x * 2).pow(2).mean(-1, keepdim=True)
        rstd = torch.rsqrt((x * 3).pow(2).mean(-1, keepdim=True) + 1e-6)
        return [
            x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * weight,
            x * torch.rsqrt(x.pow(2).mean((0, 1), keepdim=True) + 1e-6),
            x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
            x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
            x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).pow(-0.25),
            x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 1e-2, alpha=3)),
            x.T * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5),
            (x * 2) * torch.rsqrt(variance + 1e-6),
            variance,
            (x * 3) * rstd + rstd,
        ]

    x, weight = randn(64, 64, device=device), randn(64, device=device)
    results, count = compiled_call(near_misses, x, weight)
    assert count == 0
    torch.testing.assert_close(results, near_misses(x, weight))


@pytest.mark.parametrize(
    ("model_type", "norms", "dynamic"), [("llama", 5, True), ("gemma3_text", 13, False), ("olmo2", 9, False)]
)
def test_every_norm_of_a_model(model_type, norms, dynamic, device, no_grad):
    model = small_model(model_type, torch.bfloat16, device, use_cache=False)
    with served_by(device, count=norms):
        result, count = compiled_call(model, tokens(device), dynamic=dynamic)
    assert count == norms
    torch.testing.assert_close(result.logits, model(tokens(device)).logits, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("input_learns", [False, True])
def test_training_graphs_stay_correct(device, input_learns):
    layer = Layer().to(device)
    twin, x, residual = (
        copy.deepcopy(layer),
        randn(5, 128, device=device).requires_grad_(input_learns),
        randn(5, 128, device=device),
    )
    found, before = [], direct.calls[device]
    compiled, count = compiled_call(twin, x, residual)
    assert direct.calls[device] - before == count and (count or input_learns)
    for module, outputs in ((twin, compiled), (layer, layer(x, residual))):
        loss = sum(output.sin().sum() for output in outputs)
        found.append(torch.autograd.grad(loss, [module.weight, x] if input_learns else [module.weight]))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_modes_and_options_work_and_nothing_global_changes(device, no_grad):
    x, before = randn(4, 64, device=device), config.get_config_copy()
    compiled = torch.compile(lambda x: unit(x * 2, 1e-6), backend=backend, mode="reduce-overhead")
    calls = direct.calls[device]
    for step in range(4):  # on a GPU: warm-up, capture, replays
        assert_same(compiled(x + step), unit((x + step) * 2, 1e-6))
    assert direct.calls[device] > calls
    with pytest.raises(Exception, match="Unexpected optimization option"):
        compiled_call(lambda x: x + 1, x, options={"no_such_option": 1})
    assert config.get_config_copy() == before


def test_processes_that_share_a_cache_get_their_own_graphs(tmp_path):
    code = """
        import sys, torch
        from torch._dynamo.utils import counters

        def norm(x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

        torch.compile(norm, backend=sys.argv[1])(torch.randn(4, 64))
        from hf_fastnorm import compile, direct
        print(compile.replaced_norms(), direct.calls["cpu"], counters["inductor"]["fxgraph_cache_hit"])
    """
    printed = [
        run_python(code, name, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).split()
        for name in ["hf_fastnorm", "inductor"] * 2
    ]
    assert printed == [["1", "1", "0"], ["0", "0", "0"], ["1", "1", "1"], ["0", "0", "1"]]
