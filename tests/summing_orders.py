"""How torch finds each statistic on a GPU and on a CPU, in NumPy, with faults that a port or a new torch might bring.

Each function takes float32 rows and the name of one fault, or None.
"""

import numpy as np

from hf_fastnorm.backends.cuda.order import mean_factor, order_of

ONE = np.float32(1)


def fma(a, b, c, fused=True):
    return (np.float64(a) * b + c).astype(np.float32) if fused else a * b + c


def in_turn(terms):
    """Adds along the first axis."""
    return sum(terms[1:], terms[0])


def padded(x, multiple):
    return np.pad(x, ((0, 0), (0, -x.shape[1] % multiple)))


def inverse_root(variance, eps, fault):
    total = variance + np.float32(eps)
    return ONE / np.sqrt(total) if fault == "the root is rounded" else (np.float64(total) ** -0.5).astype(np.float32)


def per_column(total, width, fault):
    return total * (ONE / np.float32(width)) if fault == "times the reciprocal" else total / np.float32(width)


# On a GPU

TREE_FAULTS = ("half the lanes", "twice the groups", "neighbours merge first", "groups merge first")


def gpu_lanes(operation, x, fault):
    lanes, groups, vector = order_of(operation, x.shape[1], len(x), True)
    return -(-lanes // (1 + (fault == "half the lanes"))), groups * (1 + (fault == "twice the groups")), vector


def gpu_fold(fields, merge, groups, fault):
    """The fields have one value for each row and lane."""
    fields = [field.reshape(len(field), groups, -1) for field in fields]
    if fault == "groups merge first":
        fields = [field.swapaxes(1, 2) for field in fields]
    for _ in range(2):
        while (half := fields[0].shape[-1] // 2) > 0:
            sides = np.s_[::2, 1::2] if fault == "neighbours merge first" else np.s_[:half, half:]
            fields = merge(*(field[..., side] for side in sides for field in fields))
        fields = [field[..., 0] for field in fields]
    return fields


GPU_SUM_FAULTS = (
    *TREE_FAULTS,
    *("turns go backwards", "a quad's sums are paired", "no head", "the tail joins the last sum"),
)


def gpu_sum(x, fault=None):
    (rows, width), (lanes, groups, vector) = x.shape, gpu_lanes("sum", x, fault)
    running = np.zeros((rows, lanes * groups, vector), np.float32)
    for number in range(min(rows, 4)):
        terms, sums = x[number::4], running[number::4]
        head = 0 if fault == "no head" else -number * width % vector
        tail = head + (width - head) // vector * vector
        sums[:, vector - head : vector if head else 0, 0] += terms[:, :head]
        turns = padded(terms[:, head:tail], sums[0].size).reshape(len(sums), -1, *sums.shape[1:]).swapaxes(0, 1)
        for turn in turns[::-1] if fault == "turns go backwards" else turns:
            sums += turn
        sums[:, : width - tail, -(fault == "the tail joins the last sum")] += terms[:, tail:]
    sums = np.moveaxis(running, 2, 0)
    if fault == "a quad's sums are paired" and vector == 4:
        sums = sums[::2] + sums[1::2]
    return gpu_fold([in_turn(sums)], lambda low, high: [low + high], groups, fault)[0]


def gpu_mean(x, fault=None):
    total = gpu_sum(x, fault)
    return total / np.float32(x.shape[1]) if fault == "divided" else total * np.float32(mean_factor(*x.shape, True))


def gpu_turns(x, lanes, vector):
    """The values that the first so many lanes take, one after the other."""
    for first in range(0, x.shape[1], lanes * vector):
        for column in range(first, first + vector):
            yield x[:, column : first + lanes * vector : vector]


MERGES_OF_MEANS = {
    "shares": lambda low, high, low_share, high_share: fma(high_share, high, low_share * low),  # to torch 2.15
    "from the high mean": lambda low, high, low_share, high_share: np.where(  # torch 2.16
        high_share == 0, low, fma(low - high, low_share, high)
    ),
    "from the low mean": lambda low, high, low_share, high_share: fma(high - low, high_share, low),
    "the other share is fused": lambda low, high, low_share, high_share: fma(low_share, low, high_share * high),
    "no share is fused": lambda low, high, low_share, high_share: low_share * low + high_share * high,
}
GPU_MOMENT_FAULTS = (
    *TREE_FAULTS,
    *MERGES_OF_MEANS,
    *("the other update of the mean", "squares are not fused", "merged squares are not fused"),
    *("merged squares are added last", "times the reciprocal"),
)


def gpu_moments(x, fault=None, merge_of_quads="shares"):
    lanes, groups, vector = gpu_lanes("layer_mean", x, fault)
    quads = vector == 4
    means, squares, counts = np.zeros((3, len(x), lanes * groups), np.float32)
    for values in gpu_turns(x, lanes * groups, vector):
        mean, square, count = (field[:, : values.shape[1]] for field in (means, squares, counts))
        delta = values - mean
        count += 1
        multiplies = quads != (fault == "the other update of the mean")
        mean[:] = fma(delta, ONE / count, mean) if multiplies else mean + delta / count
        square[:] = fma(delta, values - mean, square, fault != "squares are not fused")
    merge_means = MERGES_OF_MEANS.get(fault, MERGES_OF_MEANS[merge_of_quads if quads else "from the low mean"])

    def merge(low, low_squares, low_count, high, high_squares, high_count):
        total = np.maximum(low_count + high_count, ONE)
        shares = [each * (ONE / total) if quads else each / total for each in (low_count, high_count)]
        weighted, share = (low - high) ** 2 * (high_count if quads else low_count), shares[not quads]
        if fault == "merged squares are added last":
            both = fma(weighted, share, low_squares) + high_squares
        else:
            both = fma(weighted, share, low_squares + high_squares, fault != "merged squares are not fused")
        return merge_means(low, high, *shares), both, low_count + high_count

    mean, square, _ = gpu_fold([means, squares, counts], merge, groups, fault)
    return mean, per_column(square, x.shape[1], fault)


GPU_MEAN_SQUARE_FAULTS = (*TREE_FAULTS, "squares are not fused", "times the reciprocal")


def gpu_mean_square(x, fault=None):
    lanes, groups, vector = gpu_lanes("rms_rstd", x, fault)
    if vector == 1:
        mean, variance = gpu_moments(x, fault)
        return fma(mean, mean, variance, fault != "squares are not fused")
    totals = np.zeros((len(x), lanes * groups), np.float32)
    for values in gpu_turns(x, lanes * groups, vector):
        live = totals[:, : values.shape[1]]
        live[:] = fma(values, values, live, fault != "squares are not fused")
    return per_column(gpu_fold([totals], lambda low, high: [low + high], groups, fault)[0], x.shape[1], fault)


# On a CPU

CPU_SUM_FAULTS = ("16 lanes", "two chains", "a later carry", "chains are paired", "lanes backwards", "the tail is last")


def cascade(terms, fault):
    """Adds along the first axis."""
    chains, period = 2 if fault == "two chains" else 4, 32 if fault == "a later carry" else 16
    levels, rounds = np.zeros((4, chains, *terms.shape[1:]), np.float32), len(terms) // chains
    for done in range(1, rounds + 1):
        levels[0] += terms[(done - 1) * chains : done * chains]
        for level in (each for each in range(1, 4) if done % period**each == 0):
            levels[level] += levels[level - 1]
            levels[level - 1] = 0
    sums = in_turn(levels)
    sums[0] = in_turn([sums[0], *terms[rounds * chains :]])
    return in_turn(sums[::2] + sums[1::2] if fault == "chains are paired" else sums)


def cpu_sum(x, fault=None):
    lanes, columns = 16 if fault == "16 lanes" else 8, np.ascontiguousarray(x.T)
    if not (whole := len(columns) // lanes * lanes):
        return cascade(columns, fault)
    by_lane = cascade(columns[:whole].reshape(-1, lanes, len(x)), fault)[:: -1 if fault == "lanes backwards" else 1]
    return in_turn([*by_lane, *columns[whole:]] if fault == "the tail is last" else [*columns[whole:], *by_lane])


def cpu_mean(x, fault=None):
    return per_column(cpu_sum(x, fault), x.shape[1], fault)


CPU_MOMENT_FAULTS = (
    *("16 lanes", "longer chunks", "chunks merge in turn", "the other update of the mean", "squares are not fused"),
    *("the shift is fused", "the tail's squares are fused", "lanes backwards", "lanes' means are not fused"),
    "times the reciprocal",
)


def cpu_moments(x, fault=None):
    """As for float32. Half precision takes pairs of vectors."""
    lanes, length = 16 if fault == "16 lanes" else 8, 32 if fault == "longer chunks" else 16
    columns = np.ascontiguousarray(x.T)
    whole = len(columns) // lanes * lanes
    vectors = columns[:whole].reshape(-1, lanes, len(x))
    nothing = (0, *np.zeros((2, lanes, len(x)), np.float32))

    def welford(values, multiplies, fused):
        mean = squares = np.zeros(values.shape[1:], np.float32)
        for count, each in enumerate(values, 1):
            delta = each - mean
            mean = fma(delta, ONE / np.float32(count), mean) if multiplies else mean + delta / np.float32(count)
            squares = fma(delta, each - mean, squares, fused)
        return len(values), mean, squares

    def absorb(own, other):
        share, delta = np.float32(other[0]) / np.float32(max(own[0] + other[0], 1)), other[1] - own[1]
        mean = fma(share, delta, own[1], fault == "the shift is fused")
        return own[0] + other[0], mean, fma(delta * np.float32(own[0]), share * delta, own[2] + other[2])

    chunks = -(-len(vectors) // length)
    levels = [nothing] * (1 if fault == "chunks merge in turn" else max(1, (chunks - 1).bit_length()))
    for done in range(1, chunks + 1):
        chunk = vectors[(done - 1) * length : done * length]
        moments = welford(chunk, fault != "the other update of the mean", fault != "squares are not fused")
        levels[0] = absorb(levels[0], moments)
        for level in (each for each in range(1, len(levels)) if done % 2**each == 0):
            levels[level - 1 : level + 1] = nothing, absorb(levels[level], levels[level - 1])
    for level in levels[1:]:
        levels[0] = absorb(levels[0], level)

    count, mean, squares = welford(columns[whole:], False, fault == "the tail's squares are fused")
    each_count, means, all_squares = levels[0]
    for lane in range(lanes)[:: -1 if fault == "lanes backwards" else 1]:
        share, delta = np.float32(each_count) / np.float32(count + each_count), means[lane] - mean
        mean = fma(share, delta, mean, fault != "lanes' means are not fused")
        squares = squares + fma(delta * delta * share, np.float32(count), all_squares[lane])
        count += each_count
    return mean, per_column(squares, x.shape[1], fault)
