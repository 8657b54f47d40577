"""Results: kept by section in results.json, and drawn from there into docs/performance.md and its chart."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

CHARTED = {
    "bind, auto": ("nnservice, bind, engine=auto", "#0072b2", "o"),
    "bind, default": ("nnservice, bind, default engine", "#56b4e9", "D"),
    "Triton": ("Triton, C++ backend", "#e69f00", "s"),
    "MLServer": ("MLServer", "#cc79a7", "^"),
}


def micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


@dataclass
class Results:
    """What one section measured."""

    machine: str = ""
    rows: list[dict[str, str]] = field(default_factory=list)
    targets: list[dict[str, str]] = field(default_factory=list)
    text: str = ""
    """Markdown, from a section that makes its own tables."""
    chart: dict[str, dict[str, float]] = field(default_factory=dict)

    def target(self, work: str, figure: str, target: str, met: bool | None) -> None:
        verdict = "not measured" if met is None else "met" if met else "**missed**"
        self.targets.append({"Work": work, "Figure": figure, "Target": target, "Result": verdict})

    def faster(self, work: str, ours: float, theirs: float, factor: float, whom: str) -> None:
        figure = f"{theirs / ours:.2f}x: {micro(ours)} µs against {micro(theirs)}"
        self.target(work, figure, f"{factor:g}x {whom}", theirs >= factor * ours)

    def within(self, work: str, ours: float, base: float, factor: float, whom: str, plus: float = 0.0) -> None:
        slack = f" + {plus * 1e6:g} µs" if plus else ""
        figure = f"{ours / base:.2f}x: {micro(ours)} µs against {micro(base)}"
        self.target(work, figure, f"at most {factor:g}x{slack} of {whom}", ours <= factor * base + plus)


def table(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    numeric = [all(re.fullmatch(r"[\d.,]*[x%]?", row.get(column, "")) for row in rows) for column in columns]
    lines = [columns, ["---:" if right else "---" for right in numeric]]
    lines += [[row.get(column, "") for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def load(path: Path) -> dict[str, Results]:
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {name: Results(**results) for name, results in stored.items()}


def save(sections: dict[str, Results], path: Path) -> None:
    stored = {name: asdict(results) for name, results in sections.items()}
    path.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n")


def fill(page: str, sections: dict[str, Results]) -> str:
    """Rewrite what lies between each `<!-- results: NAME -->` and the next `<!-- end -->`."""
    machines: dict[str, list[str]] = {}
    for name, results in sections.items():
        machines.setdefault(results.machine, []).append(name)
    targets = [target for results in sections.values() for target in results.targets]
    blocks = {name: results.text or table(results.rows) for name, results in sections.items()}
    blocks["targets"] = table(targets)
    blocks["machine"] = "\n\n".join(
        machine if len(machines) == 1 else f"{', '.join(names)}: {machine}" for machine, names in machines.items()
    )
    return re.sub(
        r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{blocks.get(found[2]) or 'Not measured.'}\n{found[3]}",
        page,
        flags=re.DOTALL,
    )


def draw(sections: dict[str, Results], path: Path) -> None:
    works = {title: times for results in sections.values() for title, times in results.chart.items()}
    if not works:
        return
    titles = sorted(works, key=lambda title: -works[title]["in process"])
    figure = Figure(figsize=(8.5, 1.4 + 0.3 * len(titles)), layout="constrained")
    axes = figure.subplots()
    for key, (label, colour, marker) in reversed(CHARTED.items()):
        ratios = [works[title].get(key, math.nan) / works[title]["in process"] for title in titles]
        axes.plot(ratios, titles, marker, color=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Median round trip, over that of the fastest engine in process. Left is better.")
    axes.grid(color="0.9")
    axes.legend(loc="lower right", reverse=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
