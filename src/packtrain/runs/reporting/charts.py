"""Computes the geometry of the HTML report's line charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

WIDTH = 400
HEIGHT = 170
_MAX_POINTS = 400


@dataclass(frozen=True)
class ChartLine:
    label: str
    color_index: int
    points: Sequence[tuple[float, float]]
    has_markers: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart in pixel coordinates, with the origin at the top left. A tick is a (position, label) pair."""

    title: str
    lines: list[ChartLine]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def build_chart(title: str, lines: Sequence[ChartLine], last_step: int, include_zero: bool = False) -> Chart | None:
    """Return the chart of `lines`, whose points are (step, value) pairs, or None if they have no points.

    The x-axis ends at `last_step`. If `include_zero` is set, the y-axis starts at or below 0.
    """
    downsampled = [(line, _downsample_points(line.points)) for line in lines if line.points]
    if not downsampled:
        return None
    values = np.concatenate([points[:, 1] for _, points in downsampled])
    min_value, max_value = _compute_axis_range(values, include_zero)
    y_interval = _round_tick_interval((max_value - min_value) / 4)
    first_tick = math.floor(min_value / y_interval)
    last_tick = math.ceil(max_value / y_interval)
    x_interval = max(int(_round_tick_interval(last_step / 5)), 1)
    x_scale = WIDTH / last_step
    y_scale = -HEIGHT / ((last_tick - first_tick) * y_interval)
    origin = np.array([0, last_tick * y_interval])
    pixel_lines = [
        replace(line, points=((points - origin) * (x_scale, y_scale)).round(1).tolist()) for line, points in downsampled
    ]
    x_ticks = [(round(step * x_scale, 1), f"{step:,}") for step in range(0, last_step + 1, x_interval)]
    y_ticks = [
        (round((tick - last_tick) * y_interval * y_scale, 1), _format_tick_label(tick * y_interval))
        for tick in range(first_tick, last_tick + 1)
    ]
    return Chart(title, pixel_lines, x_ticks, y_ticks)


def _compute_axis_range(values: np.ndarray, include_zero: bool) -> tuple[float, float]:
    """Return the minimum and maximum of `values`, widened if they are equal."""
    min_value = min(values.min(), 0) if include_zero else values.min()
    max_value = values.max()
    if not math.isclose(min_value, max_value, rel_tol=1e-6):
        return min_value, max_value
    if min_value == 0:
        return 0, 1
    return min_value - abs(min_value) / 10, max_value + abs(max_value) / 10


def _downsample_points(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """Return the means of at most `_MAX_POINTS` equal buckets of `points`, with shape [buckets, 2]."""
    values = np.array(points, dtype=float)
    return np.array([bucket.mean(0) for bucket in np.array_split(values, min(len(values), _MAX_POINTS))])


def _round_tick_interval(min_interval: float) -> float:
    """Round `min_interval` up to 1, 2 or 5 times a power of ten."""
    magnitude = 10.0 ** math.floor(math.log10(min_interval))
    return next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_interval)


def _format_tick_label(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3:
        return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-")
    return f"{value:.5g}"
