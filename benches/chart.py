"""Draw docs/performance.svg from the tables of docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot, ticker

DOCS = Path(__file__).resolve().parents[1] / "docs"
GROUPS = (
    "Pipelines", "ONNX models", "Other ONNX models", "Light networks", "Segmentation",
    "Gates and attention", "Transformers", "Quantised models", "Dynamically quantised models",
    "Recurrent networks", "Layers",
)  # fmt: skip
SERIES = {"1 thread": ("#2f6fde", "o"), "2 threads": ("#e08a1e", "D")}


def ratios(page: str, title: str) -> list[dict[str, float]]:
    """For each series, by case, from the first table under a heading."""
    table = page.split(f"# {title}\n")[1].split("\n| case |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| (.+?) \|.*\*\*([\d.]+)\*\*.*\*\*([\d.]+)\*\*", table, re.MULTILINE)
    return [{name: float(cells[place]) for name, *cells in rows} for place in range(len(SERIES))]


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    found = {group: ratios(page, group) for group in GROUPS}
    heights = [len(tables[0]) + 1 for tables in found.values()]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rowband", "font.size": 9})
    figure, panels = pyplot.subplots(
        len(GROUPS), figsize=(8, 19), sharex=True, height_ratios=heights, layout="constrained"
    )
    for panel, (group, tables) in zip(panels, found.items(), strict=True):
        for (label, (colour, marker)), table in zip(SERIES.items(), tables, strict=True):
            panel.plot(table.values(), list(table), marker, color=colour, label=label, alpha=0.8)
        panel.axvspan(0.5, 1, color="#fbe3e3")
        panel.set(xscale="log", xlim=(0.5, 16), ylim=(len(tables[0]) - 0.3, -0.7))
        panel.set_title(group, loc="left", weight="bold")
        panel.grid(color="#e3e6ea")
    panels[0].legend()
    panels[-1].set_xticks([0.5, 1, 1.5, 2, 3, 4, 8, 16])
    panels[-1].xaxis.set(major_formatter="{x:g}×", minor_locator=ticker.NullLocator())
    panels[-1].set_xlabel("speed against the fastest peer on each case; red is a loss")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
