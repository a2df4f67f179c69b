"""Loads compiled kernels and launches them through the CUDA driver, on torch's current stream."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _compat, native
from ...errors import BackendFailure
from ...isolation import libcuda
from ...scope import Scope, scoped
from ..interface import Launch, Pointer, packed

LAUNCH_API_VERSION = 11060  # the first with cuLaunchKernelEx


@cache
def driver() -> Any:
    from cuda.bindings import driver

    return driver


def checked(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status != driver().CUresult.CUDA_SUCCESS:
        raise BackendFailure(f"the CUDA driver reports {status.name}")
    return values[0] if values else None


@cache
def _device(index: int) -> Any:
    return checked(driver().cuDeviceGet(index))


@cache
def primary_context(index: int) -> Any:
    """The one that torch uses by default."""
    return checked(driver().cuDevicePrimaryCtxRetain(_device(index)))


@scoped
def in_context(scope: Scope, context: Any) -> None:
    push = partial(libcuda().cuCtxPushCurrent_v2, ctypes.c_void_p(int(context)))
    scope.change(push, partial(libcuda().cuCtxPopCurrent_v2, ctypes.pointer(ctypes.c_void_p())))


def _overlapping() -> Any:
    """Programmatic dependent launch: the kernel starts while the one before it drains, and waits inside."""
    attribute = driver().CUlaunchAttribute()
    attribute.id = driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@cache
def _driver_addresses() -> tuple[int, ...]:
    names = (b"cuLaunchKernelEx", b"cuCtxGetCurrent", b"cuCtxSetCurrent", b"cuCtxGetDevice")
    return tuple(int(checked(driver().cuGetProcAddress(name, LAUNCH_API_VERSION, 0))) for name in names)


class LoadedKernel(NamedTuple):
    in_primary_context: int  # a CUfunction
    in_any_context: int  # a CUkernel
    device_index: int
    overlaps: bool

    @classmethod
    def load(cls, binary: bytes, name: str, device_index: int) -> LoadedKernel:
        with in_context(primary_context(device_index)):
            library = checked(driver().cuLibraryLoadData(binary, [], [], 0, [], [], 0))
            kernel = checked(driver().cuLibraryGetKernel(library, name.encode()))
            function = checked(driver().cuKernelGetFunction(kernel))
        return cls(int(function), int(kernel), device_index, torch.cuda.get_device_capability(device_index) >= (9, 0))

    @property
    def spilled_bytes(self) -> int:
        """What each thread keeps in memory for want of registers."""
        attribute = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        with in_context(primary_context(self.device_index)):
            return int(checked(driver().cuFuncGetAttribute(attribute, self.in_primary_context)))

    def bind(self, blocks: int, block: tuple[int, int], arguments: bytes, pointers: Sequence[Pointer]) -> Launch:
        stream = partial(_compat.cuda_raw_stream, self.device_index)
        if native.extension is None:
            return _PythonLaunch(self, blocks, block, arguments, pointers, stream)
        context, device = int(primary_context(self.device_index)), int(_device(self.device_index))
        handles = (*_driver_addresses(), context, self.in_primary_context, self.in_any_context)
        # `CudaKernel` in csrc/host/cuda_launch.cpp
        kernel = struct.pack("7Pi0P7IPPI0P", *handles, device, blocks, 1, 1, *block, 1, 0, 0, 0, self.overlaps)
        launch: Launch = native.extension.bind_cuda(kernel, arguments, packed(pointers), stream)
        return launch


class _PythonLaunch(threading.local):
    """For installs without the compiled extension. Each thread fills buffers of its own."""

    def __init__(
        self,
        function: LoadedKernel,
        blocks: int,
        block: tuple[int, int],
        arguments: bytes,
        pointers: Sequence[Pointer],
        stream: partial[int],
    ) -> None:
        self._function, self._pointers, self._stream = function.in_any_context, pointers, stream
        self._context, self._device = primary_context(function.device_index), int(_device(function.device_index))
        self._arguments = (ctypes.c_uint64 * (len(arguments) // 8)).from_buffer_copy(arguments)
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._arguments))
        self._config = config = driver().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = *block, 1
        if function.overlaps:
            config.attrs, config.numAttrs = [_overlapping()], 1

    def __call__(self, *tensors: Tensor) -> bool:
        arguments, config, cuda = self._arguments, self._config, driver()
        for tensor, position, offset, mask in self._pointers:
            address = tensors[tensor].data_ptr()
            if not address or address & mask:
                return False
            arguments[position // 8] = address + offset
        config.hStream = self._stream()
        # As `launch_where_torch_does` in csrc/host/cuda_launch.cpp.
        status, device = cuda.cuCtxGetDevice()
        stays = status == cuda.CUresult.CUDA_SUCCESS and int(device) == self._device
        with nullcontext() if stays else in_context(self._context):
            (status,) = cuda.cuLaunchKernelEx(config, self._function, ctypes.addressof(self._parameters), 0)
        if status != cuda.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"hf_fastnorm: a kernel launch failed with {status.name}")
        return True
