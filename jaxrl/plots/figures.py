"""What the plots share: axes, literal text, line styles, and legends that fit."""

import textwrap
from typing import TYPE_CHECKING, Any

from jaxrl.messages import names
from jaxrl.system import extras

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend
else:  # Matplotlib is optional.
    Artist = Axes = Figure = Legend = Any

LABELLED = "jaxrl"  # The `gid` of our lines.
_LETTERS_PER_INCH = 14  # Of a small font, with room for the handle.
_UNDER_THE_AXIS = 0.55  # Inches, for the ticks and the label.


def new_axes(height: float = 4) -> Axes:
    return extras.load("matplotlib.pyplot", extra="plot").subplots(figsize=(7, height), layout="constrained")[1]


def literal(text: str) -> str:
    """Matplotlib takes what stands between dollars for maths."""
    return names.printable(text).replace("$", r"\$")


def line_style(index: int) -> str:
    """Colours repeat after ten lines."""
    return ["-", "--", ":", "-."][index // 10 % 4]


def root_of(ax: Axes) -> Figure:
    """Past any subfigure."""
    figure: Figure = ax.figure.figure
    return figure


def is_alone(ax: Axes) -> bool:
    """Whether its figure has no other plot than it and the panels that share its steps."""
    return ax.figure is root_of(ax) and set(ax.figure.axes) <= set(ax.get_shared_x_axes().get_siblings(ax))


def add_legend(ax: Axes, *, beneath: Axes | None = None) -> None:
    """Within the axes if it is small. Otherwise it goes beneath them or the lowest panel, and a lone figure grows."""
    figure, room = root_of(ax), ax.get_window_extent()
    # Matplotlib would leave out labels that begin with an underscore, as a class's name may.
    handles = [line for line in ax.lines if line.get_gid() == LABELLED] + ax.get_legend_handles_labels()[0]
    if not (handles := list(dict.fromkeys(handles))):
        return
    width = max(int(room.width / figure.dpi * _LETTERS_PER_INCH), 20)
    labels = [textwrap.fill(str(handle.get_label()), width, break_on_hyphens=False) for handle in handles]
    size = _legend(ax, handles, labels).get_window_extent()
    if size.width < 0.7 * room.width and size.height < 0.45 * room.height:
        return
    if beneath is not None and beneath is not ax:
        _legend(ax, [], []).remove()
        ax = beneath
    shift = extras.load("matplotlib.transforms", extra="plot").ScaledTranslation
    below = ax.transAxes + shift(0, -_UNDER_THE_AXIS, figure.dpi_scale_trans)
    columns = max(int(room.width / (1.05 * size.width)), 1)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below, "borderaxespad": 0}
    legend = _legend(ax, handles, labels, ncols=columns, frameon=False, **place)
    if is_alone(ax):
        figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
        figure.set_layout_engine(figure.get_layout_engine() or "constrained")


def _legend(ax: Axes, handles: list[Artist], labels: list[str], **options: Any) -> Legend:
    legend = ax.legend(handles, ["-"] * len(labels), fontsize="small", **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return legend
