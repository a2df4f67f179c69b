"""The private names of torch and CPython that the package relies on. Look here first when a new release breaks it.

Most keep their own name, less the underscore. tests/test_compat.py checks that each exists, and that no other file uses
one, but for a few that must be looked up late.
"""

from __future__ import annotations

import copy
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, library, nn, overrides
from torch.autograd import forward_ad
from torch.utils import _device, _python_dispatch, _pytree

_C: Any = torch._C
EXTENSION_FILE = _C.__file__  # the libraries that torch links are found through it

# Read in place, since a function around each would slow every call.
ATTRIBUTES = {
    "tensor": "_base _version",
    "storage": "_cdata",
    "operator": "_op _op_dk _schema",
    "autograd node": "_input_metadata _sequence_nr",
    "module": "_modules _parameters _buffers _apply _call_impl _compiled_call_impl _replicate_for_data_parallel "
    "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks",
    "aten": "_fused_rms_norm _log_softmax _to_copy _unsafe_view",
    "dynamo_guards": "TensorGuards _empty_strided_cpu",
    "eval_frame": "set_code_exec_strategy _FrameAction _FrameExecStrategy",
}

# CPython
getframe, current_frames, reconstruct = sys._getframe, sys._current_frames, vars(copy)["_reconstruct"]

# Tensors and operators
TensorBase, make_subclass = torch._C.TensorBase, Tensor._make_subclass
has_storage, data_address = _C._has_storage, _C._data_address
log_softmax, log_softmax_backward_data = torch._log_softmax, torch._log_softmax_backward_data
cross_entropy_loss = partial(getattr, _C._nn, "cross_entropy_loss")  # gives what is there now, since tools replace it
linear, attention = _C._nn.linear, _C._nn.scaled_dot_product_attention  # `F`'s, before any tool has replaced those
fused_sdp_choice, flash_attention = torch._fused_sdp_choice, torch.ops.aten._flash_attention_forward.default
FUNCTION_NAMESPACES = (_C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft)
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# Modules
CALL_IMPL, WRAPPED_CALL_IMPL = nn.Module._call_impl, nn.Module._wrapped_call_impl  # the first calls hooks and `forward`
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")  # dicts that a module has
GLOBAL_HOOKS = tuple(getattr(nn.modules.module, f"_global{name}") for name in HOOKS)
DropoutNd = nn.modules.dropout._DropoutNd

# The dispatcher
DispatchKey, DispatchKeySet, ExcludeDispatchKeyGuard = _C.DispatchKey, _C.DispatchKeySet, _C._ExcludeDispatchKeyGuard
dispatch_key_parse, is_dispatch_key_included = _C._dispatch_key_parse, _C._dispatch_tls_is_dispatch_key_included
dispatch_dump, library_defs, library_impls = _C._dispatch_dump, library._defs, library._impls

# Modes and switches
TorchDispatchMode = _python_dispatch.TorchDispatchMode
DeviceContext = _device.DeviceContext
len_torch_dispatch_stack, len_torch_function_stack = _C._len_torch_dispatch_stack, _C._len_torch_function_stack
push_dispatch_mode, pop_dispatch_mode = _C._push_on_torch_dispatch_stack, partial(_C._pop_torch_dispatch_stack, None)
push_function_mode, pop_function_mode = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
get_current_function_mode_stack = overrides._get_current_function_mode_stack
DisableTorchFunction, is_torch_function_enabled = _C.DisableTorchFunction, _C._is_torch_function_enabled
HAS_TORCH_FUNCTION = (_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic)
DisableAutocast, InferenceMode, set_grad_enabled = _C._DisableAutocast, _C._InferenceMode, _C._set_grad_enabled
get_deterministic_algorithms = _C._get_deterministic_algorithms

# Autograd and torch.func
set_multithreading_enabled, current_graph_task_id = _C._set_multithreading_enabled, _C._current_graph_task_id
get_sequence_nr, task_keeps_graph = _C._autograd._get_sequence_nr, _C._autograd._get_current_graph_task_keep_graph
saved_tensors_hooks_is_enabled = _C._autograd._saved_tensors_hooks_is_enabled
top_saved_tensors_default_hooks = _C._autograd._top_saved_tensors_default_hooks
push_saved_tensors_default_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensors_default_hooks = _C._autograd._pop_saved_tensors_default_hooks
forward_ad_level = partial(vars(forward_ad).__getitem__, "_current_level")
are_functorch_transforms_active = _C._are_functorch_transforms_active
peek_interpreter_stack = _C._functorch.peek_interpreter_stack
push_transform, pop_transform = _C._functorch.push_dynamic_layer_stack, _C._functorch.pop_dynamic_layer_stack

# TorchScript, and the compiled part of Dynamo, which loads none of its Python
is_tracing, get_tracing_state = _C._is_tracing, _C._get_tracing_state
dynamo_guards, eval_frame = _C._dynamo.guards, _C._dynamo.eval_frame
get_eval_frame_callback = eval_frame.get_eval_frame_callback


def _cuda(*names: str) -> list[Any]:
    """None for each, in a build without CUDA."""
    return [getattr(_C, f"_cuda_{name}", None) for name in names]


cuda_raw_stream, cuda_get_stream, cuda_set_stream = _cuda("getCurrentRawStream", "getCurrentStream", "setStream")
cuda_exchange_device, cuda_maybe_exchange_device, cuda_sleep = _cuda("exchangeDevice", "maybeExchangeDevice", "sleep")
cuda_begin_allocating, cuda_end_allocating = _cuda("beginAllocateCurrentThreadToPool", "endAllocateToPool")
cuda_release_pool, cuda_check_pool_allocations = _cuda("releasePool", "checkPoolLiveAllocations")


def forward_hooks(module: nn.Module) -> tuple[tuple[tuple[Any, bool], ...], ...]:
    """Those that run before and those that run after, each with whether it takes the call's keywords."""
    everyones: Any = nn.modules.module
    before = everyones._global_forward_pre_hooks, module._forward_pre_hooks
    after = everyones._global_forward_hooks, module._forward_hooks
    numbers = module._forward_pre_hooks_with_kwargs | module._forward_hooks_with_kwargs
    numbers |= everyones._global_forward_hooks_with_kwargs
    return tuple(
        tuple((hook, number in numbers) for table in tables for number, hook in table.items())
        for tables in (before, after)
    )


def storage_of(tensor: Tensor) -> int:
    """The same number for all tensors that share a storage."""
    return tensor.untyped_storage()._cdata
