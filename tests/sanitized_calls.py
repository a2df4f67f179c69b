"""Calls every path of the CUDA kernels once. `make sanitize` runs it under compute-sanitizer."""

import torch
from support import randn, served_by
from transformers.models.cohere.modeling_cohere import CohereLayerNorm

from hf_fastnorm import ops, patch_model, serving
from hf_fastnorm.patching.forwards import norm_of

# Rows that share a warp, fold in shared memory, are staged, are ragged, and are read twice; none fills its last block.
SHAPES = [(301, 64), (301, 1152), (17, 1160), (301, 4096), (65, 769), (65, 8200), (65, 65536)]


def main():
    for rows, width in SHAPES:
        x, residual, weight = (
            randn(*shape, dtype=torch.bfloat16, device="cuda") for shape in ((rows, width), (rows, width), (width,))
        )
        with served_by("cuda", count=4):
            ops.add_rms_norm(x, residual, weight)
            ops.add_layer_norm(x, residual, weight, weight)
            ops.rms_norm_quant(x, weight)
            serving.residual_rms_norm(x, weight, 1e-5, 0.5, residual, weight)

    for rows, width in [(65, 769), (1023, 128), (1023, 1152), (1023, 8192)]:
        x, weight = randn(rows, width, device="cuda").requires_grad_(), randn(width, device="cuda").requires_grad_()
        with served_by("cuda", count=2):
            ops.rms_norm(x, weight).backward(torch.randn_like(x))

    with served_by("cuda", count=2), torch.no_grad():
        ops.rms_norm(randn(9, 11, 3, 256, device="cuda")[:, :, 1, ::2].transpose(0, 1))
        ops.layer_norm(randn(99, 131, device="cuda")[:, :128])
        centered = patch_model(CohereLayerNorm(4096).cuda())
        centered(randn(301, 4096, device="cuda"))
    assert norm_of(centered).calls == {"cuda": 1}
    torch.cuda.synchronize()
    print("all calls ran on the CUDA kernels")


if __name__ == "__main__":
    main()
