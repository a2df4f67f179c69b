"""Orders a DAG's loops, finds a place for every value, and packs the instructions (csrc/cpu/instruction.h)."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import Declined
from ...program.program import Columns, dtype_name
from .expressions import WIDE, Dag, Expression, apply
from .selector import Selector, loop_width, loops

SCRATCH, CONSTANTS, FIRST_TABLE, MAX_BASES = 0, 1, 2, 64
MAX_OPERANDS = 6
CACHE_LINE = 64
BATCH_BYTES = 16384  # what a batch of rows may touch: half of a small first-level cache
MAX_BATCH_ROWS = 64
MOMENTS_ROWS = 4  # so many go through their loop side by side


@dataclass(eq=False)
class Buffer:
    """Room for one value of a batch. It is in scratch, unless a result's `columns` can take its place."""

    size: int  # of an element
    width: int
    shared: bool
    by_columns: bool = False  # each column has its rows side by side, so that a loop can take many at once
    columns: Columns | None = None
    offset: int = 0

    def bytes_for(self, rows: int) -> int:
        rows = MAX_BATCH_ROWS if self.by_columns else 1 if self.shared else rows
        lines = -(-self.size * self.width * rows // CACHE_LINE)
        return (lines | 1) * CACHE_LINE  # an odd number, or buffers would compete for the same sets of the cache


class Part(NamedTuple):
    """One column of a buffer, taken for all columns."""

    buffer: Buffer
    column: int


class Fixed(NamedTuple):
    """A constant or a table."""

    base: int
    offset: int


Place = Columns | Buffer | Part | Fixed


class Instruction(NamedTuple):
    loop: str
    width: int
    result: Columns | Buffer
    inputs: tuple[Place, ...]


class Code(NamedTuple):
    header: tuple[int, int, int, int]  # `Header` in csrc/cpu/interpreter.h
    instructions: bytes


def assemble(dag: Dag, with_gaps: frozenset[int], overwritten: frozenset[int]) -> Code:
    """`with_gaps` are the slots whose columns are not adjacent, `overwritten` those that may be a result's memory."""
    first_slot = FIRST_TABLE + len(dag.tables)
    if first_slot + len(dag.program.slots) > MAX_BASES:
        raise Declined("the program has too many tensors")
    listing = Listing(dag, with_gaps, overwritten)
    instructions = listing.shared + listing.unshared

    slots = dag.program.slots
    tensor_bytes = sum(slot.width * slot.dtype.itemsize for slot in slots if not slot.shared)
    row_bytes = tensor_bytes + _allocate(listing.unshared, MAX_BATCH_ROWS) // MAX_BATCH_ROWS
    rows = min(max(BATCH_BYTES // max(row_bytes, 1), 1), MAX_BATCH_ROWS)
    if any(each.loop.startswith("moments") for each in instructions):
        rows = max(rows // MOMENTS_ROWS, 1) * MOMENTS_ROWS

    header = (rows, _allocate(instructions, rows), len(listing.shared), max(slot.width for slot in slots))
    return Code(header, b"".join(_pack(each, first_slot) for each in instructions))


class Listing:
    """The instructions: first those that give the same for all rows, then the others."""

    def __init__(self, dag: Dag, with_gaps: frozenset[int], overwritten: frozenset[int]) -> None:
        self.shared: list[Instruction] = []
        self.unshared: list[Instruction] = []
        self._dag, self._with_gaps, self._overwritten = dag, with_gaps, overwritten
        self._places: dict[Expression, Place] = {}

        slots = dag.program.slots
        stores = []
        for value, columns in dag.stores:
            dtype = slots[columns.slot].dtype
            if not dtype.is_floating_point and value.dtype != dtype:
                raise Declined(f"there are no CPU kernels for {dtype_name(dtype)} results")
            stores.append((value if value.dtype == dtype else apply("cast", value, dtype=dtype), columns))
        self._selector = Selector([value for value, _ in stores])

        sources = {columns: self._source(value, columns) for value, columns in stores}
        if overwritten:
            self._start_early()
        left = {columns: source for columns, source in sources.items() if not self._write_directly(source, columns)}
        # These come last, so that they overwrite nothing that is still to be read.
        while left:
            columns, source = left.popitem()
            self.unshared.append(self._interleaved(columns, source, left) or self._copied(columns, source))

    def _source(self, value: Expression, columns: Columns) -> Place:
        place = value.columns if value.columns and value.width == columns.count else self._place(value)
        if isinstance(place, Columns) and (place.slot in self._overwritten or value.width < columns.count):
            place = self._emit(value, f"copy:{value.dtype.itemsize}", place)
        return Part(place, 0) if isinstance(place, Buffer) and value.width < columns.count else place

    def _write_directly(self, source: Place, columns: Columns) -> bool:
        program = self._dag.program
        if not isinstance(source, Buffer) or source.shared or source.columns or self._has_gaps(columns):
            return False
        if columns.slot >= len(program.inputs) + len(program.results):  # a statistic's slot may be left off
            return False
        writer = next(index for index, each in enumerate(self.unshared) if each.result is source)
        # The writer itself may read the very same columns, since it reads each before it writes it.
        reads = [read for read in self.unshared[writer].inputs if not _same_columns(read, columns)]
        reads += [read for later in self.unshared[writer + 1 :] for read in later.inputs]
        if any(isinstance(read, Columns) and self._may_overlap(read, columns) for read in reads):
            return False
        source.columns = columns
        return True

    def _start_early(self) -> None:
        """Moves each instruction as far forward as it can go, so that inputs are done with before results arrive."""
        depths: dict[Place, int] = {}
        for each in self.unshared:
            depths[each.result] = 1 + max((depths.get(buffer, 0) for buffer in _buffers_read(each)), default=0)
        self.unshared.sort(key=lambda each: depths[each.result])

    def _copied(self, columns: Columns, source: Place) -> Instruction:
        size = self._dag.program.slots[columns.slot].dtype.itemsize
        return Instruction(f"copy:{size}", columns.count, columns, (source,))

    def _interleaved(self, odd: Columns, source: Place, left: dict[Columns, Place]) -> Instruction | None:
        """One instruction for this store and its neighbour among those `left`, if they fill their columns in turn."""
        even = odd._replace(first=odd.first - 1)
        if odd.stride != 2 or odd.slot in self._with_gaps or not isinstance(source, Buffer) or source.size == 1:
            return None
        if not isinstance(left.get(even), Buffer):
            return None
        return Instruction(f"interleave:{source.size}", odd.count, even, (left.pop(even), source))

    def _may_overlap(self, read: Columns, written: Columns) -> bool:
        return read.slot in self._overwritten and read.first < written.end and written.first < read.end

    def _has_gaps(self, columns: Columns) -> bool:
        return columns.count > 1 and (columns.stride != 1 or columns.slot in self._with_gaps)

    def _place(self, value: Expression) -> Place:
        if value not in self._places:
            self._places[value] = self._compute(value)
        return self._places[value]

    def _compute(self, value: Expression) -> Place:
        if value.columns is not None:
            if not self._has_gaps(value.columns):
                return value.columns
            return self._emit(value, f"copy:{value.dtype.itemsize}", value.columns)
        if value.operation in ("literal", "constant"):
            first = len(self._dag.literals) if value.operation == "constant" else 0
            return Fixed(CONSTANTS, (first + value.number) * WIDE.itemsize)
        if value.operation == "part":
            moments = self._place(value.inputs[0])
            assert isinstance(moments, Buffer)
            return Part(moments, value.number)
        if value.operation == "look_up":
            return self._emit(value, "look_up", self._place(value.inputs[0]), Fixed(FIRST_TABLE + value.number, 0))
        form = self._selector.form_of(value)
        return self._emit(value, form.text, *map(self._place, form.inputs))

    def _emit(self, value: Expression, loop: str, *inputs: Place) -> Buffer:
        pair = value.operation == "moments"
        result = Buffer(value.dtype.itemsize, 2 if pair else value.width, value.shared, by_columns=pair)
        (self.shared if value.shared else self.unshared).append(Instruction(loop, loop_width(value), result, inputs))
        return result


def _same_columns(place: Place, columns: Columns) -> bool:
    return isinstance(place, Columns) and place._replace(slot=columns.slot) == columns


def _buffers_read(instruction: Instruction) -> list[Buffer]:
    places = (place.buffer if isinstance(place, Part) else place for place in instruction.inputs)
    return [place for place in places if isinstance(place, Buffer)]


def _allocate(instructions: list[Instruction], rows: int) -> int:
    """Gives each buffer its offset in scratch, reusing those that are done with. Returns the size of scratch."""
    last_use = {buffer: index for index, each in enumerate(instructions) for buffer in _buffers_read(each)}
    total = 0
    holders: list[Buffer] = []
    for index, instruction in enumerate(instructions):
        buffer = instruction.result
        if not isinstance(buffer, Buffer) or buffer.columns:
            continue
        size = buffer.bytes_for(rows)
        free = [each for each in holders if last_use[each] < index and each.bytes_for(rows) == size]
        if free and not buffer.shared:
            holders.remove(free[-1])
            buffer.offset = free[-1].offset
        else:
            buffer.offset, total = total, total + size
        if not buffer.shared:
            holders.append(buffer)
    return total


def _pack(instruction: Instruction, first_slot: int) -> bytes:
    fields = [loops()[instruction.loop], instruction.width]
    for place in (instruction.result, *instruction.inputs):
        fields += _operand(place, first_slot)
    fields += [0] * 4 * (MAX_OPERANDS - len(instruction.inputs))
    return struct.pack(f"{len(fields)}q", *fields)


def _operand(place: Place, first_slot: int) -> tuple[int, int, int, int]:
    if isinstance(place, Columns):
        return first_slot + place.slot, place.first, place.stride, 0
    if isinstance(place, Fixed):
        return place.base, place.offset, 0, 0
    if isinstance(place, Part):
        base, offset, stride, pitch = _operand(place.buffer, first_slot)
        return base, offset + place.column * stride, 0, pitch
    if place.columns:
        return _operand(place.columns, first_slot)
    if place.by_columns:
        stride, pitch = place.size * MAX_BATCH_ROWS, place.size
    else:
        stride, pitch = place.size, place.size * place.width
    return SCRATCH, place.offset, stride, 0 if place.shared else pitch
