"""Patched models and the direct operations inside torch.compile and torch.export."""

import copy

import pytest
import torch
from support import (
    ROOT,
    ROUNDINGS,
    all_calls,
    assert_same,
    eager_layer_norm,
    eager_rms_norm,
    randn,
    run_python,
    served_by,
    small_model,
    tokens,
    with_patched_copy,
)
from torch._dynamo.testing import CompileCounter, EagerAndRecordGraphs

from hf_fastnorm import direct, ops, patch_model, serving
from hf_fastnorm.compile.graph_operator import RMS_NORM
from hf_fastnorm.direct import Request


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def operations(graph):
    return [str(node.target) for node in graph.nodes if node.op in ("call_function", "call_method")]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "bert"])
def test_a_patched_model_gives_the_stock_graphs(model_type, dynamic, no_grad):
    recorded = []
    for model in with_patched_copy(small_model(model_type)):
        torch._dynamo.reset()
        backend = EagerAndRecordGraphs()
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
        for length in (9, 7, 5, 9):
            expected = model(tokens(length=length))[0]  # eager calls in between must not cause recompilation
            assert_same(compiled(tokens(length=length))[0], expected)
        recorded.append([operations(graph.graph) for graph in backend.graphs])
    assert recorded[0] == recorded[1]


def test_inductor_gives_the_same_results_patched_before_or_after(device):
    stock, patched = with_patched_copy(small_model("llama", torch.bfloat16, device, num_hidden_layers=1))
    late = patch_model(torch.compile(copy.deepcopy(stock), fullgraph=True))
    with torch.no_grad():
        expected = torch.compile(stock, fullgraph=True)(tokens(device)).logits
        assert_same(torch.compile(patched, fullgraph=True)(tokens(device)).logits, expected)
        assert_same(late(tokens(device)).logits, expected)
    assert not all_calls(patched)


def test_compiled_training_with_gradient_checkpointing():
    found = []
    for model in with_patched_copy(small_model("llama").train()):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        torch.compile(model, backend="aot_eager")(tokens(), labels=tokens()).loss.backward()
        found.append([parameter.grad for parameter in model.parameters()])
    assert_same(*found)


def test_static_cache_generation(device, no_grad):
    results, compilations = [], []
    for model in with_patched_copy(small_model("llama", device=device)):
        torch._dynamo.reset()
        counter = CompileCounter()
        model.forward = torch.compile(model.forward, backend=counter, fullgraph=True)
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        results.append(
            model.generate(tokens(device), cache_implementation="static", disable_compile=True, **options).logits
        )
        compilations.append((counter.frame_count, counter.op_count))
    assert_same(*results)
    assert compilations[0] == compilations[1]


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, no_grad):
    stock, patched = with_patched_copy(small_model("llama", use_cache=False))
    programs = [torch.export.export(model, (tokens(),), strict=strict) for model in (stock, patched)]
    assert operations(programs[0].graph) == operations(programs[1].graph)
    assert_same(programs[1].module()(tokens()).logits, stock(tokens()).logits)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_in_place_call_loads_again(strict, tmp_path):
    norm, inputs = serving.RMSNorm(64), (randn(5, 64), randn(5, 64))
    norm.weight = torch.nn.Parameter(randn(64))
    torch.export.save(torch.export.export(norm, copy.deepcopy(inputs), strict=strict), tmp_path / "norm.pt2")
    expected = norm(*copy.deepcopy(inputs))
    with served_by("cpu"):
        torch.export.load(tmp_path / "norm.pt2").module()(*inputs)
    assert_same(inputs, expected)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved it")
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_program_that_the_first_release_exported(create_graph):
    def norms(x, residual, weight, buffer, stream):
        output, total = ops.add_rms_norm(x, residual, weight, rounding="gemma")
        results = output, ops.layer_norm(total, weight, weight), *ops.rms_norm_quant(buffer, weight)
        serving.residual_rms_norm(buffer, weight, 1e-5, 1.5, stream)
        return results

    def run(function, inputs):
        with served_by("cpu", count=4):
            results = function(*inputs)
        grads = torch.autograd.grad(results[:2], inputs[:3], seeds, create_graph=create_graph)
        second = torch.autograd.grad(grads[0].square().sum(), inputs[:3]) if create_graph else ()
        return (*results, *inputs[3:], *grads[:2]), (grads[2], *second)

    stored = torch.export.load(ROOT / "tests" / "stored" / "exported_norms_format_1.pt2").module()
    inputs = [*(randn(*shape).requires_grad_() for shape in ((3, 16), (3, 16), (16,))), randn(3, 16), randn(3, 16)]
    seeds = randn(3, 16), randn(3, 16)
    actual, expected = (run(function, copy.deepcopy(inputs)) for function in (stored, norms))
    if create_graph:  # the two gradients of the sum then come as one
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    else:
        assert_same(actual, expected)


def test_the_operators_keep_their_schemas():
    """Exported programs and cached graphs hold them."""
    others = "Tensor? residual, Tensor? weight, Tensor? bias, Tensor? row_scale"
    request = "str recipe, float eps, float scale, int? measured_width, bool same_dtype, str numerics, str backend"
    for operator, schema in [
        (torch.ops.hf_fastnorm.norm.default, f"(Tensor x, {others}, str results, {request}) -> Tensor[]"),
        (
            torch.ops.hf_fastnorm.norm_into.default,
            f"(Tensor? x, {others}, Tensor(a!) output, Tensor(b!)? sum, str sharing, {request}) -> ()",
        ),
        (
            torch.ops.hf_fastnorm.rms_backward.default,
            f"(Tensor x, Tensor grad, Tensor variance, Tensor? weight, str results, {request}) -> Tensor[]",
        ),
        (
            RMS_NORM,
            "(Tensor x, Tensor? residual, Tensor? weight, str recipe, float eps, Tensor? eps_input, bool keeps_sum) "
            "-> Tensor[]",
        ),
    ]:
        assert str(operator._schema) == operator.name() + schema


def test_inductors_cpp_wrapper():
    """In a process of its own, as the failure is a crash."""
    code = """
        import torch
        from hf_fastnorm import compile, direct, ops
        from hf_fastnorm.bits import same_bits

        def norms(x, other):
            return ops.rms_norm(x), ops.rms_norm(other), other * torch.rsqrt(other.pow(2).mean(-1, keepdim=True) + 1e-6)

        x, other, seed = torch.randn(4, 64).bfloat16().requires_grad_(), torch.randn(4, 64), torch.randn(4, 64)
        both = [norms(x, other), torch.compile(norms, backend=compile.backend, options={"cpp_wrapper": True})(x, other)]
        both = [(*outputs, *torch.autograd.grad(outputs[0], x, seed.bfloat16())) for outputs in both]
        print(all(map(same_bits, *both)), compile.replaced_norms(), direct.calls["cpu"], direct.calls["cpu backward"])
    """
    assert run_python(code).split() == ["True", "1", "5", "2"]


def every_form(modules, x, residual, weight, codes, scale):
    results = [
        ops.rms_norm(x, weight, rounding="gemma"),
        *ops.add_rms_norm(x, residual, weight),
        ops.layer_norm(x, weight, weight),
        *ops.add_layer_norm(x, residual, weight, weight),
        *ops.rms_norm_quant(x, weight),
        *ops.add_rms_norm_quant(x, residual, weight, dtype=torch.float8_e4m3fn, scale=0.1),
        serving.rms_norm(x, weight),
        modules["quant"](x),
        modules["dequant_add"](codes, residual, scale),
        modules["add"](x, residual),
    ]
    modules["rms"](x, residual, 0.5)
    modules["gemma"](x, residual)
    serving.residual_rms_norm(x, weight, 1e-5, 1.5, residual, weight)
    results.append(serving.rms_norm(x, weight, output=torch.empty_like(x)))
    return [*results, modules["add_quant"](x, residual)[0], modules["dequant"](codes, residual, scale)[0]]


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_direct_form_compiles(device, dynamic, no_grad):
    modules = torch.nn.ModuleDict(
        {
            "rms": serving.RMSNorm(64, var_hidden_size=32),
            "gemma": serving.GemmaRMSNorm(64),
            "quant": serving.RMSNormQuant(64),
            "add_quant": serving.AddResidualRMSNormQuant(64),
            "dequant": serving.DequantAddResidualRMSNormQuant(64, 0.01),
            "dequant_add": serving.DequantAddResidual(0.01),
            "add": serving.AddResidual(),
        }
    ).to(device)
    compiled = torch.compile(every_form, fullgraph=True, dynamic=dynamic)
    for rows in (5, 7):
        x, residual, weight = (
            randn(*shape, dtype=torch.bfloat16, device=device) for shape in ((rows, 64), (rows, 64), (64,))
        )
        inputs = x, residual, weight, (randn(rows, 64, device=device) * 100).int(), torch.rand(rows, device=device)
        copies = copy.deepcopy(inputs)
        expected = every_form(modules, *copies)
        with served_by(device, count=16):
            assert_same(compiled(modules, *inputs), expected)
        assert_same(inputs, copies)


@pytest.mark.parametrize(
    "function", [ops.add_rms_norm, ops.add_layer_norm, lambda x, _, weight: [ops.rms_norm(x, weight)]]
)
def test_gradients_through_compiled_operations(device, function):
    leaves = [
        randn(*shape, dtype=torch.bfloat16, device=device).requires_grad_() for shape in ((5, 64), (5, 64), (64,))
    ]
    seeds = [torch.randn_like(output) for output in function(*leaves)]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with served_by(device, count=2):
        outputs = [each(*leaves) for each in (compiled, function)]
    actual, expected = (torch.autograd.grad(each, leaves, seeds, materialize_grads=True) for each in outputs)
    assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_compiled_backward_gives_autograds_bits(device, rounding, dtype):
    def eager(x, residual, weight):
        total = x + residual
        return eager_rms_norm(total, weight, rounding=rounding), total

    def ours(x, residual, weight):
        return ops.add_rms_norm(x, residual, weight, rounding=rounding)

    leaves = [randn(*shape, dtype=dtype, device=device).requires_grad_() for shape in [(3, 9, 64)] * 2 + [(64,)]]
    seeds, before = [torch.randn_like(output) for output in ours(*leaves)], direct.calls.copy()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=rounding == "gemma")
    actual = torch.autograd.grad(compiled(*leaves), leaves, seeds)
    served = [label for label in direct.calls - before if "backward" in label]
    assert len(served) == 1 and served[0].startswith("plain PyTorch" if dtype == torch.float64 else device)
    # No model has float64 in these recipes, so there `ops` itself says what they are.
    assert_same(actual, torch.autograd.grad((ours if dtype == torch.float64 else eager)(*leaves), leaves, seeds))


@pytest.mark.parametrize(("adds", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_inductor_keeps_layer_norms_gradients(device, adds, dtype):
    def ours(x, residual, weight, bias):
        return ops.add_layer_norm(x, residual, weight, bias)[0] if adds else ops.layer_norm(x, weight, bias)

    def eager(x, residual, weight, bias):
        return eager_layer_norm(x + residual if adds else x, weight, bias)

    leaves = [randn(*shape, dtype=dtype, device=device).requires_grad_() for shape in [(300, 64)] * 2 + [(64,)] * 2]
    seed = randn(300, 64, dtype=dtype, device=device)
    torch._dynamo.reset()
    with served_by(device):
        output = torch.compile(ours, fullgraph=True)(*leaves)
    assert_same(*(torch.autograd.grad(y, leaves, seed, materialize_grads=True) for y in (output, eager(*leaves))))


def test_opcheck(device):
    def tensor(*shape, learns=False):
        return randn(*shape, device=device).requires_grad_(learns)

    x, weight, transposed = tensor(5, 64, learns=True), tensor(64, learns=True), tensor(3, 5, 64).transpose(0, 1)
    operators = torch.ops.hf_fastnorm
    for operator, arguments in [
        (operators.norm, (x, None, weight, None, None, "output variance", *Request("llama", 1e-6))),
        (
            operators.norm,
            (x, tensor(5, 64, learns=True), weight, None, None, "output sum variance", *Request("gemma", 1e-6)),
        ),
        (
            operators.norm,
            (x, tensor(5, 64), weight, tensor(64, learns=True), None, "output sum mean rstd", *Request("layer", 1e-5)),
        ),
        (
            operators.norm,
            (transposed, None, tensor(64), None, None, "output found_scale", *Request("int8_finding_scale", 1e-6)),
        ),
        (
            operators.norm_into,
            (
                None,
                None,
                tensor(64),
                None,
                None,
                tensor(5, 64),
                tensor(5, 64),
                "x=output residual=sum",
                *Request("gemma", 1e-6),
            ),
        ),
        (
            operators.rms_backward,
            (
                tensor(5, 64),
                tensor(5, 64),
                tensor(5, 1).abs(),
                tensor(64),
                "input_grad measured_grad weight_grad",
                *Request("llama", 1e-6),
            ),
        ),
        (
            operators.operator_backward,
            (
                transposed,
                tensor(5, 3, 64),
                tensor(5, 3, 1),
                tensor(5, 3, 1),
                tensor(64),
                None,
                "x weight",
                *Request("layer", 1e-5),
            ),
        ),
        (operators.norm, (transposed, None, tensor(64), None, None, "output", *Request("llama", 1e-6))),
        (RMS_NORM, (transposed, None, None, "llama", 1e-6, None, False)),
        (RMS_NORM, (transposed, transposed * 2, tensor(64), "llama", 1e-6, None, True)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
