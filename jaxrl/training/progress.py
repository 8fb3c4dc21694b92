"""The progress bar, and in a notebook the curve beneath it."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from jaxrl.training.live_curve import LiveCurve

_SECONDS_PER_FRAME = 0.2


@contextlib.contextmanager
def progress_bar(
    title: str, total: int, *, enabled: bool, counts_steps: bool = True
) -> Iterator[Callable[[int, float], None]]:
    """Gives `show(step, mean_return)`. It draws in a terminal or a notebook, and prints nothing into a pipe."""
    console = Console()
    if not enabled or not (console.is_jupyter or (sys.stdout is not None and sys.stdout.isatty())):
        yield lambda step, mean_return: None
        return

    columns = [TextColumn("{task.description}"), BarColumn(bar_width=16), MofNCompleteColumn()]
    columns += [TextColumn("{task.fields[status]}"), TimeRemainingColumn(), TextColumn("left")]
    bar = Progress(*columns, console=console, auto_refresh=False)
    task = bar.add_task(title, total=total, status="starting")
    # In a notebook, IPython's own display handle needs no widget extension, as rich's live display would.
    curve = LiveCurve(total)
    draw = _notebook_drawer(bar, curve) if console.is_jupyter else bar.refresh
    first: tuple[float, int] | None = None
    drawn = 0.0

    def show(step: int, mean_return: float) -> None:
        nonlocal first, drawn
        now = time.perf_counter()
        # Speed counts from the first report, which leaves compilation out.
        first = first or (now, step)
        score = "-" if math.isnan(mean_return) else f"{mean_return:.4g}"
        speed = f"{(step - first[1]) / (now - first[0]):,.0f}" if now > first[0] else "-"
        bar.update(task, completed=step, status=f"return {score}" + f"  {speed} steps/s" * counts_steps)
        if counts_steps:
            curve.add(step, mean_return)
        if now - drawn > _SECONDS_PER_FRAME or step >= total:
            draw()
            drawn = now

    with contextlib.nullcontext() if console.is_jupyter else bar:
        yield show
        if console.is_jupyter:  # A run that stops early may have made no frame of its last step.
            draw()


def _notebook_drawer(bar: Progress, curve: LiveCurve) -> Callable[[], None]:
    from IPython.display import display

    def frame() -> dict[str, str]:
        bundle = bar.make_tasks_table(bar.tasks)._repr_mimebundle_((), ())
        return bundle | {"text/html": bundle["text/html"] + curve.svg()}

    handle = display(frame(), raw=True, display_id=True)
    return lambda: handle.update(frame(), raw=True)
