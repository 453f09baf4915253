"""Reads a store's Delta tables with deltalake and with Polars, and compares each with `latecomer query`.

Usage: delta_equals_query.py BINARY TABLE...   with the store in LATECOMER_STORE
"""

import io
import os
import subprocess
import sys

import polars
import pyarrow
import pyarrow.parquet
from deltalake import DeltaTable, QueryBuilder

binary, *names = sys.argv[1:]
store = os.environ["LATECOMER_STORE"]
options = {"AWS_ALLOW_HTTP": "true", "AWS_REGION": "us-east-1"} if "://" in store else None


def rows(table):
    return sorted(map(repr, table.to_pylist()))


for name in names:
    query = [binary, "query", "--format", "parquet", f"SELECT * FROM {name}"]
    expected = pyarrow.parquet.read_table(io.BytesIO(subprocess.check_output(query)))
    location = f"{store}/tables/{name}"
    delta = DeltaTable(location, storage_options=options)
    has_vectors = "deletionVectors" in (delta.protocol().reader_features or [])
    readings = {
        "polars": polars.read_delta(location, storage_options=options).to_arrow(),
        "deltalake SQL": pyarrow.table(QueryBuilder().register("t", delta).execute("SELECT * FROM t").read_all()),
    }
    if not has_vectors:
        readings["deltalake"] = delta.to_pyarrow_table()
    for reader, table in readings.items():
        assert table.column_names == expected.column_names, (reader, name, table.column_names)
        assert rows(table.cast(expected.schema)) == rows(expected), (reader, name, len(table), len(expected))
    print(f"{name}: {len(expected)} rows{', with deletion vectors' if has_vectors else ''}")

# pyarrow's threads sometimes abort an interpreter that is shutting down.
sys.stdout.flush()
os._exit(0)
