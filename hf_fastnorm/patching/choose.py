"""Decides which of a model's modules are patched, and as what. It changes nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, cast

from torch import nn

from .._compat import DropoutNd
from ..backends import selection
from ..errors import ignoring
from ..runtime.planner import Options
from . import hub
from .attach import has_foreign_forward
from .candidates import has_plain_forward, is_whole_model, objection_to, own_tensors
from .forwards import rewritten, sites_of
from .layers import may_be_unit
from .namespace import with_irreplaceable_namespace
from .patch import Role, Settings
from .sites import LiftedSite
from .survey import Survey, survey_forward
from .syntax.find import ACTIVATION_NAME, ROTARY_NAME, Targets

KINDS = ("norm", "rotary", "activation", "loss", "linear")
NORM_NAME = re.compile(r"Norm(?![a-z])|[a-z]norm$")  # only decides what the report mentions


class Wishes(NamedTuple):
    options: Options
    kinds: frozenset[str]
    fuse_residual: bool
    replace_hub_kernels: bool
    replay: bool | str


class Choices(NamedTuple):
    modules: dict[nn.Module, Settings | str]  # for a norm that is left alone, the reason
    left_out_of_replay: dict[nn.Module, str]  # by layer, the reason
    kept: list[object]  # surveys and rewritten functions, which like modules share only while something holds them


def choose(model: nn.Module, wishes: Wishes, excluded: Mapping[nn.Module, str]) -> Choices:
    """`excluded` gives the pattern that excludes a module."""
    chosen: dict[nn.Module, Settings | str] = {}
    norms, activations = set(), set()
    kept: list[object] = []
    excluded = {
        **dict.fromkeys(
            with_irreplaceable_namespace(model.modules()), "something else has replaced or shares its `__dict__`"
        ),
        **{module: f"excluded by the pattern {pattern!r}" for module, pattern in excluded.items()},
    }
    for module in model.modules():
        objection = objection_to(module)
        survey = None if objection else survey_forward(module)
        kept.append(survey)
        if survey is not None and survey.is_activation and not NORM_NAME.search(type(module).__name__):
            if "activation" in wishes.kinds and not _why_untouchable(module, excluded):
                activations.add(module)
                if len(survey.operations) > 1:
                    chosen[module] = Settings(Role.ACTIVATION, wishes.options)
        elif "norm" in wishes.kinds and (found := _as_norm(module, survey, objection, excluded)):
            chosen[module] = Settings(Role.NORM, wishes.options) if found is True else found
            if found is True:
                norms.add(module)
                _check_devices(module, wishes.options.backend)

    for module in model.modules():
        if module not in chosen and not _is_torchs_leaf(module):
            # Libraries unwrap and inspect the `forward` of a whole model, so only its loss is worth touching that.
            is_whole = is_whole_model(module)
            targets = Targets() if is_whole else _targets(module, wishes, norms, activations)
            if "loss" in wishes.kinds and (not is_whole or _predicts_tokens(module)):
                targets = targets._replace(losses=_losses(module))
            # Accelerate's wrapper around an earlier patch's `forward` finds the new patch.
            is_untouchable = module in excluded if is_whole else _why_untouchable(module, excluded)
            if is_untouchable:
                continue
            kept.append(code := rewritten(type(module).forward, targets))
            if code.bound:
                chosen[module] = Settings(Role.BLOCK, wishes.options, targets, wishes.replace_hub_kernels)
                for child in _activations_in_regions(module, targets) if wishes.replace_hub_kernels else ():
                    if child not in excluded:
                        chosen.setdefault(child, Settings(Role.OWN_CODE))
    return Choices(chosen, _choose_units(model, wishes, excluded, chosen) if wishes.replay else {}, kept)


def _choose_units(
    model: nn.Module, wishes: Wishes, excluded: Mapping[nn.Module, str], chosen: dict[nn.Module, Settings | str]
) -> dict[nn.Module, str]:
    """Adds the modules that may be replayed to `chosen`, and gives the reasons for leaving any out."""
    left_out_of_replay, has_cpu_kernels = {}, wishes.options.backend in ("auto", "cpu")
    for module in filter(may_be_unit, model.modules()):
        settings = chosen.get(module, Settings(Role.BLOCK, wishes.options))
        if not isinstance(settings, Settings) or settings.role is not Role.BLOCK:
            continue
        inside = (f"a part is {excluded[part]}" for part in (module.modules() if excluded else ()) if part in excluded)
        if reason := _why_untouchable(module, excluded) or next(inside, None):
            left_out_of_replay[module] = reason
        else:
            chosen[module] = settings._replace(
                replay=wishes.replay, linear="linear" in wishes.kinds and has_cpu_kernels
            )
    return left_out_of_replay


def _as_norm(
    module: nn.Module, survey: Survey | None, objection: str | None, excluded: Mapping[nn.Module, str]
) -> str | bool:
    """True to patch it, or the reason for leaving it alone, or False if nobody would take it for a norm."""
    if survey is not None and survey.is_norm:
        return _why_untouchable(module, excluded) or True
    only_holds_norms = module._modules and not own_tensors(module)
    if not (survey and survey.normalises) and (only_holds_norms or not NORM_NAME.search(type(module).__name__)):
        return False
    reason = objection or (survey and survey.objection) or "it does not normalise along the last dimension"
    return f"{reason}. It runs unchanged; docs/numerics.md lists what a kernel can do"


def _why_untouchable(module: nn.Module, excluded: Mapping[nn.Module, str]) -> str | None:
    if module in excluded:
        return excluded[module]
    if has_foreign_forward(module) or not has_plain_forward(type(module)):
        return "something else has replaced its `forward`: undo that, then patch again"
    return None


def _check_devices(module: nn.Module, backend: str) -> None:
    for tensor in own_tensors(module).values():
        if not tensor.is_meta and "_hf_hook" not in vars(module):
            selection.check_device(backend, tensor.device)


def _is_torchs_leaf(module: nn.Module) -> bool:
    return not module._modules and type(module).__module__.startswith("torch.")


def _targets(module: nn.Module, wishes: Wishes, norms: set[nn.Module], activations: set[nn.Module]) -> Targets:
    held = frozenset(name for name, child in module._modules.items() if child in norms)
    adds = wishes.fuse_residual and bool(held)
    passing = frozenset(name for name, child in module._modules.items() if _may_return_its_input(child))
    targets = Targets(held, adds, adds, passing=passing)
    if "activation" in wishes.kinds:
        names = [name for name, child in module._modules.items() if child in activations]
        names += [name for name, value in vars(module).items() if _is_activation_function(value)]
        targets = targets._replace(activations=frozenset(names))
    return (
        targets._replace(rotary_methods=_rotary_methods(cast(Any, type(module))))
        if "rotary" in wishes.kinds
        else targets
    )


def _predicts_tokens(model: Any) -> bool:
    """A loss over a few classes has no memory to save."""
    with ignoring(AttributeError, NotImplementedError):
        return type(model).get_output_embeddings(model) is not None
    return False


def _losses(module: nn.Module) -> frozenset[str]:
    held = [name for name, child in module._modules.items() if isinstance(child, nn.CrossEntropyLoss)]
    return frozenset([*held, *["loss_function"] * hasattr(type(module), "loss_function")])


def _may_return_its_input(module: nn.Module | None) -> bool:
    if isinstance(module, nn.Sequential):
        return all(map(_may_return_its_input, module))
    is_in_place = module is not None and vars(module).get("inplace") is True
    return is_in_place or isinstance(module, nn.Identity | nn.Flatten | nn.Unflatten | DropoutNd)


def _is_activation_function(value: object) -> bool:
    return isinstance(value, FunctionType | BuiltinFunctionType) and bool(ACTIVATION_NAME.search(value.__name__))


def _rotary_methods(cls: type[nn.Module]) -> frozenset[str]:
    return frozenset(
        name for base in cls.__mro__ if base is not nn.Module for name in vars(base) if ROTARY_NAME.search(name)
    )


def _activations_in_regions(block: nn.Module, targets: Targets) -> Iterator[nn.Module]:
    """Those that might get a Hub kernel."""
    for site in sites_of(type(block), targets).values():
        if isinstance(site, LiftedSite) and site.kind == "activation":
            children = (block._modules.get(name) for name in site.calls)
            yield from (child for child in children if child is not None and hub.can_get_hub_kernel(child))
