"""A norm of heads writes its input's gradient as the `view` before it needs it, unless something else watches."""

import pytest
import torch
from regions import BF16, HEAD, WIDTH, noise_like, tables
from support import all_calls, assert_same, randn, randomise_norms, with_patched_copy
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, rotate_half

from hf_fastnorm.program import gradients
from hf_fastnorm.runtime import autograd


class Queries(nn.Module):
    def __init__(self, norm, width):
        super().__init__()
        self.proj, self.norm = nn.Linear(WIDTH, 6 * width), norm(width)


def split(flat):
    return flat.view(*flat.shape[:-1], 6, -1)


def usual(model, x, seen):
    return model.norm(split(model.proj(x)))


@pytest.fixture
def packed(monkeypatch):
    """For each traced gradient that only a view sees, whether it was given another layout."""
    found, pack = [], gradients._packed

    def noting(gradient, tracer):
        found.append((result := pack(gradient, tracer)) is not gradient)
        return result

    monkeypatch.setattr(gradients, "_packed", noting)
    monkeypatch.setattr(autograd, "LEAST_PACKED_BYTES", 0)
    monkeypatch.setattr("hf_fastnorm.runtime.region._pools", {})  # so that each test traces anew
    return found


def assert_same_gradients(normed, device, shape=(2, 9), norm=LlamaRMSNorm, width=HEAD, learns=True, rotates=True):
    """`normed` takes the model, its input, and a list for whatever else must equal stock's."""
    stock, patched = with_patched_copy(randomise_norms(Queries(norm, width)).to(device, BF16))
    x, (cos, sin) = randn(*shape, WIDTH, dtype=BF16, device=device), tables(shape[1], width, device=device)

    def outcome(model):
        seen, leaf = [], x.clone().requires_grad_()
        model.norm.requires_grad_(learns)
        model.proj.register_full_backward_pre_hook(lambda _, grads: seen.extend(grads))
        result = normed(model, leaf, seen)
        if rotates:
            result = result.transpose(1, 2)
            result = result * cos + rotate_half(result) * sin
        result.backward(noise_like(result))
        return seen, leaf.grad, [each.grad for each in model.parameters() if each.requires_grad]

    assert_same(outcome(patched), outcome(stock))
    assert any(label.startswith(device) and label.endswith("backward") for label in all_calls(patched))
    return patched


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("norm", [LlamaRMSNorm, Gemma3RMSNorm])
@pytest.mark.parametrize("shape", [(2, 9), (1, 9), (6, 6)])
def test_the_kernel_writes_the_views_copy(shape, norm, learns, packed, device):
    assert_same_gradients(usual, device, shape, norm, learns=learns)
    assert packed == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 2048), (3, 1001)])
def test_the_weights_gradient_is_still_summed_in_stocks_order(shape, packed):
    patched = assert_same_gradients(usual, "cuda", shape, width=128)
    assert packed == [True] and all_calls(patched)["cuda summing backward"] == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_inside_a_checkpoint(reentrant, packed, device):
    assert_same_gradients(lambda model, x, seen: checkpoint(usual, model, x, None, use_reentrant=reentrant), device)
    assert packed == [True]


@pytest.mark.parametrize("options", [{"rotates": False}, {"shape": (2, 1)}])
def test_a_gradient_that_the_view_would_not_copy_stays_as_it_is(options, packed, device):
    assert_same_gradients(usual, device, **options)
    assert packed == [False]


def test_an_earlier_use_adds_its_gradient_afterwards(packed, device):
    def normed(model, x, seen):
        heads = split(model.proj(x))
        other, result = heads * 3, model.norm(heads)
        del heads
        return result + other

    assert_same_gradients(normed, device)
    assert packed == [True]


WATCHERS = {
    "a tensor's hook": lambda heads, seen: heads.register_hook(seen.append),
    "a node's pre-hook": lambda heads, seen: heads.grad_fn.register_prehook(seen.extend),
    "a node's hook": lambda heads, seen: heads.grad_fn.register_hook(lambda _, grads: seen.extend(grads)),
    "a reference": lambda heads, seen: seen.append(heads),
}


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_whoever_watches_the_gradient_sees_stocks_strides(watcher, early, packed, device):
    def normed(model, x, seen):
        register = model.norm.register_forward_pre_hook if early else model.norm.register_forward_hook
        register(lambda _, given, *result: WATCHERS[watcher](given[0], seen) and None)
        return usual(model, x, seen)

    assert_same_gradients(normed, device)
    assert not packed


def test_a_hook_on_the_projections_result_gets_no_view(packed, device):
    def normed(model, x, seen):
        flat = model.proj(x) * 2
        flat.register_hook(lambda grad: seen.append(grad.detach_()))  # which raises for a view
        return model.norm(split(flat))

    assert_same_gradients(normed, device)
    assert not packed


def test_a_gradient_asked_for_at_the_inputs_edge_has_stocks_strides(packed, device):
    def normed(model, x, seen):
        heads = split(model.proj(x))
        edge, result = torch.autograd.graph.get_gradient_edge(heads), model.norm(heads)
        del heads
        apart = noise_like(result.transpose(1, 2)).transpose(1, 2)
        seen.extend(torch.autograd.grad(result, [edge], apart, retain_graph=True))
        return result

    assert_same_gradients(normed, device)
    assert packed == [True]


@pytest.mark.parametrize(
    "heads_of",
    [lambda flat: split(flat) * 2, lambda flat: split(flat.flatten(0, 1)).view(2, 9, 6, -1)],
    ids=["no view", "another view"],
)
def test_other_makers_of_the_input_get_stocks_layout(heads_of, packed, device):
    assert_same_gradients(lambda model, x, seen: model.norm(heads_of(model.proj(x))), device)
    assert not packed
