"""Work as users bring it, with a new length at every request. traffic.py times it."""

from __future__ import annotations

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .models import cache_keyword

LONGEST_PROMPT, LONGEST_REPLY = 760, 256


class Batch(NamedTuple):
    lengths: list[int]  # of the rows of one batch
    units: int = 1  # that its time is divided by: the tokens of a reply, or else the one call


class TrafficJob(NamedTuple):
    draw: Callable[[random.Random, int], list[Batch]]
    # Takes the model, its inputs, the request's units and `generate`'s further options. Gives what is compared.
    serve: Callable[[Any, dict[str, Tensor], int, dict[str, Any]], tuple[Tensor, ...]]
    kind: str  # "generation", "encoding" or "training"
    on_gpu: int  # requests in a pass
    on_cpu: int
    model: str | None = None  # the only one that can do it. On a CPU it must be asked for.


def _length(chance: random.Random, median: int, longest: int) -> int:
    """Log-normal, as the lengths of texts roughly are."""
    return min(max(int(median * chance.lognormvariate(0, 0.7)), 4), longest)


def _batches(rows: int, median: int, longest: int) -> Callable[[random.Random, int], list[Batch]]:
    return lambda chance, count: [Batch([_length(chance, median, longest) for _ in range(rows)]) for _ in range(count)]


def _prompts(rows: int) -> Callable[[random.Random, int], list[Batch]]:
    def draw(chance: random.Random, count: int) -> list[Batch]:
        prompts = _batches(rows, 150, LONGEST_PROMPT)(chance, count)
        return [each._replace(units=_length(chance, 64, LONGEST_REPLY)) for each in prompts]

    return draw


def _sorted_corpus(chance: random.Random, count: int) -> list[Batch]:
    """The longest first, in batches of 32, as sentence-transformers goes through one."""
    lengths = sorted((_length(chance, 30, 256) for _ in range(32 * count)), reverse=True)
    return [Batch(lengths[start : start + 32]) for start in range(0, len(lengths), 32)]


def inputs_for(request: Batch, device: torch.device, pads_left: bool) -> dict[str, Tensor]:
    lengths, seeded = torch.tensor(request.lengths), torch.Generator().manual_seed(sum(request.lengths))
    mask = (torch.arange(max(request.lengths)) < lengths[:, None]).long()
    tokens = torch.randint(1000, 20000, mask.shape, generator=seeded)
    return {"input_ids": tokens.to(device), "attention_mask": (mask.flip(1) if pads_left else mask).to(device)}


def _generated(model: Any, inputs: dict[str, Tensor], tokens: int, **options: Any) -> tuple[Tensor, ...]:
    """With the last step's logits: a different bit seldom changes which token is drawn."""
    last: list[Tensor] = []

    def keep(sequences: Tensor, logits: Tensor) -> Tensor:
        last[:] = [logits]
        return logits

    length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(**inputs, **length, logits_processor=[keep], **options), *last


def _reply(model: Any, inputs: dict[str, Tensor], tokens: int, options: dict[str, Any]) -> tuple[Tensor, ...]:
    if (cache := options.get(cache_keyword(model))) is not None:
        cache.reset()
    return _generated(model, inputs, tokens, do_sample=True, temperature=0.7, top_p=0.9, pad_token_id=0, **options)


def _translate(model: Any, inputs: dict[str, Tensor], tokens: int, _: Any) -> tuple[Tensor, ...]:
    return _generated(model, inputs, tokens, num_beams=4)


def _transcribe(model: Any, _: Any, tokens: int, options: dict[str, Any]) -> tuple[Tensor, ...]:
    """Whisper pads every recording to the same length."""
    shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
    features = torch.randn(shape, dtype=model.dtype, device=model.device)
    return _generated(model, {"input_features": features}, tokens, **options)


def _reply_in_a_new_thread(*arguments: Any) -> tuple[Tensor, ...]:
    """As with a streamer. Torch keeps cuDNN's plans for each thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_reply, *arguments).result()


def _embed(model: Any, inputs: dict[str, Tensor], *_: Any) -> tuple[Tensor, ...]:
    return (model(**inputs).last_hidden_state[:, 0].cpu(),)


def _step(model: Any, inputs: dict[str, Tensor], _: int, options: dict[str, Any]) -> tuple[Tensor, ...]:
    """What is compared is the loss: fused attention's backward does not repeat its own bits."""
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    with torch.enable_grad():
        loss = model(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
    options["optimiser"].step()
    options["optimiser"].zero_grad()
    return (loss.detach(),)


JOBS = {
    "chat": TrafficJob(_prompts(1), _reply, "generation", 4, 2),
    "stream": TrafficJob(_prompts(1), _reply_in_a_new_thread, "generation", 4, 2),
    "batch": TrafficJob(_prompts(8), _reply, "generation", 2, 1),
    "beams": TrafficJob(_prompts(1), _translate, "generation", 4, 2, "t5-base"),
    "speech": TrafficJob(_prompts(1), _transcribe, "generation", 4, 2, "whisper-small"),
    "queries": TrafficJob(_batches(1, 12, 64), _embed, "encoding", 300, 300),
    "corpus": TrafficJob(_sorted_corpus, _embed, "encoding", 100, 20),
    "lora": TrafficJob(_batches(4, 150, 512), _step, "training", 20, 3),
}
