"""The private names of torch and CPython are gathered in `_compat.py`, and this release has them all."""

import ast

import pytest
import torch
from support import ROOT

from hf_fastnorm import _compat

PACKAGE = ROOT / "hf_fastnorm"
# By file, how the names start that cannot be looked up when the package is imported.
LOOKED_UP_LATE = {
    "replay/cuda/gate.py": ("torch._C",),  # replaces the entry points for a while
    "replay/flags.py": ("torch._C", "._get_fp32_precision_getter"),  # each release and build has other switches
    # Importing Dynamo or Inductor takes seconds, so only those who compile do.
    "compile/__init__.py": ("torch._dynamo", "torch._inductor", "torch._TorchCompileInductorWrapper"),
    "compile/graph_operator.py": ("torch._inductor",),
    "compile/patterns.py": ("torch._inductor",),
    "compile/replace.py": ("torch._inductor",),
    "patching/bypass.py": ("torch._dynamo", "._i_will_not_complain"),
}
NOT_TORCHS = {"_replace", "_asdict", "_fields", "_attributes", "_compile_all_devices"}  # public, and Transformers'


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            fields = (each for each in node.body if isinstance(each, ast.Assign | ast.AnnAssign))
            yield from (name.id for each in fields for name in ast.walk(each) if isinstance(name, ast.Name))


def private_names(tree, allowed):
    """Those that start at `torch` or `sys` in full, and other attributes by themselves."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (".".join(filter(None, [getattr(node, "module", None), each.name])) for each in node.names)
            yield from (path for path in paths if path.startswith("torch.") and any(map(is_private, path.split("."))))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            if path.startswith(("torch.", "sys.")) and not path.startswith("torch.ops."):
                yield path
            elif node.attr not in allowed:
                yield f".{node.attr}"


def test_no_other_file_uses_a_private_name():
    paths = (path for path in PACKAGE.rglob("*.py") if path.name != "_compat.py")
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    allowed = NOT_TORCHS.union(*map(defined_in, trees.values()), *map(str.split, _compat.ATTRIBUTES.values()))
    found = {(file, name) for file, tree in trees.items() for name in private_names(tree, allowed)}
    assert not {(file, name) for file, name in found if not name.startswith(LOOKED_UP_LATE.get(file, ()))}
    assert {file for file, _ in found} == set(LOOKED_UP_LATE)


@pytest.mark.parametrize(
    "code",
    ["torch._C.anything", "import torch._ops", "from torch.utils._pytree import x", "from torch import _C", "x._cdata"],
)
def test_the_search_finds_each_spelling(code):
    assert [*private_names(ast.parse(code), allowed=())]


def test_only_a_build_without_cuda_lacks_any():
    """Importing the file has looked up all the others."""
    missing = {name for name, value in vars(_compat).items() if value is None and not name.startswith("__")}
    assert all(name.startswith("cuda_") for name in missing)
    assert not missing or not torch.backends.cuda.is_built()
    assert callable(_compat.cross_entropy_loss()) and _compat.forward_ad_level() == -1


@pytest.mark.parametrize("kind", _compat.ATTRIBUTES)
def test_the_attributes_exist(kind):
    tensor = 2 * torch.ones(1, requires_grad=True)
    owner = {
        "tensor": tensor,
        "storage": tensor.untyped_storage(),
        "operator": torch.ops.aten.mul.Tensor,
        "autograd node": tensor.grad_fn,
        "module": torch.nn.Module(),
        "torch.nn.modules.module": torch.nn.modules.module,
        "aten": torch.ops.aten,
        "dynamo_guards": _compat.dynamo_guards,
        "eval_frame": _compat.eval_frame,
    }[kind]
    assert [name for name in _compat.ATTRIBUTES[kind].split() if not hasattr(owner, name)] == []
