"""How a pickle spells a module's settings: in plain types, and under names that the code's own are free to leave."""

from __future__ import annotations

from typing import Any

from ..runtime.planner import Options
from .patch import Role, Settings
from .syntax.find import Targets

FORMAT = 3

_ROLES = {"norm": Role.NORM, "activation": Role.ACTIVATION, "block": Role.BLOCK, "own code": Role.OWN_CODE}


def written_settings(settings: Settings) -> dict[str, Any]:
    options, targets = settings.options, settings.targets
    return {
        "role": next(name for name, role in _ROLES.items() if role is settings.role),
        "numerics": options.numerics,
        "backend": options.backend,
        "strict": options.strict,
        "replay": settings.replay,
        "linear": settings.linear,
        "takes_hub_functions": settings.takes_hub_functions,
        "norms": sorted(targets.norms),
        "adds_before": targets.adds_before,
        "adds_after": targets.adds_after,
        "passing": sorted(targets.passing),
        "activations": _or_none(sorted, targets.activations),
        "rotary_methods": _or_none(sorted, targets.rotary_methods),
        "losses": _or_none(sorted, targets.losses),
    }


def read_settings(format: int, stored: dict[str, Any]) -> Settings | None:
    """None for a module without a patch. A key that is missing has its default."""
    if format > FORMAT:
        raise ValueError(f"this model was pickled by a newer hf_fastnorm (format {format}, not {FORMAT}): upgrade it")
    if not stored:
        return None
    if format < FORMAT:
        stored = _from_format_1(stored) if format == 1 else _from_format_2(stored)
    options = Options(
        numerics=stored.get("numerics", "exact"),
        backend=stored.get("backend", "auto"),
        strict=stored.get("strict", False),
    )
    targets = Targets(
        norms=frozenset(stored.get("norms", ())),
        adds_before=stored.get("adds_before", False),
        adds_after=stored.get("adds_after", False),
        passing=frozenset(stored.get("passing", ())),
        activations=_or_none(frozenset, stored.get("activations")),
        rotary_methods=_or_none(frozenset, stored.get("rotary_methods")),
        losses=_or_none(frozenset, stored.get("losses")),
    )
    return Settings(
        role=_ROLES[stored["role"]],
        options=options,
        targets=targets,
        takes_hub_functions=stored.get("takes_hub_functions", False),
        replay=stored.get("replay", False),
        linear=stored.get("linear", False),
    )


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It knew norms, and blocks with adds before norms. Such an add goes by its norm's options."""
    if "fused_norms" in stored:
        return {"role": "block", "norms": stored["fused_norms"], "adds_before": True}
    return {"role": "norm", **stored}


def _from_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    """A replayed layer had a "stack", whose first item says whether `replay` was True."""
    replay = "stack" in stored and (stored["stack"][0] or "auto")
    return {**stored, **stored.get("targets", {}), "replay": replay}


def _or_none(kind: Any, names: Any) -> Any:
    return None if names is None else kind(names)
