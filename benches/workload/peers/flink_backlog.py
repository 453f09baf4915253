#!/usr/bin/env python3
"""A backlog of a benchmark job in Flink SQL, in streaming mode. Needs apache-flink and Java.

    flink_backlog.py revenue LANDING STATE

Reads every NDJSON file in LANDING (the apache-flink package has no Parquet format) and
writes CSV to STATE/output. All the work is done in the JVM. Flink drops conflicts and too-late
rows without a record. Its watermark is also its lateness limit, so windows and unpaid orders
come out a day later, or here when the input ends.
"""

import argparse
import os
import signal
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pyflink.common import Configuration
from pyflink.java_gateway import get_gateway
from pyflink.table import EnvironmentSettings, TableEnvironment

MAX_FUTURE = timedelta(hours=1)
JVM_ARGS = "-Xms20g -Xmx20g -Xmn3g -XX:+UseParallelGC -XX:+UseTransparentHugePages"
SCHEMAS = {
    "purchases": "event_id STRING, event_time TIMESTAMP_LTZ(3), user_id BIGINT, country STRING,"
    " amount DECIMAL(12, 2), shard INT",
    "orders": "order_id STRING, user_id BIGINT, order_time TIMESTAMP_LTZ(3), total DECIMAL(12, 2), shard INT",
    "payments": "payment_id STRING, order_id STRING, user_id BIGINT, pay_time TIMESTAMP_LTZ(3),"
    " amount DECIMAL(12, 2), `method` STRING, shard INT",
}
SETTINGS = {
    "parallelism.default": "2",
    "jobmanager.rpc.address": "127.0.0.1",
    "jobmanager.bind-host": "127.0.0.1",
    "taskmanager.host": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
    "rest.address": "127.0.0.1",
    "rest.bind-address": "127.0.0.1",
    "restart-strategy.type": "none",
    "pipeline.object-reuse": "true",
    "state.backend.type": "hashmap",
    "execution.checkpointing.interval": "60 s",
    "execution.checkpointing.min-pause": "60 s",
    "table.local-time-zone": "UTC",
    "table.exec.state.ttl": "27 h",
}


def define_events(env: TableEnvironment, args: argparse.Namespace, source: str, key: str, when: str) -> None:
    """Defines SOURCE as the first row of each id, less those from the future."""
    folder: Path = args.landing / source
    if not any(folder.glob("*.ndjson")):
        raise SystemExit(f"no NDJSON files in {folder}")
    plausible = f"{when} <= TO_TIMESTAMP_LTZ({int((args.now + MAX_FUTURE).timestamp() * 1000)}, 3)"
    # The watermark is made before any WHERE: unguarded, one wrong clock would make every row late.
    env.execute_sql(f"""
        CREATE TABLE raw_{source} (
            {SCHEMAS[source]},
            arrival AS PROCTIME(),
            WATERMARK FOR {when} AS
                CASE WHEN {plausible} THEN {when} - INTERVAL '24' HOUR ELSE TO_TIMESTAMP_LTZ(0, 3) END
        ) WITH (
            'connector' = 'filesystem', 'path' = '{folder.resolve().as_uri()}',
            'format' = 'json', 'json.timestamp-format.standard' = 'ISO-8601'
        )
    """)
    env.execute_sql(f"""
        CREATE VIEW {source} AS
        SELECT * FROM (
            SELECT *, ROW_NUMBER() OVER (PARTITION BY {key} ORDER BY arrival) AS copy
            FROM raw_{source} WHERE {plausible}
        ) WHERE copy = 1
    """)


def revenue(env: TableEnvironment, args: argparse.Namespace) -> str:
    define_events(env, args, "purchases", "event_id", "event_time")
    return """
        SELECT window_start, window_end, country, SUM(amount) AS revenue, COUNT(*) AS purchases
        FROM TUMBLE(TABLE purchases, DESCRIPTOR(event_time), INTERVAL '1' HOUR)
        GROUP BY window_start, window_end, country
    """


def orders(env: TableEnvironment, args: argparse.Namespace) -> str:
    define_events(env, args, "orders", "order_id", "order_time")
    define_events(env, args, "payments", "payment_id", "pay_time")
    return """
        SELECT o.order_id, o.user_id, CAST(o.order_time AS TIMESTAMP(3)) AS order_time, o.total,
               p.payment_id, CAST(p.pay_time AS TIMESTAMP(3)) AS pay_time, p.amount, p.`method`
        FROM orders o LEFT JOIN payments p
          ON p.user_id = o.user_id AND p.order_id = o.order_id
         AND p.pay_time BETWEEN o.order_time AND o.order_time + INTERVAL '2' HOUR
    """


def stop() -> None:
    """Waits for the JVM, so that time(1) counts its CPU and memory."""
    gateway = get_gateway()
    jvm = gateway.jvm.ProcessHandle.current().pid()
    gateway.shutdown()
    os.kill(jvm, signal.SIGTERM)
    os.waitpid(jvm, 0)


def main() -> None:
    started = time.perf_counter()
    jobs = {"revenue": revenue, "orders": orders}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("landing", type=Path)
    parser.add_argument("state", type=Path)
    parser.add_argument("--now", type=datetime.fromisoformat, default=datetime.now(UTC))
    parser.add_argument("--conf", action="append", default=[], metavar="KEY=VALUE", help="override a Flink setting")
    args = parser.parse_args()

    os.environ.setdefault("JVM_ARGS", JVM_ARGS)
    state = args.state.resolve().as_uri()
    config = Configuration()
    config.set_string("execution.checkpointing.dir", f"{state}/checkpoint")
    for key, value in (SETTINGS | dict(pair.split("=", 1) for pair in args.conf)).items():
        config.set_string(key, value)
    try:
        env = TableEnvironment.create(
            EnvironmentSettings.new_instance().in_streaming_mode().with_configuration(config).build()
        )
        query = jobs[args.job](env, args)
        env.execute_sql(f"""
            CREATE TABLE results WITH ('connector' = 'filesystem', 'path' = '{state}/output', 'format' = 'csv')
            AS {query}
        """).wait()
    finally:
        stop()
    print(f"{time.perf_counter() - started:.3f}")


if __name__ == "__main__":
    main()
