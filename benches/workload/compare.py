#!/usr/bin/env python3
"""Times cold latecomer runs beside the hand-tuned DuckDB job on the same files, and checks the results.

    compare.py BINARY revenue                          # 5 timed ticks after 10 earlier ones
    compare.py BINARY orders --format ndjson
    compare.py BINARY revenue --history 100 --no-check # the cost of a large state
    compare.py BINARY revenue --history 0 --timed 1 --ticks-per-run 10     # a backlog

Other options go to generate.py. The last line is the speed-up: DuckDB's time over latecomer's.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import duckdb

HERE = Path(__file__).parent
KEYS = {"purchases": "event_id", "orders": "order_id", "payments": "payment_id"}
VIEWS = {"revenue": "hourly_revenue", "orders": "order_payments"}
OURS = {
    "revenue": "SELECT window_start, country, revenue, purchases FROM hourly_revenue",
    "orders": "SELECT order_id, payment_id, total, amount FROM order_payments WHERE payment_id IS NOT NULL",
}
# A conflicting copy is always a cent dearer than the first row, so min() picks the first.
EXPECTED = {
    "revenue": """SELECT date_trunc('hour', event_time), country, sum(amount), count(*)
        FROM (SELECT event_id, event_time::TIMESTAMPTZ AS event_time, country, min(amount::DECIMAL(12, 2)) AS amount
              FROM purchases WHERE year(event_time::TIMESTAMPTZ) < 2030 GROUP BY ALL) GROUP BY ALL""",
    "orders": """SELECT DISTINCT order_id, payment_id, total::DECIMAL(12, 2), amount::DECIMAL(12, 2)
        FROM orders JOIN payments USING (order_id, user_id)
        WHERE pay_time::TIMESTAMPTZ BETWEEN order_time::TIMESTAMPTZ AND order_time::TIMESTAMPTZ + INTERVAL 2 HOUR""",
}


def measure(command: list[object]) -> tuple[float, float]:
    """Wall seconds and peak resident MiB of one process."""
    os.sync()
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def check(binary: str, job: str, folder: Path, ending: str) -> None:
    """The view must equal a one-shot query over all files, less the rows listed as too late."""
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": str(folder / "spill")})
    db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def export(name: str, sql: str) -> str:
        with open(folder / f"{name}.parquet", "wb") as out:
            subprocess.run(
                [binary, "query", "--store", folder / "store", sql, "--format", "parquet"], stdout=out, check=True
            )
        return f"'{folder / name}.parquet'"

    for source in (path.name for path in (folder / "landing").iterdir()):
        key = KEYS[source]
        counts = f"(SELECT {key}, count(*) AS n FROM {{}} WHERE {key} IN (SELECT {key} FROM {source}_too_late) GROUP BY {key})"
        # A copy from past the dedup horizon is listed too, though its first row was counted.
        refused = export(
            source,
            f"SELECT t.{key} FROM {counts.format(source + '_too_late')} t "
            f"JOIN {counts.format(source)} a ON a.{key} = t.{key} AND a.n = t.n",
        )
        [(share,)] = db.sql(
            f"SELECT count(*) / (SELECT count(*) FROM '{folder}/landing/{source}/*.{ending}') FROM {refused}"
        ).fetchall()
        if share > 0.002:
            sys.exit(f"wrong: {share:.2%} of {source} is listed as too late")
        db.execute(
            f"CREATE VIEW {source} AS FROM '{folder}/landing/{source}/*.{ending}' "
            f"WHERE {key}::TEXT NOT IN (FROM {refused})"
        )
    db.execute(f"CREATE TABLE expected AS {EXPECTED[job]}; CREATE VIEW ours AS FROM {export('ours', OURS[job])}")
    [(wrong,)] = db.sql(
        "SELECT count(*) FROM ((FROM expected EXCEPT ALL FROM ours) UNION ALL (FROM ours EXCEPT ALL FROM expected))"
    ).fetchall()
    if wrong:
        sys.exit(f"wrong: {wrong} rows of {VIEWS[job]} differ from a one-shot query")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary")
    parser.add_argument("job", choices=VIEWS)
    parser.add_argument("--history", type=int, default=10, help="runs before the timed ones")
    parser.add_argument("--timed", type=int, default=5)
    parser.add_argument("--ticks-per-run", type=int, default=1)
    parser.add_argument("--format", choices=["parquet", "ndjson"], default="parquet")
    parser.add_argument("--no-check", action="store_true", help="also deletes files once taken, to save disk")
    args, generator_args = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        figures: dict[str, list[tuple[float, float]]] = {"latecomer": [], "duckdb": []}
        landing, step = folder / "landing", args.ticks_per_run
        for run in range(args.history + args.timed):
            now = subprocess.check_output(
                [
                    sys.executable,
                    HERE / "generate.py",
                    args.job,
                    landing,
                    "--format",
                    args.format,
                    "--ticks",
                    f"{run * step}:{(run + 1) * step}",
                    *generator_args,
                ],
                text=True,
            ).split()[-1]
            figures["latecomer"].append(
                measure(
                    [
                        args.binary,
                        "run",
                        HERE / f"{args.job}.sql",
                        "--store",
                        folder / "store",
                        "--var",
                        f"landing={landing}",
                        "--now",
                        now,
                    ]
                )
            )
            figures["duckdb"].append(
                measure(
                    [sys.executable, HERE / "peers/duckdb_tick.py", args.job, landing, folder / "duckdb", "--now", now]
                )
            )
            if args.no_check:
                shutil.rmtree(landing)
        if not args.no_check:
            check(args.binary, args.job, folder, args.format)

    # The mean, not the median: a run that pays for a merge must count.
    seconds = {}
    for engine, runs in figures.items():
        times, memory = zip(*runs[args.history :])
        seconds[engine] = mean(times)
        print(f"{engine}: mean {mean(times):.2f} s, worst {max(times):.2f} s, peak {max(memory):.0f} MiB")
    print(f"{seconds['duckdb'] / seconds['latecomer']:.2f}")


if __name__ == "__main__":
    main()
