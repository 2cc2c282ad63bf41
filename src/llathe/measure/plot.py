"""Plots a comparison: speed against whichever setting the tests sweep."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from llathe.errors import RequestError, require_extra
from llathe.measure.bench import label
from llathe.measure.compare import Comparison, Test, varied_settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

AXES = {
    "n_prompt": "prompt tokens",
    "n_depth": "depth in tokens",
    "n_ubatch": "tokens a step",
    "n_batch": "batch size",
    "n_threads": "threads",
    "n_gen": "tokens decoded",
}
MOST_TICKS = 12


class Plot:
    """A plot to be saved at `path`. Its arguments are checked before anything is measured."""

    def __init__(self, path: Path, tests: Sequence[Test]) -> None:
        if path.suffix.lower() not in (".png", ".svg"):
            raise RequestError(f"a plot's name ends in .png or .svg, and {path} does not")
        if not path.parent.is_dir():
            raise RequestError(f"there is no folder {path.parent} for the plot")
        require_extra("plot", "matplotlib", "--plot")
        longest = {field: max(map(len, _sweeps(tests, field)), default=0) for field in AXES}
        self._path, self._field = path, max(AXES, key=longest.__getitem__)
        if not longest[self._field]:
            raise RequestError("a plot needs several values of -p, -d, -ub, -b, -t or -n")

    def save(self, comparisons: Sequence[Comparison], names: Sequence[str]) -> None:
        self.draw(comparisons, names).savefig(self._path, dpi=150)

    def draw(self, comparisons: Sequence[Comparison], names: Sequence[str]) -> "Figure":
        """A panel for each sweep, since prompts and decoding share no scale."""
        from matplotlib.figure import Figure

        tests = [comparison.test for comparison in comparisons]
        sweeps = _sweeps(tests, self._field)
        across = math.ceil(math.sqrt(len(sweeps)))
        down = math.ceil(len(sweeps) / across)
        figure = Figure((5.5 * across, 3.8 * down), layout="constrained")
        settings = [
            field for field in varied_settings(tests) if field not in (self._field, "model")
        ]
        for number, sweep in enumerate(sweeps, 1):
            axes, test = figure.add_subplot(down, across, number), tests[sweep[0]]
            shape = {**test, self._field: 0 if self._field == "n_depth" else "N"}
            words = [Path(str(test["model"])).name, label(shape)]
            title = ", ".join([*words, *(f"{field} {test[field]}" for field in settings)])
            axes.set_title(title, fontsize="medium", parse_math=False, wrap=True)
            self._draw_sweep(axes, [comparisons[index] for index in sweep], names)
        return figure

    def _draw_sweep(self, axes: "Axes", sweep: list[Comparison], names: Sequence[str]) -> None:
        """Medians, in a band from the slowest run to the fastest."""
        x = [int(comparison.test[self._field]) for comparison in sweep]
        sides = [c.baseline for c in sweep], [c.candidate for c in sweep]
        for name, runs, marker in zip(names, sides, "so", strict=True):
            (line,) = axes.plot(x, list(map(median, runs)), marker=marker, label=name)
            low, high = list(map(min, runs)), list(map(max, runs))
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        least = next(value for value in x if value)
        if x[-1] >= 8 * least and x[-1] - x[-2] > x[-1] / 3:
            # Values that double, perhaps after a 0, which a plain logarithm cannot show.
            axes.set_xscale("symlog", base=2, linthresh=least, linscale=0.5)
            axes.autoscale()
        ticks = x[:: math.ceil(len(x) / MOST_TICKS)]
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.set(xlabel=AXES[self._field], ylabel="tokens a second", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()


def _sweeps(tests: Sequence[Test], field: str) -> list[list[int]]:
    """Indices of two or more tests that differ only in the number `field`, in its order."""
    groups: dict[frozenset[object], list[int]] = defaultdict(list)
    for index, test in enumerate(tests):
        if isinstance(test.get(field), int):
            groups[frozenset(item for item in test.items() if item[0] != field)].append(index)
    sweeps = (sorted(group, key=lambda index: tests[index][field]) for group in groups.values())
    return [sweep for sweep in sweeps if tests[sweep[0]][field] != tests[sweep[-1]][field]]
