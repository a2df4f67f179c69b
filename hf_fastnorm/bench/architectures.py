"""Well-known models with random weights, which need no download."""

from __future__ import annotations

from typing import Any

import torch


def _decoder(
    vocabulary: int, hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int, head: int, **others: Any
) -> dict[str, Any]:
    sizes = {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
    }
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head, **others}


def _both_sides(**sizes: int) -> dict[str, int]:
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}


ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-3.1-8b": ("llama", _decoder(128256, 4096, 14336, 32, 32, 8, 128, rms_norm_eps=1e-5)),
    "qwen3-0.6b": ("qwen3", _decoder(151936, 1024, 3072, 28, 16, 8, 128, tie_word_embeddings=True)),
    "gemma-3-1b": ("gemma3_text", _decoder(262144, 1152, 6912, 26, 4, 1, 256, sliding_window=512)),
    "smollm2-135m": ("llama", _decoder(49152, 576, 1536, 30, 9, 3, 64, rms_norm_eps=1e-5, tie_word_embeddings=True)),
    "granite-3.1-1b-a400m": (
        "granitemoe",
        _decoder(49152, 1024, 512, 24, 16, 8, 64, num_local_experts=32, num_experts_per_tok=8),
    ),
    "bert-base": ("bert", {}),
    "minilm-l6": ("bert", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}),
    "t5-base": ("t5", {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}),
    "whisper-small": ("whisper", {"d_model": 768, **_both_sides(layers=12, attention_heads=12, ffn_dim=3072)}),
}
_AUTO_CLASSES = {"bert": "AutoModel", "t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}


def random_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    import transformers

    model_type, sizes = ARCHITECTURES[name]
    auto_class = getattr(transformers, _AUTO_CLASSES.get(model_type, "AutoModelForCausalLM"))
    torch.manual_seed(0)
    with device:
        model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **sizes), dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norm weights of exactly one would hide a wrong rounding
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def with_lora(model: Any) -> Any:
    """With random adapters of rank 16 on all its linear layers."""
    from peft import LoraConfig, inject_adapter_in_model

    return inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False), model)


def random_tokens(batch: int, length: int, device: torch.device) -> torch.Tensor:
    return torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(0)).to(device)
