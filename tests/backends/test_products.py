"""The CPU's matrix products: the loops follow each order, and the check tells each order from its neighbours."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from product_order import order_of
from support import assert_same, run_python

from hf_fastnorm import native
from hf_fastnorm.backends.cpu import product_check, products
from hf_fastnorm.backends.cpu.orders import MAX_ROWS, ORDERS, Bias, Chunks
from hf_fastnorm.backends.cpu.products import ProductKernel, ProductSizes
from hf_fastnorm.errors import Declined

pytestmark = pytest.mark.skipif(not products.product_loop(), reason="needs AVX2, and GCC's OpenMP")
CASES = [
    pytest.param(order, dtype, transposed, id=f"{order.name}-{dtype}{'-transposed' * transposed}")
    for order in ORDERS
    for dtype in order.dtypes
    for transposed in (False, True)
    if (order.transposed_rows if transposed else order.rows)
]


@pytest.fixture(params=["AVX2", "AVX512"])
def instructions(request, monkeypatch):
    if request.param not in ("AVX2", torch.backends.cpu.get_cpu_capability()):
        pytest.skip("this processor lacks them")
    monkeypatch.setattr(products, "product_loop", partial(native.extension.product_loop, request.param))


def by_definition(order, input, weight, bias):
    """One column at a time, apart from the loops. A product of floats is exact in float64."""
    x, w, total = input.double()[:, None], weight.double(), None
    for start, end in itertools.pairwise([0, *order.chunks.ends(x.shape[-1])]):
        sums = [torch.zeros(len(x), len(w)) for _ in range(order.sums)]
        if bias is not None and order.bias is Bias.FIRST and not start:
            sums[0] = bias.float().expand_as(sums[0])
        for column in range(start, end):
            term, place = x[..., column ^ order.swaps_pairs] * w[:, column ^ order.swaps_pairs], column % order.sums
            place *= column >= order.head
            sums[place] = (sums[place] + (term if order.is_fused else term.float())).float()
        for distance, count in order.merges:
            sums = [sum(sums[at + distance :: distance][: count - 1], sums[at]) for at in range(order.sums)]
        total = total + sums[0] if start else sums[0]
        if bias is not None and order.bias is Bias.AFTER_FIRST_CHUNK and not start:
            total = total + bias
    return (total + bias if bias is not None and order.bias is Bias.LAST else total).to(input.dtype)


def by_loop(order, input, weight, bias, threads=1):
    """None if it gives up."""
    sizes = ProductSizes(len(input), *weight.shape, input.dtype, weight.stride(0) == 1)
    result = input.new_empty(len(input), len(weight))
    return result if ProductKernel([order] * len(input), sizes, threads)(input, weight, bias, result) else None


def operands(rows, outputs, width, dtype, transposed, has_bias=True):
    """Every term is cancelled, so a result in 16 bits still shows its order."""
    input, weight, columns = torch.randn(rows, width // 2) ** 3, torch.randn(outputs, width // 2), torch.randperm(width)
    input, weight = torch.cat([input, input], 1)[:, columns], torch.cat([weight, -weight], 1)[:, columns]
    weight = weight.T.contiguous().T if transposed else weight.contiguous()
    return (
        input.contiguous().to(dtype),
        weight.to(dtype),
        (torch.randn(outputs) / 2**16).to(dtype) if has_bias else None,
    )


@pytest.mark.parametrize(("order", "dtype", "transposed"), CASES)
def test_the_loops_follow_the_order(order, dtype, transposed, instructions):
    single = [(1, 32, 64, 1), (1, 77, 576, 2)]
    for rows, outputs, width, threads in [*single, (5, 77, 576, 2), (23, 33, 320, 3), (2, 1100, 1088, 8)]:
        given = operands(rows, outputs, width, dtype, transposed, has_bias=rows != 23)
        assert_same(by_loop(order, *given, threads), by_definition(order, *given))


@pytest.mark.parametrize("order", [ORDERS[0], ORDERS[2]], ids=["dots", "tiles"])
def test_each_number_of_rows(order, instructions):
    input, weight, bias = operands(MAX_ROWS, 40, 128, torch.bfloat16, False)
    expected = by_definition(order, input, weight, bias)
    for rows in range(1, MAX_ROWS + 1):
        assert_same(by_loop(order, input[:rows], weight, bias), expected[:rows])


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize(("order", "dtype", "transposed"), [case for case in CASES if case.values[1] != torch.float16])
def test_a_loop_gives_up_on_a_subnormal(order, dtype, transposed, flushes):
    tiny = torch.finfo(dtype).tiny
    cases = {"input": (tiny / 4, 2.0**20, 0), "weight": (2.0**20, tiny / 4, 0), "bias": (1, 1, tiny / 4)}
    cases |= {"product": (2.0**-70, 2.0**-70, 0), "difference": (1, 1.5 * tiny, -tiny), "none": (1, 2 * tiny, -tiny)}
    for name, values in cases.items():
        input, weight, bias = (each.zero_() for each in operands(1 + flushes, 64, 64, dtype, transposed))
        input[-1, 63], weight[63, 63], bias[63] = values
        torch.set_flush_denormal(flushes)
        try:
            assert (by_loop(order, input, weight, bias, threads=2) is None) == (name != "none"), name
            assert bool(torch.tensor(tiny) / 4 == 0) == flushes
        finally:
            torch.set_flush_denormal(False)


def mutations(order):
    halves = [(order.sums >> level, 2) for level in range(1, order.sums.bit_length())]
    yield order._replace(is_fused=not order.is_fused) if order.sums < 16 else None
    yield order._replace(swaps_pairs=not order.swaps_pairs) if order.sums == 1 else None
    yield order._replace(head=0 if order.head else 8) if order.sums == 4 else None
    yield order._replace(chunks=Chunks(order.chunks.ends(1152)[0] - 32)) if order.sums < 16 else None
    yield order._replace(bias=Bias.LAST if order.bias is Bias.FIRST else Bias.FIRST) if order.sums < 16 else None
    yield order._replace(bias=Bias.LAST) if order.bias is Bias.AFTER_FIRST_CHUNK else None
    yield order._replace(merges=(*halves[:-2], (1, 2), (2, 2))) if order.sums > 1 else None
    yield order._replace(sums=32, merges=((16, 2), (8, 2), (4, 2), (2, 2), (1, 2)))


@pytest.mark.parametrize(("order", "dtype", "transposed"), CASES)
def test_the_check_takes_an_order_and_none_of_its_mutations(order, dtype, transposed, monkeypatch):
    given = operands((order.transposed_rows if transposed else order.rows)[0], 1024, 1152, dtype, transposed)
    assert product_check.checked_product(partial(by_loop, order), *given).orders[0] == order
    for mutated in filter(None, mutations(order)):
        if dtype == torch.float16 and mutated.is_fused != order.is_fused:
            continue  # its products are exact and cannot overflow
        monkeypatch.setattr(product_check, "ORDERS", [mutated])
        with pytest.raises(Declined, match="none of the orders"):
            product_check.checked_product(partial(by_loop, order), *given)


def named(name):
    return next(order for order in ORDERS if order.name == name)


@pytest.mark.parametrize(
    ("dtype", "usual", "odd"),
    [
        (torch.bfloat16, "torch's dot", "oneDNN with AVX-512"),
        (torch.float32, "MKL on AMD, one row", "MKL on AMD, few rows"),
    ],
)
def test_the_check_sees_one_output_in_another_order(dtype, usual, odd):
    def library(output, *given):
        result = by_loop(named(usual), *given)
        result[:, output] = by_loop(named(odd), *given)[:, output]
        return result

    given = operands(1, 9000, 256, dtype, False)
    for output in (0, *range(4100, 4164), 8999):
        with pytest.raises(Declined, match="none of the orders"):
            product_check.checked_product(partial(library, output), *given)


def test_rows_may_differ_in_their_order():
    first, last = named("MKL on AMD"), named("MKL on AMD, few rows")

    def library(input, *rest):
        return torch.cat([by_loop(first, input[:4], *rest), by_loop(last, input[4:], *rest)])

    kernel = product_check.checked_product(library, *operands(7, 1024, 576, torch.float32, False))
    assert kernel.orders == [first] * 4 + [last] * 3


def test_checking_a_large_weight_takes_little_memory():
    grown = run_python("""
        import re, torch, pathlib
        from hf_fastnorm.backends.cpu.product_check import checked_product
        def memory():  # a page that is mapped several times counts once
            return int(re.search(r"Pss: +(\\d+)", pathlib.Path("/proc/self/smaps_rollup").read_text())[1]) << 10
        def linear(*given):
            result = torch.nn.functional.linear(*given)
            seen.append(memory())
            return result
        torch.backends.mkldnn.enabled, seen = False, []
        input, weight = torch.ones(1, 1024, dtype=torch.float16), torch.empty(1 << 17, 1024, dtype=torch.float16)
        checked_product(linear, input, weight[:1024], None)
        checked_product(linear, input, weight, None)
        print((max(seen) - seen[0]) / weight.nbytes)
    """)
    assert float(grown) < 1 / 8


def test_the_tool_prints_an_order():
    order = named("MKL on AMD")
    assert order_of(partial(by_loop, order), 4, 32, 256, torch.float32, True) == "(0:127:1 bias (128:255:1))"
    assert order_of(F.linear, 1, 32, 2, torch.float16, False) == "(0 1)"
