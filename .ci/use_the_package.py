"""The main job, on an installed package. With a folder as its argument, it leaves a small model there."""

import os
import platform
import sys
from pathlib import Path

import torch

import hf_fastnorm
from hf_fastnorm import compare, ops, patch_model, report, verify
from hf_fastnorm.backends.cuda import nvrtc


def check_without_extension() -> None:
    norm = patch_model(torch.nn.RMSNorm(64))
    assert verify(norm, torch.randn(3, 64)).identical
    assert "the compiled extension was not built" in report(norm).patched[""]


def check_threads() -> None:
    """A second OpenMP runtime would start threads of its own."""
    torch.set_num_threads(3)
    x = torch.randn(2048, 576)
    x * x
    before = set(os.listdir("/proc/self/task"))
    ops.rms_norm(x)
    assert set(os.listdir("/proc/self/task")) == before
    torch.set_num_threads(1)


def check_model(folder: str) -> None:
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if not report(model).patched:  # `hf-fastnorm run` has done it
        patch_model(model)
    tokens = torch.randint(3, 64, (2, 8))
    for verdict in (
        compare(model, lambda model: model.generate(tokens, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)),
        compare(model, lambda model: model.train()(tokens, labels=tokens).loss.backward()),
    ):
        assert verdict.identical and verdict.kernel_calls, verdict
    assert report(model).to_dict()["replay"]["replayed_calls"]
    assert {each["kind"] for each in report(model).to_dict()["regions"] if each["calls"]} >= {"norm", "rotary", "loss"}


package = Path(hf_fastnorm.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
assert {"column_sums.cu", "fold.cuh"} <= nvrtc.headers().keys()
if sys.argv[1] == "--without-extension":
    check_without_extension()
else:
    check_model(sys.argv[1])
    if sys.platform == "linux":
        check_threads()
print(f"Python {platform.python_version()}, torch {torch.__version__}, {sys.argv[1]}: identical")
