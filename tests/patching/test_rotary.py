"""Rotary embeddings by themselves."""

import copy
import importlib
import itertools

import pytest
import torch
from regions import (
    BF16,
    HEAD,
    assert_same_both_ways,
    assert_served,
    ends,
    halves,
    kernel_calls,
    past_32_bits,
    rotary_inputs,
    rotating,
    tables,
)
from support import all_calls, assert_same, small_model, tokens, with_patched_copy
from torch import nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, rotate_half

from hf_fastnorm.backends import selection


def function_of(model_type):
    return importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}").apply_rotary_pos_emb


def last_part(q, k, cos, sin):
    width = cos.shape[-1]
    rotated = halves(q[..., -width:], k[..., -width:], cos, sin)
    return torch.cat([q[..., :-width], rotated[0]], -1), torch.cat([k[..., :-width], rotated[1]], -1)


def three_axes(q, k, cos, sin):
    def mixed(table):
        return torch.cat([part[index % 3] for index, part in enumerate(table.split([4, 6, 6] * 2, -1))], -1)

    return halves(q, k, mixed(cos), mixed(sin))


def assert_rotates(function, inputs, device):
    original, patched = rotating(function)
    before = copy.deepcopy(inputs)
    with torch.no_grad():
        assert_same(patched(*inputs), original(*inputs))
    assert_same_both_ways(patched, original, inputs, learning=2)
    assert_same(inputs, before)
    assert_served(patched, "rotary", device, forward=2, backward=2)


# The function, the width of a head, and the tables' shape. The first four share one name.
FORMS = {
    "halves": (function_of("llama"), HEAD, (2, 9, HEAD)),
    "neighbours in a part": (function_of("glm"), HEAD, (2, 9, HEAD // 2)),
    "neighbours in float32": (function_of("cohere"), HEAD, (2, 9, HEAD)),
    "first part of 80": (function_of("gpt_neox"), 80, (2, 9, 20)),
    "last part": (last_part, HEAD, (2, 9, 8)),
    "three axes": (three_axes, HEAD, (3, 2, 9, HEAD)),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form, device):
    function, width, table_shape = FORMS[form]
    q, k, *_ = rotary_inputs(counts=(6, 1), width=width, device=device)
    assert_rotates(function, (q, k, *tables(*table_shape, device=device)), device)


@pytest.mark.parametrize(
    ("dtype", "table_dtype"), [(torch.float16, torch.float16), (torch.float32, torch.float32), (BF16, torch.float32)]
)
def test_dtypes_and_special_values(dtype, table_dtype, device):
    q, k, *_ = rotary_inputs(dtype=dtype, device=device)
    cos, sin = tables(2, 9, HEAD, dtype=table_dtype, device=device)
    limits = torch.finfo(dtype)
    q[0, 0, :, :6] = torch.tensor([0.0, -0.0, torch.inf, torch.nan, limits.max, limits.tiny / 4])
    k[1], cos[:, 0], sin[:, 0] = -0.0, 1, 0
    assert_rotates(halves, (q, k, cos, sin), device)


def test_part_of_a_head_with_float32_tables(device):
    q, k, *_ = rotary_inputs(device=device)
    assert_rotates(last_part, (q, k, *tables(2, 9, HEAD // 2, dtype=torch.float32, device=device)), device)


def test_shared_padded_and_packed_positions(device, no_grad):
    original, patched = with_patched_copy(small_model("llama", BF16, device, num_hidden_layers=1), fuse="rotary")
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 9], device=device)
    packed = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4, 5, 6]], device=device)
    padded = {"attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
    for options in ({}, padded, {"position_ids": packed}):
        assert_same(*(model(tokens(device), **options).logits for model in (patched, original)))
    assert_served(patched, "rotary", device, forward=3)


def test_a_function_of_the_same_name_is_followed_when_replaced(monkeypatch, no_grad):
    original, patched = with_patched_copy(small_model("llama", num_hidden_layers=1), fuse="rotary")
    patched(tokens())
    for name, function in (("rotate_half", torch.neg), ("apply_rotary_pos_emb", function_of("cohere"))):
        monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", function)
        assert_same(patched(tokens()).logits, original(tokens()).logits)
    assert_served(patched, "rotary", "cpu", forward=3)


# Probes have sizes of 5, 7 and 11, and keep those up to 4. Each is batch, length, query heads, key heads.
SIZES = [
    *((2, length, 6, 2) for length in (1, 2, 4, 5, 6, 7, 11, 35, HEAD, 77)),
    *((size,) * 4 for size in (1, 3, 5, 7, 8)),
    *((*sizes, 1) for sizes in itertools.permutations((5, 7, 11))),
    (1, 1, 8, 8),
    (5, 25, 10, 5),
]


def test_one_module_serves_all_sizes(device):
    original, patched = rotating()
    for batch, length, *counts in SIZES:
        assert_same_both_ways(patched, original, rotary_inputs(batch, length, counts, device=device), learning=2)
    assert_served(patched, "rotary", device, forward=len(SIZES), backward=2 * len(SIZES))


def test_new_lengths_need_no_new_trace(no_grad, monkeypatch):
    original, patched = rotating()
    patched(*rotary_inputs(1, 100))
    monkeypatch.delattr("hf_fastnorm.program.decomposition.Decomposition")
    for length in range(7, 81):
        inputs = rotary_inputs(1, length)
        assert_same(patched(*inputs), original(*inputs))
    assert_served(patched, "rotary", "cpu", forward=75)


def shifted(tensor):
    """One element into a buffer."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "out of a packed projection": lambda x: torch.cat([x.transpose(1, 2)] * 3, 2).chunk(3, 2)[1].transpose(1, 2),
    "odd strides": lambda x: torch.cat([x, x[..., :3]], -1)[..., :HEAD],
    "every second column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "columns outermost": lambda x: x.mT.contiguous().mT,
    "length outermost": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "expanded": lambda x: x[:, :1].expand_as(x),
    "overlapping": lambda x: x.contiguous().as_strided(x.shape, (64, 16, 8, 1)),
    "misaligned": shifted,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_inputs_and_of_gradients(layout):
    original, patched = rotating()
    for length in (9, 1):
        q, k, cos, sin = rotary_inputs(length=length)
        if layout == "overlapping" and length == 1:
            continue
        laid_out = LAYOUTS[layout](q)
        assert_same_both_ways(patched, original, (laid_out, k, cos, sin), learning=2)
        found = []
        for model in (patched, original):
            leaf = q.detach().requires_grad_()
            found.append(torch.autograd.grad(model(leaf, k, cos, sin)[0], leaf, laid_out))
        assert_same(*found)
    served, declined = kernel_calls(patched, "rotary", "cpu")
    assert served and (layout == "overlapping" or not declined)


def scaled_by_length(q, k, cos, sin):
    return halves(q * q.shape[-2] ** -0.5, k, cos, sin)


def scaled_by_count(q, k, cos, sin):
    return halves(q / q.numel(), k / len(k), cos, sin)


def branching_on_length(q, k, cos, sin):
    return halves(q, k, cos, -sin if q.size(2) > 8 else sin)


def branching_on_a_stride(q, k, cos, sin):
    return halves(q, k, cos, -sin if q.stride(0) > 1500 else sin)


def branching_on_an_offset(q, k, cos, sin):
    return halves(q, k, cos, -sin if q.storage_offset() else sin)


def tables_cut_to_length(q, k, cos, sin):
    return halves(q, k, cos[:, : q.shape[2]], sin[:, : q.shape[2]])


def first_rows(q, k, cos, sin):
    return halves(q[:, :, :7], k[:, :, :7], cos[:, :7], sin[:, :7])


def last_row(q, k, cos, sin):
    return halves(q, k, cos[:, -1:], sin[:, -1:])


def rolled_by_all_primes(q, k, cos, sin):
    return halves(q.roll(5 * 7 * 11, 2), k, cos, sin)


def columns_cut_by_length(q, k, cos, sin):
    width = 2 * min(q.shape[2], HEAD // 2)
    return halves(q[..., :width], k[..., :width], cos[..., :width], sin[..., :width])


def merged_and_split_again(q, k, cos, sin):
    return halves(q.flatten(0, 1).view(q.shape), k.reshape(-1, HEAD).view_as(k), cos, sin)


def tables_repeated_for_each_head(q, k, cos, sin):
    count = q.shape[1]
    return q * cos[:, None].repeat(1, count, 1, 1) + rotate_half(q) * sin[:, None].expand_as(q), k * 2 + 1


@pytest.mark.parametrize(
    "function",
    [
        scaled_by_length,
        scaled_by_count,
        branching_on_length,
        branching_on_a_stride,
        branching_on_an_offset,
        tables_cut_to_length,
        first_rows,
        last_row,
        rolled_by_all_primes,
        columns_cut_by_length,
        merged_and_split_again,
        tables_repeated_for_each_head,
    ],
)
def test_code_that_depends_on_leading_sizes(function, no_grad):
    original, patched = rotating(function)
    for length in (7, 5, 9, 12, 3):
        q, *others = rotary_inputs(length=length)
        for queries in (q, torch.stack([q.transpose(1, 2)] * 2)[1].transpose(1, 2)):
            assert_same(patched(queries, *others), original(queries, *others))
    assert all_calls(patched, "rotary").total() == 10


def test_queries_and_keys_share_a_launch(device, no_grad, monkeypatch):
    tasks, checked_kernel = [], selection.checked_kernel
    monkeypatch.setattr(selection, "checked_kernel", lambda *args: tasks.append(args[1]) or checked_kernel(*args))
    original, patched = rotating()
    for counts in ((6, 2), (6, 6), (6, 1)):
        inputs = rotary_inputs(length=123, counts=counts, device=device)  # a length that has no plan yet
        assert_same(patched(*inputs), original(*inputs))
    assert len(tasks) == 3
    assert_served(patched, "rotary", device, forward=3)


def test_autocast(device):
    original, patched = rotating()
    inputs = (*rotary_inputs(device=device)[:2], *tables(2, 9, HEAD, dtype=torch.float32, device=device))
    for enabled in (True, False, True):
        with torch.autocast(device, BF16, enabled):
            assert_same_both_ways(patched, original, inputs, learning=2)
    assert_served(patched, "rotary", device, forward=3, backward=6)


def test_inference_tensors(device):
    original, patched = rotating()
    with torch.inference_mode():
        inputs = rotary_inputs(device=device)
        assert_same(results := patched(*inputs), original(*inputs))
    assert all(each.is_inference() for each in results)
    assert_same(results := patched(*inputs), original(*inputs))
    assert not any(each.is_inference() for each in results)
    assert_served(patched, "rotary", device, forward=2)
    for model in (original, patched):
        with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
            model(inputs[0].clone().requires_grad_(), *inputs[1:])


BAD_INPUTS = {
    "tables of another length": lambda q, k, cos, sin: (q, k, cos[:, :7], sin[:, :7]),
    "keys of another length": lambda q, k, cos, sin: (q, k[:, :, :5], cos, sin),
    "tables of another width": lambda q, k, cos, sin: (q, k, cos[..., :8], sin[..., :8]),
    "no table": lambda q, k, cos, sin: (q, k, None, sin),
    "another device": lambda q, k, cos, sin: (q, k, cos.to("meta"), sin),
}


@pytest.mark.parametrize("bad", BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_bad_input_gets_the_original_error(bad, no_grad):
    inputs, errors = rotary_inputs(), []
    for model in rotating():
        model(*inputs)
        with pytest.raises((RuntimeError, AttributeError)) as caught:
            model(*bad(*inputs))
        errors.append((caught.type, str(caught.value), caught.value.__context__))
        model(*inputs)
    assert errors[0] == errors[1]
    assert kernel_calls(model, "rotary", "cpu") == (2, 1)


@pytest.mark.parametrize("kind", [{"length": 0}, {"dtype": torch.float64}, {"dtype": torch.int64}])
def test_what_no_kernel_takes_runs_the_original_code(kind):
    original, patched = rotating()
    inputs = rotary_inputs(**kind)
    assert_same(patched(*inputs), original(*inputs))
    assert kernel_calls(patched, "rotary", "cpu") == (0, 1)


def test_a_function_that_rotates_in_place_still_does(no_grad):
    def in_place(q, k, cos, sin):
        return tuple(each.copy_(new) for each, new in zip((q, k), halves(q, k, cos, sin), strict=True))

    inputs = rotary_inputs()
    expected = halves(*inputs)
    assert rotating(in_place)[1](*inputs)[0] is inputs[0]
    assert_same(inputs[:2], expected)


class WithKeywords(nn.Module):
    def forward(self, q, k, *both, **options):
        return apply_rotary_pos_emb(q, k, *both, **options)


def test_starred_and_keyword_arguments(device, no_grad):
    original, patched = with_patched_copy(WithKeywords())
    q, k, cos, sin = rotary_inputs(length=6, counts=(6, 6), device=device)
    for given, options in [
        ((cos, sin), {}),
        ((cos, sin), {"unsqueeze_dim": 2}),
        ((), {"cos": cos, "sin": sin}),
        ((), {"sin": cos, "cos": sin}),
    ]:
        assert_same(patched(q, k, *given, **options), original(q, k, *given, **options))
    assert_served(patched, "rotary", device, forward=4)


@pytest.mark.gpu
@pytest.mark.huge
def test_rotation_past_32_bits():
    original, patched = rotating()
    q, *others = past_32_bits()
    small = ends(q).requires_grad_()
    results, expected = patched(q.requires_grad_(), *others), original(small, *map(ends, others))
    assert_same([ends(each).contiguous() for each in results], [each.contiguous() for each in expected])
    (gradient,) = torch.autograd.grad(results[0], q, q.detach())
    assert_same(ends(gradient).contiguous(), torch.autograd.grad(expected[0], small, small.detach())[0].contiguous())
    assert_served(patched, "rotary", "cuda", forward=1, backward=1)
