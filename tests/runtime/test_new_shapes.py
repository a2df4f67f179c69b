"""When a new shape is planned without running the region's code at full size."""

import pytest
import torch
from regions import assert_same_both_ways, assert_served, rotary_inputs, rotating
from support import all_calls, assert_same, randn, unit, with_patched_copy
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastnorm.runtime import plans


@pytest.fixture
def full_runs(monkeypatch):
    runs, confirm = [], plans.confirmed_strides
    monkeypatch.setattr(plans, "confirmed_strides", lambda *args: runs.append(None) or confirm(*args))
    return runs


def neighbours(q, k, cos, sin):
    def turned(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    return tuple(x * cos[:, None] + turned(x) * sin[:, None] for x in (q, k))


def test_code_that_only_reshapes_is_run_for_its_first_shape(full_runs, device):
    stock, patched = rotating(neighbours)
    lengths = (9, 5, 7, 35, 64, 100)
    for length in lengths:
        assert_same_both_ways(patched, stock, rotary_inputs(2, length, (3, 1), device=device), learning=2)
    assert_served(patched, "rotary", device, forward=len(lengths), backward=2 * len(lengths))
    assert len(full_runs) == 1


class FiveRows(LlamaRMSNorm):
    """Five is also the size that stands for the first leading size in a trace."""

    def forward(self, x):
        return self.weight * unit(x.view(5, -1, 64), 1e-6)


class Branches(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * unit(x.unflatten(-1, (2, -1)), 1e-6 if len(x) < 20 else 1.0).flatten(-2)


@pytest.mark.parametrize(("cls", "served"), [(FiveRows, 2), (Branches, 3)])
def test_code_that_names_or_reads_a_size_is_run_for_each(cls, served, full_runs, no_grad):
    stock, patched = with_patched_copy(LlamaRMSNorm(64))
    stock.__class__ = patched.__class__ = cls
    for shape in ((5, 9), (5, 8), (10, 9), (20, 9)):
        x = randn(*shape, 64)
        assert_same(patched(x), stock(x))
    assert len(full_runs) == 4 and all_calls(patched)["cpu"] == served
