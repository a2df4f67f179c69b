"""Prints the order in which torch sums one output of a matrix product on this CPU, for a new row in `ORDERS`.

    python tests/product_order.py --rows 4 --outputs 576 --width 576 --bias

Brackets hold what is added in turn, and 0:60:4 stands for the columns 0, 4, ... 60. Whether products are rounded does
not show: try both, and the check will tell.
"""

import argparse
import itertools

import torch
import torch.nn.functional as F

LARGE, SMALL, COUNTABLE = 2.0**15, 2.0**-4, 256  # all three dtypes hold these, and count so far


def terms_before_meeting(multiply, rows, outputs, width, dtype, has_bias, row=0, output=0):
    """Gives a function of two terms: how many terms are in their sum when they first meet. The bias is term `width`.

    The two are huge and cancel, so they swallow all that was added to either of them before.
    """
    weight, bias, terms = torch.zeros(outputs, width, dtype=dtype), torch.zeros(outputs, dtype=dtype), width + has_bias

    def count(first, second):
        input, left = torch.ones(rows, width, dtype=dtype), 0
        columns = [term for term in (first, second) if term < width]
        input[:, columns] = LARGE
        for start in range(0, terms, COUNTABLE):
            values = torch.zeros(width + 1)
            values[start : start + COUNTABLE] = SMALL
            values[first], values[second] = LARGE, -LARGE
            values[width] *= LARGE if width in (first, second) else 1
            weight[output], bias[output] = values[:width], values[width]
            left += round(multiply(input, weight, bias if has_bias else None)[row, output].item() / SMALL)
        return terms - left

    return count


def tree(count, first, *rest):
    sizes = {term: count(first, term) for term in rest}
    groups = itertools.groupby(sorted(rest, key=sizes.get), sizes.get)
    return [first, *(tree(count, *group) for _, group in groups)] if rest else first


def text(node, width):
    if not isinstance(node, list):
        return "bias" if node == width else str(node)
    words, at = [], 0
    while at < len(node):
        columns = [*itertools.takewhile(lambda each: not isinstance(each, list) and each < width, node[at:])]
        steps = [b - a for a, b in itertools.pairwise(columns)]
        even = len([*itertools.takewhile(steps[0].__eq__, steps)]) if steps else 0
        words.append(f"{columns[0]}:{columns[even]}:{steps[0]}" if even > 1 else text(node[at], width))
        at += even + 1 if even > 1 else 1
    return f"({' '.join(words)})"


def order_of(multiply, rows, outputs, width, dtype, has_bias, **place):
    count = terms_before_meeting(multiply, rows, outputs, width, dtype, has_bias, **place)
    return text(tree(count, *range(width + has_bias)), width)


def transposed_linear(input, weight, bias):
    return F.linear(input, weight.T.contiguous().T, bias)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"rows": 1, "outputs": 192, "width": 128, "row": 0, "output": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--transposed", action="store_true", help="the weight lies as Conv1D's does")
    given = parser.parse_args()
    if given.bias and given.dtype == "float16":
        parser.error("a float16 bias cannot be large enough to show its place")
    torch.set_num_threads(given.threads)
    sizes = given.rows, given.outputs, given.width, getattr(torch, given.dtype), given.bias
    print(order_of(transposed_linear if given.transposed else F.linear, *sizes, row=given.row, output=given.output))
