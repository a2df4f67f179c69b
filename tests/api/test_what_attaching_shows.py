"""Programs that look at a module's `forward` or `__dict__`, or copy it, see what they would without a patch."""

import copy
import functools
import inspect
import pickle
import weakref
from types import FunctionType, MethodType
from unittest import mock

import attached_modules
import pytest
import torch
from attached_modules import CALLS, Classifier, Norm, X
from stored_layer import Layer
from support import (
    all_calls,
    assert_same,
    jit_script,
    jit_trace,
    randn,
    randomise_norms,
    run_python,
    small_model,
    tokens,
)
from support import with_patched_copy as pair
from torch import nn
from transformers import AutoModelForMaskedLM

from hf_fastnorm import compare, patch_model, report, unpatch_model

pytestmark = pytest.mark.usefixtures("no_grad")
cls, modules = attached_modules.cls, attached_modules.modules  # fixtures


def fused_losses(model):
    return all_calls(model, "loss")["torch in pieces"]


def doubled(function):
    return lambda self, x: 2 * function(self, x)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_forward_looks_like_the_modules_own_method(model_type):
    for before, module in zip(*(each.modules() for each in pair(small_model(model_type))), strict=True):
        own, forward = before.forward, module.forward
        assert forward.__self__ is module and inspect.ismethod(forward)
        assert forward == MethodType(type(module).forward, module) and forward != own
        assert hash(forward) == hash(MethodType(type(module).forward, module))
        assert inspect.getfullargspec(forward) == inspect.getfullargspec(own)
        assert inspect.getsourcelines(forward) == inspect.getsourcelines(own)
        assert inspect.unwrap(forward) is inspect.unwrap(own) or inspect.unwrap(forward) == forward
        for name in ("__code__", "__globals__", "__name__", "__qualname__", "__module__", "__doc__", "__dict__"):
            assert getattr(forward, name) == getattr(own, name)
        assert weakref.WeakMethod(forward)().__self__ is module


def test_a_forward_that_is_rebuilt_from_its_parts(modules):
    """As a tool does that puts probes between a function's lines."""
    for module in modules:
        forward = module.forward
        function = FunctionType(forward.__code__, forward.__globals__, None, forward.__defaults__, forward.__closure__)
        module.forward = MethodType(doubled(function), forward.__self__)
    assert_same(modules[1](X), modules[0](X))


def test_a_model_is_reached_through_its_forward_alone():
    stock = small_model("llama")
    forward = patch_model(copy.deepcopy(stock)).forward
    assert forward.__self__.config.model_type == "llama"
    assert_same(forward(tokens()).logits, stock(tokens()).logits)


@CALLS
def test_a_kept_forward_stays_while_the_module_follows_its_class(modules, cls, call):
    results = []
    for module in modules:
        before = module.forward
        with mock.patch.object(cls, "forward", doubled(cls.forward)):
            results.append([before(X), call(module), (during := module.forward)(X), before(X)])
        results[-1] += [during(X), call(module), before(X)]
    assert_same(results[1], results[0])
    assert not torch.equal(results[0][0], results[0][1])


@CALLS
def test_a_swapped_class_calls_the_forward_that_was_kept(modules, cls, call):
    class Doubled(cls):
        def forward(self, x):
            return 2 * self.kept(x)

    for module in modules:
        module.kept, module.__class__ = module.forward, Doubled
    assert_same(call(modules[1]), call(modules[0]))
    twins = copy.deepcopy(modules)
    for twin in twins:
        next(twin.parameters()).mul_(3)
    assert_same(call(twins[1]), call(twins[0]))
    assert_same(call(unpatch_model(modules[1])), call(modules[0]))


@CALLS
@pytest.mark.parametrize(
    "replacement",
    [
        mock.Mock(side_effect=torch.neg),
        staticmethod(torch.neg),
        staticmethod(lambda x: -x),
        functools.partial(torch.neg),
        classmethod(lambda cls, x: -x),
        functools.partialmethod(lambda self, by, x: by * x, -1),
    ],
)
@pytest.mark.filterwarnings("ignore:functools.partial will be a method descriptor")
def test_a_classes_forward_that_is_no_plain_function(modules, cls, replacement, call):
    stock, patched = modules
    with mock.patch.object(cls, "forward", replacement):
        assert_same(call(patched), call(stock))
        assert_same(call(patch_model(copy.deepcopy(stock))), call(stock))
        assert_same(call(copy.deepcopy(patched)), call(stock))
    before = report(patched).to_dict()["kernel_calls"]
    assert_same(patched(X), stock(X))
    assert report(patched).to_dict()["kernel_calls"] > before


def test_a_forward_that_is_put_back_on_the_instance_hides_the_classes(modules, cls):
    for module in modules:
        kept = module.forward
        with mock.patch.object(cls, "forward", doubled(cls.forward)):
            module.forward(X)
            module.forward = kept
            assert_same(module(X), kept(X))


def test_the_report_names_a_wrapper_that_passes_the_patch_by():
    norm = patch_model(Norm())
    norm.forward = functools.partial(norm.forward)
    norm(X)
    assert "wrapped its `forward`" in report(norm).patched[""]


@CALLS
@pytest.mark.parametrize(
    "fill",
    [
        lambda new, old: vars(new).update(vars(old)),
        lambda new, old: vars(new).update(**vars(old)),
        lambda new, old: setattr(new, "__dict__", vars(old).copy()),
        lambda new, old: setattr(new, "__dict__", dict(vars(old))),
        lambda new, old: setattr(new, "__dict__", vars(old) | {}),
        lambda new, old: setattr(new, "__dict__", copy.copy(vars(old))),
        lambda new, old: setattr(new, "__dict__", copy.deepcopy(vars(old))),
        lambda new, old: setattr(new, "__dict__", pickle.loads(pickle.dumps(vars(old)))),
        lambda new, old: vars(new).update(zip(vars(old), vars(old).values(), strict=True)),
        lambda new, old: [object.__setattr__(new, *item) for item in vars(old).items()],
        lambda new, old: new.__setstate__(old.__getstate__()),
    ],
)
def test_a_copy_by_hand_is_a_plain_module(modules, cls, fill, call):
    upgraded = type("Upgraded", (cls,), {"forward": doubled(cls.forward)})
    copies = [object.__new__(upgraded) for _ in modules]
    for new, old in zip(copies, modules, strict=True):
        fill(new, old)
        new._parameters = {name: 3 * value for name, value in new._parameters.items()}
    assert_same(call(copies[1]), call(copies[0]))
    assert list(vars(copies[1])) == list(vars(copies[0])) and type(copy.deepcopy(copies[1])) is upgraded
    assert_same(modules[1](X), modules[0](X))


def test_the_dict_lists_what_it_did(modules):
    stock, patched = modules
    assert list(vars(patched)) == list(vars(stock)) == list(reversed(vars(patched)))[::-1]
    assert len(vars(patched)) == len(vars(stock)) and dir(patched) == dir(stock)
    assert vars(patched) == dict(vars(patched)) and "Patch" not in repr(vars(patched))
    patched.forward = stock.forward
    assert dict(vars(patched))["forward"] == stock.forward and {*map(type, vars(patched))} == {str}
    assert type(vars(unpatch_model(patched))) is dict


@pytest.mark.parametrize("keeps_old", [False, True])
def test_a_module_that_takes_over_the_dict_itself(cls, keeps_old):
    upgraded, results = type("Upgraded", (cls,), {"forward": doubled(cls.forward)}), []
    stock = randomise_norms(cls())
    for change in (lambda module: module, patch_model):
        new, old = object.__new__(upgraded), change(copy.deepcopy(stock))
        new.__dict__ = old.__dict__
        old = old if keeps_old else stock
        results.append([old(X), new(X), new.forward(X), copy.deepcopy(new)(X), old(X)])
    assert_same(results[1], results[0])


@pytest.mark.parametrize("use", [copy.copy, copy.deepcopy, pickle.dumps, lambda model: model.forward(tokens())])
def test_a_model_that_has_taken_over_the_dict_is_never_taken_for_the_old_one(use):
    old = patch_model(small_model("llama"))
    held = vars(old)
    assert use(old) is not None and held is vars(old)
    new = object.__new__(type("Upgraded", (type(old),), {}))
    new.__dict__ = held
    for _ in range(2):
        with pytest.raises(RuntimeError, match="Upgraded has taken over the `__dict__`"):
            use(new)
    new(tokens())
    assert type(copy.copy(new)) is type(new)


def test_modules_that_share_a_dict_go_on_sharing_it():
    norm, other = randomise_norms(Norm()), object.__new__(Norm)
    other.__dict__ = norm.__dict__
    assert "shares its `__dict__`" in report(patch_model(norm)).skipped[""]
    other.eps = 0.5
    assert norm.eps == 0.5
    alone = Norm()
    held = vars(alone)
    assert report(patch_model(alone)).patched and held.keys() == vars(alone).keys()


def test_hooks_of_every_kind_run_around_the_kernel(modules):
    results = []
    for module in modules:
        seen = []
        module.register_forward_pre_hook(lambda m, args, kwargs: ((), {"x": args[0] + 1}), with_kwargs=True)
        module.register_forward_pre_hook(lambda m, args, kwargs: ((kwargs["x"],), {}), with_kwargs=True)
        module.register_forward_hook(lambda m, args, result, seen=seen: seen.append(m) or result, always_call=True)
        module.register_full_backward_hook(lambda m, given, _: (2 * given[0],))
        x, before = X.clone().requires_grad_(), report(module).to_dict()["kernel_calls"]
        with torch.enable_grad():
            results.append([result := module(x), *torch.autograd.grad(result.square().sum(), x)])
        with pytest.raises(RuntimeError):
            module(randn(3, 7))
        assert seen == [module] * 2
    assert_same(results[1], results[0])
    assert report(modules[1]).to_dict()["kernel_calls"] > before


def test_a_replaced_call_impl_is_called(modules):
    stock, patched = modules
    torchs = nn.Module._call_impl
    with mock.patch.object(nn.Module, "_call_impl", lambda *args, **kwargs: 2 * torchs(*args, **kwargs)):
        assert_same(patched(X), stock(X))
    for module in modules:
        module.kept = module._call_impl
        module._call_impl = MethodType(lambda self, x: 2 * self.kept(x), module)
    assert_same(copy.deepcopy(patched)(X), stock(X))
    assert_same(unpatch_model(patched)(X), stock(X))


@pytest.mark.parametrize("wraps_first", [False, True])
@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_peft_reaches_the_loss(kind, wraps_first):
    peft = pytest.importorskip("peft")
    base = small_model("llama") if kind == "causal" else AutoModelForMaskedLM.from_config(small_model("bert").config)

    def wrapped(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval()

    stock = wrapped(copy.deepcopy(base))
    patched = patch_model(wrapped(base)) if wraps_first else wrapped(patch_model(base))
    ids = tokens()
    for model in (patched, copy.deepcopy(patched)):
        with torch.enable_grad():
            assert_same(model(input_ids=ids, labels=ids).loss, stock(input_ids=ids, labels=ids).loss)
        assert fused_losses(model) == 1


@pytest.mark.parametrize("hooks_first", [False, True])
def test_accelerates_hooks_come_and_go(cls, hooks_first):
    hooks = pytest.importorskip("accelerate.hooks")
    stock = randomise_norms(cls())
    module = copy.deepcopy(stock)
    steps = [patch_model, lambda module: hooks.add_hook_to_module(module, hooks.ModelHook())]
    for step in steps[::-1] if hooks_first else steps:
        step(module)
    for each in (module, copy.deepcopy(module)):
        assert_same(each(X), stock(X))
        assert all_calls(each) == {"cpu" if cls is Norm else "cpu with add": 1}
        assert each._old_forward.__self__ is each
    hooks.remove_hook_from_module(module)
    assert_same(module(X), stock(X))
    assert all_calls(module).total() == 2
    assert type(unpatch_model(module).forward) is MethodType and module.forward.__func__ is cls.forward


def test_the_dict_lists_the_same_without_the_extension():
    run_python(
        """
        import sys
        sys.modules["hf_fastnorm._native"] = None
        import torch, hf_fastnorm
        stock, patched = torch.nn.LayerNorm(8), hf_fastnorm.patch_model(torch.nn.LayerNorm(8))
        x = torch.randn(2, 8)
        assert hf_fastnorm.report(patched).patched and torch.equal(patched(x), stock(x))
        assert list(dict(vars(patched))) == list(vars(stock))
        """
    )


def test_direct_calls_reach_the_loss_again_after_a_wrapper_has_gone():
    stock, patched = pair(Classifier())

    def is_fused():
        before = fused_losses(patched)
        with torch.enable_grad():
            assert_same(patched.forward(X), stock(X))
        return fused_losses(patched) > before

    with mock.patch.object(patched, "forward", wraps=patched.forward):
        assert is_fused()
    assert is_fused()
    assert compare(patched, lambda model: setattr(model, "forward", functools.partial(model.forward)) or model(X))
    assert is_fused() and "forward" not in list(vars(patched))
    with mock.patch.object(Classifier, "forward", doubled(Classifier.forward)):
        patched(X)
    patched(X)
    assert is_fused()


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model, **options: torch.compile(model, **options),
        lambda model, **options: torch.compile(model.forward, **options),
        lambda model, **options: torch.compile(lambda *args, **kwargs: model(*args, **kwargs), **options),
        lambda model, **options: torch.compile(lambda *args, **kwargs: model.forward(*args, **kwargs), **options),
        lambda model, **options: setattr(model, "forward", torch.compile(model.forward, **options)) or model,
        lambda model, **options: model.compile(**options) or model,
    ],
)
@pytest.mark.parametrize("make", [Classifier, lambda: small_model("llama", num_hidden_layers=1)], ids=["own", "llama"])
def test_each_way_of_compiling_a_model_with_a_loss_gives_the_stock_graph(make, compiled):
    found, ids = [], tokens()
    for model in pair(make()):
        torch._dynamo.reset()
        graphs = []
        call = compiled(model, fullgraph=True, backend=lambda graph, _, graphs=graphs: graphs.append(graph) or graph)
        for _ in range(2):
            loss = call(X) if make is Classifier else call(ids, labels=ids, use_cache=False).loss
        found.append(
            (loss, [[node.target for node in each.graph.nodes if node.op.startswith("call")] for each in graphs])
        )
    assert_same(found[1][0], found[0][0])
    assert found[1][1] == found[0][1] and len(found[0][1]) == 1
    assert report(model).to_dict()["bypassed_by_compile"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_module_with_a_loss_is_exported(strict):
    stock, patched = pair(Classifier())
    assert_same(torch.export.export(patched, (X,), strict=strict).module()(X), stock(X))
    with torch.enable_grad():
        patched.forward(X)
    assert fused_losses(patched)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert", [jit_script, lambda model: jit_trace(model, X, check_trace=False), torch.fx.symbolic_trace]
)
def test_torchscript_and_fx_leave_the_modules_in_place_and_patched(convert):
    stock, patched = pair(randomise_norms(nn.Sequential(nn.Sequential(Layer(), Layer()), Norm())))
    before = list(patched.modules())
    assert_same(convert(patched)(X), stock(X))
    assert list(patched.modules()) == before and not all_calls(patched)["cpu with add"]
    assert_same(patched(X), stock(X))
    assert all_calls(patched)["cpu with add"] == 2
