"""Whether a run costs more as a store ages, or as taken files pile up in the landing folder.

runs:  1,500 runs of both workload jobs, each on half an hour of events, so state expires from about run 55 on.
       Landing files are deleted once taken.
files: a run of one new file, with and without 100,000 taken files beside it.
"""

import json
import os
import shutil
from datetime import timedelta
from itertools import count
from pathlib import Path
from statistics import mean

from common import START, Cost, Engine, Table, Ticks, arguments, expect, job_sql, median_of, scaled, scratch

JOBS = ("revenue", "orders")
STRETCHES = 15
RUNS_A_STRETCH = 100
TAKEN_FILES = 100_000
FILES_A_FOLDER = 1_000
REPEATS = 9


def live_files(engine: Engine) -> int:
    return json.loads(engine.command("verify", "--log-format", "json").stderr.splitlines()[-1])["files"]


def many_runs(table: Table, binary: str, folder: Path, stretch: int, seed: int) -> None:
    engine = Engine.inside(folder, binary, "\n".join(map(job_sql, JOBS)))
    ticks, seconds = Ticks(rate=1, seed=seed, seconds=1800), list[float]()
    for first in range(0, STRETCHES * stretch, stretch):
        with scratch(folder) as written:
            for job in JOBS:
                ticks.write(job, written, range(first, first + stretch))
            for tick in range(first, first + stretch):
                shutil.rmtree(engine.landing)
                seconds.append(engine.run(ticks.deliver(written, engine.landing, tick)).seconds)
        latest = seconds[first:]
        label = f"Runs {first + 1:,} to {first + stretch:,}, mean"
        table.row(label, f"{mean(latest) * 1000:.0f}", f"{max(latest) * 1000:.0f}", live_files(engine))
    early, late = mean(seconds[stretch : 3 * stretch]), mean(seconds[-2 * stretch :])
    label = f"The last {2 * stretch} against runs {stretch + 1} to {3 * stretch}"
    table.row(label, f"{late * 1000:.0f} / {early * 1000:.0f} = {late / early:.2f}x", "", "")


def run_beside(binary: str, folder: Path, taken: int) -> Cost:
    """A run of one new file, in a landing folder that holds `taken` others."""
    engine, numbers = Engine.inside(folder, binary, job_sql("revenue")), count()
    now = START + timedelta(minutes=1)

    def land() -> None:
        number = next(numbers)
        path = engine.landing / f"purchases/{number // FILES_A_FOLDER:04}/{number:07}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"event_id,event_time,user_id,country,amount,shard\ne{number},{START.isoformat()},1,US,1,0\n")
        os.utime(path, (START.timestamp(), START.timestamp()))

    def one_more() -> Cost:
        land()
        return engine.run(now)

    for _ in range(taken):
        land()
    engine.run(now)
    cost = median_of(REPEATS, one_more)
    expect("purchases", engine.value("SELECT sum(purchases) FROM hourly_revenue"), taken + REPEATS)
    return cost


def many_files(table: Table, binary: str, folder: Path, taken: int) -> None:
    few = run_beside(binary, folder / "few", 1).seconds
    table.row("A run of one file, median", f"{few * 1000:.0f}", "", "")
    many = run_beside(binary, folder / "many", taken).seconds
    table.row(f"The same beside {taken:,} taken files", f"{many * 1000:.0f}", "", "")
    table.row("What those files add", f"{(many - few) * 1000:.0f}", "", "")


def main() -> None:
    args = arguments(__doc__, ("runs", "files"), "the number of runs and of files")
    with Table("Work", "Milliseconds", "Worst, ms", "Live files") as table:
        if "runs" in args.only:
            with table.attempt("Many runs"), scratch() as folder:
                many_runs(table, args.binary, folder, scaled(RUNS_A_STRETCH, args.scale), args.seed)
        if "files" in args.only:
            with table.attempt("Many files"), scratch() as folder:
                many_files(table, args.binary, folder, scaled(TAKEN_FILES, args.scale))


if __name__ == "__main__":
    main()
