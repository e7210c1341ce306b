"""Draws the README's chart from the tables in docs/performance.md."""

import re

from manual import DOCS

# The command of each table, its title, and the column with the best peer.
PANELS = (
    ("models.py", "Images: over the fastest exporter", "best exporter"),
    ("language.py --work all", "Transformers: over the fastest peer", "best peer"),
    ("training.py", "Training: over the faster eager layout", "best eager"),
)


def gains(command: str, column: str) -> tuple[str, dict[str, float]]:
    """The processor, and each row's ratio."""
    text = (DOCS / "performance.md").read_text()
    block = text.partition(f"<!-- {command} -->\n")[2].partition("<!-- end -->")[0]
    header, _, *rows = (re.split(r" *\| *", it)[1:-1] for it in re.findall(r"(?m)^\|.*", block))
    ratios = {row[0]: float(row[header.index(column)].removesuffix("x")) for row in rows}
    return re.split(r", torch", block.strip())[0], ratios


def draw() -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, (command, title, column) in zip(figure.subplots(1, 3), PANELS, strict=True):
        machine, ratios = gains(command, column)
        names = sorted(ratios, key=ratios.get)
        colours = ["#2a78b5" if ratios[it] >= 1 else "#c0504d" for it in names]
        bars = axes.barh(names, [ratios[it] for it in names], color=colours)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlim=(0, 1.2 * max(ratios.values())), xticks=[1], xticklabels=["equal"])
        axes.set_title(title, fontsize=10, fontweight="bold")
        axes.set_xlabel(machine, color="#555555")
        axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchplan"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
