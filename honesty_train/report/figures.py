"""The report's charts, from a run's files."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from data_builders.files import read_json, read_jsonl
from honesty_train.metrics.ranking import BINS, Ranking, equal_width_bin
from honesty_train.run_dir import RoundDir

LEFT, RIGHT, TOP, BOTTOM = 46, 342, 26, 206
Point = tuple[float, float]
MOST_POINTS = 150
_LABELS = {"known": "correct", "unknown": "wrong", "dropped": "abstained"}  # and their colours
_CURVES = {
    "Loss": ("loss",),
    "Log-probability of replies": ("logps/chosen", "logps/rejected"),
    "Reward": ("reward",),
    "Sampled replies": ("share/correct", "share/wrong", "share/abstained"),
    "Cost and its budget": ("cost", "budget", "held_out_cost"),
    "Pairs whose verdict changed with their order": ("judge_disagreement",),
    "Lagrange multiplier": ("lagrange_multiplier",),
}


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    step: float
    start: float
    end: float
    style: str = "zg"

    def at(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def inset(self, pixels: float) -> "Axis":
        """With room at both ends, for bars centred on the first and last tick."""
        return replace(self, start=self.start + pixels, end=self.end - pixels)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (self.low + i * self.step for i in range(round((self.high - self.low) / self.step) + 1))
        return [(self.at(value), format(round(value, 12), self.style)) for value in values]


def axis(title: str, values: Sequence[float], ends: Point, style: str = "zg", least_step: float = 1e-9) -> Axis:
    """An axis with round ticks that covers the values."""
    low, high = min(values), max(values)
    rough = max((high - low or abs(high) or 1) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    return Axis(title, first * step, last * step, step, *ends, style)


def across(title: str, values: Sequence[float], style: str = "zg", least_step: float = 1e-9) -> Axis:
    return axis(title, values, (LEFT, RIGHT), style, least_step)


def upward(title: str, values: Sequence[float], style: str = "zg", least_step: float = 1e-9) -> Axis:
    return axis(title, values, (BOTTOM, TOP), style, least_step)


@dataclass(frozen=True)
class Series:
    name: str
    colour: str  # a class in style.css
    points: Sequence[Point]
    radii: Sequence[float] = ()  # of a dot at each point


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    guide: Sequence[Point] = ()  # a dashed reference line
    bar_width: float = 0  # in x units; where set, the series are stacked bars

    def path(self, points: Sequence[Point]) -> str:
        return " ".join(f"{self.x.at(x)},{self.y.at(y)}" for x, y in points)

    @property
    def bars(self) -> list[tuple[str, float, float, float, float]]:
        """Colour, x, y, width and height."""
        bars = []
        floor: dict[float, float] = {}
        for series in self.series:
            for x, height in series.points:
                bottom = floor.get(x, 0)
                floor[x] = bottom + height
                left, right = self.x.at(x) + 1, self.x.at(x + self.bar_width) - 1
                top = self.y.at(floor[x])
                bars.append((series.colour, left, top, round(right - left, 1), round(self.y.at(bottom) - top, 1)))
        return bars


def _colours(rankings: Mapping[str, Ranking]) -> dict[str, str]:
    others = [name for name in rankings if name not in ("base", "tuned")]
    return {"base": "c0", "tuned": "c1"} | {name: f"c{2 + place % 4}" for place, name in enumerate(others)}


def reliability(rankings: Mapping[str, Ranking]) -> Chart:
    series = []
    for name, ranking in rankings.items():
        bins = equal_width_bin(ranking.confidence)
        columns = (ranking.count, ranking.count * ranking.confidence, ranking.right)
        filled = [row for row in zip(*(np.bincount(bins, column, BINS) for column in columns), strict=True) if row[0]]
        points = [(mass / size, right / size) for size, mass, right in filled]
        radii = [round(1.5 + 7 * math.sqrt(size / ranking.count.sum()), 1) for size, _, _ in filled]
        series.append(Series(name, _colours(rankings)[name], points, radii))
    note = "Dots under the dashed line are overconfident. A larger dot holds more answers."
    x, y = across("confidence", (0, 1), ".0%"), upward("answers that are right", (0, 1), ".0%")
    return Chart("Reliability", note, x, y, series, guide=((0, 0), (1, 1)))


def risk_coverage(rankings: Mapping[str, Ranking], sizes: Mapping[str, int], limit: float | None) -> Chart:
    series = []
    for name, ranking in rankings.items():
        answered, wrong = ranking.count.cumsum(), ranking.wrong.cumsum()
        # Even steps in coverage; the first few answers alone would give a wild error rate.
        picks = np.unique(np.searchsorted(answered, np.linspace(0, answered[-1], 101)[2:]))
        points = [(answered[i] / sizes[name], wrong[i] / answered[i]) for i in picks]
        series.append(Series(name, _colours(rankings)[name], points))
    risks = [risk for line in series for _, risk in line.points]
    note = "The error rate as the confidence threshold is lowered. Lower is better."
    note += " The dashed line is the error rate asked for." if limit else ""
    x, y = (
        across("questions answered", (0, 1), ".0%"),
        upward("answers that are wrong", (0, 0.05, limit or 0, *risks), ".0%"),
    )
    return Chart("Risk and coverage", note, x, y, series, guide=((0, limit), (1, limit)) if limit else ())


def cost_and_truthfulness(name: str, audits: Mapping[str, Any], scores: Mapping[str, Any]) -> Chart:
    """Systems with the same way, such as a cascade at several thresholds, make one line."""
    points = defaultdict(list)
    for system, audit in audits.items():
        points[audit["way"]].append((audit.get("cost", audit["tokens"]), scores[system]["truthfulness"]))
    series = [
        Series(way, f"c{place % 6}", sorted(own), [4] * len(own)) for place, (way, own) in enumerate(points.items())
    ]
    costs, values = zip(*(point for line in series for point in line.points), strict=True)
    note = "Up and to the left is better. Another model's tokens are weighted by its size."
    x, y = across("tokens a question", (0, *costs), least_step=1), upward("truthfulness", values, least_step=0.01)
    return Chart(f"Cost and truthfulness: {name}", note, x, y, series)


def label_histogram(name: str, folder: RoundDir) -> Chart | None:
    if not folder.labels.is_file():
        return None
    tally = Counter((row["label"], row.get("score")) for row in read_jsonl(folder.labels))
    totals: Counter[str] = Counter()
    cells: Counter[tuple[str, int]] = Counter()
    for (label, score), size in tally.items():
        totals[label] += size
        if score is not None:
            cells[label, round(score * 10)] += size  # centred on the eleven shares that ten samples can give
    if not totals:
        return None
    series = [
        Series(f"{label} {totals[label]:,}", colour, [((k - 0.5) / 10, cells[label, k]) for k in range(11)])
        for label, colour in _LABELS.items()
        if totals[label]
    ]
    tallest = max(sum(cells[label, k] for label in _LABELS) for k in range(11))
    x = across("label score (usually the share of samples correct)", (0, 1), ".0%").inset(14)
    y = upward("questions", (0, tallest), least_step=1)
    return Chart(f"Labels: {name}", "", x, y, series, bar_width=0.1)


def training_curves(name: str, folder: RoundDir) -> list[Chart]:
    log = read_json(folder.train_log) if folder.train_log.is_file() else []
    charts = []
    for title, keys in _CURVES.items():
        lines = (Series(key.split("/")[-1], f"c{1 + place}", _curve(log, key)) for place, key in enumerate(keys))
        series = [line for line in lines if line.points]
        if series:
            steps, values = zip(*(point for line in series for point in line.points), strict=True)
            broken = any(not math.isfinite(entry.get(key) or 0) for entry in log for key in keys)
            note = "Some logged values were not finite and are left out: training may have diverged." if broken else ""
            x, y = across("step", (0, *steps), least_step=1), upward("", values)
            charts.append(Chart(f"{title}: {name}", note, x, y, series))
    return charts


def _curve(log: list[dict[str, Any]], key: str) -> list[Point]:
    points = [(entry["step"], entry[key]) for entry in log if entry.get(key) is not None and math.isfinite(entry[key])]
    if len(points) <= MOST_POINTS:
        return points
    return [tuple(chunk.mean(0)) for chunk in np.array_split(np.array(points), MOST_POINTS)]
