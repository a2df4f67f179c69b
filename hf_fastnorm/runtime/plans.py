"""All that is known of a piece of code while one guard holds: its decompositions, and its plans for each shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..errors import Declined, NotNow, declining
from ..isolation import isolated
from ..modes import without_modes
from ..program.aten_calls import AtenTensor
from ..program.decomposition import Decomposition, Run, confirmed_strides, decompose
from ..program.gradients import nodes_of
from ..program.operations import FUNCTIONS
from ..program.probes import Parked, Scale
from ..program.schedule import require_expressible
from ..program.spellings import STATISTIC_CALLS
from ..trace import ir
from ..trace.guard import Guard
from ..trace.sizes import reads_leading_sizes
from .autograd import Attacher, BackwardPasses
from .checkpoints import saving_hooks
from .inline_cache import InlineCache, Operands, Plan
from .operands import (
    MODE_PROBES,
    autocast_dtype,
    interception,
    is_aligned,
    kind_of_call,
    matcher,
    modes,
    needs_gradients,
    rough_signature,
    signature,
)
from .planner import Options, Placement, Planner

FALLBACK = "original code: "
# Its backward pass computes again what stock has saved. Only a GPU, which waits for memory, gets that for free.
SLOWER_IN_TRAINING = 'with gradients a kernel would be slower, so it is left to torch; backend="cpu" fuses it even so'

MAX_PLANS = 1024
MAX_DECOMPOSITIONS = 64
MAX_RECENT = 4  # the Q and K norms of a prompt and of a decoding step
MAX_REFUSALS = 8  # then code that never decomposes is not tried again for each new shape


class Wording(NamedTuple):
    """How the report tells of a region's calls."""

    served: str = ""  # after the back end's name
    declined: str = FALLBACK  # before the reason
    subject: str = "this call"  # for a strict region's error


def refusal(reason: object, wording: Wording, options: Options) -> Plan:
    """Where only a fusion is given up, the parts have regions of their own, and those raise if they are strict."""
    forbidden = options.strict and wording.declined == FALLBACK
    return Plan(f"{wording.declined}{reason}", partial(_forbid, wording.subject, str(reason)) if forbidden else None)


def _forbid(subject: str, reason: str, operands: Operands) -> NoReturn:
    raise RuntimeError(
        f"hf_fastnorm: {subject} would run its original code, which strict=True forbids: {reason}. "
        "To allow it, leave the region out with fuse= or exclude="
    )


# A model's code comes as its trace. A function of our own takes all sizes from its tensors, and need not save just
# what stock would.
Code = ir.Trace | Callable[..., Any]


def running(code: Code, inputs: Operands) -> Run:
    def run(example_for: Callable[[Tensor], Tensor]) -> Any:
        try:
            return (code.function if isinstance(code, ir.Trace) else code)(*map(example_for, inputs))
        except ir.CheckFailed:
            raise Declined("for this shape it computes something else") from None

    return run


class Decomposed:
    """Some code's operators for one kind of call, ready to be planned for. Raises `Declined`."""

    def __init__(self, operators: Decomposition, code: Code, has_original: bool) -> None:
        is_ours, reads_sizes = not isinstance(code, ir.Trace), isinstance(code, ir.Trace) and reads_leading_sizes(code)
        work = operators.work._replace(has_original=has_original, least_calls=1 if is_ours else 2)
        require_expressible(work)
        self.operators, self._code, self._reads_sizes = operators, code, reads_sizes
        self.depends_on_sizes = not is_ours and (reads_sizes or bool(operators.named_sizes))
        self.is_activation = _is_activation(operators)
        with declining("gradients are needed, and autograd could not be traced"):
            self.nodes = (
                [BackwardPasses(node) for node in nodes_of(operators, copies=not is_ours)]
                if operators.gradients
                else []
            )
        extras = (value for each in self.nodes for value in each.node.extras)
        parked = Parked(() if self.nodes else operators.log.probes)  # autograd may yet be traced on them again
        self.planner = Planner(work._replace(results=(*operators.results, *extras)), parked)

    def confirm(self, inputs: Operands, scale: Scale) -> dict[AtenTensor, tuple[int, ...]]:
        """Runs the code at full size, and gives its results' strides. Raises `Declined` if it differs there."""
        found = confirmed_strides(self.operators, running(self._code, inputs), scale)
        strides = dict(zip(self.operators.results, found, strict=True))
        # If the code reads no leading size, then one in its calls is either torch's own doing, as in `flatten`, or a
        # constant that only looks like one. Once each has grown with the tensors, it is the first, for every shape.
        have_grown = all(scale.grow(size) != size for size in self.operators.named_sizes)
        as_probed = all(each == scale.grow_all(value.probe.stride()) for value, each in strides.items())
        if have_grown and as_probed and not self._reads_sizes:
            self.depends_on_sizes = False
        return strides


def _is_activation(operators: Decomposition) -> bool:
    """Unlike a rotation it applies a function such as `silu`, and unlike a norm it takes no statistic."""
    functions = {each.operator for each in FUNCTIONS.values()}
    names = {call.name for call in operators.calls}
    return any(call.operator in functions for call in operators.calls) and names.isdisjoint(STATISTIC_CALLS)


def decomposed_as_called(
    run: Run, tensors: Operands, code: Callable[[], Code], has_original: bool = True
) -> Decomposed | str:
    """Under the caller's autocast and grad mode. `code` is asked after the run. A string says why no kernel will do."""
    gradients, device = torch.is_grad_enabled(), tensors[0].device
    try:
        with without_modes():
            with isolated(device, keep_autocast=True):
                operators = decompose(run, tensors, gradients)
            with isolated(device):
                return Decomposed(operators, code(), has_original)
    except NotNow:
        raise
    except Declined as reason:
        return str(reason)


Decompositions = dict[Hashable, Decomposed | str]  # by kind of call; a string says why the code is left alone


class Plans:
    def __init__(
        self,
        guard: Guard,
        options: Options,
        wording: Wording,
        decompositions: Decompositions | None = None,
        numbers: Mapping[float, float] | None = None,
    ) -> None:
        self.guard, self.inline_cache = guard, InlineCache(guard.operands, MODE_PROBES, [])
        self._options, self._wording, self._numbers = options, wording, numbers
        self._decompositions: Decompositions = {} if decompositions is None else decompositions
        self._refusals: Counter[Hashable] = Counter()
        self._by_signature: dict[Hashable, Plan] = {}
        # By rough signature, the last plan that served. It finds a length that comes back in 30 µs instead of 65.
        self._likeliest: dict[Hashable, Plan] = {}

    def refusal(self, reason: object) -> Plan:
        return refusal(reason, self._wording, self._options)

    def known(self, operands: Operands) -> Plan | None:
        """The plan for such operands, if there is one or none is needed."""
        plan = self._likeliest.get(rough := rough_signature(operands))
        if plan and plan.modes == modes() and plan.matches(*operands) and _is_well_placed(operands):
            self._prefer(plan, rough)
            return plan
        if reason := interception(operands):
            return self.refusal(reason)
        if (found := self._by_signature.get(key := self._key(operands))) is not None:
            # A matcher also holds the dispatcher's state, which differs in inference mode or inside an operator.
            could_match = saving_hooks() is None and len({*map(id, operands)}) == len(operands)
            if found.modes and could_match and not found.matches(*operands):
                found = self._by_signature[key] = _with_matcher(found, operands)
            self._prefer(found, rough)
        return found

    def make(self, operands: Operands, target_count: int = 0) -> Plan | None:
        """None if this kind of call has no decomposition yet. The last `target_count` operands receive the results."""
        try:
            inputs = operands[: len(operands) - target_count]
            if (decomposed := self._decomposed_for(inputs)) is None:
                return None
            plan = self._planned(decomposed, operands, inputs)
        except NotNow as reason:
            return self.refusal(reason)
        except Declined as reason:
            plan = self.refusal(reason)
        if _is_well_placed(operands):
            self._prefer(plan := _with_matcher(plan, operands), rough_signature(operands))
        if len(self._by_signature) >= MAX_PLANS:
            self._by_signature.clear()
            self._likeliest.clear()
        self._by_signature[self._key(operands)] = plan
        return plan

    def for_code(self, code: Code, operands: Operands, target_count: int = 0, has_original: bool = True) -> Plan:
        """For code that depends on nothing but its tensors. It decomposes a new kind of call."""
        inputs = operands[: len(operands) - target_count]
        try:
            while (plan := self.make(operands, target_count)) is None:
                self.learn(inputs, decomposed_as_called(running(code, inputs), inputs, lambda: code, has_original))
        except NotNow as reason:
            return self.refusal(reason)
        return plan

    def learn(self, inputs: Operands, decomposed: Decomposed | str) -> None:
        if len(self._decompositions) >= MAX_DECOMPOSITIONS:
            self._decompositions.clear()
        self._decompositions[kind_of_call(inputs)] = decomposed
        rough = _rough_kind(inputs)
        self._refusals[rough] = self._refusals[rough] + 1 if isinstance(decomposed, str) else 0
        if self._refusals[rough] >= MAX_REFUSALS:
            self._decompositions[rough] = decomposed

    def _decomposed_for(self, inputs: Operands) -> Decomposed | None:
        if not all(each.numel() for each in inputs):
            raise Declined("the input has no rows")
        decomposed = self._decompositions.get(kind_of_call(inputs)) or self._decompositions.get(_rough_kind(inputs))
        if isinstance(decomposed, str):
            raise Declined(decomposed)
        return decomposed

    def _planned(self, decomposed: Decomposed, operands: Operands, inputs: Operands) -> Plan:
        operators, work = decomposed.operators, decomposed.planner.work
        scale, strides = Scale(operators.scale.primes, self._numbers), {}
        layouts = [scale.shrink(each) for each in inputs]
        if decomposed.depends_on_sizes or any(layout.overlaps or layout.loose for layout in layouts):
            with without_modes(), isolated(inputs[0].device, keep_autocast=True):
                strides = decomposed.confirm(inputs, scale)
        attaches = bool(decomposed.nodes) and needs_gradients(inputs)
        if attaches and decomposed.is_activation and inputs[0].is_cpu and self._options.backend == "auto":
            raise Declined(SLOWER_IN_TRAINING)
        alone = not operators.returns_tuple and not attaches and len(operands) == len(inputs)
        runner = decomposed.planner.runner(Placement(operands, scale, strides, alone), self._options)
        if runner.backend is None:
            raise Declined("no program holds any of its steps")
        count = len(operators.results) if operators.returns_tuple else None
        known = (*work.given, *work.results)
        attach = Attacher(decomposed.nodes, known, count, scale, self._options, runner.run) if attaches else None
        return Plan(f"{runner.backend}{' summing' * runner.sums_columns}{self._wording.served}", runner.run, attach)

    def _prefer(self, plan: Plan, rough: Hashable) -> None:
        if plan.modes:
            recent = self.inline_cache.recent
            recent[:] = [plan, *[each for each in recent if each is not plan]][:MAX_RECENT]
            self._likeliest[rough] = plan

    @staticmethod
    def _key(operands: Operands) -> Hashable:
        return modes(), autocast_dtype(operands[0].device.type), *map(signature, operands)


def _is_well_placed(operands: Operands) -> bool:
    """An inline cache does not look at addresses, and a launch only notices if they are worse than planned for.

    A CPU's kernels take any. There, weights that are mapped from a checkpoint often start off a boundary.
    """
    return operands[0].is_cpu or all(map(is_aligned, operands))


def _with_matcher(plan: Plan, operands: Operands) -> Plan:
    matches = matcher(operands)
    return plan._replace(modes=modes(), matches=partial(_outside_checkpoints, matches) if plan.attach else matches)


def _outside_checkpoints(matches: Callable[..., bool], *operands: Tensor) -> bool:
    """Inside one, a call that saves tensors must go into its journal."""
    return saving_hooks() is None and matches(*operands)


def _rough_kind(tensors: Operands) -> Hashable:
    return needs_gradients(tensors), *((each.ndim, each.dtype, each.device) for each in tensors)


def follow(plan: Plan, operands: Operands, calls: Counter[str]) -> Any:
    """The results, or None if the original code must run."""
    results = None if plan.run is None else plan.run(operands)
    calls[plan.label] += 1
    return results if plan.attach is None or results is None else plan.attach(operands, results, calls)
