"""Puts a patch on one module and takes it off again. Only the instance's attributes change, never its class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from . import hub
from .calls import CALLING
from .mixed_precision import give_back_wrappers, reach_wrapped_loss
from .namespace import STATE, Namespace, set_namespace
from .patch import Patch, Role, patch_of
from .weak_forward import WeakForward, as_method, forward_name, is_own_forward, serve_direct_calls

# Plain attributes, which copies and pickles carry along.
SKIPPED = "_fastnorm_skipped"  # why a norm was left alone
LEFT_OUT_OF_REPLAY = "_fastnorm_left_out_of_replay"  # why, for a layer
KEEPS_HUB_KERNEL = "_fastnorm_keeps_hub_kernel"  # the patch gives way whenever the module has one


def put_on(module: nn.Module, patch: Patch, methods: Mapping[str, Callable[..., Any]]) -> None:
    """Python and torch look the `methods` up on the instance, so functions of the patch can stand in for them."""
    state = Namespace(vars(module))
    state[STATE] = patch
    methods = {**methods, **CALLING}
    if patch.role is not Role.BLOCK or patch.rewritten.bound:
        methods["extra_repr"] = _extra_repr
    if hub.can_get_hub_kernel(module) or hub.FUNCTIONS in state:
        methods["named_modules"] = _named_modules
    for name, function in methods.items():
        state.setdefault(name, MethodType(function, patch))
    patch.bind(module, state)
    set_namespace(module, state)
    _claim_forward(module, patch)
    reach_wrapped_loss(module, patch)


def take_off(module: nn.Module) -> None:
    for name in (SKIPPED, LEFT_OUT_OF_REPLAY, KEEPS_HUB_KERNEL):
        vars(module).pop(name, None)
    if (patch := patch_of(module)) is not None:
        state = _stock_attributes(module, patch)
        hub.give_back_functions(state, patch.displaced_functions, to_copies=False)
        set_namespace(module, state)
        patch.retire(module)


def is_patched(model: nn.Module) -> bool:
    """Also if `patch_model` has only left its reasons for doing nothing."""
    return any(name in vars(module) for module in model.modules() for name in (STATE, SKIPPED, LEFT_OUT_OF_REPLAY))


def stock_twin(module: nn.Module, patch: Patch) -> nn.Module:
    """A shallow copy of the module as it would be without its patch."""
    twin = object.__new__(type(module))
    set_namespace(twin, _stock_attributes(module, patch))
    hub.give_back_functions(vars(twin), patch.displaced_functions, to_copies=True)
    return twin


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether someone other than accelerate or `kernels` has put a `forward` on the instance."""
    state = vars(module)
    forward = state.get(forward_name(state))
    return not (is_own_forward(module, forward) or hub.is_hub_kernel(module, forward))


def _claim_forward(module: nn.Module, patch: Patch) -> None:
    """Takes a Hub kernel off the module, if the patch may, so that its class's `forward` runs."""
    state = vars(module)
    hub.take_over_functions(module, patch.hub_functions, patch.displaced_functions)
    name = forward_name(state)
    forward = state.get(name)
    if KEEPS_HUB_KERNEL not in state and hub.is_hub_kernel(module, forward):
        # `kernels` takes None for no kernel, and removes it when it goes back to the module's own code.
        patch.displaced = {"forward": forward, hub.REPOSITORY: state.get(hub.REPOSITORY)}
        state[hub.REPOSITORY] = None
        if name == "forward":
            del state[name]
        else:
            state[name] = WeakForward(type(module).forward, module)
        hub.announce_take_over()
    elif hub.REPOSITORY not in state or not is_own_forward(module, forward):
        patch.displaced = {}
    serve_direct_calls(module, patch)


def _stock_attributes(module: nn.Module, patch: Patch) -> dict[str, Any]:
    state = {name: as_method(value) for name, value in vars(module).items()}
    give_back_wrappers(state)
    name = forward_name(state)
    if patch.displaced and hub.REPOSITORY in state:
        del state[hub.REPOSITORY]
        if is_own_forward(module, state.get(name)):
            given_back = {name: patch.displaced["forward"], hub.REPOSITORY: patch.displaced[hub.REPOSITORY]}
            state.update({key: value for key, value in given_back.items() if value is not None})
    return state


def _named_modules(patch: Patch, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
    """Brings the patch back after `kernelize`, which Transformers runs at each switch between `train` and `eval`.

    It removes or replaces each module's `forward` while walking over `named_modules()`. So the end of this module's
    turn in the walk is the moment to come back, whichever model around it is being kernelized.
    """
    module = patch.module()
    yield from type(module).named_modules(module, *args, **kwargs)
    if not is_compiling() and patch_of(module) is patch:
        _claim_forward(module, patch)


def _extra_repr(patch: Patch) -> str:
    module = patch.module()
    mark = "hf_fastnorm: fused add" if patch.fuses_add else "hf_fastnorm"
    return ", ".join(filter(None, [type(module).extra_repr(module), mark]))
