"""Rows a second of a PostgreSQL sink, beside psql's COPY of the same rows into a table with the same indexes.

Starts PostgreSQL on loopback, with `initdb`, `postgres` and `psql` from the PATH. For root it runs as nobody, who
must be able to read those programs. Ticks are taken without the sink, so a timed run does nothing but deliver.
"""

import os
import pwd
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import (
    LOOPBACK,
    RATE,
    Cost,
    Engine,
    Failure,
    Table,
    Ticks,
    arguments,
    expect,
    free_port,
    job_sql,
    measure,
    scaled,
    scratch,
    server,
)

MODES = ("upsert", "append")
LOADS = {"first load": range(2), "into a table with rows": range(2, 3)}  # and the ticks before each
SINK = "CREATE SINK delivery FROM order_payments WITH (url = '${{PG_URL}}', table = '{mode}_sink', mode = '{mode}');"


def psql(sql: str) -> Cost:
    return measure("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", sql, os.environ["PG_URL"])


def is_ready() -> bool:
    try:
        return bool(psql("SELECT 1"))
    except Failure:
        return False


@contextmanager
def postgres() -> Iterator[None]:
    """A server with default settings, at $PG_URL."""
    for name in [name for name in os.environ if name.startswith("PG")]:
        del os.environ[name]
    port, user = free_port(), pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
    os.environ["PG_URL"] = f"postgresql://bench@{LOOPBACK}:{port}/postgres?sslmode=disable"
    with scratch() as folder:
        if user is not None:
            os.chown(folder, user, -1)
        initdb = ["initdb", "-D", "data", "--username=bench", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        subprocess.run(initdb, cwd=folder, user=user, stdout=subprocess.DEVNULL, check=True)
        with server(["postgres", "-D", "data", "-h", LOOPBACK, "-p", port, "-k", ""], is_ready, folder / "log", user):
            yield


def plain_copy(mode: str, after_revision: int, path: Path) -> tuple[int, Cost]:
    """Copies the rows that the sink just wrote into its twin. Returns their number and the cost."""
    rows = f"FROM {mode}_sink WHERE revision > {after_revision}"
    psql(f"\\copy (SELECT * {rows}) TO '{path}'")
    psql(f"CREATE TABLE IF NOT EXISTS {mode}_plain (LIKE {mode}_sink INCLUDING ALL)")
    count = int(psql(f"SELECT count(*) {rows}").stdout)
    psql("CHECKPOINT")
    return count, psql(f"\\copy {mode}_plain FROM '{path}'")


def time_mode(table: Table, mode: str, binary: str, ticks: Ticks, folder: Path) -> None:
    without = Engine.inside(folder / mode, binary, job_sql("orders"))
    sinking = Engine(binary, folder / mode / "sink.sql", without.landing, without.store)
    sinking.pipeline.write_text(job_sql("orders") + SINK.format(mode=mode))
    delivered = 0
    for label, numbers in LOADS.items():
        for tick in numbers:
            without.run(ticks.deliver(folder / "ticks", without.landing, tick))
        psql("CHECKPOINT")
        sink = sinking.run(ticks.end(numbers[-1]))
        pairs = "SELECT count(payment_id) FROM "
        expect("pairs", int(psql(f"{pairs}{mode}_sink").stdout), without.value(f"{pairs}order_payments"))
        rows, plain = plain_copy(mode, delivered, folder / "rows.tsv")
        delivered = int(psql(f"SELECT max(revision) FROM {mode}_sink").stdout)
        rates = (f"{rows / cost.seconds:,.0f}" for cost in (sink, plain))
        table.row(
            f"`{mode}`, {label}", f"{rows:,}", *rates, f"{plain.seconds / sink.seconds:.2f}", f"{sink.peak_mib:.0f}"
        )


def main() -> None:
    args = arguments(__doc__, MODES, "the event rate")
    ticks = Ticks(scaled(RATE, args.scale), args.seed)
    with postgres(), scratch() as folder:
        ticks.write("orders", folder / "ticks", range(sum(map(len, LOADS.values()))))
        with Table("Load", "Rows", "Sink, rows/s", "psql, rows/s", "Sink / psql", "Peak, MiB") as table:
            for mode in args.only:
                with table.attempt(f"`{mode}`"):
                    time_mode(table, mode, args.binary, ticks, folder)


if __name__ == "__main__":
    main()
