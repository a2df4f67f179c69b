"""A `forward` whose syntax tree is too deep to rewrite runs as it is."""

import runpy

import pytest
from support import all_calls, assert_same, randn, randomise_norms, with_patched_copy

SOURCE = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(8), nn.SiLU()

    def forward(self, x):
        {}
"""
BODIES = {
    "a sum": "return self.norm(x" + " + x" * 900 + ")",
    "a product": "return self.norm(self.act(x)" + " * 1.0" * 600 + ")",
    "methods": "return self.norm(x + x" + ".abs()" * 400 + ")",
    "branches": "if x is None: pass\n" + "        elif x is None: pass\n" * 600 + "        return self.norm(x + x)",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_it_runs_and_its_norm_is_still_fused(body, tmp_path, no_grad):
    (path := tmp_path / "deep.py").write_text(SOURCE.format(body))
    stock, patched = with_patched_copy(randomise_norms(runpy.run_path(str(path))["Block"]()))
    x = randn(3, 8)
    assert_same(patched(x), stock(x))
    assert all_calls(patched) == {"cpu": 1}
