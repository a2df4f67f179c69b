"""What traced code may do with tensors. An operation really runs, on examples, and becomes a node."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from .._compat import TensorBase, storage_of
from ..errors import Declined, describe, raise_if_foreign
from ..scope import Scope
from . import attributes
from .containers import items_of
from .ir import Kind, Node, Value
from .operators import OperatorCheck, call_without_warning
from .proxies import Proxy, Referent, referent_of
from .sizes import Number, Shape, shape_of
from .state import C_METHODS, TENSORS, State, is_immutable

# Fields and operations whose answers follow from the operands' dtypes, devices and numbers of dimensions.
_KIND_FIELDS = {
    *("dtype", "device", "ndim", "layout", "itemsize", "is_nested", "is_sparse", "is_quantized"),
    *("is_cuda", "is_cpu", "is_mps", "is_xpu", "is_meta"),
}
_KIND_QUERIES = {
    *("dim", "ndimension", "is_floating_point", "is_complex", "element_size", "get_device", "type"),
    *("promote_types", "result_type", "can_cast"),
}
_VALUE_READS = {"item", "tolist", "numpy", "__int__", "__float__", "__index__"}
_VALUE_QUESTIONS = {"__bool__", "is_nonzero", "__contains__", "equal", "allclose"}  # each becomes a check
# These give a tensor, but their effects are not operations that a dispatch mode would see.
_HIDDEN_EFFECTS = {"requires_grad_", "detach_", "share_memory_", "apply_", "map_", "map2_", "rename_"}
# If one of these returns its input, it does so at any shape and any strides.
_IDLE = {
    "to",
    "type",
    "type_as",
    "float",
    "half",
    "bfloat16",
    "double",
    "long",
    "int",
    "bool",
    "cpu",
    "cuda",
    "dropout",
}
_KERNELS_IN_A_LAYER = 64
_VIEWS_AT_SOME_SHAPES = {"einsum", "sum_to_size"}


class _Verdict(NamedTuple):
    """What an operation does with such arguments."""

    kind: Kind
    may_alias: bool  # its results may share memory with an input
    operators: frozenset[str] = frozenset()


_UNSEEN = _Verdict(Kind.KERNEL, may_alias=False)


def is_operation(function: Any) -> bool:
    kind = type(function)
    if kind is BuiltinFunctionType:
        name = function.__name__
        is_public = not name.startswith("_") or hasattr(torch.ops.aten, name)
        return is_public and any(getattr(space, name, None) is function for space in _compat.FUNCTION_NAMESPACES)
    if kind is FunctionType:
        return function.__globals__.get("__name__") == "torch._tensor"
    if kind in C_METHODS:
        return function.__objclass__ is TensorBase
    return issubclass(kind, _compat.OPERATOR_TYPES)


def new_tensor(tracer: State, example: Tensor, value: Value, cls: type = Tensor, name: str = "a tensor") -> Referent:
    referent = Referent(tracer, cls, name)
    referent.example, referent.value = example, value
    return referent


def get(tracer: State, tensor: Proxy, name: str) -> Any:
    """`getattr`, for a tensor."""
    referent, recorder = referent_of(tensor), tracer.recorder
    entry = attributes.find_in_class(tracer, referent.cls, name)
    if entry is None:
        if referent.source is None:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return attributes.wrap_if_there(tracer, recorder.attribute(referent.source, name))
    if type(entry.value) not in attributes.C_FIELDS:
        return attributes.bind(tracer, entry, tensor, referent.cls)

    recorder.pin(entry)
    assert referent.value is not None
    if name in _KIND_FIELDS:
        return getattr(referent.example, name)
    if name == "shape":
        return shape_of(tracer, referent.value)
    if name == "__class__":
        return tracer.wrap_constant(referent.cls)
    if name == "requires_grad" and referent.source is not None:
        return tracer.wrap(recorder.attribute(referent.source, name))
    if name not in ("T", "mT"):
        tracer.require_play(f"it reads a tensor's `{name}`")
    if name not in ("T", "mT", "data", "real", "imag", "requires_grad"):
        tracer.refuse(f"it reads a tensor's `{name}`")
    return _add_operation(tracer, getattr, name, (tensor, name), {})


def operate(tracer: State, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operation.__name__
    if name in _VALUE_READS or name in _VALUE_QUESTIONS:
        tracer.require_play("what it does depends on the values in its input")
    if name in _VALUE_READS or (name == "tensor_split" and type((*args, None)[1]) is Proxy):
        tracer.refuse("what it does depends on the values in a tensor")
    if name == "dropout" and len(args) == 3 and all(args[1:]):  # on an empty example no operator would show it
        tracer.refuse("it calls `dropout`, which draws random numbers")
    if name in _HIDDEN_EFFECTS:
        tracer.refuse(f"it calls `{name}` on a tensor")
    if name in ("size", "numel", "nelement", "__len__", "__hash__", "__iter__"):
        return _query(tracer, name, *args, **kwargs)
    if name in ("__getitem__", "__setitem__") and type(args[1]) is str:  # torch would warn the user before it raises
        tracer.refuse("it takes a dict, not a tensor")
    return _add_operation(tracer, operation, name, args, kwargs)


def _query(tracer: State, name: str, input: Any, dim: Any = None) -> Any:
    referent = referent_of(input)
    assert referent.value is not None and referent.example is not None
    if name == "__hash__":
        tracer.keep_apart(input)
        return object.__hash__(input)
    if name == "__iter__":
        return iter(input.unbind(0))
    shape = shape_of(tracer, referent.value)
    if name == "size":
        return shape if dim is None else shape[dim]
    if name == "__len__":
        return shape[0]
    if tracer.device is None:
        return shape.numel()  # in single sizes, which `reads_leading_sizes` looks for
    return Number(tracer, tracer.add(TensorBase.numel, (referent.value,)), referent.example.numel())


class _Arguments:
    """Splits an operation's arguments into those that it runs on now and those that its node keeps."""

    def __init__(self, tracer: State, name: str) -> None:
        self._tracer, self._name = tracer, name
        self.tensors: list[Proxy] = []
        self.inputs: list[Value] = []
        self.kinds: list[Any] = [name]  # all that decides which operators it calls, sizes and strides aside

    def split(self, argument: Any) -> tuple[Any, Any]:
        kind = type(argument)
        if kind is Proxy:
            referent = referent_of(argument)
            if (example := referent.example) is not None:
                assert referent.value is not None
                self.tensors.append(argument)
                self.inputs.append(referent.value)
                self.kinds += example.dtype, example.device, example.ndim, not example.numel()
                return example, referent.value
            if referent.cls is not list:
                self._tracer.refuse(f"it passes `{referent.name}` to `{self._name}`")
            return self.split(items_of(self._tracer, argument))
        if kind is Number:
            self.inputs.append(argument.value)
            self.kinds.append(type(argument.example))
            return argument.example, argument.value
        if kind in (tuple, list, Shape, slice):
            parts = (argument.start, argument.stop, argument.step) if kind is slice else argument
            self.kinds += kind, len(parts)
            real, kept = zip(*map(self.split, parts), strict=True) if parts else ((), ())
            if kind is slice:
                return slice(*real), slice(*kept)
            return (list(real), list(kept)) if kind is list else (real, kept)
        if not (is_immutable(argument) or kind in (type, range) or kind.__module__ == "numpy"):
            self._tracer.refuse(f"it passes a {kind.__name__} to `{self._name}`")
        self.kinds += kind, argument
        return argument, argument


def _add_operation(tracer: State, operation: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = _Arguments(tracer, name)
    real_args, node_args = arguments.split(args)
    real_kwargs, node_kwargs = {}, {}
    for keyword, argument in kwargs.items():
        real_kwargs[keyword], node_kwargs[keyword] = arguments.split(argument)
    given = [*map(referent_of, arguments.tensors)]
    if not (real_args and isinstance(real_args[0], Tensor) and real_args[0].is_floating_point()):
        tracer.recorder.pin_answer(torch.get_default_dtype)

    key, writes = (id(operation), *kwargs, *arguments.kinds), list[Value]()
    # A region's operators are seen by program/graph.py.
    if tracer.device is None or key in tracer.verdicts or name in _VALUE_QUESTIONS:
        verdict, result = tracer.verdicts.get(key, _UNSEEN), _run(tracer, operation, real_args, real_kwargs)
    else:
        verdict, result, writes = _run_checked(tracer, operation, name, real_args, real_kwargs, given)
        tracer.verdicts[key if not writes else (key, "writes")] = verdict
    if (name in _KIND_QUERIES and not isinstance(result, Tensor)) or result is NotImplemented:
        return result
    node = Node(_in_scope(tracer, operation), node_args, node_kwargs, arguments.inputs, None, verdict.kind, writes)
    return _add_results(tracer, node, name, verdict, result, arguments.tensors)


def _add_results(tracer: State, node: Node, name: str, verdict: _Verdict, result: Any, given: list[Proxy]) -> Any:
    """Adds the node, and gives what the code gets for its result."""
    if type(result) in (bool, int) and name in (*_VALUE_QUESTIONS, "is_contiguous", "requires_grad", "stride"):
        tracer.require_play(f"it calls `{name}`, which tells of a tensor's memory")
        kind = Kind.SIZE if name in ("is_contiguous", "stride") else Kind.HOST
        tracer.nodes.append(node._replace(result=(value := Value()), kind=kind))
        return tracer.check(value, result) if type(result) is bool else Number(tracer, value, result)
    is_sequence = isinstance(result, tuple | list)
    examples = result if is_sequence else () if name == "__setitem__" else (result,)
    if not all(type(example) in (Tensor, torch.nn.Parameter) for example in examples):
        tracer.refuse(f"it calls `{name}`, which has an effect or tells of a tensor's memory or values")
    same = next((tensor for tensor in given if referent_of(tensor).example is result), None)
    if same is not None and node.writes:
        tracer.nodes.append(node)
        return same
    if same is not None and same is given[0] and node.args:
        # `contiguous`, for one, would give another tensor at other strides.
        if name not in _IDLE or "memory_format" in node.kwargs:
            asking = (node.function, *node.args)
            tracer.nodes.append(Node(_is_idle, asking, node.kwargs, node.inputs, value := Value(), Kind.SIZE))
            tracer.check(value, True)
        return same

    values = tuple(Value(example.shape, _base(example, given) if verdict.may_alias else None) for example in examples)
    tracer.nodes.append(node._replace(result=values if is_sequence else (*values, None)[0]))
    tracer.kernels += node.kind is Kind.KERNEL
    if name.startswith("squeeze"):
        tracer.check(tracer.add(TensorBase.dim, values), result.ndim)
    proxies = [new_tensor(tracer, example, value).proxy() for example, value in zip(examples, values, strict=True)]
    return type(result)(proxies) if is_sequence else (*proxies, None)[0]


def _is_idle(operation: Callable[..., Any], input: Tensor, /, *args: Any, **kwargs: Any) -> bool:
    return operation(input, *args, **kwargs) is input


def _base(result: Tensor, given: list[Proxy]) -> Value | None:
    """The value whose memory a result shares, or would share at other strides."""
    tensors: list[Any] = [*map(referent_of, given)]
    sharing = [each for each in tensors if storage_of(each.example) == storage_of(result)]
    alike = sharing or [each for each in tensors[:1] if each.example.dtype == result.dtype]
    return alike[0].value.base or alike[0].value if alike else None


def _run_checked(
    tracer: State, operation: Any, name: str, args: Any, kwargs: Any, given: list[Referent]
) -> tuple[_Verdict, Any, list[Value]]:
    """Runs an operation under an `OperatorCheck`. Also gives the values that it has written to."""
    assert tracer.device is not None
    tensors = [(storage_of(each.example), each.value) for each in given if each.example is not None and each.value]
    writes: list[Value] = []

    def before_write(written: int) -> None:
        for value in (value for storage, value in tensors if storage == written):
            writes.append(value)
            if source := tracer.inputs.get(value.base or value):
                # Copying a module's own tensor back could undo what another thread has written meanwhile.
                if type(source.value) is not Tensor or not source.is_argument:
                    raise Declined(f"it writes into `{source.name}`")
                if source.value.nbytes > _KERNELS_IN_A_LAYER * tracer.max_copied_bytes:
                    raise Declined("it writes into an argument that is too large to copy")
                tracer.require_known_change(TENSORS)
                tracer.written_tensors[value.base or value] = None

    with OperatorCheck(tracer.device, before_write) as seen:
        result = _run(tracer, operation, args, kwargs)
    results = [each for each in (result if isinstance(result, tuple | list) else [result]) if isinstance(each, Tensor)]
    if not all(each.layout is torch.strided and not each.is_nested for each in results):
        tracer.refuse(f"it calls `{name}`, which gives a sparse or nested tensor")
    shares = not {*map(storage_of, results)}.isdisjoint(storage for storage, _ in tensors)
    only_moves = not seen.computes and name != "clone"
    # A graph takes its inputs by their addresses, and an empty tensor has none.
    involved = (*results, *(each.example for each in given if each.example is not None))
    needs_host = seen.needs_host or any(each.device != tracer.device or not each.numel() for each in involved)
    is_view = only_moves and "_to_copy" not in seen.names
    kind = Kind.HOST if needs_host else Kind.VIEW if is_view else Kind.KERNEL
    verdict = _Verdict(kind, shares or only_moves or name in _VIEWS_AT_SOME_SHAPES, frozenset({name, *seen.names}))
    return verdict, result, writes


def _run(tracer: State, operation: Any, args: Any, kwargs: Any) -> Any:
    """An error may come of the examples' sizes, so the code must not get to handle it."""
    try:
        return call_without_warning(operation, args, kwargs)
    except Declined as refusal:
        tracer.refuse(str(refusal))
    except Exception as error:
        raise_if_foreign(error)
        is_warning = type(error) is TypeError and "'registry'" in str(error)
        tracer.refuse("an operation warns" if is_warning else f"it does not run on a trial input ({describe(error)})")


class _UnderModes(NamedTuple):
    operation: Callable[..., Any]
    gradients: bool
    autocasts: tuple[tuple[str, torch.dtype, bool], ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with Scope() as scope:
            scope.set(_compat.set_grad_enabled, self.gradients, before=torch.is_grad_enabled())
            for device, dtype, enabled in self.autocasts:
                scope.set(partial(torch.set_autocast_dtype, device), dtype, before=torch.get_autocast_dtype(device))
                scope.set(partial(torch.set_autocast_enabled, device), enabled, torch.is_autocast_enabled(device))
            if any(enabled for _, _, enabled in self.autocasts) and _is_outside_autocast():
                scope.defer(torch.clear_autocast_cache)  # as the outermost `with` does
            return call_without_warning(self.operation, args, kwargs)


def _is_outside_autocast() -> bool:
    torch.autocast_increment_nesting()
    return not torch.autocast_decrement_nesting()


def _in_scope(tracer: State, operation: Any) -> Any:
    """The operation with the modes that the code has set around it, so that a play can leave none behind."""
    devices = {scope.device for scope in tracer.scopes if isinstance(scope, torch.autocast)}
    if tracer.device is not None and torch.is_grad_enabled():
        tracer.refuse("it turns gradients on")
    if not (tracer.scopes if tracer.device is None else devices):
        return operation
    autocasts = tuple((name, torch.get_autocast_dtype(name), torch.is_autocast_enabled(name)) for name in devices)
    return _UnderModes(operation, torch.is_grad_enabled(), autocasts)
