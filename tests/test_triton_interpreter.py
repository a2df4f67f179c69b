"""The Triton kernels in Triton's interpreter. That shows their logic, and is no evidence of equality on a GPU."""

import pytest
from support import run_python

pytest.importorskip("triton")


def test_models_run_on_the_interpreted_kernels():
    """The CPU's eager order is not the GPU's, so they run as batch-invariant. The interpreter mishandles bfloat16."""
    printed = run_python(
        """
        import torch
        from support import all_calls, small_model, tokens, with_patched_copy

        for model_type in ("llama", "gemma3_text", "bert"):
            for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 2e-2)):
                model = small_model(model_type, dtype)
                stock, patched = with_patched_copy(model, backend="triton", numerics="batch_invariant")
                with torch.no_grad():
                    torch.testing.assert_close(patched(tokens())[0], stock(tokens())[0], atol=tolerance, rtol=tolerance)
                print(*sorted(label for label in all_calls(patched) if not label.startswith("add not fused")), sep=", ")
        """,
        TRITON_INTERPRET="1",
    )
    assert printed.splitlines() == ["triton, triton with add"] * 6


def test_the_order_of_the_sum_is_eager_cudas():
    printed = run_python(
        """
        import numpy as np, torch
        from hf_fastnorm.backends import layout, triton
        from hf_fastnorm.backends.cuda_order import mean_order
        from hf_fastnorm.backends.variant import Variant
        from hf_fastnorm.recipe import Recipe

        def in_halves(values):
            while len(values) > 1:
                values = [low + high for low, high in zip(values, values[len(values) // 2 :])]
            return values[0]

        def one_by_one(terms, row, order):
            lanes, groups, size = order
            sums = np.zeros((groups * lanes, size), np.float32)
            head = -row * len(terms) % size
            tail = head + (len(terms) - head) // size * size
            for column, term in enumerate(terms):
                if column < head:
                    sums[size - head + column, 0] += term
                elif column < tail:
                    sums[(column - head) // size % len(sums), (column - head) % size] += term
                else:
                    sums[column - tail, 0] += term
            totals = [sum(lane[1:], lane[0]) for lane in sums]
            return in_halves([in_halves(totals[group * lanes : (group + 1) * lanes]) for group in range(groups)])

        for rows, width in [(1, 4096), (3, 17), (9, 96), (5, 769), (20, 1152), (17, 8192)]:
            x, variance = torch.randn(rows, width), torch.empty(rows, 1)
            tensors = {"x": x, "output": torch.empty_like(x), "variance": variance}
            operands = {name: layout.operand_in(x.shape, t.dtype, t.shape, t.stride()) for name, t in tensors.items()}
            geometry = layout.geometry_of(x.shape, operands, x.stride())
            variant = Variant(Recipe(), (("x", x.dtype), ("output", x.dtype)), width, aligned=False, exact=True)
            triton.build(variant, rows, x.device).bind(geometry, 0.0, 1.0)(*tensors.values())
            totals = [one_by_one(terms, row, mean_order(rows, width)) for row, terms in enumerate(x.square().numpy())]
            print(torch.equal(variance[:, 0], torch.tensor(totals) * geometry.mean_factor(width)))
        """,
        TRITON_INTERPRET="1",
    )
    assert printed.split() == ["True"] * 6
