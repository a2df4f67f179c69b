"""Prints a script as Python functions without loops, which is the fastest way to run it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from textwrap import indent
from types import MethodType
from typing import Any

from ..errors import raise_if_foreign
from .observation import contents, is_unchanged
from .resuming import Unfinished
from .script import Gap, Method, Script, Segment, Stretch, Variable, used_by, variables_in

# Takes a layer's arguments, itself first, and its keyword arguments. Gives its result, or `Unfinished`.
Play = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_NAMES = {"MethodType": MethodType, "Unfinished": Unfinished, "contents": contents, "is_unchanged": is_unchanged}


class _Printer:
    def __init__(self) -> None:
        self._constants: dict[str, Any] = dict(_NAMES)

    def text(self, part: Any) -> str:
        kind = type(part)
        if kind is Variable:
            return str(part.name)
        if kind is Method:
            return f"MethodType({self.text(part.function)}, {self.text(part.owner)})"
        if kind is dict:
            return "{" + "".join(f"{self.text(key)}: {self.text(each)}, " for key, each in part.items()) + "}"
        if kind in (tuple, list):
            return ("({})" if kind is tuple else "[{}]").format("".join(f"{self.text(each)}, " for each in part))
        return self.constant(part)

    def constant(self, value: Any) -> str:
        self._constants[name := f"constant{len(self._constants)}"] = value
        return name

    def function(self, parameters: str, lines: list[str]) -> Any:
        source = _block(f"def replayed({parameters}):", *lines)
        exec(compile(source, "<hf_fastnorm replay>", "exec"), self._constants)
        return self._constants.pop("replayed")


def segment_function(stretch: Stretch) -> Segment:
    printer = _Printer()
    needed, lines = {*stretch.inputs, *stretch.outputs}, [f"return {printer.text(stretch.outputs)}"]
    for step in reversed(stretch.segment):
        # Freed after their last use, so that the next result gets memory that is still in the cache.
        if last_uses := {*used_by(step), *variables_in(step.results)} - needed:
            lines.append(f"del {', '.join(sorted(each.name for each in last_uses))}")
        needed.update(last_uses)
        arguments = [*map(printer.text, step.args), *[f"**{printer.text(step.kwargs)}"] * bool(step.kwargs)]
        lines.append(f"{_targets(step.results)} = {printer.text(step.function)}({', '.join(arguments)})")
    segment: Segment = printer.function(", ".join(each.name for each in stretch.inputs), lines[::-1])
    return segment


def play_maker(script: Script, calls_gaps: bool = True) -> Callable[..., Play]:
    """Its arguments are each stretch's guard, matcher and segment.

    Unless it `calls_gaps`, a last argument is called in each one's place, and a segment's error is raised.
    """
    printer, lines = _Printer(), ["done = []"]
    for index, stretch in enumerate(script.stretches):
        lines += _checks(printer, index, stretch)
        if stretch.segment:
            run = f"{_targets(stretch.outputs)} = segment{index}{printer.text(stretch.inputs)}"
            # The layer's own code will meet the error too, and raise it from the right line.
            otherwise = f"{printer.constant(raise_if_foreign)}(error)\nreturn Unfinished(done, False)"
            lines.append(_tried(run, "except Exception as error:", otherwise) if calls_gaps else run)
        if gap := stretch.gap:
            result = script.stretches[index + 1].start.name
            lines.append(f"callee, given, named = {printer.text(gap[:3])}")
            lines += _gap_call(printer, gap, result) if calls_gaps else [f"{result} = answer(callee, given, named)"]
    play = _block("def play(args, kwargs):", *lines, f"return {printer.text(script.result)}")
    parts = [f"guard{index}, matches{index}, segment{index}" for index in range(len(script.stretches))]
    maker: Callable[..., Play] = printer.function(", ".join([*parts, "answer=None"]), [play, "return play"])
    return maker


def _checks(printer: _Printer, index: int, stretch: Stretch) -> Iterator[str]:
    given = f"None, {printer.text(stretch.roots)}, {{}}" if index else "type(args[0]).forward, args, kwargs"
    yield f"if (fetched := guard{index}({given})) is None: return Unfinished(done)"
    yield f"{_targets(stretch.fetched)} = fetched"
    if stretch.checked:
        yield f"if not matches{index}{printer.text(stretch.checked)}: return Unfinished(done)"


def _gap_call(printer: _Printer, gap: Gap, result: str) -> Iterator[str]:
    made = printer.constant([_is_made(each) for each in (*gap.args, *gap.kwargs.values())])
    call = f"{result} = callee(*given, **named)"
    for index, (variable, value) in enumerate(gap.context.items()):
        name = printer.text(variable)
        call = f"token{index} = {name}.set({printer.text(value)})\n" + _tried(
            call, "finally:", f"{name}.reset(token{index})"
        )
    if may_change_them := bool(contents(gap.args, gap.kwargs)):  # it gets lists or dicts
        yield "before = contents(given, named)"
    # The code around the gap may handle its error.
    failed = f"return Unfinished([*done, (callee, given, named, None, {made}, [error])], False)"
    yield _tried(call, "except BaseException as error:", failed)
    yield f"done.append((callee, given, named, {result}, {made}))"
    if may_change_them:
        yield "if not is_unchanged(before): return Unfinished(done)"


def _is_made(part: Any) -> bool:
    return type(part) in (list, dict) or (type(part) is Variable and part.slot is None)


def _tried(statements: str, clause: str, otherwise: str) -> str:
    return f"{_block('try:', statements)}\n{_block(clause, otherwise)}"


def _block(head: str, *lines: str) -> str:
    return "\n".join([head, *(indent(line, "    ") for line in lines)])


def _targets(results: Any) -> str:
    if type(results) in (tuple, list):
        return "({})".format("".join(f"{_targets(each)}, " for each in results))
    return results.name if type(results) is Variable else "_"
