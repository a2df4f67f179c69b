"""`hf-fastnorm sweep`: compares padded attention with torch's call at every length, on this GPU."""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import Declined
from ..replay.attention.buckets import BLOCK, Bucket, buckets_in
from ..replay.attention.calls import repeated_heads
from ..replay.attention.comparison import ELEMENTS, result_if_equal
from ..replay.attention.kinds import CUDNN, EFFICIENT, FLASH, AttentionKind, AttentionOptions, kind_of
from ..replay.attention.padding import MAX_PADDED_BYTES, padded_bytes
from .console import DIFFERENT, count, device, fail

# Heads of queries, heads of keys, and their width.
HEADS = {
    "llama": (32, 8, 128),
    "qwen3": (16, 8, 128),
    "gemma3": (4, 1, 256),
    "smollm2": (9, 3, 64),
    "whisper": (12, 12, 64),  # and BERT-base
}
# How Transformers calls it. With a mask, 5.17 repeats the keys' heads, and 5.27 folds a step's heads into its queries.
FORMS = ("step", "step-repeated", "step-folded", "prompt", "prompt-masked", "encoder")
BACKENDS = {"cudnn": CUDNN, "flash": FLASH, "efficient": EFFICIENT}
LONG = 2100  # beyond it only the buckets' ends are compared, and only for steps
# Where cuDNN does not repeat itself, the padded call may keep giving a value that torch's gives one time in ten. A
# single comparison can miss that.
TRIES = 16


class SweepCase(NamedTuple):
    backend: str
    form: str
    heads: str
    dtype: str
    batch: int


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("hf-fastnorm sweep", description=__doc__.partition(": ")[2])
    choices: tuple[Iterable[str], ...] = BACKENDS, FORMS, HEADS, ("bfloat16", "float16")
    for name, among in zip(("backends", "forms", "heads", "dtypes"), choices, strict=True):
        parser.add_argument(f"--{name}", nargs="+", choices=among, default=[*among], help="(default: all)")
    parser.add_argument("--batches", nargs="+", type=count, default=[1, 8], help="(default: 1 and 8)")
    parser.add_argument("--longest", type=count, default=32768, help=f"past {LONG} only the ends of a step's buckets")
    parser.add_argument("--every", type=count, default=1, metavar="N", help="only each Nth length, to save time")
    parser.add_argument("--processes", type=count, default=4, help="cuDNN builds its plans on the host (default: 4)")
    parser.add_argument("--device", type=device, default="auto", help="cuda or cuda:N")
    options = parser.parse_args(arguments)
    if options.device.type != "cuda":
        return fail("the sweep needs a CUDA GPU")

    axes = options.backends, options.forms, options.heads, options.dtypes, options.batches
    cases, wrong = [SweepCase(*each) for each in itertools.product(*axes)], False
    settings = map(itertools.repeat, (options.device, options.longest, options.every))
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as processes:
        for case, (text, is_wrong) in zip(cases, processes.map(sweep, cases, *settings), strict=True):
            print("{}, {}, {}, {}, batch {}:".format(*case), text, flush=True)
            wrong |= is_wrong
    return DIFFERENT if wrong else 0


def sweep(case: SweepCase, device: torch.device, longest: int, every: int = 1) -> tuple[str, bool]:
    """What it has found, and whether a length inside a bucket differs."""
    torch.cuda.set_device(device)
    with sdpa_kernel([BACKENDS[case.backend], SDPBackend.MATH], set_priority=True), torch.no_grad():
        try:
            kind = kind_for(case, device)
        except Declined:
            return "not padded", False
        last = min(longest, LONG) if kind.pads_queries else longest
        last = min(last, MAX_PADDED_BYTES // padded_bytes(kind, BLOCK) * BLOCK)  # longer keys are never padded
        blocks = ((max(start + 1, 2), start + BLOCK) for start in range(0, last, BLOCK))
        buckets = sorted((each for ends in blocks for each in buckets_in(kind, *ends)), key=lambda each: each.end)
        inside = [(n, each) for each in buckets for n in range(each.first + 1, each.end) if n <= min(last, LONG)]
        wrong = [n for n, at in inside[::every] if differs(at, n)]
    outside = {*range(2, last + 1)}.difference(*(range(each.first, each.end + 1) for each in buckets))
    notes = [f"{len(buckets)} buckets, {len(inside[::every])} lengths inside them compared, {len(wrong)} differ"]
    for name, lengths in [("differ", wrong), ("in no bucket", outside)]:
        notes += [f"{name}: {_ranges(lengths)}"] if lengths else []
    odd = [each.end for each in buckets if each.end % BLOCK]
    return "; ".join(notes + [f"also ends at {_ranges(odd)}"] * bool(odd)), bool(wrong)


def differs(bucket: Bucket, length: int) -> bool:
    """Whether padding this length changes a bit in every try. All tries have the same data."""
    return all(result_if_equal(bucket.kind, length, bucket.end, ELEMENTS >> 2) != bucket.result for _ in range(TRIES))


def kind_for(case: SweepCase, device: torch.device, length: int = 101) -> AttentionKind:
    (heads, shared, width), is_step = HEADS[case.heads], case.form.startswith("step")
    queries, dtype, repeats = 1 if is_step else length, getattr(torch, case.dtype), heads // shared

    def projected(count: int, rows: int) -> Tensor:
        return torch.empty(case.batch, rows, count, width, dtype=dtype, device=device).transpose(1, 2)

    query, keys = projected(heads, queries), projected(shared, length)
    keys = keys if case.form == "encoder" else keys.clone(memory_format=torch.contiguous_format)
    mask = None
    if case.form in ("step-repeated", "step-folded", "prompt-masked"):
        mask = torch.ones(case.batch, 1, queries, length, dtype=torch.bool, device=device)
        if case.form == "step-folded":
            query = query.reshape(case.batch, shared, repeats, width)
        elif repeats > 1:
            keys = repeated_heads(keys, repeats)
    options = AttentionOptions(case.form == "prompt", width**-0.5, query.shape[1] != keys.shape[1])
    return kind_of(query, keys, keys, mask, options, is_step)


def _ranges(numbers: Iterable[int]) -> str:
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
