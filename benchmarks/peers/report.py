"""The table and the chart."""

from __future__ import annotations

from pathlib import Path

from .contenders import CONTENDERS, FLOOR, TORCH, Contender
from .race import Result
from .work import TITLES

Column = dict[str, Result]
_OURS, _PEER, _INK = "#d9541e", "#8c9bab", "#222222"


def _ratio(rate: float, column: Column) -> str:
    if not column[TORCH.name].rate:
        return "?"
    ratio = rate / column[TORCH.name].rate
    return f"{ratio:,.{0 if ratio >= 10 else 1}f}×"


def _ahead(rate: float, column: Column) -> list[str]:
    peers = [each.name for each in CONTENDERS if not each.ours and each is not FLOOR]
    return [name for name in peers if name in column and column[name].rate > rate]


def _cell(contender: Contender, column: Column) -> str:
    if (result := column.get(contender.name)) is None:
        return "\N{EN DASH}"
    if result.absence:
        return result.absence
    text = f"{result.rate:,.0f} ({_ratio(result.rate, column)})"
    if contender.ours and (ahead := _ahead(result.rate, column)):
        return f"{text}, **behind {'; '.join(ahead)}**"
    return text


def table(results: dict[str, Column]) -> str:
    rows = [["Samples a second (against torch)", *(TITLES[name] for name in results)]]
    rows += [
        [contender.name, *(_cell(contender, column) for column in results.values())]
        for contender in CONTENDERS
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def notes(results: dict[str, Column]) -> str:
    """Each row's version, fastest ways, failures, and how its work differs from torch's."""
    lines = []
    for contender in CONTENDERS:
        own = {name: col[contender.name] for name, col in results.items() if contender.name in col}
        if not own or contender.version is None:
            continue
        parts = [f"- **{contender.name}** ({contender.distribution} {contender.version})."]
        for name, result in own.items():
            if not result.absence:
                span = f"{min(result.rates):,.0f} to {max(result.rates):,.0f}"
                parts.append(f"{TITLES[name]}: {result.way}; {span}.")
            parts += [f"{TITLES[name]} failed: {problem}." for problem in result.problems]
        if contender.difference:
            parts.append(f"Its work differs: {contender.difference}.")
        lines.append(" ".join(parts))
    return "\n".join(lines)


def chart(results: dict[str, Column], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, NullFormatter
    from PIL import Image

    figure = Figure((1.8 + 3 * len(results), 4.4), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (name, column) in zip(panels, results.items(), strict=True):
        rates = [result.rate for result in column.values() if result.rate]
        left, top = min(rates, default=1) / 2, max(rates, default=1)
        axes.set(xscale="log", xlim=(left, top * (top / left) ** 0.2), title=TITLES[name])
        for place, contender in enumerate(CONTENDERS):
            result = column.get(contender.name)
            colour = _INK if contender is FLOOR else _OURS if contender.ours else _PEER
            rate = result.rate if result else 0
            if rate:
                # Dots, since a bar's length means nothing on a log scale.
                axes.plot([left, rate], [place, place], color=colour, linewidth=0.6)
                axes.plot(rate, place, "o", color=colour, markersize=8)
            axes.annotate(
                _ratio(rate, column) if rate else _cell(contender, column),
                (rate or left, place),
                (7, 0),
                textcoords="offset points",
                va="center",
                fontsize=9,
                bbox={"color": "white", "pad": 0.5},
            )
        if floor := column[FLOOR.name].rate:
            axes.axvline(floor, color=_INK, linestyle="--", linewidth=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(CONTENDERS)), [contender.name for contender in CONTENDERS])
    panels[0].set_ylim(len(CONTENDERS) - 0.4, -0.6)
    figure.supxlabel("Samples a second on a log scale, labelled against torch", fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, format="png")
    Image.open(path).convert("RGB").quantize(64).save(path, "PNG", optimize=True)
