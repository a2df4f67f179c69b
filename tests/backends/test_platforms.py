"""On a GPU that the CUDA back end cannot serve, nothing calls NVIDIA's libraries, and the reason names the cause."""

import configparser
import functools
import warnings

import cuda_programs
import pytest
import torch
from cuda_programs import program_of, task_of
from packaging.requirements import Requirement
from support import ROOT

from hf_fastnorm import errors
from hf_fastnorm.backends import cuda, selection, triton
from hf_fastnorm.backends.cuda import nvrtc
from hf_fastnorm.errors import Declined

pytest.importorskip("cuda.bindings")

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    def set_up(capability, hip=None):
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", None if hip else "12.6")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(triton, "missing", lambda: None)
        monkeypatch.setattr(nvrtc, "_unsupported", functools.cache(nvrtc._unsupported.__wrapped__))
        monkeypatch.setattr(cuda, "_kernel", cuda.CudaKernel)
        monkeypatch.setattr(errors, "_warned", {})

    return set_up


def chosen_backend():
    task = task_of(program_of(cuda_programs.add_rms_norm, 64), 8)
    return selection.first_that_serves(GPU, "auto", lambda backend: backend.build(task) and backend.NAME)


def test_rocm_goes_to_triton_though_nvrtc_loads(pretend):
    pretend((9, 0), hip="7.1")  # an MI200 reports the capability of an H100
    assert nvrtc.missing() == nvrtc.missing(GPU) == "this torch is built for ROCm"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert chosen_backend() == "triton"


@pytest.mark.parametrize("capability", [(7, 1), (99, 0)], ids=["too old", "too new"])
def test_a_gpu_that_nvrtc_does_not_know_goes_to_triton(pretend, capability):
    pretend(capability)
    with pytest.warns(RuntimeWarning, match="does not compile for this GPU's compute capability") as caught:
        assert chosen_backend() == chosen_backend() == "triton"
    assert len(caught) == 1 and nvrtc.missing(GPU) and not nvrtc.missing()


def test_a_gpu_too_old_for_both_back_ends_is_declined_with_one_warning(pretend):
    pretend((6, 1))
    with pytest.warns(RuntimeWarning) as caught, pytest.raises(Declined, match=r"compute capability is 6\.1"):
        chosen_backend()
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("platform", "python", "asked"), [("linux", "3.15", True), ("linux", "3.14", False), ("darwin", "3.15", False)]
)
def test_cuda_bindings_are_required_where_torch_does_not_bring_them(platform, python, asked):
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    required = map(Requirement, settings["options"]["install_requires"].strip().splitlines())
    (bindings,) = (each for each in required if each.name == "cuda-bindings")
    assert bindings.marker.evaluate({"sys_platform": platform, "python_version": python}) == asked
