#!/usr/bin/env python3
"""Hourly revenue from all Parquet landing files in one DuckDB query. Needs duckdb.

Prints the total, or nothing if the query runs out of memory.
"""

import argparse
import tempfile
from pathlib import Path

import duckdb

# A conflicting copy is always a cent dearer than the first row, so min() picks the first.
QUERY = """
    SELECT date_trunc('hour', make_timestamp(micros)), country, sum(amount), count(*)
    FROM (SELECT event_id::UUID, epoch_us(event_time) AS micros, country, min(amount) AS amount
          FROM read_parquet(?) WHERE event_time < '2030-01-01' GROUP BY ALL)
    GROUP BY ALL
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("landing", type=Path)
    parser.add_argument("--memory-limit", default="2GB")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as spill:
        settings = {"autoinstall_known_extensions": False, "memory_limit": args.memory_limit, "temp_directory": spill}
        with duckdb.connect(config=settings) as db:
            db.execute("SET enable_progress_bar = false; SET preserve_insertion_order = false")
            try:
                rows = db.execute(QUERY, [f"{args.landing}/purchases/*.parquet"]).fetchall()
            except duckdb.OutOfMemoryException:
                return
    print(sum(revenue for _, _, revenue, _ in rows))


if __name__ == "__main__":
    main()
