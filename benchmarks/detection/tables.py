"""Markdown tables from whatever results there are. Only the half that is asked for is read."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import mean

from benchmarks.detection.plan import VARIANTS, Result
from oddflow.training.evaluation.compare import VERDICT
from oddflow.training.evaluation.metrics import RATES, interval
from oddflow.training.evaluation.tables import (
    HEADINGS,
    LABELS,
    TEST_THRESHOLD_NOTE,
    Table,
    false_alarm_cell,
    mean_and_spread,
    percent,
)

BySet = dict[str, list[Result]]
HEADLINE = ("auc", "recall_at_0.01")
HEADLINE_TITLE = "AUC / recall at 1% false alarms"


def markdown(results: list[Result], modes: list[str], half: str) -> str:
    results = [result | result[half] for result in results]
    makers = {"main": _main, "dirty": _dirty, "ablations": _ablations}
    tables = [table for mode in modes for table in makers[mode](results) if table.rows]
    if not tables:
        return "No results yet."
    about = f"The {half} half, {results[0]['preset']} preset, effort {results[0]['effort']:g}."
    return "\n\n".join([f"{about} ± is the standard deviation over seeds.", *map(_render, tables)])


def _render(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join([table.title, "", *(f"| {' | '.join(row)} |" for row in rows)])


def _by_set(results: list[Result], keep: Callable[[Result], bool]) -> BySet:
    groups = defaultdict(list)
    for result in filter(keep, results):
        groups[result["set"]].append(result)
    return dict(sorted(groups.items()))


def _pair(rows: list[dict[str, float]], keys: tuple[str, ...] = HEADLINE) -> str:
    return " / ".join(percent(mean(row[key] for row in rows)) for key in keys) if rows else "-"


def _over_sets(groups: BySet, sets: list[str], detector: str, key: str) -> list[float]:
    """The mean over sets for each seed that has them all, so that no set counts for more."""
    by_seed = defaultdict(list)
    for runs in groups.values():
        for run in runs:
            by_seed[run["seed"]].append(run["mean"][detector][key])
    return [mean(values) for values in by_seed.values() if len(values) == len(sets)]


def _headline(groups: BySet, sets: list[str], detector: str) -> list[str]:
    cells = [_pair([run["mean"][detector] for run in groups.get(name, [])]) for name in sets]
    overall = (mean_and_spread(_over_sets(groups, sets, detector, key)) for key in HEADLINE)
    return [*cells, " / ".join(overall)]


def _main(results: list[Result]) -> Iterator[Table]:
    if not (groups := _by_set(results, lambda result: result["kind"] == "main")):
        return
    sets = list(groups)
    detectors = list(groups[sets[0]][0]["mean"])
    yield Table(
        f"{HEADLINE_TITLE}, as means over classes and seeds:",
        ["Detector", *sets, "Mean"],
        [[LABELS[name], *_headline(groups, sets, name)] for name in detectors],
    )

    def overall(detector: str, key: str) -> str:
        has_it = key in groups[sets[0]][0]["mean"][detector]
        values = _over_sets(groups, sets, detector, key) if has_it else []
        return percent(mean(values) if values else None)

    yield Table(
        f"Every metric, as a mean over the sets (\\{TEST_THRESHOLD_NOTE.rstrip('.')}):",
        ["Detector", *(heading.replace("*", "\\*") for heading in HEADINGS.values())],
        [[LABELS[name], *(overall(name, key) for key in HEADINGS)] for name in detectors],
    )
    yield _false_alarms(groups)
    yield _classes(groups, detectors)
    yield _training(groups)


def _false_alarms(groups: BySet) -> Table:
    header, rows = ["Set", "Normal flows"], []
    for rate in RATES:
        header += [f"Set to {100 * rate:g}%", "Each seed", "Recall"]
    for name, runs in groups.items():
        flows = runs[0]["normal_flows"]
        row = [name, f"{flows:,}"]
        for rate in RATES:
            counts = [run["false_alarms"][VERDICT][f"set_to_{rate}"]["count"] for run in runs]
            # Every seed meets the same flows, so pooling them would narrow the interval falsely.
            row += [
                false_alarm_cell(
                    round(mean(counts), 1), flows, interval(round(mean(counts)), flows)
                ),
                ", ".join(map(str, counts)),
                _pair([run["mean"][VERDICT] for run in runs], (f"recall_set_to_{rate}",)),
            ]
        rows.append(row)
    return Table("The verdict's false alarms: mean count, rate and 95% interval:", header, rows)


def _classes(groups: BySet, detectors: list[str]) -> Table:
    rows = []
    for name, runs in groups.items():
        for label, first in runs[0]["classes"].items():
            measured = [run["classes"][label]["detectors"] for run in runs]
            cells = [_pair([row[detector] for row in measured]) for detector in detectors]
            rows.append([name, label, f"{first['flows']:,}", *cells])
    header = ["Set", "Class", "Flows", *(LABELS[name] for name in detectors)]
    return Table(f"{HEADLINE_TITLE}, for each class:", header, rows)


def _training(groups: BySet) -> Table:
    rows = []
    for name, runs in groups.items():
        machines = defaultdict(list)
        for run in runs:
            if run["cost"]:
                machines[run["cost"]["on"]].append(run["cost"])
        costs = [
            f"{max(cost['seconds'] for cost in costs):.0f} s, "
            f"{max(cost['peak_bytes'] for cost in costs) / 1e9:.2f} GB ({machine})"
            for machine, costs in machines.items()
        ]
        rows.append([name, str(len(runs)), "; ".join(costs) or "-"])
    header = ["Set", "Seeds", "Training"]
    title = "The longest training time and highest peak memory:"
    return Table(title, header, rows)


def _dirty(results: list[Result]) -> Iterator[Table]:
    clean = {(run["set"], run["seed"]): run for run in results if run["kind"] == "main"}
    groups = _by_set(results, lambda r: r["kind"] == "dirty" and (r["set"], r["seed"]) in clean)

    def change(runs: list[Result], mixed_in: bool, key: str) -> str:
        """Clean and dirty, as means over each run's classes of that kind, then over runs."""
        pairs = []
        for run in runs:
            if names := [name for name in run["classes"] if (name in run["planted"]) == mixed_in]:
                sides = (clean[run["set"], run["seed"]]["classes"], run["classes"])
                pairs.append([mean(s[n]["detectors"][VERDICT][key] for n in names) for s in sides])
        if not pairs:
            return "-"
        before, after = map(mean, zip(*pairs, strict=True))
        return f"{percent(before)} to {percent(after)} ({100 * (after - before):+.1f})"

    if len(groups) > 1:
        groups["All"] = [run for runs in groups.values() for run in runs]
    rows = [
        [
            name,
            str(len(runs)),
            f"{mean(sum(run['planted'].values()) for run in runs):.0f}",
            *(change(runs, mixed_in, key) for mixed_in in (False, True) for key in HEADLINE),
            f"{mean(sum(run['listed']) for run in runs):.1f} of "
            f"{mean(len(run['listed']) for run in runs):.0f}",
        ]
        for name, runs in groups.items()
    ]
    header = ["Set", "Runs", "Planted flows"]
    header += [f"{kind}: {HEADINGS[key]}" for kind in ("Others", "Mixed in") for key in HEADLINE]
    title = "The verdict, from clean training to training with 1% anomalies:"
    yield Table(title, [*header, "Listed flows that were planted"], rows)


def _ablations(results: list[Result]) -> Iterator[Table]:
    results = [result for result in results if result["kind"] in VARIANTS]
    sets, rows = sorted({result["set"] for result in results}), []
    for variant, network in VARIANTS.items():
        if groups := _by_set(results, lambda result, name=variant: name in result["mean"]):
            label = "none" if variant == network else f"`{variant}`"
            runs = str(sum(map(len, groups.values())))
            rows.append([LABELS[network], label, runs, *_headline(groups, sets, variant)])
    header = ["Network", "Ablation", "Runs", *sets, "Mean"]
    yield Table(f"{HEADLINE_TITLE}, for each network alone:", header, rows)
