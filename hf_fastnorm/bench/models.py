"""Cases that time whole models: eager, training, compiled, and the very first call."""

from __future__ import annotations

import inspect
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import patch_model
from ..bits import same_bits
from . import peers
from .architectures import random_model, random_tokens
from .operations import Cases
from .timing import OURS, STOCK, Case, wall_clock

NEW_TOKENS = 16


def _new_model(name: str, device: torch.device) -> Any:
    """Most CPUs only emulate bfloat16 matrix products."""
    return random_model(name, device, torch.float32 if device.type == "cpu" else torch.bfloat16)


_model = lru_cache(maxsize=1)(_new_model)


def generate(model: Any, inputs: dict[str, Any], new_tokens: int = NEW_TOKENS, **options: Any) -> Any:
    """Greedy, and always of the same length. The result has the sequences and each step's logits."""
    length = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    return model.generate(
        **inputs, **length, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )


def _prompt(device: torch.device) -> dict[str, Any]:
    tokens = random_tokens(1, 8, device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "pad_token_id": 0}


def _decode(inputs: dict[str, Any], model: Any, call: int) -> Any:
    return generate(model, inputs).logits


def _prefill(tokens: Tensor, model: Any, call: int) -> Tensor:
    return model(tokens, use_cache=False, logits_to_keep=1).logits


def _embed(tokens: Tensor, model: Any, call: int) -> Tensor:
    return model(tokens).last_hidden_state


def _sizes(device: torch.device) -> tuple[tuple[str, ...], tuple[int, int]]:
    """The decoders and the prefill's shape. A CPU gets a small one."""
    return (
        (("llama-3.1-8b", "qwen3-0.6b", "gemma-3-1b"), (8, 2048))
        if device.type == "cuda"
        else (("smollm2-135m",), (1, 128))
    )


def _eager_case(name: str, device: torch.device, work: Any, calls: int, rounds: int) -> Case:
    models = peers.model_contenders(_model(name, device), device)
    return Case(
        {contender: partial(work, model) for contender, model in models.items()}, wall_clock(calls, warm_ups=0), rounds
    )


def model_cases(device: torch.device) -> Cases:
    names, shape = _sizes(device)
    for name in names:
        yield (
            f"{name}, decode {NEW_TOKENS} tokens",
            partial(_eager_case, name, device, partial(_decode, _prompt(device)), 1, 21),
        )
        work = partial(_prefill, random_tokens(*shape, device))
        yield "{}, prefill {} x {}".format(name, *shape), partial(_eager_case, name, device, work, 1, 15)
    for batch, length, calls in ((64, 512, 2) if device.type == "cuda" else (2, 128, 1), (1, 32, 10)):
        work = partial(_embed, random_tokens(batch, length, device))
        yield f"bert-base, {batch} x {length}", partial(_eager_case, "bert-base", device, work, calls, 31)


def _training_case(name: str, shape: tuple[int, int], device: torch.device) -> Case:
    """What is compared is the loss: fused attention's backward does not repeat its own bits."""
    stock, tokens = _new_model(name, device).train(), random_tokens(*shape, device)
    optimiser = torch.optim.AdamW(stock.parameters(), lr=0.0, fused=True)  # every contender meets the same weights

    def step(model: Any, call: int) -> Tensor:
        with torch.enable_grad():
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss

    models = peers.model_contenders(stock, device)
    contenders = {key: partial(step, model) for key, model in models.items() if key in (STOCK, OURS, peers.LIGER)}
    return Case(dict(contenders), wall_clock(), rounds=5, measures_memory=True)


def training_cases(device: torch.device) -> Cases:
    name, shape = ("qwen3-0.6b", (8, 2048)) if device.type == "cuda" else ("smollm2-135m", (1, 32))
    yield "{}, AdamW step {} x {}".format(name, *shape), partial(_training_case, name, shape, device)


def _compiled_case(name: str, device: torch.device, decodes: bool) -> Case:
    """Here stock and ours are both under plain Inductor, and "the pass" is stock under our back end."""
    from transformers import CompileConfig, StaticCache

    torch.compiler.reset()
    stock, tokens = _model(name, device), random_tokens(*_sizes(device)[1], device)
    models = {
        STOCK: (stock, "inductor"),
        OURS: (patch_model(peers.sharing_weights(stock)), "inductor"),
        "the pass": (stock, "hf_fastnorm"),
    }

    def decoding(model: Any, backend: str) -> Any:
        model, cache, inputs = (
            peers.sharing_weights(model),
            StaticCache(stock.config, max_cache_len=128),
            _prompt(device),
        )
        config = CompileConfig(backend=backend, fullgraph=True)
        config._compile_all_devices = True
        keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

        def decode(call: int) -> Any:
            cache.reset()
            return generate(model, inputs, 96, compile_config=config, **{keyword: cache}).logits

        return decode

    def prefilling(model: Any, backend: str) -> Any:
        return partial(_prefill, tokens, torch.compile(model, backend=backend, fullgraph=True))

    return Case(
        {key: (decoding if decodes else prefilling)(*entry) for key, entry in models.items()},
        wall_clock(),
        rounds=31 if decodes else 7,
    )


def compiled_cases(device: torch.device) -> Cases:
    names, shape = _sizes(device)
    for name in names[:2]:
        yield "{}, prefill {} x {}".format(name, *shape), partial(_compiled_case, name, device, False)
        yield f"{name}, static-cache decode 96 tokens", partial(_compiled_case, name, device, True)


def _first_call(name: str, device: torch.device) -> dict[str, dict[str, Any]]:
    """In a fresh process. Stock's time is of its second call, so all that torch sets up once counts against us."""
    model, inputs, clock = _model(name, device), _prompt(device), wall_clock(warm_ups=0)
    expected = _decode(inputs, model, 0)
    outputs: list[Any] = []
    with tempfile.TemporaryDirectory() as os.environ["HF_FASTNORM_CACHE"]:
        times = {
            STOCK: clock(partial(_decode, inputs, model))(),
            "patch_model": clock(lambda call: patch_model(model))(),
            OURS: clock(lambda call: outputs.extend(_decode(inputs, model, call)))(),
        }
    times[OURS] += times["patch_model"]
    verdicts = {STOCK: True, "patch_model": None, OURS: all(map(same_bits, outputs, expected))}
    return {key: {"identical": verdicts[key], "microseconds": [round(time)]} for key, time in times.items()}


def _in_fresh_process(name: str, device: torch.device) -> dict[str, dict[str, Any]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_call, name, device).result()


def startup_cases(device: torch.device) -> Cases:
    for name in _sizes(device)[0]:
        yield f"{name}, patch and first generate() with an empty kernel cache", partial(_in_fresh_process, name, device)
