"""A backlog of 10 ticks beside Spark and Flink, each on this machine. Needs pyspark, apache-flink, Java and 24 GiB.

`peers.py` checks our results on the same work. Spark and Flink drop late rows, so theirs are not compared.
"""

import shutil
import sys

from common import RATE, WORKLOAD, Engine, Table, Ticks, arguments, job_sql, measure, scaled, scratch

TICKS = 10
SCRIPTS = {"Spark": "spark_tick.py", "Flink": "flink_backlog.py"}
# Flink's Python package reads no Parquet.
FORMATS = {"parquet": ("Parquet", ["Spark"]), "ndjson": ("NDJSON", ["Spark", "Flink"])}
ROWS = {f"{job}-{ending}": (job, ending) for job in ("revenue", "orders") for ending in FORMATS}


def main() -> None:
    args = arguments(__doc__, ROWS, "the event rate")
    with Table("Backlog of 10", "Seconds", "Peer", "Its seconds", "Speed-up") as table:
        for job, ending in (ROWS[name] for name in args.only):
            (title, peers), ticks = FORMATS[ending], Ticks(scaled(RATE, args.scale), args.seed, ending=ending)
            with scratch() as folder, table.attempt(f"{job}, {title}"):
                engine, now = Engine.inside(folder, args.binary, job_sql(job)), ticks.end(TICKS - 1)
                ticks.write(job, engine.landing, range(TICKS))
                ours = engine.run(now).seconds
                shutil.rmtree(engine.store)
                for peer in peers:
                    script = WORKLOAD / "peers" / SCRIPTS[peer]
                    theirs = measure(sys.executable, script, job, engine.landing, folder / peer, "--now", now).seconds
                    table.row(f"{job}, {title}", f"{ours:.2f}", peer, f"{theirs:.1f}", f"{theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
