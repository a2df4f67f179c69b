"""The Triton kernels. They replay eager CUDA's order of sums, as csrc/cuda does (docs/numerics.md).

An operand is None or a tuple: (pointer, a stride for each level of the row number, the column stride).
Launch without fp fusion, so that each operator rounds by itself.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202  (Triton reads annotations as part of a kernel's signature)

import triton
import triton.language as tl

FORMATS = {"float32": tl.float32, "float16": tl.float16, "bfloat16": tl.bfloat16}
COUNTS = ["row_count", "size0", "size1", "size2"]  # change with every sequence length, so never compiled in


@triton.jit
def _assign_rows(row_count, size0, size1, size2, ROWS: tl.constexpr, LEVELS: tl.constexpr):
    """This program's row numbers as a column, their digits, and which of them exist."""
    wanted = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    number = tl.minimum(wanted, row_count - 1)
    if LEVELS == 1:
        digits = (number,)
    elif LEVELS == 2:
        digits = (number % size0, number // size0)
    elif LEVELS == 3:
        digits = (number % size0, number // size0 % size1, number // size0 // size1)
    else:
        outer = number // size0 // size1
        digits = (number % size0, number // size0 % size1, outer % size2, outer // size2)
    return number, digits, wanted < row_count


@triton.jit
def _row_start(operand, digits):
    start = operand[0] + digits[0] * operand[1]
    for level in tl.static_range(1, len(digits)):
        start += digits[level] * operand[1 + level]
    return start


@triton.jit
def _load(operand, digits, columns, live):
    addresses = _row_start(operand, digits) + columns.to(tl.int64) * operand[len(operand) - 1]
    return tl.load(addresses, live, 0.0).to(tl.float32)


@triton.jit
def _store(operand, digits, columns, values, live):
    addresses = _row_start(operand, digits) + columns.to(tl.int64) * operand[len(operand) - 1]
    tl.store(addresses, values.to(operand[0].dtype.element_ty), live)


@triton.jit
def _report(operand, digits, values, exists):
    if operand is not None:
        tl.store(_row_start(operand, digits), values, exists)


@triton.jit
def _round(values, FORMAT: tl.constexpr):
    return values.to(FORMAT).to(tl.float32)


@triton.jit
def _rsqrt(value):
    # Triton's flushes subnormal arguments to zero. CUDA's rsqrtf scales them up first.
    return tl.where(value < 2.0**-126, tl.rsqrt(value * 2.0**24) * 2.0**12, tl.rsqrt(value))


@triton.jit
def _added(x, residual, digits, columns, live, SUM: tl.constexpr):
    values = _load(x, digits, columns, live)
    if residual is not None:
        values = _round(values + _load(residual, digits, columns, live), SUM)
    return values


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
def _squares(x, residual, digits, columns, live, SUM: tl.constexpr):
    values = _added(x, residual, digits, columns, live, SUM)
    return values * values


@triton.jit
def _sum_of_squares(
    x, residual, number, digits, SUM: tl.constexpr, WIDTH: tl.constexpr,
    LANES: tl.constexpr, GROUPS: tl.constexpr, LANE_VECTOR: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = number.shape[0]
    ROUND: tl.constexpr = LANES * GROUPS * LANE_VECTOR
    RAGGED: tl.constexpr = WIDTH % LANE_VECTOR != 0
    chain = tl.arange(0, ROUND)[None, :]
    running = tl.zeros((ROWS, ROUND), tl.float32)

    head, tail = 0, WIDTH
    if RAGGED:  # terms before the first 16-byte boundary and after the last go to single lanes
        lane, leads = chain // 4, chain % 4 == 0
        misplaced = (number * WIDTH % 4).to(tl.int32) * EXACT
        head = (4 - misplaced) % 4
        tail = head + (WIDTH - head) // 4 * 4
        in_head = leads & (misplaced > 0) & (lane >= misplaced) & (lane < 4)
        running += _squares(x, residual, digits, lane - misplaced, in_head, SUM)
    for first in tl.range(0, WIDTH, ROUND, loop_unroll_factor=8):
        columns = head + first + chain
        running += _squares(x, residual, digits, columns, columns < tail, SUM)
    if RAGGED:
        running += _squares(x, residual, digits, tail + lane, leads & (tail + lane < WIDTH), SUM)

    if LANE_VECTOR == 4:
        first_sum, second_sum, third_sum, fourth_sum = _quad_parts(running)
        running = first_sum + second_sum + third_sum + fourth_sum
    by_group = _fold_halves(tl.reshape(running, (ROWS * GROUPS, LANES)))
    return _fold_halves(tl.reshape(by_group, (ROWS, GROUPS)))


@triton.jit(do_not_specialize=COUNTS)
def rms_norm(
    x, residual, weight, output, sum, variance, eps, mean_factor, row_count, size0, size1, size2,
    LEVELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LANES: tl.constexpr, GROUPS: tl.constexpr, LANE_VECTOR: tl.constexpr, EXACT: tl.constexpr,
    SUM: tl.constexpr, UNIT: tl.constexpr, WEIGHT_OFFSET: tl.constexpr,
):  # fmt: skip
    number, digits, exists = _assign_rows(row_count, size0, size1, size2, ROWS, LEVELS)
    squares = _sum_of_squares(x, residual, number, digits, SUM, WIDTH, LANES, GROUPS, LANE_VECTOR, EXACT)
    spread = squares * mean_factor + eps
    _report(variance, digits, spread, exists)
    rstd = _rsqrt(spread)

    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        live = columns < WIDTH
        values = _added(x, residual, digits, columns, live, SUM)
        result = _round(values * rstd, UNIT)
        if weight is not None:
            factor = _load(weight, digits, columns, live)
            result *= factor + 1.0 if WEIGHT_OFFSET else factor
        if sum is not None:
            _store(sum, digits, columns, values, live & exists)
        _store(output, digits, columns, result, live & exists)


@triton.jit
def _push(mean, squares, count, value, live, QUADS: tl.constexpr):
    """Welford's update. Torch has one kernel for rows of whole quads and another for the rest."""
    delta, more = value - mean, count + 1.0
    moved = tl.fma(delta, tl.div_rn(1.0, more), mean) if QUADS else mean + tl.div_rn(delta, more)
    grown = tl.fma(delta, value - moved, squares)
    return tl.where(live, moved, mean), tl.where(live, grown, squares), tl.where(live, more, count)


@triton.jit
def _halves(values):
    return tl.split(tl.permute(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _fold_moments(mean, squares, count, QUADS: tl.constexpr):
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
            merged_mean = tl.fma(high_share, high_mean, low_share * low_mean)
            merged_squares = tl.fma(delta * delta * high_count, low_share, both)
        else:
            high_share = tl.div_rn(high_count, divisor)
            merged_mean = tl.where(high_count > 0, tl.fma(delta, high_share, low_mean), low_mean)
            merged_squares = tl.where(high_count > 0, tl.fma(delta * delta * low_count, high_share, both), low_squares)
        return _fold_moments(merged_mean, merged_squares, total, QUADS)


@triton.jit(do_not_specialize=COUNTS)
def layer_norm(
    x, residual, weight, bias, output, sum, mean, rstd, eps, row_count, size0, size1, size2,
    LEVELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LANES: tl.constexpr, GROUPS: tl.constexpr, LANE_VECTOR: tl.constexpr, EXACT: tl.constexpr,
    SUM: tl.constexpr, UNIT: tl.constexpr, WEIGHT_OFFSET: tl.constexpr,
):  # fmt: skip
    QUADS: tl.constexpr = LANE_VECTOR == 4
    ROUND: tl.constexpr = LANES * GROUPS * LANE_VECTOR
    _, digits, exists = _assign_rows(row_count, size0, size1, size2, ROWS, LEVELS)
    means = tl.zeros((ROWS, LANES * GROUPS), tl.float32)
    squares, counts = means, means
    for first in range(0, WIDTH, ROUND):
        turn = first + tl.arange(0, ROUND)[None, :]
        taken = _added(x, residual, digits, turn, turn < WIDTH, SUM)
        feeds = first + LANE_VECTOR * tl.arange(0, LANES * GROUPS)[None, :] < WIDTH
        parts = _quad_parts(taken) if QUADS else (taken,)
        for part in tl.static_range(LANE_VECTOR):
            means, squares, counts = _push(means, squares, counts, parts[part], feeds, QUADS)

    BY_GROUP: tl.constexpr = (ROWS * GROUPS, LANES)
    means, squares, counts = _fold_moments(
        means.reshape(BY_GROUP), squares.reshape(BY_GROUP), counts.reshape(BY_GROUP), QUADS
    )
    BY_ROW: tl.constexpr = (ROWS, GROUPS)
    centre, squares, counts = _fold_moments(
        means.reshape(BY_ROW), squares.reshape(BY_ROW), counts.reshape(BY_ROW), QUADS
    )
    scale = _rsqrt(tl.div_rn(squares, counts) + eps)
    _report(mean, digits, centre, exists)
    _report(rstd, digits, scale, exists)

    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        live = columns < WIDTH
        values = _added(x, residual, digits, columns, live, SUM)
        result = (values - centre) * scale
        if weight is not None:
            factor = _load(weight, digits, columns, live)
            if WEIGHT_OFFSET:
                factor = _round(factor + 1.0, weight[0].dtype.element_ty)
            result = factor * result if bias is None else tl.fma(factor, result, _load(bias, digits, columns, live))
        if sum is not None:
            _store(sum, digits, columns, values, live & exists)
        _store(output, digits, columns, result, live & exists)
