"""The geometry of a chart, which `templates/chart.svg.jinja` draws as inline SVG."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, floor, log10

from pytest_modeleval.report.blocks import Chart, Point

_COST_PADDING_FACTOR = 1.3
_ACCURACY_PADDING_TENTHS = 0.3
_MAX_COST_TICK_COUNT = 6
# The tick values within one decade, from the densest set to the sparsest.
_TICK_MANTISSAS = ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1,))


class ChartLayout:
    """The axes of `chart` in SVG coordinates. The cost axis is logarithmic, because models differ by large factors."""

    width, height = 420, 270
    left, right, top, bottom = 44, 408, 14, 226

    def __init__(self, chart: Chart) -> None:
        costs = [point.cost for point in chart.points]
        accuracies = [point.accuracy for point in chart.points]
        self._min_cost = min(costs) / _COST_PADDING_FACTOR
        self._max_cost = max(costs) * _COST_PADDING_FACTOR
        self._min_tenths = max(0, floor(min(accuracies) * 10 - _ACCURACY_PADDING_TENTHS))
        self._max_tenths = min(10, ceil(max(accuracies) * 10 + _ACCURACY_PADDING_TENTHS))

    @property
    def accuracy_ticks(self) -> list[float]:
        """The multiples of 0.1 on the accuracy axis."""
        return [tenths / 10 for tenths in range(self._min_tenths, self._max_tenths + 1)]

    @property
    def cost_ticks(self) -> list[float]:
        """The densest round values on the cost axis whose labels do not overlap."""
        exponents = range(floor(log10(self._min_cost)), ceil(log10(self._max_cost)))
        for mantissas in _TICK_MANTISSAS:
            values = (mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas)
            ticks = [value for value in values if self._min_cost <= value <= self._max_cost]
            if len(ticks) <= _MAX_COST_TICK_COUNT:
                break
        return ticks

    def get_x(self, cost: float) -> float:
        """Return the horizontal coordinate of `cost`."""
        fraction = log10(cost / self._min_cost) / log10(self._max_cost / self._min_cost)
        return round(self.left + (self.right - self.left) * fraction, 1)

    def get_y(self, accuracy: float) -> float:
        """Return the vertical coordinate of `accuracy`."""
        fraction = (accuracy * 10 - self._min_tenths) / (self._max_tenths - self._min_tenths)
        return round(self.bottom - (self.bottom - self.top) * fraction, 1)

    def build_step_path(self, points: Sequence[Point]) -> str:
        """Return the SVG path data that joins consecutive `points` by a horizontal and a vertical line."""
        coordinates = [(self.get_x(point.cost), self.get_y(point.accuracy)) for point in points]
        return "".join(f"M{x} {y}H{next_x}V{next_y}" for (x, y), (next_x, next_y) in pairwise(coordinates))
