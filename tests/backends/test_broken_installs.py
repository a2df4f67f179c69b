"""Whatever is missing or broken on a machine, results stay correct, with at most one warning."""

import errno
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import run_python

from hf_fastnorm import errors
from hf_fastnorm.backends.cuda import kernel_cache


def test_without_the_compiled_extension():
    printed = run_python(
        """
        import sys, warnings, torch
        sys.modules["hf_fastnorm._native"] = None
        from hf_fastnorm import patch_model, report, verify

        model = patch_model(torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.RMSNorm(8)))
        assert "install a C++ compiler" in report(model).patched["0"]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert verify(model, torch.randn(2, 8)) and verify(model, torch.randn(3, 8))
        print(*(each.message for each in caught), report(model).patched["1"], sep="\\n")
        try:
            patch_model(model, backend="cpu")
        except RuntimeError as error:
            print(error)
        """
    )
    warning, reported, raised = printed.splitlines()
    assert all("install a C++ compiler" in text for text in (warning, reported, raised))


def test_without_nvrtc_or_triton():
    printed = run_python(
        """
        import sys
        sys.modules["cuda.bindings.nvrtc"] = sys.modules["triton.language"] = None
        from hf_fastnorm.backends import triton
        from hf_fastnorm.backends.cuda import nvrtc
        print(nvrtc.missing(), triton.missing(), sep="\\n")
        """
    )
    assert "install cuda-bindings and nvidia-cuda-nvrtc" in printed and "install triton" in printed


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several instruction sets")
@pytest.mark.parametrize("capability", ["DEFAULT", "AVX2"])
def test_a_processor_with_fewer_instructions(capability):
    order = ["DEFAULT", "AVX2", "AVX512"]
    if order.index(capability) >= order.index(torch.backends.cpu.get_cpu_capability()):
        pytest.skip("the other tests run with this processor's best")
    tests = [
        str(Path(__file__).parents[1] / "direct" / f"test_{name}.py")
        for name in ("forward_kernels", "serving", "backward_kernels")
    ]
    printed = run_python(
        """
        import os, sys, pytest, torch
        assert torch.backends.cpu.get_cpu_capability().lower() == os.environ["ATEN_CPU_CAPABILITY"]
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-m", "not gpu", "-k", "not any_shape", *sys.argv[1:]]))
        """,
        *tests,
        ATEN_CPU_CAPABILITY=capability.lower(),
    )
    assert " passed" in printed


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="counts threads in /proc")
def test_the_kernels_run_on_torchs_threads_and_obey_their_number():
    printed = run_python(
        """
        import os, torch
        torch.set_num_threads(1)
        from hf_fastnorm import direct, ops
        x = torch.randn(2048, 576)
        def started_by(work):
            before = set(os.listdir("/proc/self/task"))
            work()
            return len(set(os.listdir("/proc/self/task")) - before)
        print(started_by(lambda: ops.rms_norm(x)))
        torch.set_num_threads(3)
        print(started_by(lambda: ops.rms_norm(x)), started_by(lambda: x * x), direct.calls["cpu"])
        """
    )
    assert printed.split() == ["0", "2", "0", "2"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_FASTNORM_CACHE", str(tmp_path / "kernels"))
    monkeypatch.setattr(errors, "_warned", {})
    return tmp_path / "kernels"


def test_a_cached_kernel_is_not_built_again(cache):
    assert kernel_cache.cached("source", lambda: b"code") == b"code"
    assert kernel_cache.cached("source", lambda: b"again") == b"code"
    assert kernel_cache.cached("other source", lambda: b"other") == b"other"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_a_corrupt_entry_is_replaced(cache, damage):
    kernel_cache.cached("source", lambda: b"code")
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert kernel_cache.cached("source", lambda: b"rebuilt") == b"rebuilt"
    assert kernel_cache.cached("source", lambda: b"again") == b"rebuilt"


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS, errno.EEXIST], ids=["full", "read-only", "a file"])
def test_a_cache_that_cannot_be_written(cache, fault, monkeypatch):
    def fail(*_):
        raise OSError(fault, os.strerror(fault))

    if fault == errno.EEXIST:
        cache.touch()
    else:
        monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.warns(RuntimeWarning, match=os.strerror(fault)) as caught:
        assert [kernel_cache.cached(key, lambda: b"code") for key in "ab"] == [b"code"] * 2
    assert len(caught) == 1
    assert cache.is_file() or not list(cache.iterdir())


def test_two_processes_fill_one_cache(cache):
    code = """
        from hf_fastnorm.backends.cuda import kernel_cache
        for turn in range(2000):
            binary = str(turn).encode() * 5000
            assert kernel_cache.cached(str(turn), lambda: binary) == binary
    """
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: run_python(code, PYTHONWARNINGS="error::RuntimeWarning"), range(2)))
    assert len(list(cache.iterdir())) == 2000


def test_patching_needs_no_network(monkeypatch):
    from support import assert_on_kernels, small_model, tokens

    from hf_fastnorm import patch_model

    model = small_model("llama", hidden_size=152)
    monkeypatch.setattr("socket.socket", None)
    with torch.no_grad():
        patch_model(model)(tokens())
    assert_on_kernels(model, "cpu")
