#!/usr/bin/env python3
"""One scheduled run of a benchmark job, hand-written for DuckDB. Needs duckdb.

    duckdb_tick.py revenue LANDING STATE --now 2026-03-01T10:46:00Z

Takes the Parquet or NDJSON files it has not seen and commits everything in one transaction to
STATE/JOB.duckdb. Each source's table of accepted events is also its dedup and join state, so an
event is written once; state expires by raising the oldest revision that a run scans. Ids are kept
as UUIDs. A value that does not parse fails the run.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb

Db = duckdb.DuckDBPyConnection

MAX_FUTURE = timedelta(hours=1)
OUT_OF_ORDER = timedelta(minutes=1)
IDLE_TIMEOUT = timedelta(hours=2)
LATENESS = timedelta(hours=24)
PAY_WITHIN = timedelta(hours=2)
RETENTION = MAX_FUTURE + PAY_WITHIN + LATENESS
BASE_MEMORY = 200_000_000
MEMORY_PER_INPUT_BYTE = {".parquet": 5, ".ndjson": 2}
NO_WATERMARK = datetime(1970, 1, 1)


@dataclass(frozen=True)
class Source:
    name: str
    key: str
    time: str
    columns: dict[str, str]


@dataclass(frozen=True)
class Run:
    now: datetime
    revision: int
    oldest_revision: int
    watermark: datetime  # as it stood when the run began


@dataclass(frozen=True)
class Job:
    sources: list[Source]
    oldest_on_time: Callable[[datetime], datetime]
    update_view: Callable[[Db, Run, datetime], None]


PURCHASES = Source(
    "purchases",
    "event_id",
    "event_time",
    {
        "event_id": "UUID",
        "event_time": "TIMESTAMP",
        "user_id": "BIGINT",
        "country": "TEXT",
        "amount": "DECIMAL(12, 2)",
        "shard": "INT",
    },
)
ORDERS = Source(
    "orders",
    "order_id",
    "order_time",
    {
        "order_id": "UUID",
        "user_id": "BIGINT",
        "order_time": "TIMESTAMP",
        "total": "DECIMAL(12, 2)",
        "shard": "INT",
    },
)
PAYMENTS = Source(
    "payments",
    "payment_id",
    "pay_time",
    {
        "payment_id": "UUID",
        "order_id": "UUID",
        "user_id": "BIGINT",
        "pay_time": "TIMESTAMP",
        "amount": "DECIMAL(12, 2)",
        "method": "TEXT",
        "shard": "INT",
    },
)


def create_table(db: Db, name: str, columns: dict[str, str]) -> None:
    definitions = ", ".join(f"{column} {kind}" for column, kind in columns.items())
    db.execute(f"CREATE TABLE IF NOT EXISTS {name} ({definitions}, revision INT)")


def begin(db: Db, now: datetime) -> Run:
    db.execute("""
        BEGIN;
        CREATE TABLE IF NOT EXISTS files (source TEXT, name TEXT);
        CREATE TABLE IF NOT EXISTS runs (revision INT, clock TIMESTAMP, watermark TIMESTAMP);
        CREATE TABLE IF NOT EXISTS shards (
            source TEXT, shard INT, newest TIMESTAMP, last_seen TIMESTAMP, PRIMARY KEY (source, shard));
    """)
    [(last, oldest, watermark)] = db.execute("SELECT max(revision), min(revision), max(watermark) FROM runs").fetchall()
    return Run(now, (last or 0) + 1, oldest or 1, watermark or NO_WATERMARK)


def claim_new_files(db: Db, source: Source, landing: Path) -> list[Path]:
    seen = {name for (name,) in db.execute(f"SELECT name FROM files WHERE source = '{source.name}'").fetchall()}
    files = sorted(
        path
        for path in (landing / source.name).glob("[!._]*")
        if path.suffix in MEMORY_PER_INPUT_BYTE and path.name not in seen
    )
    db.execute(f"INSERT INTO files SELECT '{source.name}', unnest({[path.name for path in files]}::TEXT[])")
    return files


def load(db: Db, source: Source, files: list[Path], run: Run, oldest_on_time: datetime) -> None:
    """Fills new_SOURCE with the valid rows, so that rowid is the order of arrival."""
    # Going through epoch_us avoids ICU's slow cast from TIMESTAMPTZ.
    typed = ", ".join(
        f"make_timestamp(epoch_us({column})) AS {column}" if kind == "TIMESTAMP" else f"{column}::{kind} AS {column}"
        for column, kind in source.columns.items()
    )
    payload = ", ".join(column for column in source.columns if column not in (source.key, "shard"))
    db.execute(f"CREATE TEMP TABLE new_{source.name} AS FROM {source.name} LIMIT 0")
    for suffix in dict.fromkeys(path.suffix for path in files):
        paths = [str(path) for path in files if path.suffix == suffix]
        scan = f"read_parquet({paths})" if suffix == ".parquet" else f"read_ndjson({paths}, columns = {source.columns})"
        db.execute(f"""
            INSERT INTO new_{source.name}
            SELECT *, hash({payload}), {source.time} < '{oldest_on_time}', {run.revision}
            FROM (SELECT {typed} FROM {scan})
            WHERE {source.time} <= '{run.now + MAX_FUTURE}'
        """)


def track_shards(db: Db, source: Source, run: Run) -> datetime:
    """Returns the source's watermark: that of its slowest shard that is not idle."""
    [(newest,)] = db.execute(f"""
        INSERT INTO shards
        SELECT '{source.name}', shard, least(max({source.time}), '{run.now}'), '{run.now}'
        FROM new_{source.name} GROUP BY shard
        ON CONFLICT DO UPDATE SET newest = greatest(newest, excluded.newest), last_seen = excluded.last_seen;

        SELECT min(newest) FROM shards WHERE source = '{source.name}' AND last_seen >= '{run.now - IDLE_TIMEOUT}';
    """).fetchall()
    return max(newest - OUT_OF_ORDER, run.watermark) if newest else run.watermark


def accept(db: Db, source: Source, run: Run) -> None:
    """Stores the first row of each id, and leaves in new_SOURCE the rows the view is to see."""
    name, key = source.name, source.key
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE repeats AS
        WITH known AS MATERIALIZED (
            SELECT {key}, fingerprint FROM {name} SEMI JOIN new_{name} USING ({key})
            WHERE revision >= {run.oldest_revision}
        ), repeated AS (
            SELECT {key} FROM (SELECT {key} FROM new_{name} UNION ALL SELECT {key} FROM known)
            GROUP BY {key} HAVING count(*) > 1
        ), copies AS MATERIALIZED (
            SELECT *, rowid AS arrival FROM new_{name} SEMI JOIN repeated USING ({key})
        ), firsts AS (
            SELECT {key}, min(arrival) AS arrival, arg_min(fingerprint, arrival) AS fingerprint
            FROM (SELECT {key}, fingerprint, arrival FROM copies UNION ALL SELECT *, -1 FROM known)
            GROUP BY {key}
        )
        SELECT c.*, c.fingerprint <> f.fingerprint AS conflicts
        FROM copies c JOIN firsts f USING ({key}) WHERE c.arrival > f.arrival;

        INSERT INTO {name}_conflicts SELECT * EXCLUDE (arrival, conflicts) FROM repeats WHERE conflicts;
        DELETE FROM new_{name} WHERE rowid IN (SELECT arrival FROM repeats);
        INSERT INTO {name} FROM new_{name};
        INSERT INTO {name}_too_late FROM new_{name} WHERE too_late;
        DELETE FROM new_{name} WHERE too_late;
    """)


def update_revenue(db: Db, run: Run, _watermark: datetime) -> None:
    db.execute(f"""
        CREATE TABLE IF NOT EXISTS hourly_revenue (
            window_start TIMESTAMP, country TEXT, revenue DECIMAL(38, 2), purchases BIGINT, revision INT,
            PRIMARY KEY (window_start, country));

        INSERT INTO hourly_revenue
        SELECT date_trunc('hour', event_time), country, sum(amount), count(*), {run.revision}
        FROM new_purchases GROUP BY 1, 2
        ON CONFLICT DO UPDATE SET
            revenue = revenue + excluded.revenue, purchases = purchases + excluded.purchases,
            revision = excluded.revision;
    """)


def update_order_payments(db: Db, run: Run, watermark: datetime) -> None:
    order = {column: ORDERS.columns[column] for column in ("order_id", "user_id", "order_time", "total")}
    payment = {column: PAYMENTS.columns[column] for column in ("payment_id", "pay_time", "amount", "method")}
    create_table(db, "paid_orders", order | payment)
    create_table(db, "unpaid_orders", order)
    order_columns = ", ".join(f"o.{column}" for column in order)
    pair = f"{order_columns}, {', '.join(f'p.{column}' for column in payment)}, {run.revision}"
    matches = f"""p.order_id = o.order_id AND p.user_id = o.user_id
        AND p.pay_time BETWEEN o.order_time AND o.order_time + INTERVAL '{PAY_WITHIN}'"""
    was_due, is_due = run.watermark - PAY_WITHIN, watermark - PAY_WITHIN
    fell_due = f"order_time >= '{was_due}' AND order_time < '{is_due}'"
    came_overdue = f"revision = {run.revision} AND order_time < '{was_due}'"
    db.execute(f"""
        CREATE VIEW IF NOT EXISTS order_payments AS FROM paid_orders UNION ALL BY NAME FROM unpaid_orders;

        -- New payments with old and new orders, then new orders with old payments.
        INSERT INTO paid_orders
        SELECT {pair} FROM orders o JOIN new_payments p ON {matches}
        WHERE o.revision >= {run.oldest_revision} AND NOT o.too_late
        UNION ALL
        SELECT {pair} FROM payments p JOIN new_orders o ON {matches}
        WHERE p.revision >= {run.oldest_revision} AND p.revision < {run.revision} AND NOT p.too_late;

        DELETE FROM unpaid_orders WHERE order_id IN (SELECT order_id FROM paid_orders WHERE {came_overdue});
    """)
    for due in (fell_due, came_overdue):
        db.execute(f"""
            INSERT INTO unpaid_orders
            SELECT {order_columns}, {run.revision}
            FROM (FROM orders WHERE {due} AND NOT too_late) o
            ANTI JOIN (FROM paid_orders WHERE {due}) USING (order_id)
        """)


JOBS = {
    "revenue": Job([PURCHASES], lambda w: (w - LATENESS).replace(minute=0, second=0, microsecond=0), update_revenue),
    "orders": Job([ORDERS, PAYMENTS], lambda w: w - LATENESS, update_order_payments),
}


def tick(db: Db, job: Job, landing: Path, now: datetime) -> None:
    run = begin(db, now)
    files = [claim_new_files(db, source, landing) for source in job.sources]
    if not any(files):
        db.execute("ROLLBACK")
        return
    # With room for the new rows only, the scan of the state reuses buffers, which is much faster.
    needed = sum(path.stat().st_size * MEMORY_PER_INPUT_BYTE[path.suffix] for paths in files for path in paths)
    db.execute(f"SET memory_limit = '{BASE_MEMORY + needed}B'")
    watermarks = []
    for source, paths in zip(job.sources, files, strict=True):
        for table in (source.name, f"{source.name}_conflicts", f"{source.name}_too_late"):
            create_table(db, table, source.columns | {"fingerprint": "UBIGINT", "too_late": "BOOLEAN"})
        load(db, source, paths, run, job.oldest_on_time(run.watermark))
        watermarks.append(track_shards(db, source, run))
        accept(db, source, run)
    watermark = min(watermarks)
    job.update_view(db, run, watermark)
    db.execute(f"""
        INSERT INTO runs VALUES ({run.revision}, '{now}', '{watermark}');
        DELETE FROM runs WHERE clock < '{watermark - RETENTION}';
        COMMIT;
    """)


def main() -> None:
    started = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("landing", type=Path)
    parser.add_argument("state", type=Path)
    parser.add_argument("--now", type=datetime.fromisoformat, required=True)
    args = parser.parse_args()

    args.state.mkdir(parents=True, exist_ok=True)
    with duckdb.connect(args.state / f"{args.job}.duckdb", config={"autoinstall_known_extensions": False}) as db:
        # Joins run as written: the hash table holds the new rows and the state streams past it.
        db.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        # Otherwise the checkpoint writes the new row groups a second time, to fill them up.
        db.execute("SET max_vacuum_tasks = 0")
        tick(db, JOBS[args.job], args.landing, args.now.astimezone(UTC).replace(tzinfo=None))
    print(f"{time.perf_counter() - started:.3f}")


if __name__ == "__main__":
    main()
