"""Results as Markdown."""

from collections.abc import Callable
from statistics import median

from tools.benchmark.check import IDENTICAL
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.results import Result, Row

LEGEND = """\
Figures are medians over the rounds, with the lowest and highest in brackets. A ratio is the median
of each round's own. CPU time and PSS are summed over all processes. PSNR is against the fitting
rule done with Pillow: the median, then the 5th percentile. `webdataset` and `energon` use Pillow,
`webdataset-draft` adds its `draft`, and `spdl` uses torchvision. `dataloader` is a TrainStream in a
stock DataLoader. `limit` only decodes the JPEGs."""

Columns = dict[str, Callable[[Row], str]]


def markdown(result: Result) -> str:
    rows = [row for row in result.rows if row.in_play]
    parts = [f"## {result.work}", result.about]
    if rows and result.work == "soak":
        parts += _soak(rows[0])
    elif rows:
        columns = _columns(result.work, rows)
        parts.append(_table(list(columns), [[cell(r) for cell in columns.values()] for r in rows]))
    notes = [
        f"- {row.contender}: "
        + (f"failed: {row.failed}" if row.failed else f"skipped: {row.skipped}")
        for row in result.rows
        if not row.in_play
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _columns(work: str, rows: list[Row]) -> Columns:
    columns: Columns = {
        "Contender": lambda row: row.contender,
        "Workers": lambda row: "default" if row.workers is None else str(row.workers),
        "Samples/s": lambda row: _spread(_figures(row, "samples_per_second"), ",.0f"),
        "CPU ms/sample": lambda row: _spread(_figures(row, "cpu_per_sample", 1e3), "#.3g"),
        "Peak PSS, MB": lambda row: _spread(_figures(row, "peak_pss", 1e-6), ",.0f"),
    }
    if work == "gil":
        return columns | {"Slow-down": lambda row: _spread(_figures(row, "slowdown"), ".1%")}
    if work == "index":
        columns["Seconds"] = lambda row: _spread(_figures(row, "seconds"), ".2f")
        columns["Start-up, s"] = lambda row: _spread(_figures(row, "start_up"), ".2f")
    elif work == "small":
        columns["Bytes"] = lambda row: "identical"  # or it would have failed
    else:
        columns["PSNR, dB"] = _psnr

    named = {row.contender: row for row in rows}
    peers = [row for row in rows if CONTENDERS[row.contender].peer]
    if "webdataset" in named:
        columns["x webdataset"] = _ratio_to(named["webdataset"])
    if peers:
        best = max(peers, key=lambda row: median(_figures(row, "samples_per_second")))
        if best.contender != "webdataset":
            columns[f"x best peer ({best.contender})"] = _ratio_to(best)
    if "limit" in named:
        columns["x limit"] = _ratio_to(named["limit"])
    return columns


def _ratio_to(other: Row) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        rates = (_figures(each, "samples_per_second") for each in (row, other))
        return f"{median(ours / theirs for ours, theirs in zip(*rates, strict=True)):.2f}"

    return cell


def _psnr(row: Row) -> str:
    if not row.psnr:
        return ""
    if row.psnr["fifth_percentile"] == IDENTICAL:
        return "identical"
    return ", ".join(f"{value:.1f}" for value in row.psnr.values())


def _soak(row: Row) -> list[str]:
    rates, memory = _figures(row, "samples_per_second"), _figures(row, "peak_pss", 1e-6)
    lines = [[str(n + 1), f"{rates[n]:,.0f}", f"{memory[n]:,.0f}"] for n in range(len(rates))]
    growth = f"From the second tenth to the last: {memory[-1] - memory[1]:+.1f} MB."
    return [_table(["Tenth", "Samples/s", "Peak PSS, MB"], lines), growth]


def _figures(row: Row, name: str, unit: float = 1) -> list[float]:
    return [run[name] * unit for run in row.runs]


def _spread(values: list[float], style: str) -> str:
    middle = format(median(values), style)
    return f"{middle} ({min(values):{style}} to {max(values):{style}})" if values[1:] else middle


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )
