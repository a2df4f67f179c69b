"""Loads compiled kernels and launches them through the CUDA driver, on torch's current stream."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import native
from .errors import BackendFailure
from .variant import Launch

LAUNCH_API_VERSION = 11060  # the first with cuLaunchKernelEx


@cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status != _driver().CUresult.CUDA_SUCCESS:
        raise BackendFailure(f"the CUDA driver reports {status.name}")
    return values[0] if values else None


@cache
def _context(index: int) -> Any:
    """The one that torch uses."""
    return _checked(_driver().cuDevicePrimaryCtxRetain(_checked(_driver().cuDeviceGet(index))))


@contextmanager
def _current(context: Any) -> Iterator[None]:
    _driver().cuCtxPushCurrent(context)
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent()


@cache
def _overlapping() -> Any:
    """Programmatic dependent launch: the kernel starts while the one before it drains, and waits inside."""
    attribute = _driver().CUlaunchAttribute()
    attribute.id = _driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@cache
def _driver_addresses() -> tuple[int, ...]:
    names = (b"cuLaunchKernelEx", b"cuCtxGetCurrent", b"cuCtxSetCurrent")
    return tuple(int(_checked(_driver().cuGetProcAddress(name, LAUNCH_API_VERSION, 0))) for name in names)


class Function(NamedTuple):
    handle: Any
    device_index: int
    overlaps: bool

    @classmethod
    def load(cls, binary: bytes, name: str, device_index: int) -> Function:
        with _current(_context(device_index)):
            module = _checked(_driver().cuModuleLoadData(binary))
            handle = _checked(_driver().cuModuleGetFunction(module, name.encode()))
        return cls(handle, device_index, torch.cuda.get_device_capability(device_index) >= (9, 0))

    def bind(self, blocks: int, block: tuple[int, int], arguments: bytes, slots: bytes, masks: bytes) -> Launch:
        """`slots` says where in `arguments` each tensor's address goes; `masks`, which of its bits must be 0."""
        stream = partial(torch._C._cuda_getCurrentRawStream, self.device_index)
        if native.extension is None:
            return _PythonLaunch(self, blocks, block, arguments, slots, masks, stream)
        pointers = (*_driver_addresses(), int(_context(self.device_index)), int(self.handle))
        attributes = (_overlapping().getPtr(), 1) if self.overlaps else (0, 0)
        # `CudaKernel` in csrc/host/launch.cpp
        kernel = struct.pack("5P7IPPI0P", *pointers, blocks, 1, 1, *block, 1, 0, 0, *attributes)
        launch: Launch = native.extension.bind_cuda(kernel, arguments, slots, masks, stream)
        return launch


class _PythonLaunch(threading.local):
    """For installs without the compiled extension. Each thread fills buffers of its own."""

    def __init__(
        self,
        function: Function,
        blocks: int,
        block: tuple[int, int],
        arguments: bytes,
        slots: bytes,
        masks: bytes,
        stream: partial[int],
    ) -> None:
        self._function, self._slots, self._masks, self._stream = function.handle, slots, masks, stream
        self._context = _context(function.device_index)
        self._arguments = (ctypes.c_uint64 * (len(arguments) // 8)).from_buffer_copy(arguments)
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._arguments))
        self._config = config = _driver().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = *block, 1
        if function.overlaps:
            config.attrs, config.numAttrs = [_overlapping()], 1

    def __call__(self, *tensors: Tensor) -> bool:
        arguments, config, driver = self._arguments, self._config, _driver()
        for tensor, slot, mask in zip(tensors, self._slots, self._masks, strict=True):
            address = arguments[slot] = tensor.data_ptr()
            if not address or address & mask:
                return False
        config.hStream = self._stream()
        driver.cuCtxPushCurrent(self._context)
        (status,) = driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(self._parameters), 0)
        driver.cuCtxPopCurrent()
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"hf_fastnorm: a kernel launch failed with {status.name}")
        return True
