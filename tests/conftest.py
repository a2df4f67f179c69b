import gc
import os
import types

import pytest
import torch
import transformers
from fake_graphs import fake_attention, fake_graphs, padding_on_the_host  # noqa: F401
from hypothesis import HealthCheck, settings
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_fastnorm import native
from hf_fastnorm.runtime import inline_cache

transformers.logging.set_verbosity_error()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic algorithms ask for it
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[("cpu", "cpu"), *(pytest.param(("cuda", name), marks=pytest.mark.gpu) for name in ("cuda", "triton"))],
    ids=lambda pair: pair[1],
)
def target(request):
    """(device, back end)"""
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    with sdpa_kernel(SDPBackend.MATH):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["extension", "python"])
def evaluator(request, monkeypatch):
    """Guards that are made from here on are evaluated by this."""
    assert native.extension
    if request.param == "python":
        monkeypatch.setattr("hf_fastnorm.trace.guard.native", types.SimpleNamespace(extension=None))
        monkeypatch.setattr("hf_fastnorm.patching.forwards.call_cached", inline_cache._call_cached)


@pytest.fixture
def no_collector():
    """So that only what is in no cycle is freed."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()
