"""Fused kernels for HuggingFace Transformers that give the same bits.

The public surface is the names below, `hf_fastnorm.ops`, `hf_fastnorm.serving` and `hf_fastnorm.compile`.
"""

from . import ops, serving
from .patching.model import patch_model, unpatch_model
from .patching.report import report
from .patching.verify import verify

__all__ = ["ops", "patch_model", "report", "serving", "unpatch_model", "verify"]
