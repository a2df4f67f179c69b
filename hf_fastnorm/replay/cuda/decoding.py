"""A decoding step as one graph, with the cache's `cat`s and attention inside it.

The cache is not copied to the graph and back. Before each launch the longer tensors are allocated, as `cat` would, and
the graph is given a table of their addresses and the old ones'. So it depends on a length only through its bucket.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import Declined, NotNow, raise_if_foreign
from ...runtime.planner import allocator
from ...trace.ir import Kind, Node, Trace, Value, inputs_of, values_in
from ..attention.buckets import Bucket
from ..attention.calls import MAX_KNOWN, CachedAttention, StepForm
from ..attention.kinds import PIECE, Geometry, moves_in_pieces
from ..attention.padding import SOURCE_WORDS, Appended, appending_attention, described, laid_out, padded_bytes
from .cache import MAX_BYTES, Segment

NewSegment = Callable[[Sequence[Node], Sequence[Value], Sequence[Value]], Segment]
BY_ADDRESS = slice(3, 6)  # of the arguments of a `CachedAttention`: the old keys, the old values and the mask


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


class DecodingStep:
    """Stands for nodes among which are some `CachedAttention`. It takes `arguments`, and gives `results`.

    Where attention has no bucket, it runs what `in_pieces` makes of the nodes, with attention between graphs.
    """

    __name__ = "step"

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        new_segment: NewSegment,
        in_pieces: Callable[[Trace], Any],
    ) -> None:
        attentions = [node for node in nodes if isinstance(node.function, CachedAttention)]
        by_address = [each for node in attentions for each in node.args[BY_ADDRESS]]
        joined = [value for node in attentions for value in node.results[1:3]]
        table, forms, buckets, places = Value(shape=()), Value(), Value(), iter(range(len(attentions)))
        inner = [
            _in_bucket(node, table, forms, buckets, next(places))
            if isinstance(node.function, CachedAttention)
            else node
            for node in nodes
        ]
        others = [value for value in inputs_of(inner) if value not in (table, forms, buckets)]
        inside = [value for value in outputs if value not in joined]
        self._segment = segment = new_segment(inner, [table, *others, forms, buckets], inside)

        ordered = [value for value in segment.trace.inputs if value not in (table, forms, buckets)]
        self.arguments, self.results = (*by_address, *ordered), (*segment.trace.result, *joined)
        self._start, self._end = len(by_address), len(by_address) + segment.keyed - 3
        self._forms: dict[Hashable, tuple[StepForm, ...] | str] = {}  # by what the graph bakes in, apart from buckets
        # A mask is an argument for each layer, but a trace names each input once.
        named = [Value() if value is None or value in by_address[:at] else value for at, value in enumerate(by_address)]
        learned = tuple(node.results[3] for node in attentions)
        whole = Trace([*named, *ordered], nodes, (self.results, learned))
        self._make_pieces = partial(in_pieces, whole)

    @cached_property
    def _pieces(self) -> Callable[..., Any]:
        return self._make_pieces()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        segment, steady = self._segment, inputs[self._start : self._end]
        key = segment.key(steady, segment.copied - 1)
        forms = self._forms.get(key)
        if type(forms) is tuple and not is_capturing():  # the user's graph would read the table from freed memory
            try:
                table, buckets, joined = _prepared(forms, inputs[: self._start])
            except Declined as reason:
                raise_if_foreign(reason)
                segment.why_attention_is_outside = str(reason)
            else:
                segment.why_attention_is_outside = None
                return *segment(table, *steady, forms, buckets, *inputs[self._end :]), *joined
        results, learned = self._pieces(*inputs)
        if len(self._forms) > MAX_KNOWN:
            self._forms.clear()
        self._forms[key] = refusal = next((form for form in learned if type(form) is str), learned)
        segment.why_attention_is_outside = refusal if type(refusal) is str else segment.why_attention_is_outside
        return results


class _Prepared(NamedTuple):
    """What like layers share in one step."""

    bucket: Bucket
    allocate: Callable[[], Tensor]
    words: tuple[int, ...]


def _prepared(forms: Sequence[StepForm], tensors: Sequence[Any]) -> tuple[Tensor, tuple[Bucket, ...], list[Tensor]]:
    """The table, each attention's bucket, and the longer keys and values, which are still empty."""
    table, buckets, joined, low_bits = list[int](), [], list[Tensor](), 0
    known: dict[Hashable, _Prepared] = {}
    for form, keys, values, mask in zip(forms, tensors[::3], tensors[1::3], tensors[2::3], strict=True):
        key = form, keys.shape, values.shape, keys.stride(), values.stride(), id(mask)
        bucket, allocate, words = known.get(key) or known.setdefault(key, _prepare(form, keys, values, mask))
        all_keys, all_values, first, second = allocate(), allocate(), keys.data_ptr(), values.data_ptr()
        table += first, second, all_keys.data_ptr(), all_values.data_ptr(), *words
        joined += all_keys, all_values
        buckets.append(bucket)
        low_bits |= first | second
    if low_bits % PIECE:
        raise NotNow("its cache is not aligned")
    on_host = torch.frombuffer(array("q", table), dtype=torch.int64)
    return on_host.to(tensors[0].device, non_blocking=True, copy=True), tuple(buckets), joined


def _prepare(form: StepForm, keys: Tensor, values: Tensor, mask: Tensor | None) -> _Prepared:
    (batch, heads, added, width), kind = form.new_shape, form.buckets.kind
    length = keys.shape[2] + added
    is_alike = keys.shape == values.shape == (batch, heads, length - added, width) and length > added
    if not (is_alike and moves_in_pieces(keys) and moves_in_pieces(values)):
        raise NotNow("its cache has changed its form")
    if mask is not None and (mask.shape[3] != length or mask.data_ptr() % PIECE or Geometry.of(mask, [3]) != kind.mask):
        raise NotNow("its mask has changed its form")
    if padded_bytes(kind, length) > MAX_BYTES // 16:
        raise Declined("its padded keys would take too much of the graphs' memory")
    bucket = form.buckets.at(length, is_growing=True)
    strides = heads * length * width, length * width, width, 1
    allocate = allocator((batch, heads, length, width), strides, kind.dtype, kind.device)
    return _Prepared(bucket, allocate, described(keys, values, mask, length))


def _in_bucket(node: Node, table: Value, forms: Value, buckets: Value, place: int) -> Node:
    args = table, forms, buckets, place, *node.args[: BY_ADDRESS.start]
    return Node(_attend, args, {}, [*values_in(args)], node.results[0], Kind.KERNEL)


def _attend(
    table: Tensor,
    forms: Sequence[StepForm],
    buckets: Sequence[Bucket],
    place: int,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    bucket, kind = buckets[place], buckets[place].kind
    is_as_learned = keys.shape == values.shape == forms[place].new_shape and Geometry.of(query) == kind.query
    if not is_as_learned or not all(moves_in_pieces(each) and not each.data_ptr() % PIECE for each in (keys, values)):
        raise NotNow("attention has changed its form")  # the play is dropped before the kernel writes
    new = Appended(keys, values, table.data_ptr() + place * SOURCE_WORDS * table.itemsize)
    return laid_out(appending_attention(kind, bucket.end, query, new), bucket.result, bucket.end)
