"""What the tests of rotary embeddings and activations share: small modules, and comparison in both directions."""

import torch
from support import all_calls, assert_same, randn, with_patched_copy
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import rotate_half

BF16 = torch.bfloat16
WIDTH, HEAD = 64, 32


class Mlp(nn.Module):
    def __init__(self, activation="silu"):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.act_fn = ACT2FN[activation]

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Gated(nn.Module):
    def __init__(self, activation="silu"):
        super().__init__()
        self.act_fn = ACT2FN[activation]

    def forward(self, gate, up):
        return self.act_fn(gate) * up


class Rotates(nn.Module):
    """With any function."""

    def __init__(self, function):
        super().__init__()
        vars(self)["apply_rotary"] = function  # `kernels` makes modules of some

    def apply_rotary(self):
        """A method is looked for by its name in the class."""

    def forward(self, q, k, cos, sin):
        return self.apply_rotary(q, k, cos, sin)


def halves(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def rotating(function=halves):
    return with_patched_copy(Rotates(function))


def heads(batch, count, length, width=HEAD, dtype=BF16, device="cpu"):
    """Laid out as they come from a projection."""
    return randn(batch, length, count, width, dtype=dtype, device=device).transpose(1, 2)


def tables(*shape, dtype=BF16, device="cpu"):
    """No two columns are alike, so taking the wrong half shows."""
    angles = randn(*shape, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotary_inputs(batch=2, length=9, counts=(6, 2), width=HEAD, **kind):
    return *(heads(batch, count, length, width, **kind) for count in counts), *tables(batch, length, width, **kind)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def noise_like(tensor, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator).to(tensor.device, tensor.dtype)


def results_and_gradients(model, inputs, learning=None, call=None):
    """The first `learning` inputs need gradients, as do the parameters. `call` takes the model and the inputs."""
    count = len(inputs) if learning is None else learning
    leaves = [each.detach().requires_grad_() for each in inputs[:count]]
    torch.manual_seed(1)
    results = as_tuple((call or (lambda model, *given: model(*given)))(model, *leaves, *inputs[count:]))
    sources = [*leaves, *(each for each in model.parameters() if each.requires_grad)]
    incoming = [noise_like(each, seed) for seed, each in enumerate(results)]
    gradients = torch.autograd.grad(results, sources, incoming, allow_unused=True)
    return results, [torch.zeros(()) if each is None else each for each in gradients]


def assert_same_both_ways(patched, original, inputs, learning=None, call=None):
    assert_same(*(results_and_gradients(each, inputs, learning, call) for each in (patched, original)))


def kernel_calls(model, kind, device):
    """How many forward calls ran on the device's kernels, and how many did not."""
    calls = {label: count for label, count in all_calls(model, kind).items() if "backward" not in label}
    served = sum(count for label, count in calls.items() if label.split()[0] == device)
    return served, sum(calls.values()) - served


def assert_served(model, kind, device, forward, backward=0):
    """So many calls ran on kernels, and no other kind of call was made."""
    expected = {device: forward, f"{device} backward": backward}
    assert all_calls(model, kind) == {label: count for label, count in expected.items() if count}


def past_32_bits(device="cuda", length=(1 << 19) + 64):
    """32 heads of 128. The last positions of the queries lie past 2^31 elements."""
    q, k = (
        torch.empty(1, length, count, 128, dtype=BF16, device=device).normal_().transpose(1, 2) for count in (32, 2)
    )
    return q, k, *tables(1, length, 128, device=device)


def ends(tensor):
    return torch.cat([tensor[..., :128, :], tensor[..., -128:, :]], -2)
