"""A backlog of 100 revenue ticks in bounded memory, then small commands and reconcile on the store it leaves.

Every row but backlog10 needs that store, so its backlog is then run and printed too. Needs about 25 GB of disk.
"""

import sys
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import uuid4

from common import (
    RATE,
    START,
    WORKLOAD,
    Cost,
    Engine,
    Table,
    Ticks,
    arguments,
    database,
    expect,
    job_sql,
    measure,
    median_of,
    scaled,
    scratch,
)

ROWS = ("backlog10", "backlog100", "nothing", "hundred", "lookup", "status", "reconcile", "duckdb", "late")
REPEATS = 9
STAGES = ("read", "dedup", "views", "write")
LOOKUP = "SELECT * FROM hourly_revenue WHERE window_start = '2026-03-01T11:00:00Z'"


def show(table: Table, label: str, cost: Cost, note: str = "") -> None:
    table.row(label, f"{cost.seconds:.3f}", f"{cost.peak_mib:.0f}", note)


def land(engine: Engine, rows: int, time: datetime) -> None:
    """One file of new purchases."""
    database(engine.landing.parent).execute(f"""
        COPY (SELECT uuid()::TEXT AS event_id, TIMESTAMPTZ '{time}' AS event_time, range AS user_id, 'US' AS country,
                     1::DECIMAL(12, 2) AS amount, (range % 4)::INT AS shard FROM range({rows}))
        TO '{engine.landing}/purchases/{uuid4()}.parquet'
    """)


def backlog(table: Table, label: str, engine: Engine, now: datetime, *options: str) -> float:
    """Returns the nanoseconds an event."""
    cost = engine.run(now, *options)
    events = engine.value("SELECT sum(rows_read) FROM system.batches")
    nanoseconds = cost.seconds / events * 1e9
    [stages] = engine.rows(f"SELECT {', '.join(f'sum({stage}_seconds)' for stage in STAGES)} FROM system.batches")
    each = ", ".join(f"{stage} {float(spent) / events * 1e9:.0f}" for stage, spent in zip(STAGES, stages, strict=True))
    show(table, label, cost, f"{events:,} events, {nanoseconds:.0f} ns each: {each}")
    return nanoseconds


def small_commands(table: Table, only: list[str], engine: Engine, now: datetime) -> None:
    def hundred_rows() -> Cost:
        land(engine, 100, now)
        return engine.run(now)

    commands = {
        "nothing": ("A run with nothing new", lambda: engine.run(now)),
        "hundred": ("A run of 100 rows", hundred_rows),
        "lookup": ("A one-hour lookup in the view", lambda: engine.command("query", LOOKUP)),
        "status": ("`status`", lambda: engine.command("status", "--now", now.isoformat())),
    }
    for name, (label, action) in commands.items():
        if name in only:
            with table.attempt(label):
                show(table, label, median_of(REPEATS, action), f"median of {REPEATS}")


def reconciles(table: Table, only: list[str], engine: Engine, now: datetime) -> None:
    def reconcile(*options: str, status: int = 0) -> Cost:
        return engine.command("reconcile", "--now", now.isoformat(), "--memory-limit=2GB", *options, status=status)

    show(table, "`run --advance-to`, making every row FINAL", engine.close(now))
    expect("rows not FINAL", engine.value("SELECT count(*) FROM hourly_revenue WHERE result_state <> 'FINAL'"), 0)
    # The default reconcile starts from the last one that found no difference.
    if "reconcile" in only or "late" in only:
        with table.attempt(label := "`reconcile --all --memory-limit 2GB`"):
            show(table, label, reconcile("--all"), "no difference")
    if "duckdb" in only:
        with table.attempt(label := "One DuckDB query over the landing files, 2 GB limit"):
            cost = measure(sys.executable, WORKLOAD / "peers/duckdb_oneshot.py", engine.landing)
            if total := cost.stdout.strip():
                expect("revenue", engine.value("SELECT sum(revenue) FROM hourly_revenue"), Decimal(total))
            show(table, label, cost, "the same total" if total else "until it ran out of memory")
    if "late" in only:
        with table.attempt(label := "`reconcile` after one too-late row"):
            land(engine, 1, START + timedelta(minutes=30))
            engine.run(now)
            cost = reconcile(status=3)
            expect("differences", engine.value("SELECT count(*) FROM system.reconciliations"), 1)
            show(table, label, cost, "one difference, in the fullest hour")


def measure_rows(table: Table, only: list[str], binary: str, ticks: Ticks, folder: Path) -> None:
    engine = Engine.inside(folder, binary, job_sql("revenue"))
    ticks.write("revenue", engine.landing, range(10))
    short = None
    if "backlog10" in only:
        with scratch(folder) as store:
            short = backlog(
                table, "Backlog of 10", Engine(binary, engine.pipeline, engine.landing, store), ticks.end(9)
            )
    if only == ["backlog10"]:
        return
    ticks.write("revenue", engine.landing, range(10, 100))
    now = ticks.end(99)
    long = backlog(table, "Backlog of 100, `--memory-limit 1GB`", engine, now, "--memory-limit=1GB")
    if short:
        table.row("Cost an event, 100 against 10", "", "", f"{long / short:.2f}x")
    small_commands(table, only, engine, now)
    if {"reconcile", "duckdb", "late"} & set(only):
        reconciles(table, only, engine, now + timedelta(hours=26))


def main() -> None:
    args = arguments(__doc__, ROWS, "the event rate")
    with Table("Work", "Seconds", "Peak, MiB", "Note") as table, scratch() as folder:
        measure_rows(table, args.only, args.binary, Ticks(scaled(RATE, args.scale), args.seed), folder)


if __name__ == "__main__":
    main()
