"""Every switch of torch's is guarded, or is known not to change which kernel runs."""

import re
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from operator import attrgetter

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_fastnorm.replay.flags import flags_for

NAMES = ("linear", "conv1d", "scaled_dot_product_attention", "einsum")
GETTERS = re.compile(r"_get_|_cuda_get_|_cuda_get\w*Workspace|_cuda_\w*(tunableop_get|tune\w*_is_|tunableop\w*_is_)")

# By reason: names and patterns, without a leading `_get_`.
HARMLESS = {
    "guarded through fp32_precision, which they set": "cublas_allow_tf32 cudnn_allow_tf32 float32_matmul_precision",
    "guarded by its length": "_cuda_tunableop_get_results",
    "bear only on tuning, which an operation goes through once": """
        *tunableop_get_max_tuning_* *tunableop_get_filename *tunableop_get_validators *tunableop_get_*_buffer_size
        *tunableop_get_cublaslt_requested_algo_count _cuda_get_conv_benchmark_empty_cache""",
    "fixed for the process": "accelerator all_dtypes blas_default_backend cpu_capability privateuse1_backend_name",
    "change messages only": "backcompat_*_warn cpp_backtrace symbolize_mode thread_name _cuda_get_sync_debug_mode",
    "bear only on gradients": "autograd_fallback_mode graph_exec_group",
    "modes, under which nothing is replayed": """
        dispatch_mode dispatch_stack_at function_stack_at torch_function_state tracing_state""",
    "for tensor subclasses, which are not replayed": """
        DTensor_sharding_propagator_cache_stats dtensor_allow_implicit_replication fake_* real_tensor nested_int
        constant_bool_symnode""",
    "TorchScript's": """
        caught_jit_exception_* custom_class_python_wrapper file_format graph_executor_optimize mobile_model_* model_*
        module_info_from_flatbuffer *operator_version* upgrader* value_trace version_calculator_flag""",
    "look-ups": "cudnn_batch_norm_reserve_space_size obj_in_tls operation_overload schema tensor_metadata",
}


def test_every_switch_is_guarded_or_harmless():
    read = [getter for device in ("cpu", "cuda", "xpu") for getter in flags_for(NAMES, torch.device(device))]
    guarded = {getattr(getter, "func", getter).__name__ for getter in read}
    patterns = " ".join(HARMLESS.values()).split()
    switches = set(filter(GETTERS.match, dir(torch._C)))
    harmless = {name for name in switches if any(fnmatch(name.removeprefix("_get_"), each) for each in patterns)}
    assert len(switches) > 50 and not guarded & harmless
    assert not switches - guarded - harmless


@contextmanager
def setting(path, value):
    owner, _, name = f"backends.{path}".rpartition(".")
    try:
        before = getattr(owner := attrgetter(owner)(torch), name)
    except (AttributeError, RuntimeError):
        pytest.skip("this torch has no such switch")
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def calling(getter, setter, value):
    if not hasattr(torch._C, getter):
        pytest.skip("this torch has no such switch")
    before = getattr(torch._C, getter)()
    getattr(torch._C, setter)(value)
    try:
        yield
    finally:
        getattr(torch._C, setter)(before)


def without_torchs_own_overrides():
    if not hasattr(torch.backends, "python_native"):
        pytest.skip("this torch has no such switch")
    return torch.backends.python_native.operations_disabled("bmm")


CHANGES = {
    "cpu": [
        partial(setting, "mkldnn.enabled", False),
        partial(setting, "mkldnn.matmul.fp32_precision", "bf16"),
        partial(setting, "opt_einsum.strategy", "greedy"),
        partial(calling, "_get_fa4_sdp_enabled", "_set_sdp_use_fa4", True),
        partial(calling, "_get_native_aot_enabled", "_set_native_aot_enabled", False),
        partial(sdpa_kernel, SDPBackend.MATH),
        without_torchs_own_overrides,
    ],
    "cuda": [
        partial(setting, "cuda.matmul.allow_tf32", True),
        partial(setting, "cudnn.allow_tf32", False),
        partial(setting, "cudnn.benchmark", True),
        partial(setting, "cudnn.depthwise_kernel", "native"),
        partial(calling, "_get_float32_matmul_precision", "_set_float32_matmul_precision", "high"),
        partial(calling, "_cuda_tunableop_is_enabled", "_cuda_tunableop_enable", True),
        partial(calling, "_cuda_getCublasWorkspaceSize", "_cuda_setCublasWorkspaceSize", 1 << 19),
        partial(calling, "_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize", 1 << 19),
    ],
}


@pytest.mark.parametrize(
    ("kind", "change"),
    [(kind, change) for kind, changes in CHANGES.items() for change in changes],
    ids=lambda value: getattr(value, "args", [None])[0],
)
def test_a_changed_switch_changes_an_answer(kind, change):
    if kind == "cuda" and torch.backends.cuda.is_built() and not torch.cuda.is_available():
        pytest.skip("a CUDA build asks the GPU for some defaults")

    def answers():
        return [getter() for getter in flags_for(NAMES, torch.device(kind))]

    before = answers()
    assert answers() == before
    with change():
        assert answers() != before
