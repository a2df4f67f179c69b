"""`hf-fastnorm bench`: measures, or prints what was measured before."""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path

import torch

from ..bench import results
from ..bench.plot import plot
from ..bench.run import PARTS, run
from ..bench.timing import OURS
from .console import DIFFERENT, device, fail, first_line, output_path


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "hf-fastnorm bench", description="Time hf_fastnorm against stock PyTorch and its peers."
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", type=device, default="auto", help="cpu, cuda or cuda:N (default: the best)")
    parser.add_argument("--only", default="*", metavar="GLOB", help="only the cases whose names match")
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the results here")
    parser.add_argument(
        "--plot", type=output_path, metavar="FILE", help="draw a chart (.png, .svg or .pdf); needs matplotlib"
    )
    parser.add_argument("--load", type=Path, metavar="FILE", help="measure nothing: print, and plot, these results")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if options.load and (options.parts or options.json or options.only != "*"):
        parser.error("--load measures nothing, so it takes no parts, --only or --json")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error("--plot takes a .png, .svg or .pdf file")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        return fail("--plot needs matplotlib: install it")

    try:
        if options.load:
            found = results.load(options.load)
        else:
            if options.device.type == "cuda":
                torch.cuda.set_device(options.device)
            found = run(options.parts or list(PARTS), options.device, options.only, options.json)
        print(results.markdown(found), end="")
        if options.plot:
            plot(found, options.plot)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        return fail(first_line(error))
    differs = any(case["contenders"][OURS]["identical"] is False for case in found["cases"])
    return DIFFERENT if differs and not options.load else 0
