"""`jaxrl sweep`."""

from collections.abc import Sequence

from jaxrl import training
from jaxrl.agents.common import config_text
from jaxrl.cli.settings_flags import config_from, make_cpu_devices, parser_for, refuse_scale
from jaxrl.core import checks, cpu


def main(arguments: Sequence[str]) -> int:
    make_cpu_devices(cpu.cores())
    parser = parser_for("sweep", "Train seeds x settings, and compare their final policies.", arguments)
    parser.add_argument("--seeds", default="8", metavar="N", help="How many seeds, counted from --seed. [8]")
    grid_help = "Values to try, such as learning_rate=1e-4,1e-3 or 'hidden=[64,64],[256]'."
    parser.add_argument("--grid", action="extend", nargs="+", default=[], metavar="NAME=VALUES", help=grid_help)
    given = parser.parse(arguments)
    out, progress, seeds, entries = (given.pop(name) for name in ("out", "progress", "seeds", "grid"))

    grid = {}
    for entry in entries:
        name, has_values, text = entry.partition("=")
        if not has_values or (name := name.replace("-", "_")) in grid:
            parser.error(f"--grid takes each setting once, as NAME=VALUES, but got {entry!r}")
        grid[name] = config_text.read_list(name, text)
    config = config_from(given, out)
    refuse_scale(parser, config.options)
    first = config.options.pop("seed")
    seeds = range(first, first + checks.count("seeds", config_text.read("seeds", seeds)))
    result = training.sweep(
        config.agent, config.env, **config.options, seeds=seeds, grid=grid, out=out, progress=progress
    )
    print(result)
    return int(result.diverged.all())
