"""One tick against a full day at peak: 1.728 billion remembered ids. Needs about 35 GB of disk and 10 minutes.

The binary itself builds the index. The events have only a counter and a time, so that their log takes little
room; the index holds hashes, and is the same for any type of key.
"""

from datetime import timedelta
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import RATE, START, Engine, Table, arguments, expect, scaled, scratch

TICKS = 24 * 60
TIMED = 5
PIPELINE = """
CREATE TABLE events (id BIGINT PRIMARY KEY, at TIMESTAMP, WATERMARK FOR at AS at - INTERVAL '5 minutes')
WITH (location = '${landing}', dedup_horizon = '25 hours');
"""


def land(folder: Path, tick: int, ids: np.ndarray, size: int) -> None:
    """An id's time is its place in the day, so that a retry is an exact copy."""
    times = pa.array(int(START.timestamp()) * 10**6 + ids // size * 60 * 10**6, pa.timestamp("us", "UTC"))
    table = pa.table({"id": ids, "at": times})
    path = folder / f"{tick:04}.parquet"
    pq.write_table(table, path, use_dictionary=False, column_encoding="DELTA_BINARY_PACKED", row_group_size=300_000)


def main() -> None:
    args = arguments(__doc__, ("day",), "the event rate")
    size, random = scaled(RATE * 60, args.scale), np.random.default_rng(args.seed)
    headings = ("Ids remembered", "Bytes an id", "Dedup, s", "Whole run, s", "Worst run, s", "Peak, MiB")
    with Table(*headings) as table, scratch() as folder, table.attempt("A day"):
        engine = Engine.inside(folder, args.binary, PIPELINE)
        for tick in range(TICKS):
            land(engine.landing, tick, np.arange(tick * size, (tick + 1) * size), size)
        engine.run(START + timedelta(minutes=TICKS))
        remembered = engine.value("SELECT sum(accepted) FROM system.batches")
        expect("ids", remembered, TICKS * size)
        index_bytes = sum(path.stat().st_size for path in Path(engine.store).glob("state/events/ids/*"))

        # Each tick has one retry for every hundred new events, from anywhere in the day.
        costs, stages = [], []
        for tick in range(TICKS, TICKS + TIMED):
            retries = random.integers(0, remembered, size // 100)
            land(engine.landing, tick, np.concatenate([np.arange(tick * size, (tick + 1) * size), retries]), size)
            costs.append(engine.run(START + timedelta(minutes=tick + 1)))
            last = "SELECT accepted, duplicates, dedup_seconds FROM system.batches ORDER BY revision DESC LIMIT 1"
            [(accepted, duplicates, seconds)] = engine.rows(last)
            expect("new events and copies", (accepted, duplicates), (size, len(retries)))
            stages.append(seconds)
        whole = [cost.seconds for cost in costs]
        figures = (index_bytes / remembered, median(stages), median(whole), max(whole))
        table.row(f"{remembered:,}", *(f"{x:.2f}" for x in figures), f"{max(cost.peak_mib for cost in costs):.0f}")


if __name__ == "__main__":
    main()
