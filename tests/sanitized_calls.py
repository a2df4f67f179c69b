"""Takes every path of the CUDA kernels once. `make sanitize` runs it under compute-sanitizer."""

import ctypes
import itertools

import cuda_programs
import torch
from cuda_programs import KINDS, case_of, program_of, task_of
from torch.nn.attention import sdpa_kernel

from hf_fastnorm.backends import cuda
from hf_fastnorm.backends.cpu.product_check import dense_strides
from hf_fastnorm.backends.cuda import log_softmax
from hf_fastnorm.backends.cuda.launch import checked, driver
from hf_fastnorm.cli.sweep import BACKENDS, FORMS, SweepCase, kind_for
from hf_fastnorm.replay.attention import padding
from hf_fastnorm.replay.cuda import copies

# Rows that share a warp, fold in shared memory, are staged, are ragged, and are read twice; none fills its last block.
SHAPES = [(301, 64), (301, 1152), (17, 1168), (301, 4096), (65, 770), (65, 8208), (9, 65536)]


def tasks():
    for rows, width in SHAPES:
        yield from (task_of(program_of(kind, width), rows) for kind in KINDS)
        yield task_of(program_of(cuda_programs.add_rms_norm, width), rows, in_place=True)
    for width in (128, 1152, 8192):
        yield task_of(program_of(cuda_programs.summing_gradient, width), 1023)
    yield task_of(program_of(cuda_programs.summing_gradient, 128), 120_100)  # four chains for each place
    for kind in (cuda_programs.rotary, cuda_programs.normalised_rotary):
        yield task_of(program_of(kind, 128), 301, 75)
        yield task_of(program_of(kind, 128), 301, pitch=131)


def run_losses():
    """Rows that start on a boundary, and rows that start anywhere."""
    for logits_dtype, softmax_dtype in itertools.combinations_with_replacement((torch.bfloat16, torch.float32), 2):
        for width in (32000, 32001):
            logits = torch.randn(9, width, dtype=logits_dtype, device="cuda")
            targets = torch.tensor([0, width - 1, -100, width, 1, 2, 3, 4, 5], device="cuda")
            kernels = log_softmax.kernels_for(logits, softmax_dtype)
            kernels.forward(logits, targets)
            picked, statistics = kernels.forward(logits, targets, torch.empty_like(logits))
            kernels.backward(logits, targets, statistics, picked, logits)


def run_copies():
    """Whole vectors, an odd length, and an odd start."""
    sources, targets = torch.ones(2, 3, 70_000, dtype=torch.uint8, device="cuda")
    addresses = [[each[0].data_ptr(), each[1].data_ptr(), each[2, 1:].data_ptr()] for each in (sources, targets)]
    padded = [[*each, *[0] * (copies.MAX_COPIES - 3)] for each in (*addresses, [70_000, 69_999, 69_999])]
    arguments = (ctypes.c_uint64 * (3 * copies.MAX_COPIES))(*itertools.chain(*padded))
    function, pointer = copies.kernel(sources.device).in_primary_context, ctypes.c_void_p(ctypes.addressof(arguments))
    checked(driver().cuLaunchKernel(function, 2, 3, 1, copies.THREADS, 1, 1, 0, 0, ctypes.addressof(pointer), 0))
    torch.cuda.synchronize()


def run_padding():
    """Each form of call, at a short length and at the bucket's end. A step also appends to its cache."""
    device = torch.device("cuda", 0)
    forms = [("flash", "step"), *itertools.product(["efficient"], FORMS)]
    for (backend, form), length in itertools.product(forms, (37, 128)):
        with sdpa_kernel(BACKENDS[backend]):
            heads = "whisper" if form in ("step", "prompt", "encoder") else "smollm2"
            kind = kind_for(SweepCase(backend, form, heads, "bfloat16", 3), device)

            def zeros(shape, strides=None, dtype=kind.dtype):
                return torch.empty_strided(shape, strides or dense_strides(shape), dtype=dtype, device=device).zero_()

            query, keys, values = (zeros(*each.at(length)) for each in (kind.query, kind.keys, kind.values))
            mask = kind.mask and zeros(*kind.mask.at(length), kind.mask_dtype)
            padding.padded_attention(kind, 128, query, keys, values, mask)
            if not kind.pads_queries:
                old, new = ([zeros((3, 3, rows, 64)) for _ in range(2)] for rows in (length - 1, 1))
                joined = [zeros((3, 3, length, 64)) for _ in range(2)]
                words = [*(each.data_ptr() for each in (*old, *joined)), *padding.described(*old, mask, length)]
                table = torch.tensor(words, device=device)
                padding.appending_attention(kind, 128, query, padding.Appended(*new, table.data_ptr()))
            torch.cuda.synchronize()


def main():
    for task in tasks():
        assert cuda.build(task).bind(task.jobs)(*case_of(task).tensors)
    run_losses()
    run_copies()
    run_padding()
    torch.cuda.synchronize()
    print("all calls ran on the CUDA kernels")


if __name__ == "__main__":
    main()
