"""`hf-fastnorm MODEL`. Speeds are printed, never asserted."""

import importlib.metadata
import io
import json
import logging
import re
import sys
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import randomise_norms, small_model
from tokenizers import Tokenizer, models, pre_tokenizers

import hf_fastnorm
from hf_fastnorm.bench.architectures import random_model
from hf_fastnorm.cli import check, loading, main

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**SIZES, "image_size": 16, "patch_size": 8}
TEXT = {**SIZES, "vocab_size": 32}


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr("hf_fastnorm.patching.timing.WARM_UPS", (2, 2))
    monkeypatch.setattr("hf_fastnorm.patching.timing.PAIRS", (1, 1))


@pytest.fixture
def checked(tmp_path, capsys):
    """Runs the command on the folder, and gives what it printed once that says identical, on kernels."""

    def run(*arguments, folder=tmp_path):
        capsys.readouterr()
        status, printed = main([str(folder), "--tokens", "3", *arguments]), capsys.readouterr()
        assert status == 0 and re.search(r"Outputs: identical \(kernel calls in a run: [1-9]", printed.out), printed
        assert re.search(r"Speed: .*spread .*\nFirst run: ", printed.out)
        return printed.out

    return run


@pytest.mark.parametrize(("model_type", "what"), [("llama", "tokens and logits of 3 steps"), ("bert", "all outputs")])
def test_a_folder(model_type, what, device, tmp_path, checked):
    small_model(model_type).save_pretrained(tmp_path)
    printed = checked("--device", device, "--dtype", "bfloat16", "--batch", "2")
    assert "5 norms patched" in printed and f"on {device} kernels with add" in printed and what in printed
    assert f"Inputs: input_ids 2 x 8/20/44, attention_mask 2 x 8/20/44; bfloat16 on {device}" in printed


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_the_report_shows_replay(model_type, tmp_path, checked):
    small_model(model_type).save_pretrained(tmp_path)
    assert re.search(r"Replay: [1-9]\d* of \d+ layer calls", checked("--tokens", "12"))


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_training(model_type, device, tmp_path, checked):
    small_model(model_type, torch.bfloat16).save_pretrained(tmp_path)
    printed = checked("--train", "--device", device, "--tokens", "32")
    assert "the loss and all gradients" in printed and "input_ids 1 x 32" in printed
    assert "kernels backward" in printed or model_type == "bert"  # on a CPU, LayerNorm's backward is torch's
    ours, stocks = map(float, re.search(r"Memory: ([\d.]+) MiB .* stock's ([\d.]+)", printed).groups())
    assert 0 < ours <= stocks


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_an_adapter(task, tmp_path, checked):
    peft = pytest.importorskip("peft")
    small_model("llama").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False)).save_pretrained(tmp_path)
    assert "base_model.model.model.norm" in checked(*["--train"] * (task is None))


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig", "PromptEncoderConfig"])
@pytest.mark.parametrize("options", [[], ["--train"]])
def test_an_adapter_that_learns_a_prompt(kind, options, tmp_path, checked):
    peft = pytest.importorskip("peft")
    small_model("llama").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4)
    peft.get_peft_model(base, config).save_pretrained(tmp_path)
    assert ("kernels backward" in checked(*options)) == bool(options)


def test_the_users_own_prompts(tmp_path, checked):
    for part in (small_model("llama"), word_tokenizer()):
        part.save_pretrained(tmp_path)
    printed = checked("--prompt", "a b", "--prompt", "c d e")
    assert "input_ids 1 x 2/3," in printed and "a b\n> " in printed


def test_more_tokens_than_positions(tmp_path, capsys):
    small_model("bert", max_position_embeddings=16).save_pretrained(tmp_path)
    assert main([str(tmp_path), "--device", "cpu", "--train", "--tokens", "17"]) == 2
    assert "it has 16 positions, and --prompt and --tokens need 17" in capsys.readouterr().err


def test_the_default_prompts_leave_out_what_the_model_has_no_positions_for(tmp_path, checked):
    small_model("bert", max_position_embeddings=32).save_pretrained(tmp_path)
    assert "input_ids 1 x 8/20," in checked()


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("train.py --lr 1", "run train.py --lr 1"),
        ("python train.py", "run train.py"),
        ("check org/name", "org/name"),
        ("benchmark models", "bench models"),
        ("bert-base --train", "--random bert-base --train"),
    ],
)
def test_a_first_word_that_is_no_model(line, meant, capsys):
    assert main(line.split()) == 2 and capsys.readouterr().err.endswith(f": hf-fastnorm {meant}\n")


def test_tokens_that_have_no_effect_are_told_of(tmp_path, capsys):
    small_model("bert").save_pretrained(tmp_path)
    assert main([str(tmp_path), "--tokens", "5"]) == 0 and "--tokens counts only" in capsys.readouterr().err


def test_a_mistyped_folder_is_not_blamed_on_the_hub_alone(monkeypatch, capsys):
    monkeypatch.setattr(loading, "_load_model", Mock(side_effect=OSError("403 Forbidden")))
    assert main(["output/checkpont"]) == 2
    assert capsys.readouterr().err.endswith("there is no such folder, and from the Hub: 403 Forbidden\n")


def word_tokenizer():
    words = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(["<image>", *"?abcdefghijklmnopq"])}, "?")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, additional_special_tokens=["<image>"])


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)), None


def clip():
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION)), None


def wav2vec2():
    convolutions = {"conv_dim": (16,), "conv_kernel": (400,), "conv_stride": (400,)}
    config = transformers.Wav2Vec2Config(**TEXT, **convolutions)
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor()


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=32, max_source_positions=50, **halves)
    return transformers.WhisperForConditionalGeneration(config), transformers.WhisperFeatureExtractor(chunk_length=1)


def llava():
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", **VISION},
        text_config={"model_type": "llama", **TEXT},
        image_token_index=0,
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    return transformers.LlavaForConditionalGeneration(config), transformers.LlavaProcessor(images, word_tokenizer(), 8)


@pytest.mark.parametrize(
    ("make", "inputs", "trains"),
    [
        (vit, "pixel_values 2 x 3 x 16 x 16", True),
        (clip, "pixel_values 2 x 3 x 16 x 16, input_ids 2 x 8/20/44", False),
        (wav2vec2, "input_values 2 x 16000", False),
        (whisper, "input_features 2 x 80 x 100", False),
        (whisper, "input_features 2 x 80 x 100", True),
        (llava, "input_ids 2 x 10/23/49, attention_mask 2 x 10/23/49, pixel_values 2 x 3 x 16 x 16", False),
    ],
)
def test_models_of_images_and_sound(make, inputs, trains, tmp_path, checked):
    model, processor = make()
    for part in filter(None, (randomise_norms(model), processor)):
        part.save_pretrained(tmp_path)
    assert f"Inputs: {inputs}" in checked("--batch", "2", *["--train"] * trains)


REMOTE_CODE = """
import torch, transformers

class OwnConfig(transformers.PretrainedConfig):
    model_type, vocab_size = "own", 32

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = torch.nn.Sequential(torch.nn.Embedding(32, 64), torch.nn.LayerNorm(64))
        self.post_init()

    def forward(self, input_ids, attention_mask):
        return self.layers(input_ids)
"""


def test_remote_code_runs_only_if_it_is_trusted(tmp_path, checked, capsys, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own.py").write_text(REMOTE_CODE)
    places = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "architectures": ["OwnModel"], "auto_map": places})
    )
    weights = {
        "layers.0.weight": torch.randn(32, 64),
        "layers.1.weight": torch.randn(64),
        "layers.1.bias": torch.randn(64),
    }
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert main([str(tmp_path)]) == 2 and "pass --trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "cache").exists()
    assert "1 norm patched" in checked("--trust-remote-code")


def test_missing_weights_are_warned_of(tmp_path, checked, monkeypatch):
    small_model("bert").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: each.clone() for name, each in weights.items() if name != "pooler.dense.weight"}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [logging.StreamHandler(log := io.StringIO())])
    transformers.logging.set_verbosity_warning()  # as it is outside the tests
    checked()
    assert "pooler.dense.weight" in log.getvalue()


def test_a_terminal_sees_progress(tmp_path, checked, monkeypatch):
    small_model("bert").save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "stderr", type("Terminal", (io.StringIO,), {"isatty": lambda self: True})())
    checked()
    assert "Comparing and timing" in sys.stderr.getvalue()


@pytest.mark.hub
def test_the_default_model(capsys):
    assert main(["--tokens", "2", "--device", "cpu", "--dtype", "float32"]) == 0
    assert "> The sky" in capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--train"]])
def test_different_outputs_fail(options, tmp_path, monkeypatch, capsys):
    def spoil(model):
        patch = hf_fastnorm.patch_model(model).model.norm._fastnorm
        model.model.norm.register_forward_hook(lambda norm, _, output: output * (2 if patch.active else 1))
        return model

    small_model("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(check, "patch_model", spoil)
    assert main([str(tmp_path), "--tokens", "2", *options]) == 1
    assert "Outputs: DIFFERENT" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["no such folder", "empty", "broken weights", "a file"])
def test_a_model_that_cannot_be_loaded_gets_one_line(fault, tmp_path, capsys):
    if fault in ("broken weights", "a file"):
        small_model("llama").save_pretrained(tmp_path)
        (tmp_path / "model.safetensors").write_bytes(b"not weights")
    capsys.readouterr()
    assert main([str(tmp_path / {"no such folder": "missing", "a file": "config.json"}.get(fault, ""))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"hf-fastnorm: cannot load {tmp_path}")


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.split() == ["hf_fastnorm", importlib.metadata.version("hf_fastnorm")]


@pytest.mark.parametrize(
    ("name", "millions"),
    [("llama-3.1-8b", 8030), ("qwen3-0.6b", 596), ("gemma-3-1b", 1000), ("bert-base", 109), ("smollm2-135m", 135)],
)
def test_random_architectures_have_their_published_size(name, millions):
    assert round(random_model(name, torch.device("meta"), torch.bfloat16).num_parameters() / 1e6) == millions


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--random", "gpt-9"], "invalid choice"),
        (["--tokens", "0"], "positive integer"),
        (["--device", "abacus"], "cannot use abacus"),
        (["--batch", "-1"], "positive integer"),
        (["run"], "name a script"),
        (["run", "--fuse", "norms", "script.py"], "takes some of"),
        (["bench", "everything"], "no part is called"),
        (["bench", "--json", "no/such/folder.json"], "folder that exists"),
        (["bench", "--plot", "chart.txt"], "--plot takes"),
    ],
)
def test_bad_arguments(arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert words in capsys.readouterr().err
