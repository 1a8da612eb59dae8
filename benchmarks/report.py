"""Measurements as Markdown tables and a chart."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.measure import Measurement

Grid = dict[str, dict[str, Measurement]]  # by workload, then by engine


def write(results: Sequence[Measurement], folder: Path, device: str) -> None:
    text = as_text(results, device)
    (folder / "results.md").write_text(text)
    print("\n" + text)
    if (compared := _compared(_grid(results))) and find_spec("matplotlib"):
        _chart(compared, folder / "results.png", _machine(device))


def as_text(results: Sequence[Measurement], device: str) -> str:
    grid = _grid(results)
    sections = [_machine(device), _measurements(results), _ratios(_compared(grid)), *_checks(grid)]
    return "\n\n".join(sections) + "\n"


def _grid(results: Sequence[Measurement]) -> Grid:
    grid: Grid = {}
    for result in results:
        grid.setdefault(result.workload, {})[result.engine] = result
    return grid


def _compared(grid: Grid) -> Grid:
    return {name: row for name, row in grid.items() if name in (*workloads.NAMES, "wide")}


def _machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name, threads = torch.cpu.get_capabilities()["cpu_name"], torch.get_num_threads()
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}), {threads} threads, torch {torch.__version__}"


def _is_ours(engine: str) -> bool:
    return engine.startswith("rollout")


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _measurements(results: Sequence[Measurement]) -> str:
    return _table(
        ["workload", "engine", "tokens", "seconds", "tokens/s", "peak MB"],
        [
            [m.workload, m.engine, m.tokens, f"{m.seconds:.1f}", f"{m.rate:.1f}", round(m.peak_mb)]
            for m in results
        ],
    )


def _ratios(grid: Grid) -> str:
    lines = []
    for name, row in grid.items():
        peers = [row[engine] for engine in row if not _is_ours(engine)]
        for ours in (row[engine] for engine in row if _is_ours(engine) and peers):
            best = max(peers, key=lambda peer: peer.rate)
            tune, hf = row.get("torchtune"), row.get("transformers")
            speed = f"{ours.rate / tune.rate:.2f}" if tune else ""
            memory = f"{ours.peak_mb / hf.peak_mb:.2f}" if hf else ""
            lead = f"{ours.rate / best.rate:.2f} ({best.engine})"
            share = f"{ours.share:.0%}" if ours.share else ""
            lines.append([name, ours.engine, share, speed, lead, memory])
    header = [
        "workload",
        "engine",
        "share of the limit",
        "speed / torchtune",
        "speed / fastest peer",
        "memory / transformers",
    ]
    return _table(header, lines)


def _checks(grid: Grid) -> list[str]:
    lines = []
    if len(cache := grid.get("cache", {})) == 2:
        ratio = cache["rollout-padded"].rate / cache["no-cache"].rate
        lines.append(f"On uniform, the padded layout is {ratio:.1f} times as fast as no cache.")
    for engine, high in grid.get("capped-high", {}).items():
        low = grid["capped-low"][engine]
        lines.append(
            f"On capped, {engine} takes {high.seconds / low.seconds:.2f} times as long with the "
            f"high cap, for {high.tokens} tokens against {low.tokens}."
        )
    for name in workloads.NAMES:
        for engine, many in grid.get(f"{name} x10", {}).items():
            few = grid[f"{name} x1"][engine]
            lines.append(
                f"On {name}, ten times the prompts take {many.seconds / few.seconds:.1f} times as "
                f"long, and {many.peak_mb - few.peak_mb:+.0f} MB."
            )
    return lines


def _chart(grid: Grid, path: Path, machine: str) -> None:
    from matplotlib.figure import Figure

    engines = list(dict.fromkeys(engine for row in grid.values() for engine in row))
    figure = Figure(figsize=(2 + 2.1 * len(grid), 3.0), layout="constrained")
    panels = figure.subplots(1, len(grid), sharey=True, squeeze=False)[0]
    for axes, (name, row) in zip(panels, grid.items(), strict=True):
        rates = [row[engine].rate if engine in row else 0 for engine in engines]
        colours = ["#1f6feb" if _is_ours(engine) else "#9aa4af" for engine in engines]
        bars = axes.barh(engines, rates, color=colours)
        axes.bar_label(bars, [f"{rate:.0f}" if rate else "not run" for rate in rates], padding=2)
        axes.set(title=name, xticks=[], xlim=(0, 1.25 * max(rates)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(f"Tokens per second: {machine}", fontsize=10)
    figure.savefig(path, dpi=110)
