"""Gated activations, and activations that are written as several operations."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import support
import torch
import torch.nn.functional as F
from regions import (
    BF16,
    WIDTH,
    Gated,
    Mlp,
    assert_same_both_ways,
    assert_served,
    kernel_calls,
    noise_like,
    results_and_gradients,
)
from support import all_calls, assert_same, randn, region_calls
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN

from hf_fastnorm import report, unpatch_model

# "linear" leaves a single product. The other two take operations that no program has: `prelu` and `minimum`.
NOT_EXPRESSED = {"linear", "prelu", "xielu"}
EXPRESSED = [name for name in ACT2FN if name not in NOT_EXPRESSED]
# The CPU's kernels for these give bits that depend on an element's place, or on the processor.
LEFT_TO_TORCH_ON_THE_CPU = {"gelu", "gelu_pytorch_tanh", "hardswish", "mish", "sqrtsoftplus"}


def with_patched_copy(model, device="cpu"):
    """Left to itself, a CPU runs an activation's original code if gradients are needed."""
    return support.with_patched_copy(model, backend=device)


class Joint(Gated):
    def forward(self, both):
        gate, up = both.chunk(2, dim=-1)
        return up * self.act_fn(gate)


def every_value(dtype, device):
    return torch.arange(1 << 16, dtype=torch.int32, device=device).to(torch.int16).view(dtype).view(8, 8, 1024)


def assert_ran(model, device, forward=1, backward=1, name=""):
    """`name` is the module whose region must have run."""
    calls = region_calls(model, "activation")[name]
    assert calls.keys() <= {device, f"{device} backward"} and calls[device] == forward, calls
    assert calls[f"{device} backward"] == backward, calls


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", EXPRESSED)
def test_every_activation_on_every_value(name, dtype, device):
    gate = every_value(dtype, device)
    up = noise_like(gate, seed=5)
    for cls, inputs in ((Gated, (gate, up)), (Joint, (torch.cat([gate, up], -1),))):
        original, patched = with_patched_copy(cls(name), device)
        assert_same_both_ways(patched, original, inputs)
        if device == "cpu" and name in LEFT_TO_TORCH_ON_THE_CPU and not kernel_calls(patched, "activation", "cpu")[0]:
            assert "left to torch" in report(patched).regions[""]
        else:
            assert_ran(patched, device)


@pytest.mark.parametrize("name", sorted(NOT_EXPRESSED & ACT2FN.keys()))
def test_the_other_activations_are_left_alone(name):
    original, patched = with_patched_copy(Gated(name).to(BF16))
    gate = every_value(BF16, "cpu")
    assert_same_both_ways(patched, original, (gate, noise_like(gate)))
    assert not report(patched).regions


@pytest.mark.parametrize("name", ["silu", "gelu_pytorch_tanh", "relu2"])
def test_float32(name, device):
    original, patched = with_patched_copy(Gated(name), device)
    gate = every_value(BF16, device).float() * 1.001
    assert_same_both_ways(patched, original, (gate, noise_like(gate)))
    if device == "cpu" and name != "relu2":
        assert "left to torch" in report(patched).regions[""]
    else:
        assert_ran(patched, device)


@pytest.mark.parametrize("name", ["gelu_new", "quick_gelu", "relu2"])
def test_an_activation_of_several_operations_is_one_kernel(name, device):
    original, patched = with_patched_copy(nn.Sequential(ACT2FN[name]), device)
    x = every_value(BF16, device)
    assert_same_both_ways(patched, original, [x])
    # Its input gets several gradients, which autograd adds one by one to those from elsewhere.
    assert_same_both_ways(patched, original, [x], call=lambda model, x: (x * 3, model(x), x * 5))
    assert_ran(patched, device, forward=2, backward=2, name="0")


class Clamped(nn.Module):
    """Gates and values alternate, as in GPT-OSS."""

    alpha, limit = 1.702, 7.0

    def forward(self, both):
        gate, up = both[..., ::2], both[..., 1::2]
        gate = gate.clamp(min=None, max=self.limit)
        up = up.clamp(min=-self.limit, max=self.limit)
        glu = gate * torch.sigmoid(gate * self.alpha)
        return (up + 1) * glu


def test_clamps_at_and_past_their_limits(device):
    original, patched = with_patched_copy(Clamped(), device)
    values = every_value(BF16, device)
    both = torch.cat([torch.stack(pair, -1).flatten(-2) for pair in ((values, values), (values, noise_like(values)))])
    both = torch.cat([both, both.flip(-1)])
    for limit in (7.0, 0.3):  # bfloat16 does not hold the second
        original.limit = patched.limit = limit
        assert_same_both_ways(patched, original, [both])
    assert_ran(patched, device, forward=2, backward=2)


class GatedNorm(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.weight, self.activation = nn.Parameter(randn(24)), activation

    def forward(self, x, gate):
        x = x * self.activation(gate)
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


@pytest.mark.parametrize(("activation", "learning"), [(F.silu, 1), (F.silu, 2), (torch.sigmoid, 2)])
def test_a_gated_norm_whose_gate_is_a_slice(activation, learning):
    """Torch's vectorised and scalar loops differ in float32, so the gate's layout picks its bits."""
    original, patched = with_patched_copy(GatedNorm(activation))
    inputs = randn(3, 50, 48).chunk(2, -1)
    assert_same_both_ways(patched, original, inputs, learning)
    assert kernel_calls(patched, "norm", "cpu") == (1, 0)


def gate_and_up(device="cpu", shape=(2, 9, WIDTH)):
    return randn(*shape, dtype=BF16, device=device), randn(*shape, dtype=BF16, device=device)


@pytest.mark.parametrize("name", ["silu", "relu", "gelu_new"])
def test_a_cpu_fuses_an_activation_only_without_gradients_unless_asked(name):
    original, patched = support.with_patched_copy(Gated(name))
    assert_same_both_ways(patched, original, gate_and_up())
    assert kernel_calls(patched, "activation", "cpu")[0] == 0 and "would be slower" in report(patched).regions[""]
    assert_same(patched(*(inputs := gate_and_up())), original(*inputs))
    assert region_calls(patched, "activation")[""]["cpu"] == 1


def test_one_module_serves_all_sizes(device):
    original, patched = with_patched_copy(Gated(), device)
    leading = [(), *((size,) for size in range(1, 8)), (5, 5), (7, 5), (35, 11), (1, 1), (WIDTH, WIDTH), (2, 5, 7, 11)]
    for sizes in leading:
        assert_same_both_ways(patched, original, gate_and_up(device, (*sizes, WIDTH)))
    assert_ran(patched, device, len(leading), len(leading))


@pytest.mark.parametrize("width", [1, 5, 35, 385, 769])
def test_widths_that_are_odd_or_like_a_probes_sizes(width):
    original, patched = with_patched_copy(Gated())
    for length in (5, 9, width):
        assert_same_both_ways(patched, original, gate_and_up(shape=(2, length, width)))
    assert_ran(patched, "cpu", 3, 3)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "columns outermost": lambda x: x.mT.contiguous().mT,
    "odd strides": lambda x: F.pad(x, (1, 2))[..., 1:-2],
    "expanded": lambda x: x[:1, :1].expand_as(x),
    "one row for all": lambda x: x[0, 0],
    "one number for each row": lambda x: x[..., :1],
    "one number": lambda x: x[0, 0, 0],
    "one float32 number": lambda x: x[0, 0, 0].float(),
    "float32": torch.Tensor.float,
    "float16": torch.Tensor.half,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_broadcasts_and_mixed_dtypes(layout):
    original, patched = with_patched_copy(Gated("relu"))
    gate, up = gate_and_up()
    for inputs in ((LAYOUTS[layout](gate), up), (gate, LAYOUTS[layout](up))):
        assert_same_both_ways(patched, original, inputs)
    assert kernel_calls(patched, "activation", "cpu")[0] == (0 if layout == "one float32 number" else 2)


def mlps(device="cpu", activation="silu"):
    return *with_patched_copy(Mlp(activation).to(device, BF16), device), gate_and_up(device)[:1]


def test_an_expanded_gradient_and_a_second_backward(device):
    original, patched = with_patched_copy(Gated(), device)
    inputs, found = [each.requires_grad_() for each in gate_and_up(device)], []
    before = [each.detach().clone() for each in inputs]
    for model in (patched, original):
        loss = model(*inputs).sum()
        found.append([torch.autograd.grad(loss, inputs, retain_graph=retain) for retain in (True, False)])
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    assert_same(*found)
    assert_same(inputs, before)
    assert_ran(patched, device, backward=2)


@pytest.mark.parametrize("name", ["silu", "gelu_new", "relu2"])
def test_second_derivatives(name):
    def derivative(model, x):
        return torch.autograd.grad((model(x) * noise_like(x)).sum(), x, create_graph=True)

    original, patched, inputs = mlps(activation=name)
    assert_same_both_ways(patched, original, inputs, call=derivative)
    assert region_calls(patched, "activation")[""]["cpu"] == 1


def test_a_hook_keeps_the_gate_for_another_loss(device):
    def with_the_gate(model, x):
        kept = []
        with model.gate_proj.register_forward_hook(lambda module, given, gate: kept.append(gate)):
            return model(x), kept[0], kept[0] * kept[0]

    original, patched, inputs = mlps(device)
    assert_same_both_ways(patched, original, inputs, call=with_the_gate)
    assert_ran(patched, device)


@pytest.mark.parametrize("name", ["silu", "relu", "sigmoid", "gelu_new"])
@pytest.mark.parametrize("edited", [0, 1, 2], ids=["gate", "up", "result"])
def test_an_edit_before_backward_is_allowed_wherever_it_was(name, edited):
    inputs, found = gate_and_up(), []
    for model in with_patched_copy(Gated(name)):
        leaves = [each.detach().requires_grad_() for each in inputs]
        tensors = [each * 1 for each in leaves]
        tensors.append(model(*tensors))
        tensors[edited].mul_(-2)
        try:
            found.append(torch.autograd.grad(tensors[2], leaves, inputs[0]))
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            found.append(())
    assert_same(*found)
    assert region_calls(model, "activation")[""]["cpu"] == 1


@pytest.mark.parametrize("frozen", [0, 1])
def test_only_one_input_needs_gradients(frozen):
    original, patched = with_patched_copy(Gated())
    order = slice(None, None, 1 if frozen else -1)
    assert_same_both_ways(patched, original, gate_and_up(), learning=1, call=lambda model, *given: model(*given[order]))
    assert kernel_calls(patched, "activation", "cpu") == (1, 0)


def test_lora_on_each_projection(device):
    peft = pytest.importorskip("peft")
    original, patched, inputs = mlps(device)
    names = ["gate_proj", "up_proj", "down_proj"]
    for model in (original, patched):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=names, init_lora_weights=False, lora_dropout=0.5)
        peft.inject_adapter_in_model(config, model)
    assert_same_both_ways(patched, original, inputs)
    assert_ran(patched, device)


def test_the_activation_is_swapped_or_changed_later():
    original, patched, inputs = mlps()
    for activation in (nn.SiLU(), nn.ReLU(), leaky := nn.LeakyReLU(0.1), leaky, nn.Softmax(-1), nn.SiLU(inplace=True)):
        original.act_fn = patched.act_fn = activation
        assert_same_both_ways(patched, original, inputs)
        leaky.negative_slope *= 2
    assert kernel_calls(patched, "activation", "cpu") == (4, 2)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_the_activation_is_hooked_later(kind):
    original, patched, inputs = mlps()
    assert_same_both_ways(patched, original, inputs)

    def doubled(module, given, result=None):
        return result * 2 if kind == "forward_hook" else (given[0] * 2,)

    handles = [getattr(model.act_fn, f"register_{kind}")(doubled) for model in (original, patched)]
    assert_same_both_ways(patched, original, inputs)
    for handle in handles:
        handle.remove()
    assert_same_both_ways(patched, original, inputs)
    assert kernel_calls(patched, "activation", "cpu") == (2, 1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("counted", ["never", "forward", "backward"])
def test_checkpointing(reentrant, counted, device):
    *models, (x,) = mlps(device)
    found = []
    for model in models:
        model(leaf := x.detach().requires_grad_())
        with FlopCounterMode(display=False) if counted == "forward" else nullcontext():
            result = checkpoint(model, leaf * 1, use_reentrant=reentrant)
        with FlopCounterMode(display=False) if counted == "backward" else nullcontext():
            result.backward(noise_like(result))
        found.append([result, leaf.grad, *(each.grad for each in model.parameters())])
    assert_same(*found)
    if counted == "never":
        assert_ran(model, device, forward=3)


def test_autocast(device):
    original, patched = with_patched_copy(Mlp().to(device), device)
    with torch.autocast(device, BF16):
        assert_same_both_ways(patched, original, [randn(2, 9, WIDTH, device=device)])
    assert_ran(patched, device)


def test_autocast_widens_what_it_would_have(device, no_grad):
    original, patched = with_patched_copy(Gated("gelu_new"), device)  # on a GPU, it takes `pow` in float32
    inputs = gate_and_up(device)
    for enabled in (False, True, False):
        with torch.autocast(device, BF16, enabled):
            assert_same(patched(*inputs), original(*inputs))
    assert_ran(patched, device, forward=3, backward=0)


def test_inference_tensors(device):
    original, patched = with_patched_copy(Gated(), device)
    with torch.inference_mode():
        inputs = gate_and_up(device)
        assert_same(inside := patched(*inputs), original(*inputs))
    assert_same(outside := patched(*inputs), inside)
    assert inside.is_inference() and not outside.is_inference()
    assert_ran(patched, device, forward=2, backward=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", ["silu", "gelu_new"])
def test_copies_are_patched_by_themselves(duplicate, name):
    original, patched, inputs = mlps(activation=name)
    patched(*inputs)
    twin = duplicate(patched)
    unpatch_model(patched).act_fn = nn.ReLU()
    assert_same_both_ways(twin, original, inputs)
    assert_ran(twin, "cpu")
    assert [vars(each).keys() for each in unpatch_model(twin).modules()] == [
        vars(each).keys() for each in original.modules()
    ]


def ends(tensor):
    return torch.cat([tensor[:64], tensor[-64:]])


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("form", ["gated", "joint", "alone"])
def test_past_32_bits(form):
    model = {"gated": Gated(), "joint": Joint(), "alone": nn.Sequential(ACT2FN["gelu_new"])}[form]
    original, patched = with_patched_copy(model, "cuda")
    shape = ((1 << 19) + 64, 8192 if form == "joint" else 4096)
    inputs = [torch.randn(shape, dtype=BF16, device="cuda", requires_grad=True) for _ in range(1 + (form == "gated"))]
    small = [ends(each.detach()).requires_grad_() for each in inputs]
    result, expected = patched(*inputs), original(*small)
    assert_same(ends(result), expected)
    gradients = torch.autograd.grad(result, inputs, result.detach())
    assert_same([*map(ends, gradients)], torch.autograd.grad(expected, small, expected.detach()))
    assert_served(patched, "activation", "cuda", forward=1, backward=1)


def test_a_joint_projections_gradient_is_written_whole(device):
    original, patched = with_patched_copy(Joint("relu2"), device)
    both = randn(2, 9, 2 * WIDTH, dtype=BF16, device=device).requires_grad_()
    output = patched(both)
    assert [type(node).__name__ for node, _ in output.grad_fn.next_functions] == ["AccumulateGrad"]  # and no split
    assert_same_both_ways(patched, original, [both])
    assert_ran(patched, device, forward=2)


@pytest.mark.parametrize("used_again", [False, True])
def test_an_input_that_is_read_several_times_gets_one_gradient_if_it_is_private(used_again, device):
    original, patched = with_patched_copy(ACT2FN["gelu_new"], device)
    counts = []

    def call(model, x):
        doubled = x * 2
        output = model(doubled)
        output.grad_fn.register_hook(lambda sent, _: counts.append(sum(each is not None for each in sent)))
        again = doubled.sin() if used_again else 0
        del doubled
        return output + again

    inputs = [randn(2, 9, WIDTH, dtype=BF16, device=device)]
    assert_same(*(results_and_gradients(each, inputs, call=call) for each in (patched, original)))
    assert counts[0] == (3 if used_again else 1) and all_calls(patched, "activation")[device] == 1


def test_an_activations_saved_alias_notices_an_edit_and_has_second_derivatives(device):
    original, patched = with_patched_copy(ACT2FN["gelu_new"], device)
    x = randn(2, 9, WIDTH, device=device).requires_grad_()

    def second(model):
        (first,) = torch.autograd.grad(model(x * 2).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(second(patched), second(original), rtol=1e-4, atol=1e-4)
    for model in (patched, original):
        output = model(doubled := x * 2)
        doubled.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()
    assert all_calls(patched, "activation")[device] == 2
