"""The norms of queries and keys, in one kernel with their rotation."""

import copy
import pickle

import pytest
from regions import (
    BF16,
    HEAD,
    WIDTH,
    assert_same_both_ways,
    assert_served,
    ends,
    kernel_calls,
    past_32_bits,
    tables,
)
from support import all_calls, assert_same, randn, randomise_norms, with_patched_copy
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(WIDTH, count * HEAD, bias=False) for count in (6, 2, 2))
        self.q_norm, self.k_norm = LlamaRMSNorm(HEAD), LlamaRMSNorm(HEAD)

    def forward(self, x, cos, sin):
        shape = (*x.shape[:-1], -1, HEAD)
        q = self.q_norm(self.q_proj(x).view(shape)).transpose(1, 2)
        k = self.k_norm(self.k_proj(x).view(shape)).transpose(1, 2)
        v = self.v_proj(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q, k, v


class NormsAfterTransposing(Attention):
    def forward(self, x, cos, sin):
        q = self.q_proj(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        k = self.k_proj(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q = self.q_norm(q)
        k = self.k_norm(k)
        return apply_rotary_pos_emb(q, k, sin=sin, cos=cos)


class ReadsBetween(Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(self.q_proj(x).unflatten(-1, (-1, HEAD))).transpose(1, 2)
        k = self.k_norm(self.k_proj(x).unflatten(-1, (-1, HEAD))).transpose(1, 2)
        seen = q + 1
        q, rotated = apply_rotary_pos_emb(q, k, cos, sin)
        return q, rotated, seen, k


def attention(cls=Attention, device="cpu", **options):
    original, patched = with_patched_copy(randomise_norms(cls()).to(device, BF16), **options)
    return original, patched, (randn(2, 9, WIDTH, dtype=BF16, device=device), *tables(2, 9, HEAD, device=device))


@pytest.mark.parametrize("cls", [Attention, NormsAfterTransposing])
def test_norms_and_rotation_share_a_kernel(cls, device, no_grad):
    original, patched, (x, cos, sin) = attention(cls, device)
    for length in (9, 1, 6, 9):
        inputs = (each[:, :length].contiguous() for each in (x, cos, sin))
        assert_same(patched(*(inputs := tuple(inputs))), original(*inputs))
    assert all_calls(patched, "rotary") == {f"{device} with rotary": 4}
    assert all_calls(patched, "norm") == {f"{device} with rotary": 8}


def test_changed_norms_are_followed(no_grad):
    original, patched, inputs = attention()
    for change in (
        lambda model: model.q_norm.weight.mul_(2),
        lambda model: setattr(model.k_norm, "variance_epsilon", 0.5),
        lambda model: setattr(model, "q_norm", model.k_norm),
        lambda model: setattr(model, "k_norm", nn.Identity()),
    ):
        patched(*inputs), change(original), change(patched)
        assert_same(patched(*inputs), original(*inputs))
    assert kernel_calls(patched, "rotary", "cpu")[0] == 8


def test_a_hook_on_a_norm_sees_its_result(device, no_grad):
    original, patched, inputs = attention(device=device)
    patched(*inputs)
    seen = []

    def hook(module, given, result):
        seen.append(result)
        return result * 2

    with original.k_norm.register_forward_hook(hook), patched.k_norm.register_forward_hook(hook):
        assert_same(patched(*inputs), original(*inputs))
    assert_same(*seen)
    assert_same(patched(*inputs), original(*inputs))
    calls = all_calls(patched, "rotary")
    assert (calls[f"{device} with rotary"], calls[device]) == (2, 1)


def test_a_global_hook_sees_every_module_in_order(no_grad):
    original, patched, inputs = attention()
    patched(*inputs)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        assert_same(patched(*inputs), original(*inputs))
    assert seen.count(LlamaRMSNorm) == 4 and seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_norms_whose_results_are_read_run_by_themselves(device, no_grad):
    original, patched, inputs = attention(ReadsBetween, device)
    assert_same(patched(*inputs), original(*inputs))
    assert_served(patched, "rotary", device, forward=1)
    assert_served(patched, "norm", device, forward=2)


def test_with_gradients_the_norms_run_by_themselves(device):
    original, patched, inputs = attention(device=device)
    assert_same_both_ways(patched, original, inputs, learning=1)
    assert_served(patched, "rotary", device, forward=1, backward=2)
    assert kernel_calls(patched, "norm", device) == (2, 0)


@pytest.mark.parametrize(
    ("options", "rotary", "norms"),
    [
        ({"fuse": ["norm"]}, {}, {"cpu": 2}),
        ({"fuse": ["rotary"]}, {"cpu": 1}, {}),
        ({"exclude": ["k_norm"]}, {"cpu": 1, "norms not fused": 1}, {"cpu": 1, "norms not fused": 1}),
        ({"exclude": ["?_norm"]}, {"cpu": 1}, {}),
    ],
)
def test_only_what_is_asked_for_joins_the_kernel(options, rotary, norms, no_grad):
    original, patched, inputs = attention(**options)
    assert_same(patched(*inputs), original(*inputs))
    for kind, expected in (("rotary", rotary), ("norm", norms)):
        assert {label.partition(":")[0]: count for label, count in all_calls(patched, kind).items()} == expected


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(duplicate, no_grad):
    original, patched, inputs = attention()
    patched(*inputs)
    twin = duplicate(patched)
    patched.q_norm.weight.zero_()
    assert_same(twin(*inputs), original(*inputs))
    assert all_calls(twin, "rotary") == all_calls(patched, "rotary") == {"cpu with rotary": 1}


class NormsThenRotates(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q_norm, self.k_norm = LlamaRMSNorm(width), LlamaRMSNorm(width)

    def forward(self, q, k, cos, sin):
        return apply_rotary_pos_emb(self.q_norm(q), self.k_norm(k), cos, sin)


@pytest.mark.gpu
@pytest.mark.huge
def test_norms_and_rotation_past_32_bits(no_grad):
    original, patched = with_patched_copy(randomise_norms(NormsThenRotates(128)).to("cuda", BF16))
    inputs = past_32_bits()
    results, expected = patched(*inputs), original(*map(ends, inputs))
    assert_same([ends(each).contiguous() for each in results], [each.contiguous() for each in expected])
    assert all_calls(patched, "rotary") == {"cuda with rotary": 1}
