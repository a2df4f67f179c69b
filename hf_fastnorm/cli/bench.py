"""`hf-fastnorm bench`: measures, or prints what was measured before."""

from __future__ import annotations

import argparse
import importlib.util
from concurrent.futures import BrokenExecutor
from pathlib import Path

import torch

from ..bench import results
from ..bench.architectures import ARCHITECTURES
from ..bench.jobs import JOBS
from ..bench.plot import plot
from ..bench.run import PARTS, run
from ..bench.timing import OURS
from ..bench.traffic import PEERS, Traffic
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
    _add_traffic_options(parser)
    options = parser.parse_args(arguments)
    chosen = {name: value for name in Traffic._fields if (value := getattr(options, name)) is not None}
    if chosen and (options.load or "traffic" not in (options.parts or PARTS)):
        parser.error("--jobs, --models, --dtype, --peers, --scale and --no-cudnn are for the part traffic")
    if not 0 < chosen.get("scale", 1) <= 100:
        parser.error("--scale takes a number above 0, up to 100")
    traffic = Traffic(**chosen)._replace(dtype=options.dtype and getattr(torch, options.dtype))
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
            found = run(options.parts or list(PARTS), options.device, options.only, options.json, traffic)
        print(results.markdown(found), end="")
        if options.plot:
            plot(found, options.plot)
    except (OSError, ValueError, torch.OutOfMemoryError, BrokenExecutor) as error:
        return fail(first_line(error))
    differs = any(case["contenders"][OURS]["identical"] is False for case in found["cases"])
    return DIFFERENT if differs and not options.load else 0


def _add_traffic_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("traffic").add_argument
    add("--jobs", nargs="+", choices=JOBS, help="(default: all)")
    add("--models", nargs="+", choices=ARCHITECTURES, help="each does the jobs that it can (default: by device)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="(default: by device and model)")
    add("--peers", nargs="*", choices=PEERS, help="beside stock and ours; name none to save time (default: compile)")
    add("--scale", type=float, help="multiplies the number of requests in a pass")
    add("--no-cudnn", dest="cudnn", action="store_false", default=None, help="so that stock's attention repeats itself")
