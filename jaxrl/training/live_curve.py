"""The training return so far, as a small picture that needs no plotting library."""

import math

import numpy as np

_WIDTH, _HEIGHT = 520, 150  # Pixels.
_LEFT, _MARGIN, _BOTTOM = 70, 10, 24
_MOST_POINTS = 256


class LiveCurve:
    """It keeps the latest return in each of a fixed number of stretches of the run."""

    def __init__(self, total: int) -> None:
        self._total = max(total, 1)
        self._points: dict[int, tuple[int, float]] = {}

    def add(self, step: int, mean_return: float) -> None:
        if math.isfinite(mean_return):
            self._points[step * _MOST_POINTS // self._total] = step, mean_return

    def svg(self) -> str:
        """Empty until there is a line to draw. It takes its colour from the notebook's theme."""
        if len(self._points) < 2:
            return ""
        steps, returns = np.array(list(self._points.values())).T
        low, high, right, bottom = returns.min(), returns.max(), _WIDTH - _MARGIN, _HEIGHT - _BOTTOM
        x = _LEFT + (right - _LEFT) * np.minimum(steps / self._total, 1)
        y = bottom - (bottom - _MARGIN) * ((returns - low) / (high - low) if high > low else np.full_like(x, 0.5))
        labels = [(_LEFT - 6, y.min() + 4, f"{high:.4g}"), (right, _HEIGHT - 6, f"{self._total:,} steps")]
        labels += [(_LEFT - 6, bottom + 4, f"{low:.4g}")] * bool(high > low)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" role="img" '
            'aria-label="training return" font-family="sans-serif" font-size="12" text-anchor="end">'
            f'<path d="M{_LEFT} {_MARGIN}V{bottom}H{right}" fill="none" stroke="currentColor" opacity="0.4"/>'
            f'<polyline points="{" ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True))}" '
            'fill="none" stroke="#1f77b4" stroke-width="1.5"/>'
            + "".join(f'<text x="{a}" y="{b:.0f}" fill="currentColor">{text}</text>' for a, b, text in labels)
            + "</svg>"
        )
