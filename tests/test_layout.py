"""Imports point one way, and the page that traces a toy layer shows what it really prints."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support import ROOT, run_python

ORDER = ["trace", "program", "backends", "runtime", "loss", "replay", "patching", "direct", "compile", "bench", "cli"]


def imports():
    """By module, those of the package that it imports anywhere, also for types alone."""
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("hf_fastnorm/**/*.py")}
    modules = {name.removesuffix(".__init__") for name in files}
    found = {}
    for name, path in files.items():
        statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        targets = found[name.removesuffix(".__init__")] = set()
        for node in statements:
            base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            targets.update(f"{base}.{each.name}" if f"{base}.{each.name}" in modules else base for each in node.names)
    return {name: targets & modules for name, targets in found.items()}


def test_there_is_no_circle_of_imports():
    assert len([*TopologicalSorter(imports()).static_order()]) > 100


def test_a_package_imports_only_from_those_before_it():
    places = {f"hf_fastnorm.{name}": place for place, name in enumerate(ORDER)}
    for module, targets in imports().items():
        own = places.get(".".join(module.split(".")[:2]), len(ORDER))
        assert all(places.get(".".join(target.split(".")[:2]), 0) <= own for target in targets), module


def test_the_page_on_tracing(tmp_path):
    script, *shown = re.findall(r"```\w*\n(.*?)```", (ROOT / "docs/tracing.md").read_text(), re.DOTALL)
    (tmp_path / "toy.py").write_text(script)
    printed = run_python("import runpy, sys; sys.stderr = sys.stdout; runpy.run_path(sys.argv[1])", tmp_path / "toy.py")
    assert shown[0] in printed and set(shown[1].splitlines()) <= set(printed.splitlines())


def test_no_two_classes_have_one_name():
    nodes = (node for path in ROOT.glob("hf_fastnorm/**/*.py") for node in ast.parse(path.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
