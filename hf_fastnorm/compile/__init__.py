"""`torch.compile(model, backend="hf_fastnorm")`: Inductor, with written-out RMSNorms replaced by our kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from .graph_operator import RMS_NORM
from .replace import replace_norms

__all__ = ["backend", "replaced_norms"]

_COUNTER = "hf_fastnorm_replaced_norms"


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What the name "hf_fastnorm" stands for. `mode` and `options` are Inductor's."""
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    # Replace before Inductor's own passes drop the casts that tell the recipes apart.
    for hook, step in (("joint_custom_pre_pass", replace_norms), ("post_grad_custom_post_pass", _count)):
        inductor.config[hook] = _Pass(step, inductor.config.get(hook, getattr(config, hook)))
    compiled: Callable[..., Any] = inductor(graph, example_inputs)
    return compiled


def replaced_norms() -> int:
    """How many norms were replaced in all the graphs that this process has compiled, or loaded from the cache."""
    return counters["inductor"][_COUNTER]


def _count(graph: fx.Graph) -> None:
    # Inductor stores what this stage adds to its counters with the cached graph, and adds it again on a hit.
    counters["inductor"][_COUNTER] += len(graph.find_nodes(op="call_function", target=RMS_NORM))


class _Pass(CustomGraphPass):
    """Our step, after any that the user has set for the same hook."""

    def __init__(self, step: Callable[[fx.Graph], None], earlier: Any) -> None:
        self._step = step
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: fx.Graph) -> None:
        for step in (*self._earlier, self._step):
            step(graph)

    def uuid(self) -> Any:
        """Part of the cache's key. None, for a user's pass that has no such identity, turns the cache off."""
        theirs = [step.uuid() if isinstance(step, CustomGraphPass) else None for step in self._earlier]
        here = Path(__file__).parent
        sources = (*sorted(here.glob("*.py")), here.parent / "recipes.py")
        return None if None in theirs else (get_hash_for_files(tuple(map(str, sources))), *theirs)
