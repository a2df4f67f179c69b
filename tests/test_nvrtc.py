"""The CUDA kernels compile for every architecture, which needs no GPU."""

import itertools

import pytest
import torch

from hf_fastnorm.backends import cuda, cuda_source, nvrtc
from hf_fastnorm.backends.cuda_order import order_of
from hf_fastnorm.backends.cuda_shapes import shape_of
from hf_fastnorm.backends.errors import BackendFailure, Declined
from hf_fastnorm.backends.variant import Variant
from hf_fastnorm.recipe import FLOAT_DTYPES, MODULE_RECIPES, NAMED_RECIPES, RMS_RECIPES, Recipe

# Between them these take every way to sum a row: in a warp, across warps, staged, ragged, and read twice.
SIZES = [(1, 4096), (1000, 64), (1000, 4096), (3, 769), (1000, 1152), (9, 65536), (1000, 100)]


def forward_variant(recipe, dtype, width, adds, aligned):
    dtypes = {
        "x": torch.int32 if recipe.add == "scaled_input" and recipe.rounding == "fp32" else dtype,
        "weight": dtype,
    }
    if adds or recipe.add != "rounded":
        dtypes["residual"] = dtype
    if recipe.gate != "none":
        dtypes["gate"] = dtype
    if recipe.kind == "layer" or recipe.add == "scaled_residual":
        dtypes["bias"] = dtype
    if dtypes["x"] == torch.int32 or (recipe.quantised and not recipe.finds_scale):
        dtypes["row_scale"] = torch.float32
    dtypes["output"] = recipe.precisions(dtypes["x"], dtypes.get("residual"), dtype).output
    return Variant(recipe, tuple(dtypes.items()), width, aligned, exact=True, dense=aligned and adds)


def variants():
    """Every recipe and every size, with the other options taking turns."""
    recipes = dict.fromkeys([*MODULE_RECIPES, *NAMED_RECIPES.values()])
    cases = [*zip(recipes, itertools.cycle(SIZES)), *itertools.product([Recipe(), NAMED_RECIPES["layer"]], SIZES)]
    for index, (recipe, (rows, width)) in enumerate(cases):
        yield forward_variant(recipe, FLOAT_DTYPES[index % 3], width, index % 2 == 0, index % 5 != 0), rows
    extras = ["products", "slope", "partial_sums", "measured_grad"]
    for recipe, extra, dtype, (rows, width) in zip(RMS_RECIPES.values(), extras, FLOAT_DTYPES * 2, SIZES, strict=False):
        dtypes = dict.fromkeys(["x", "grad", "weight", "input_grad", extra], dtype)
        yield Variant(recipe, tuple(dtypes.items()), width, aligned=True, exact=True), rows


@pytest.fixture(autouse=True)
def needs_nvrtc():
    pytest.importorskip("cuda.bindings")
    assert nvrtc.missing() is None


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_100"])
def test_every_variant_compiles(architecture):
    sources = [cuda_source.COLUMN_SUMS]
    for variant, rows in variants():
        order = order_of(variant, rows)
        sources.append(cuda_source.source(variant, order, shape_of(variant, order, rows)))
    for source in sources:
        assert nvrtc.compile_source(source, architecture).startswith(b"\x7fELF"), source


def test_int8_is_declined_on_a_gpu_without_its_instructions(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    variant = forward_variant(NAMED_RECIPES["int8_finding_scale"], torch.float16, 64, adds=False, aligned=True)
    with pytest.raises(Declined, match="lacks the instructions for int8") as caught:
        cuda.build(variant, 8, torch.device("cuda", 0))
    assert not isinstance(caught.value, BackendFailure)  # which would warn, or raise


def test_an_unknown_architecture_names_the_cause():
    with pytest.raises(BackendFailure, match="NVRTC cannot compile for sm_999"):
        nvrtc.compile_source(cuda_source.COLUMN_SUMS, "sm_999")


def test_every_launch_shape_meets_the_kernels_assumptions():
    widths = [*range(1, 700), *range(700, 70000, 196), *(2**power for power in range(10, 17))]
    recipes = [NAMED_RECIPES[name] for name in ("llama", "layer", "int8_finding_scale", "scaled_residual")]
    for recipe, dtype, width, rows in itertools.product(recipes, FLOAT_DTYPES[1:], widths, (1, 2, 4, 8, 16, 1000)):
        variant = forward_variant(recipe, dtype, width, adds=True, aligned=True)
        order = order_of(variant, rows)
        shape = shape_of(variant, order, rows)
        step, block, lanes = (
            shape.threads * shape.vector,
            shape.threads * shape.rows_per_block,
            order.lanes * order.groups,
        )
        case = recipe, dtype, width, rows, shape
        assert width % shape.vector == 0 and block % 32 == 0 and block <= 1024 and shape.least_blocks >= 1, case
        if shape.vector < order.lane_vector:
            assert shape.threads == lanes and not shape.resident, case
        elif step > order.round_width:
            assert shape.threads >= max(lanes, 32) and shape.rows_per_block * width * 4 <= 40000, case
            assert not recipe.is_torch_operator and order.lane_vector == 4, case
        else:
            assert order.round_width % step == 0 and (shape.resident or step == order.round_width), case
            in_registers = shape.threads <= 32 and step // order.lane_vector <= order.lanes
            assert in_registers or (shape.threads % 32 == 0 and lanes % 32 == 0), case
