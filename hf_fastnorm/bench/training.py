"""Cases that time a whole training step, with its peak memory and the largest batch that fits."""

from __future__ import annotations

import gc
import importlib.util
import re
from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import patch_model
from . import peers
from .architectures import random_tokens, with_lora
from .models import new_model
from .operations import Cases
from .timing import OURS, STOCK, Case, Entries, measure_from_cold, wall_clock

OUT_OF_MEMORY = re.compile("out of memory|alloc", re.IGNORECASE)  # cuBLAS and cuDNN have errors of their own for it


class Trainee(NamedTuple):
    model: Any
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # around both passes


def _step(contender: Trainee, optimiser: torch.optim.Optimizer, tokens: Tensor, call: int = 0) -> Tensor:
    """What is compared is the loss: fused attention's backward does not repeat its own bits."""
    try:
        with torch.enable_grad(), contender.context():
            loss: Tensor = contender.model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        optimiser.step()
    finally:
        optimiser.zero_grad()
    return loss.detach()


def _with_lora_and_checkpoints(model: Any) -> Any:
    model = with_lora(model)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return model


def _contenders(stock: Any, device: torch.device, lora: bool) -> dict[str, Trainee]:
    contenders = {STOCK: Trainee(stock), OURS: Trainee(patch_model(peers.sharing_weights(stock)))}
    if peers.has_liger(device):
        contenders[peers.LIGER] = Trainee(*peers.with_all_of_liger(stock))
    if device.type == "cuda":
        contenders[peers.COMPILED] = Trainee(peers.compiled_in_parts(stock))
        if not lora:
            contenders[peers.COMPILED_WHOLE] = Trainee(torch.compile(peers.sharing_weights(stock)))
    return contenders


def _training_case(name: str, shape: tuple[int, int], device: torch.device, lora: bool = False) -> Entries:
    on_gpu = device.type == "cuda"
    stock = new_model(name, device)
    stock = (_with_lora_and_checkpoints(stock) if lora else stock).train()
    learning = [each for each in stock.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(learning, lr=0.0, fused=True)  # every contender meets the same weights
    steps = {key: partial(_step, each, optimiser) for key, each in _contenders(stock, device, lora).items()}
    tokens = random_tokens(*shape, device)
    work = {key: partial(step, tokens) for key, step in steps.items()}
    entries = measure_from_cold(
        Case(dict(work), wall_clock(warm_ups=0 if lora else 1), 9 if on_gpu else 5, measures_memory=on_gpu)
    )

    for key, entry in entries.items():
        if not on_gpu:
            entry["peak_bytes"] = _peak_on_cpu(work[key], optimiser)
            continue
        estimate = _estimated_batch(entry["peak_bytes"], shape[0])
        if key == peers.COMPILED_WHOLE:  # a trial would take minutes of compiling
            entry["estimated_batch"] = estimate
        else:
            entry["largest_batch"] = largest(partial(_fits, steps[key], shape[1], device), estimate)
    return entries


def _estimated_batch(peak_bytes: int, batch: int) -> int:
    """Takes all that a step allocates to grow with the batch."""
    _release_memory()
    room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return room * batch // (peak_bytes - torch.cuda.memory_allocated())


def largest(fits: Callable[[int], bool], guess: int) -> int:
    """The largest size that fits, or 0. It takes two trials if the guess is right."""
    fits = cache(fits)  # a trial takes seconds
    low, high, jump = guess, guess + 1, 1
    while low and not fits(low):
        low, high, jump = max(low - jump, 0), low, 2 * jump
    while fits(high):
        low, high, jump = high, high + jump, 2 * jump
    return low + bisect_left(range(low + 1, high), True, key=lambda size: not fits(size))


def _fits(step: Callable[[Tensor], Tensor], length: int, device: torch.device, batch: int) -> bool:
    _release_memory()
    try:
        step(random_tokens(batch, length, device))
    except RuntimeError as error:
        if not OUT_OF_MEMORY.search(str(error)):
            raise
        return False
    return True


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _peak_on_cpu(step: Callable[[], Tensor], optimiser: torch.optim.Optimizer) -> int:
    """Of tensors alone, as on a GPU: the weights and the optimiser's state, and the most that a step adds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    added = max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
    resident = (tensor for weight, state in optimiser.state.items() for tensor in (weight, *state.values()))
    return int(added + sum(each.nbytes for each in resident))


def training_cases(device: torch.device) -> Cases:
    name, shape = ("qwen3-0.6b", (8, 2048)) if device.type == "cuda" else ("smollm2-135m", (1, 512))
    yield "{}, AdamW step {} x {}".format(name, *shape), partial(_training_case, name, shape, device)
    if device.type == "cuda" and importlib.util.find_spec("peft") is not None:
        name, shape = "llama-3.1-8b", (4, 2048)
        title = "{}, LoRA step with checkpointing {} x {}".format(name, *shape)
        yield title, partial(_training_case, name, shape, device, lora=True)
