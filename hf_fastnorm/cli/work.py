"""The work on which `hf-fastnorm MODEL` checks and times a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bench.models import generate
from ..patching.outcomes import tensors_in
from .inputs import Inputs, random_tokens


class Workload(NamedTuple):
    run: Callable[[Any], Any]  # takes the model
    compared: str  # in the words of the verdict


def inference(model: Any, batches: list[Inputs], new_tokens: int) -> Workload:
    """A run gives a result for each batch."""
    if model.can_generate():
        compared = f"tokens and logits of {new_tokens} steps"
        return Workload(lambda model: [_generate(each, new_tokens, model) for each in batches], compared)
    return Workload(lambda model: [_forward(each, model) for each in batches], "all outputs of a forward pass")


def training(model: Any, inputs: Inputs, length: int) -> Workload:
    """A model that generates has its own loss. Any other gets one that needs no labels."""
    if model.can_generate():
        batch = len(next(each for each in inputs.values() if isinstance(each, Tensor)))
        is_one_sequence = "input_ids" in inputs and not model.config.is_encoder_decoder
        labels = inputs["input_ids"] if is_one_sequence else random_tokens(model, batch, length).to(model.device)
        inputs = {**inputs, "labels": labels, "use_cache": False}
    return Workload(partial(_step, inputs), "the loss and all gradients")


@torch.no_grad()
def _generate(inputs: Inputs, new_tokens: int, model: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
    generated = generate(model, inputs, new_tokens)
    return generated.sequences, generated.logits


@torch.no_grad()
def _forward(inputs: Inputs, model: Any) -> dict[str, Tensor]:
    return dict(tensors_in(model(**inputs), "output"))


def _step(inputs: Inputs, model: Any) -> Tensor:
    model.zero_grad()
    torch.manual_seed(0)  # for dropout
    loss = _loss(model(**inputs))
    loss.backward()
    return loss.detach()


def _loss(output: Any) -> Tensor:
    if getattr(output, "loss", None) is not None:
        return output.loss
    return next(each for _, each in tensors_in(output, "") if each.requires_grad).float().square().mean()


@contextmanager
def repeatable() -> Iterator[None]:
    """On a GPU, attention's backward pass repeats its own bits only when it is told to."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def memory_of(work: Workload, model: Any) -> int:
    """On a GPU, the peak. A CPU keeps no such count, so there it is what autograd saves, beyond the weights."""
    model.zero_grad()
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(model.device)
        work.run(model)
        return torch.cuda.max_memory_allocated(model.device)
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work.run(model)
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(size for address, size in saved.items() if address not in weights)
