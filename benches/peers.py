"""Latecomer beside the hand-tuned DuckDB job: each row is one run of workload/compare.py."""

import re
import sys
from dataclasses import dataclass

from common import RATE, WORKLOAD, Table, arguments, output, scaled

JOBS = ("revenue", "orders")
FORMATS = {"parquet": "Parquet", "ndjson": "NDJSON"}
FIGURES = re.compile(r"mean (\S+) s, worst (\S+) s, peak (\S+) MiB")


@dataclass(frozen=True)
class Row:
    label: str
    options: str
    rate: int = RATE


def in_each_format(name: str, label: str, options: str) -> dict[str, Row]:
    return {
        f"{name}-{job}-{ending}": Row(f"{label}, {job}, {title}", f"{job} --format {ending} {options}")
        for job in JOBS
        for ending, title in FORMATS.items()
    }


ROWS = (
    in_each_format("cold", "Cold tick after 10", "")
    | in_each_format("backlog", "Backlog of 10", "--history 0 --timed 1 --ticks-per-run 10")
    | {f"steady-{job}": Row(f"Steady state, {job}", f"{job} --tick-seconds 1800 --history 60", 200) for job in JOBS}
    | {f"after150-{job}": Row(f"Cold tick after 150, {job}", f"{job} --history 150 --no-check") for job in JOBS}
)


def main() -> None:
    args = arguments(__doc__, ROWS, "the event rate")
    with Table("Work", "Mean, s", "Worst, s", "Peak, MiB", "DuckDB's mean, s", "Speed-up") as table:
        for row in (ROWS[name] for name in args.only):
            options = [*row.options.split(), f"--rate={scaled(row.rate, args.scale)}", f"--seed={args.seed}"]
            with table.attempt(row.label):
                report = output(sys.executable, WORKLOAD / "compare.py", args.binary, *options)
                ours, theirs = FIGURES.findall(report)
                table.row(row.label, *ours, theirs[0], f"{report.split()[-1]}x")


if __name__ == "__main__":
    main()
