"""What printed kernels are made of: loads, stores, and statistics in eager CUDA's order (docs/numerics.md).

Values are float32 blocks of rows by columns. A slot is a tuple: its tensor, the offset, the column stride, and a stride
for each level of the row's number.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202  (Triton reads annotations as part of a kernel's signature)

import triton
import triton.language as tl


@triton.jit
def assign_rows(row_count, size1, size2, size3, ROWS: tl.constexpr, LEVELS: tl.constexpr):
    """This block's row numbers, their digits, and which of them exist. The others repeat the last row."""
    wanted = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    number = tl.minimum(wanted, row_count - 1)
    if LEVELS == 1:
        digits = (number,)
    elif LEVELS == 2:
        digits = (number // size1, number % size1)
    elif LEVELS == 3:
        digits = (number // size2 // size1, number // size2 % size1, number % size2)
    else:
        outer = number // size3 // size2
        digits = (outer // size1, outer % size1, number // size3 % size2, number % size3)
    return number, digits, wanted < row_count


@triton.jit
def span(first, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """COUNT columns from the first, and which of them are live: within WIDTH."""
    columns = first + tl.arange(0, COUNT)[None, :]
    return columns, columns < WIDTH


@triton.jit
def locate(slot, digits):
    """This block's rows in a slot: where each starts, and the column stride."""
    start = slot[0] + slot[1]
    for level in tl.static_range(len(digits)):
        start += digits[level] * slot[3 + level]
    return start, tl.cast(slot[2], tl.int64)


@triton.jit
def load(rows, columns, live):
    return tl.load(rows[0] + columns * rows[1], live, 0.0).to(tl.float32)


@triton.jit
def load_one(rows, column):
    return tl.load(rows[0] + column * rows[1]).to(tl.float32)


@triton.jit
def store(rows, columns, values, live):
    tl.store(rows[0] + columns * rows[1], values.to(rows[0].dtype.element_ty), live)


@triton.jit
def load_pairs(rows, columns, live):
    """The first and the second of every two columns. Triton moves whole vectors only where columns are adjacent."""
    values = load(rows, columns, live)
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))


@triton.jit
def store_pairs(rows, columns, firsts, seconds, live):
    HALF: tl.constexpr = (rows[0].shape[0], columns.shape[1] // 2)
    store(rows, columns, tl.interleave(tl.broadcast_to(firsts, HALF), tl.broadcast_to(seconds, HALF)), live)


@triton.jit
def report(slot, digits, statistic, exists):
    if slot is not None:
        store(locate(slot, digits), 0, statistic, exists)


@triton.jit
def from_bits(bits):
    """Numbers come as their bits, since Triton turns a Python -0.0 into 0.0 and a tiny one into a float64."""
    return tl.full((1, 1), bits, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def rounded(values, FORMAT: tl.constexpr):
    return values.to(FORMAT).to(tl.float32)


@triton.jit
def truth(values):
    return tl.where(values != 0, 1.0, 0.0)


@triton.jit
def nearest_int8(values):
    clamped = tl.where(values == values, tl.minimum(tl.maximum(values, -128.0), 127.0), 0.0)
    return (clamped + 1.5 * 2.0**23) - 1.5 * 2.0**23  # at this size a float32 has no fraction, so the sum rounds


@triton.jit
def rsqrt(values):
    # Some of Triton's targets flush subnormal arguments to zero. CUDA's rsqrtf scales them up first.
    return tl.where(values < 2.0**-126, tl.rsqrt(values * 2.0**24) * 2.0**12, tl.rsqrt(values))


# A statistic gets its input from `terms(columns, live, *known)`, a function that is printed with the kernel.
# LANES, GROUPS and LANE_VECTOR are an `Order` of backends/cuda/order.py.


@triton.jit
def largest_magnitude(terms: tl.constexpr, known, number, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    # The bits of magnitudes sort as they do, with NaN above all: it spreads, as in `amax`.
    largest = tl.zeros((number.shape[0], COUNT), tl.int32)
    for first in range(0, WIDTH, COUNT):
        columns, live = span(first, COUNT, WIDTH)
        magnitudes = terms(columns, live, *known).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        largest = tl.maximum(largest, tl.where(live, magnitudes, 0))
    return tl.max(largest, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def _live_terms(terms: tl.constexpr, known, columns, live):
    return tl.where(live, terms(columns, live, *known), 0.0)


@triton.jit
def _quad_parts(values):
    """The first, second, third and fourth of every four columns."""
    even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _fold_halves(values):
    """Adds the upper half of each row onto the lower until one column is left. A sum of two has one order."""
    if values.shape[1] == 1:
        return values
    else:
        return _fold_halves(tl.sum(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), 1))


@triton.jit
def _fold_lanes(totals, LANES: tl.constexpr, GROUPS: tl.constexpr):
    ROWS: tl.constexpr = totals.shape[0]
    by_group = _fold_halves(tl.reshape(totals, (ROWS * GROUPS, LANES)))
    return _fold_halves(tl.reshape(by_group, (ROWS, GROUPS)))


@triton.jit
def row_sum(
    terms: tl.constexpr, known, number, WIDTH: tl.constexpr,
    LANES: tl.constexpr, GROUPS: tl.constexpr, LANE_VECTOR: tl.constexpr,
):  # fmt: skip
    ROUND: tl.constexpr = LANES * GROUPS * LANE_VECTOR
    RAGGED: tl.constexpr = WIDTH % LANE_VECTOR != 0
    chain = tl.arange(0, ROUND)[None, :]
    running = tl.zeros((number.shape[0], ROUND), tl.float32)

    head, tail = 0, WIDTH
    if RAGGED:  # terms before eager's first 16-byte boundary and after its last go to single lanes
        lane, leads = chain // 4, chain % 4 == 0
        misplaced = (number * WIDTH % 4).to(tl.int32)
        head = (4 - misplaced) % 4
        tail = head + (WIDTH - head) // 4 * 4
        in_head = leads & (misplaced > 0) & (lane >= misplaced) & (lane < 4)
        running += _live_terms(terms, known, lane - misplaced, in_head)
    for first in tl.range(0, WIDTH, ROUND, loop_unroll_factor=8):
        columns = head + first + chain
        running += _live_terms(terms, known, columns, columns < tail)
    if RAGGED:
        running += _live_terms(terms, known, tail + lane, leads & (tail + lane < WIDTH))

    if LANE_VECTOR == 4:
        first_sum, second_sum, third_sum, fourth_sum = _quad_parts(running)
        running = first_sum + second_sum + third_sum + fourth_sum
    return _fold_lanes(running, LANES, GROUPS)


@triton.jit
def _lane_values(
    terms: tl.constexpr, known, first, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    ALL_LANES: tl.constexpr, LANE_VECTOR: tl.constexpr,
):  # fmt: skip
    """One round of torch's own norm kernels: the values that the lanes take in turn, and which lanes get any."""
    columns, live = span(first, ALL_LANES * LANE_VECTOR, WIDTH)
    values = tl.broadcast_to(_live_terms(terms, known, columns, live), (ROWS, ALL_LANES * LANE_VECTOR))
    fed = first + LANE_VECTOR * tl.arange(0, ALL_LANES)[None, :] < WIDTH
    return _quad_parts(values) if LANE_VECTOR == 4 else (values,), fed


@triton.jit
def _push(mean, squares, count, value, live, QUADS: tl.constexpr):
    """Welford's update. Torch has one kernel for rows of whole quads and another for the rest."""
    delta, more = value - mean, count + 1.0
    moved = tl.fma(delta, tl.div_rn(1.0, more), mean) if QUADS else mean + tl.div_rn(delta, more)
    grown = tl.fma(delta, value - moved, squares)
    return tl.where(live, moved, mean), tl.where(live, grown, squares), tl.where(live, more, count)


@triton.jit
def _halves(values):
    # Picked by sums of bits with zeros. `tl.split` would first gather all lanes into every thread's registers.
    bits = tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)).to(tl.int32, bitcast=True)
    is_high = tl.arange(0, 2)[None, :, None]
    low, high = tl.sum(bits * (1 - is_high), 1), tl.sum(bits * is_high, 1)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def _fold_moments(mean, squares, count, QUADS: tl.constexpr, BY_DELTA: tl.constexpr):
    if mean.shape[1] == 1:
        return mean, squares, count
    else:
        low_mean, high_mean = _halves(mean)
        low_squares, high_squares = _halves(squares)
        low_count, high_count = _halves(count)
        total, both = low_count + high_count, low_squares + high_squares
        delta, divisor = high_mean - low_mean, tl.maximum(total, 1.0)
        if QUADS:
            inverse = tl.div_rn(1.0, divisor)
            low_share, high_share = low_count * inverse, high_count * inverse
            if BY_DELTA:
                merged_mean = tl.where(high_count > 0, tl.fma(low_mean - high_mean, low_share, high_mean), low_mean)
            else:
                merged_mean = tl.fma(high_share, high_mean, low_share * low_mean)
            merged_squares = tl.fma(delta * delta * high_count, low_share, both)
        else:
            high_share = tl.div_rn(high_count, divisor)
            merged_mean = tl.where(high_count > 0, tl.fma(delta, high_share, low_mean), low_mean)
            merged_squares = tl.where(high_count > 0, tl.fma(delta * delta * low_count, high_share, both), low_squares)
        return _fold_moments(merged_mean, merged_squares, total, QUADS, BY_DELTA)


@triton.jit
def moments(
    terms: tl.constexpr, known, number, WIDTH: tl.constexpr,
    LANES: tl.constexpr, GROUPS: tl.constexpr, LANE_VECTOR: tl.constexpr, BY_DELTA: tl.constexpr,
):  # fmt: skip
    """The mean and the variance, as `F.layer_norm` finds them."""
    ROWS: tl.constexpr = number.shape[0]
    QUADS: tl.constexpr = LANE_VECTOR == 4
    means = tl.zeros((ROWS, LANES * GROUPS), tl.float32)
    squares, counts = means, means
    for first in range(0, WIDTH, LANES * GROUPS * LANE_VECTOR):
        values, fed = _lane_values(terms, known, first, ROWS, WIDTH, LANES * GROUPS, LANE_VECTOR)
        for turn in tl.static_range(LANE_VECTOR):
            means, squares, counts = _push(means, squares, counts, values[turn], fed, QUADS)

    BY_GROUP: tl.constexpr = (ROWS * GROUPS, LANES)
    means, squares, counts = _fold_moments(
        means.reshape(BY_GROUP), squares.reshape(BY_GROUP), counts.reshape(BY_GROUP), QUADS, BY_DELTA
    )
    BY_ROW: tl.constexpr = (ROWS, GROUPS)
    mean, squares, count = _fold_moments(
        means.reshape(BY_ROW), squares.reshape(BY_ROW), counts.reshape(BY_ROW), QUADS, BY_DELTA
    )
    return mean, tl.div_rn(squares, count)


@triton.jit
def mean_square(
    terms: tl.constexpr, known, number, WIDTH: tl.constexpr,
    LANES: tl.constexpr, GROUPS: tl.constexpr, LANE_VECTOR: tl.constexpr,
):  # fmt: skip
    """As `F.rms_norm` finds it."""
    ROWS: tl.constexpr = number.shape[0]
    if LANE_VECTOR == 4:
        totals = tl.zeros((ROWS, LANES * GROUPS), tl.float32)
        for first in range(0, WIDTH, LANES * GROUPS * 4):
            values, _ = _lane_values(terms, known, first, ROWS, WIDTH, LANES * GROUPS, 4)
            for turn in tl.static_range(4):
                totals = tl.fma(values[turn], values[turn], totals)
        return tl.div_rn(_fold_lanes(totals, LANES, GROUPS), WIDTH * 1.0)
    else:
        mean, variance = moments(terms, known, number, WIDTH, LANES, GROUPS, LANE_VECTOR, False)
        return tl.fma(mean, mean, variance)
