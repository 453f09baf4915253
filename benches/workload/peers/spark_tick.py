#!/usr/bin/env python3
"""One scheduled run of a benchmark job in Spark Structured Streaming. Needs pyspark and Java.

    spark_tick.py revenue LANDING STATE --now 2026-03-01T10:46:00Z
    spark_tick.py orders LANDING STATE --now 2026-03-01T10:50:00Z --warm 4

Takes the Parquet or NDJSON files it has not seen and writes Parquet to STATE/output. Spark drops
conflicts and too-late rows without a record. Its watermark is also its lateness limit, so an
unpaid order comes out 26 hours after it was placed, not 2.
"""

import argparse
import os
import subprocess
import time
from datetime import datetime, timedelta
from pathlib import Path

from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming import DataStreamWriter

FILES_PER_TICK = 4
MAX_FUTURE = timedelta(hours=1)
SCHEMAS = {
    "purchases": "event_id STRING, event_time TIMESTAMP, country STRING, amount DECIMAL(12, 2)",
    "orders": "order_id STRING, user_id BIGINT, order_time TIMESTAMP, total DECIMAL(12, 2)",
    "payments": "payment_id STRING, order_id STRING, user_id BIGINT, pay_time TIMESTAMP,"
    " amount DECIMAL(12, 2), method STRING",
}
JVM_ARGS = "-XX:+UseParallelGC -XX:+UseTransparentHugePages"
STORE = "spark.sql.streaming.stateStore"
SETTINGS = {
    "spark.master": "local[2]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
    "spark.shuffle.compress": "false",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    # Otherwise every run ends with a second, empty batch that scans the state again.
    "spark.sql.streaming.noDataMicroBatches.enabled": "false",
}
STORES = {
    "heap": {
        "spark.driver.memory": "18g",
        "spark.driver.extraJavaOptions": f"{JVM_ARGS} -Xms12g",
        "spark.sql.streaming.maxBatchesToRetainInMemory": "1",
        "spark.sql.streaming.join.stateFormatVersion": "2",
        f"{STORE}.providerClass": "org.apache.spark.sql.execution.streaming.state.HDFSBackedStateStoreProvider",
    },
    "rocksdb": {
        "spark.driver.memory": "4g",
        "spark.driver.extraJavaOptions": JVM_ARGS,
        "spark.sql.streaming.join.stateFormatVersion": "4",
        f"{STORE}.providerClass": "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider",
        # Snapshots are taken in the background, so a short-lived JVM would keep replaying the changelog.
        f"{STORE}.rocksdb.changelogCheckpointing.enabled": "false",
        f"{STORE}.rocksdb.trackTotalNumberOfRows": "false",
        f"{STORE}.rocksdb.blockCacheSizeMB": "512",
        f"{STORE}.rocksdb.compression": "none",
    },
}


def events(spark: SparkSession, args: argparse.Namespace, source: str, key: str, when: str, delay: str) -> DataFrame:
    folder: Path = args.landing / source
    reader = spark.readStream.schema(SCHEMAS[source]).format("json" if any(folder.glob("*.ndjson")) else "parquet")
    if args.warm:
        reader = reader.option("maxFilesPerTrigger", FILES_PER_TICK)
    return (
        reader.load(str(folder))
        .where(F.col(when) <= F.lit(args.now + MAX_FUTURE))
        .withWatermark(when, delay)
        .dropDuplicatesWithinWatermark([key])
    )


def revenue(spark: SparkSession, args: argparse.Namespace) -> DataStreamWriter:
    def write(changed: DataFrame, batch: int) -> None:
        changed.write.mode("overwrite").parquet(str(args.state / "output" / f"revision={batch}"))

    # A window takes rows for 24 hours after its end, which is up to 25 hours after the event.
    return (
        events(spark, args, "purchases", "event_id", "event_time", "25 hours")
        .groupBy(F.window("event_time", "1 hour"), "country")
        .agg(F.sum("amount").alias("revenue"), F.count("*").alias("purchases"))
        .selectExpr("window.start AS window_start", "window.end AS window_end", "country", "revenue", "purchases")
        .writeStream.outputMode("update")
        .foreachBatch(write)
    )


def orders(spark: SparkSession, args: argparse.Namespace) -> DataStreamWriter:
    placed = events(spark, args, "orders", "order_id", "order_time", "24 hours").alias("o")
    paid = events(spark, args, "payments", "payment_id", "pay_time", "24 hours").alias("p")
    matches = F.expr("""p.user_id = o.user_id AND p.order_id = o.order_id
        AND p.pay_time >= o.order_time AND p.pay_time <= o.order_time + INTERVAL 2 HOURS""")
    return (
        placed.join(paid, matches, "left")
        .select("o.*", "payment_id", "pay_time", "amount", "method")
        .writeStream.format("parquet")
        .option("path", str(args.state / "output"))
    )


def stop(spark: SparkSession) -> None:
    """Waits for the JVM, so that time(1) counts its CPU and memory."""
    jvm = SparkContext._gateway.proc  # type: ignore[union-attr]
    spark.stop()
    jvm.stdin.close()
    try:
        jvm.wait(timeout=10)
    except subprocess.TimeoutExpired:  # it has been seen to hang on exit with RocksDB
        jvm.kill()
        jvm.wait()


def main() -> None:
    started = time.perf_counter()
    jobs = {"revenue": revenue, "orders": orders}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("landing", type=Path)
    parser.add_argument("state", type=Path)
    parser.add_argument("--now", type=datetime.fromisoformat, required=True)
    parser.add_argument("--warm", type=int, metavar="N", help="N ticks are waiting: take each as a micro-batch")
    parser.add_argument("--store", choices=STORES, default="heap", help="fixed by the first run on a STATE")
    parser.add_argument("--conf", action="append", default=[], metavar="KEY=VALUE", help="override a Spark setting")
    args = parser.parse_args()

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = SETTINGS | STORES[args.store] | dict(pair.split("=", 1) for pair in args.conf)
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    try:
        writer = jobs[args.job](spark, args).option("checkpointLocation", str(args.state / "checkpoint"))
        query = writer.trigger(availableNow=True).start()
        query.awaitTermination()
        batches = query.recentProgress
        for batch in batches:
            print(f"batch {batch.batchId}: {batch.numInputRows} rows in {batch.batchDuration / 1000:.3f} s", flush=True)
    finally:
        stop(spark)
    if args.warm and len(batches) != args.warm:
        raise SystemExit(f"expected {args.warm} ticks, found {len(batches)}")
    print(f"{time.perf_counter() - started:.3f}")


if __name__ == "__main__":
    main()
