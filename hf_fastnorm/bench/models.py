"""Cases that time whole models: large inputs, compiled, and the very first call."""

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
from .timing import OURS, STOCK, Case, Entries, Work, measure_from_cold, wall_clock

NEW_TOKENS = 16


def new_model(name: str, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Most CPUs only emulate bfloat16 matrix products."""
    return random_model(name, device, dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16))


shared_model = lru_cache(maxsize=1)(new_model)


def generate(model: Any, inputs: dict[str, Any], new_tokens: int = NEW_TOKENS, **options: Any) -> Any:
    """Greedy, and always of the same length. The result has the sequences and each step's logits."""
    length = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    return model.generate(
        **inputs, **length, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def compile_config(**options: Any) -> Any:
    """With it, `generate` compiles on a CPU too."""
    from transformers import CompileConfig

    config = CompileConfig(**options)
    config._compile_all_devices = True
    return config


def static_decoding(model: Any, inputs: dict[str, Any], new_tokens: int, cache_length: int, **options: Any) -> Work:
    """On a copy of the model. Given a static cache, Transformers compiles each step by itself, with CUDA graphs."""
    from transformers import StaticCache

    model, cache = peers.sharing_weights(model), StaticCache(model.config, max_cache_len=cache_length)
    keyword = cache_keyword(model)

    def decode(call: int) -> Any:
        cache.reset()
        return generate(model, inputs, new_tokens, **options, **{keyword: cache}).logits

    return decode


def padded(batch: int, length: int, device: torch.device, side: slice) -> dict[str, Tensor]:
    tokens = random_tokens(batch, length, device)
    mask = torch.ones_like(tokens)
    mask[1::2, side] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def prompt(batch: int, length: int, device: torch.device) -> dict[str, Any]:
    return {**padded(batch, length, device, slice(length // 4)), "pad_token_id": 0}


def _decode(inputs: dict[str, Any], model: Any, call: int) -> Any:
    return generate(model, inputs).logits


def _prefill(tokens: Tensor, model: Any, call: int) -> Tensor:
    return model(tokens, use_cache=False, logits_to_keep=1).logits


def embed(inputs: dict[str, Tensor], model: Any, call: int) -> Tensor:
    return model(**inputs).last_hidden_state


def _sizes(device: torch.device) -> tuple[tuple[str, ...], tuple[int, int]]:
    """The decoders and the prefill's shape. A CPU gets a small one."""
    return (
        (("llama-3.1-8b", "qwen3-0.6b", "gemma-3-1b"), (8, 2048))
        if device.type == "cuda"
        else (("smollm2-135m",), (1, 128))
    )


def _large_input(name: str, device: torch.device, work: Any, rounds: int) -> Entries:
    models = peers.model_contenders(shared_model(name, device), device)
    if device.type == "cuda":
        models[peers.COMPILED] = peers.compiled_in_parts(models[STOCK])
    contenders: dict[str, Work] = {key: partial(work, model) for key, model in models.items()}
    return measure_from_cold(Case(contenders, wall_clock(warm_ups=0), rounds))


def model_cases(device: torch.device) -> Cases:
    names, shape = _sizes(device)
    for name in names:
        work = partial(_prefill, random_tokens(*shape, device))
        yield "{}, prefill {} x {}".format(name, *shape), partial(_large_input, name, device, work, 9)
    shape = (64, 512) if device.type == "cuda" else (2, 128)
    work = partial(embed, {"input_ids": random_tokens(*shape, device)})
    yield "bert-base, {} x {}".format(*shape), partial(_large_input, "bert-base", device, work, 21)


def _compiled_case(name: str, device: torch.device, decodes: bool) -> Case:
    """Here stock and ours are both under plain Inductor, and "the pass" is stock under our back end."""
    torch.compiler.reset()
    stock, tokens = shared_model(name, device), random_tokens(*_sizes(device)[1], device)
    models = {
        STOCK: (stock, "inductor"),
        OURS: (patch_model(peers.sharing_weights(stock)), "inductor"),
        "the pass": (stock, "hf_fastnorm"),
    }

    def decoding(model: Any, backend: str) -> Any:
        config = compile_config(backend=backend, fullgraph=True)
        return static_decoding(model, prompt(1, 8, device), 96, 128, compile_config=config)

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
    model, inputs, clock = shared_model(name, device), prompt(1, 8, device), wall_clock(warm_ups=0)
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
