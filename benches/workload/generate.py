#!/usr/bin/env python3
"""Writes the benchmark's landing files, one tick at a time. Needs numpy, pyarrow and duckdb.

Every event is a pure function of (seed, event number), so any tick can be written on its own
and a retry can repeat an event of any earlier tick. Prints each tick's closing time, which is
the `--now` for the run that takes it.

    generate.py revenue OUT --ticks 0:10            # 20,000 events/s, one tick a minute
    generate.py orders OUT --ticks 10:11 --format ndjson
    generate.py revenue OUT --rate 200 --tick-seconds 1800 --ticks 0:60   # 30 hours
"""

import argparse
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import NormalDist

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

START = datetime(2026, 3, 1, 10, 45, tzinfo=UTC)
START_MS = int(START.timestamp() * 1000)
MINUTE, HOUR = 60_000, 3_600_000
SHARDS = 4
COUNTRIES = pa.array("US DE BR ID IN MY ES MX FR GB JP KR NG ZA CA AU IT NL SE PL".split())  # noqa: SIM905
METHODS = pa.array(["card", "wallet", "transfer", "voucher"])
# An order's number modulo SLOTS picks its wait for payment: log-normal, median 2 min, 1% over 2 h.
SLOTS = 1009
WAITS_MS = 2 * MINUTE * np.exp([NormalDist(0, 1.8).inv_cdf((s * 389 % SLOTS + 0.5) / SLOTS) for s in range(SLOTS)])
HEX_PAIRS = np.array([f"{byte:02x}".encode() for byte in range(256)]).view(np.uint16)


@dataclass
class Stream:
    seed: int
    per_tick: int
    tick_ms: int

    def bits(self, numbers: np.ndarray, field: int) -> np.ndarray:
        salt = (self.seed * 1_000_003 + field) * 0xD1342543DE82EF95 % 2**64
        x = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    def unit(self, numbers: np.ndarray, field: int) -> np.ndarray:
        return (self.bits(numbers, field) >> np.uint64(11)) / 2.0**53

    def below(self, numbers: np.ndarray, field: int, limit: int) -> np.ndarray:
        return (self.unit(numbers, field) * limit).astype(np.int64)

    def uuids(self, numbers: np.ndarray, field: int) -> pa.Array:
        raw = np.stack([self.bits(numbers, field), self.bits(numbers, field + 50)], axis=1)
        digits = HEX_PAIRS[raw.view(np.uint8)].view(np.uint8)
        text = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
        offsets = np.arange(len(numbers) + 1, dtype=np.int32) * 36
        return pa.StringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(text.tobytes()))

    def numbers(self, tick: int) -> np.ndarray:
        return np.arange(tick * self.per_tick, (tick + 1) * self.per_tick, dtype=np.int64)

    def event_ms(self, numbers: np.ndarray) -> np.ndarray:
        """97% within 10 s of arrival, 2.5% within an hour, 0.45% within 23 h, 0.05% 26-48 h late."""
        kind, spread = self.unit(numbers, 1), self.unit(numbers, 2)
        delay = np.select(
            [kind < 0.97, kind < 0.995, kind < 0.9995],
            [spread * 10_000, spread * HOUR, spread * 23 * HOUR],
            (26 + spread * 22) * HOUR,
        )
        return START_MS + (numbers * (self.tick_ms / self.per_tick) - delay).astype(np.int64)

    def retries(self, numbers: np.ndarray) -> np.ndarray:
        """2% of events come again: most within 30 s, one in ten up to 20 h afterwards."""
        picks = numbers[self.unit(numbers, 3) < 0.02]
        reach_ms = np.where(self.unit(picks, 4) < 0.9, 30_000, 20 * HOUR)
        reach = np.minimum(reach_ms * (self.per_tick / self.tick_ms), picks)
        return picks - (self.unit(picks, 5) * reach).astype(np.int64)


def timestamps(millis: np.ndarray) -> pa.Array:
    return pa.array(millis * 1000, pa.timestamp("us", "UTC"))


def money(cents: np.ndarray) -> pa.Array:
    words = np.stack([cents, cents >> 63], axis=1)
    return pa.Array.from_buffers(pa.decimal128(12, 2), len(cents), [None, pa.py_buffer(words.tobytes())])


def revenue_tick(stream: Stream, tick: int) -> dict[str, pa.Table]:
    fresh = stream.numbers(tick)
    # One in 10,000 ids of the tick before is reused with another amount: a conflict.
    reused = (fresh[stream.unit(fresh, 6) < 0.0001] - stream.per_tick)[: None if tick else 0]
    numbers = np.concatenate([fresh, stream.retries(fresh), reused])
    cents = 100 + stream.below(numbers, 7, 50_000)
    cents[len(numbers) - len(reused) :] += 1
    wrong_clock = stream.unit(numbers, 8) < 0.00001
    return {
        "purchases": pa.table(
            {
                "event_id": stream.uuids(numbers, 9),
                "event_time": timestamps(stream.event_ms(numbers) + wrong_clock * 24 * 3650 * HOUR),
                "user_id": stream.below(numbers, 10, 5_000_000),
                "country": COUNTRIES.take((stream.unit(numbers, 11) ** 2 * len(COUNTRIES)).astype(np.int64)),
                "amount": money(cents),
                "shard": stream.below(numbers, 12, SHARDS).astype(np.int32),
            }
        )
    }


def orders_tick(stream: Stream, tick: int) -> dict[str, pa.Table]:
    fresh = stream.numbers(tick)
    placed = np.concatenate([fresh, stream.retries(fresh)])
    ms_per_order = stream.tick_ms / stream.per_tick
    behind = (WAITS_MS / ms_per_order / SLOTS).astype(np.int64) * SLOTS
    paid = fresh - behind[fresh % SLOTS]
    paid = paid[(paid >= 0) & (stream.unit(paid, 20) < 0.9)]
    paid = np.concatenate([paid, paid[stream.unit(paid, 22) < 0.02]])
    waits = (behind[paid % SLOTS] * ms_per_order).astype(np.int64)
    pay_ms = stream.event_ms(paid) + waits + stream.below(paid, 21, 2_000)
    return {
        "orders": pa.table(
            {
                "order_id": stream.uuids(placed, 23),
                "user_id": stream.below(placed, 24, 5_000_000),
                "order_time": timestamps(stream.event_ms(placed)),
                "total": money(100 + stream.below(placed, 25, 50_000)),
                "shard": stream.below(placed, 26, SHARDS).astype(np.int32),
            }
        ),
        "payments": pa.table(
            {
                "payment_id": stream.uuids(paid, 27),
                "order_id": stream.uuids(paid, 23),
                "user_id": stream.below(paid, 24, 5_000_000),
                "pay_time": timestamps(pay_ms),
                "amount": money(100 + stream.below(paid, 25, 50_000)),
                "method": METHODS.take(stream.below(paid, 28, len(METHODS))),
                "shard": stream.below(paid, 29, SHARDS).astype(np.int32),
            }
        ),
    }


def write(table: pa.Table, path: Path) -> None:
    """Writes under a hidden name and renames, as a careful producer does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = path.with_name("." + path.name)
    if path.suffix == ".parquet":
        pq.write_table(table, hidden, compression="snappy")
    else:
        columns = ", ".join(
            f"strftime({f.name} AT TIME ZONE 'UTC', '%Y-%m-%dT%H:%M:%S.%gZ') AS {f.name}"
            if pa.types.is_timestamp(f.type)
            else f.name
            for f in table.schema
        )
        db = duckdb.connect(config={"autoinstall_known_extensions": False})
        db.register("events", table)
        kind = "json" if path.suffix == ".ndjson" else "csv"
        db.execute(f"COPY (SELECT {columns} FROM events) TO '{hidden}' (FORMAT {kind})")
    hidden.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=["revenue", "orders"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--ticks", default="0:1", help="FIRST:END, END excluded")
    parser.add_argument("--rate", type=int, default=20_000, help="events a second, all sources together")
    parser.add_argument("--tick-seconds", type=int, default=60)
    parser.add_argument("--format", choices=["parquet", "ndjson", "csv"], default="parquet")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    make_tick, sources = (revenue_tick, 1) if args.workload == "revenue" else (orders_tick, 2)
    stream = Stream(args.seed, args.rate * args.tick_seconds // sources, args.tick_seconds * 1000)
    for tick in range(*map(int, args.ticks.split(":"))):
        for source, table in make_tick(stream, tick).items():
            shards = table["shard"].to_numpy()
            for shard in range(SHARDS):
                write(table.filter(shards == shard), args.out / source / f"t{tick:06}-s{shard}.{args.format}")
        closing = START + timedelta(seconds=(tick + 1) * args.tick_seconds)
        print(closing.strftime("%Y-%m-%dT%H:%M:%SZ"))


if __name__ == "__main__":
    main()
