"""What the benchmarks share: arguments, timing, the engine's commands, input files, servers and tables."""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from statistics import median
from typing import Any, Self

import duckdb

WORKLOAD = Path(__file__).resolve().parent / "workload"
START = datetime(2026, 3, 1, 10, 45, tzinfo=UTC)  # of workload/generate.py's first tick
RATE = 20_000  # events a second
LOOPBACK = "127.0.0.1"

# A child's peak RSS starts at its parent's, so commands are started by this bare interpreter of under 10 MiB.
LAUNCHER = """
import os, sys, time
started = time.perf_counter()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
_, status, usage = os.wait4(child, 0)
print(f"\\n{time.perf_counter() - started} {usage.ru_maxrss} {os.waitstatus_to_exitcode(status)}", end="")
"""
RSS_UNITS_A_MIB = 2**20 if sys.platform == "darwin" else 2**10


class Failure(Exception):
    """A command failed, or a result is wrong."""


def arguments(description: str | None, rows: Collection[str], multiplied: str | None) -> argparse.Namespace:
    """The binary, `only` (the rows to measure) and, if something is `multiplied`, `scale` and `seed`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", help="the latecomer binary; build it with --release")
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows), metavar="NAME", help=", ".join(rows))
    if multiplied:
        parser.add_argument("--scale", type=float, default=1.0, help=f"multiplies {multiplied}")
        parser.add_argument("--seed", type=int, default=1, help="picks the generated values")
    return parser.parse_args()


def scaled(size: int, scale: float) -> int:
    return max(1, round(size * scale))


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise Failure(f"{what}: got {got}, expected {wanted}")


@contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="latecomer-bench-", dir=parent) as name:
        yield Path(name)


def output(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"status {done.returncode} from {shlex.join(words)}\n{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Cost:
    """One whole process, and what it printed."""

    seconds: float
    peak_mib: float
    stdout: str = ""
    stderr: str = ""


def measure(*command: object, status: int = 0) -> Cost:
    words = list(map(str, command))
    os.sync()  # or the command's fsyncs would wait for the input files too
    done = subprocess.run([sys.executable, "-IS", "-c", LAUNCHER, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"cannot start {words[0]}\n{done.stderr}")
    stdout, _, figures = done.stdout.rpartition("\n")
    seconds, peak, got = figures.split()
    if int(got) != status:
        raise Failure(f"status {got}, not {status}, from {shlex.join(words)}\n{done.stderr}")
    return Cost(float(seconds), int(peak) / RSS_UNITS_A_MIB, stdout, done.stderr)


def median_of(times: int, action: Callable[[], Cost]) -> Cost:
    """The median time and the highest peak."""
    costs = [action() for _ in range(times)]
    return Cost(median(cost.seconds for cost in costs), max(cost.peak_mib for cost in costs))


@dataclass
class Engine:
    """The binary on one store. `${landing}` in a pipeline is `landing`."""

    binary: str
    pipeline: Path
    landing: Path
    store: Path | str
    options: list[object] = field(default_factory=list)

    @classmethod
    def inside(cls, folder: Path, binary: str, sql: str) -> Self:
        (folder / "landing").mkdir(parents=True, exist_ok=True)
        (folder / "pipeline.sql").write_text(sql)
        return cls(binary, folder / "pipeline.sql", folder / "landing", folder / "store")

    def command(self, name: str, *options: object, status: int = 0) -> Cost:
        return measure(self.binary, name, "--store", self.store, *self.options, *options, status=status)

    def run(self, now: datetime, *options: object) -> Cost:
        return self.command("run", self.pipeline, f"--var=landing={self.landing}", "--now", now.isoformat(), *options)

    def close(self, now: datetime) -> Cost:
        """Raises every watermark to `now`."""
        return self.run(now, "--advance-to", "now")

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        lines = self.command("query", sql, "--format", "json").stdout.splitlines()
        return [tuple(json.loads(line, parse_float=Decimal).values()) for line in lines]

    def value(self, sql: str) -> Any:
        [(value,)] = self.rows(sql)
        return value


def job_sql(job: str) -> str:
    return (WORKLOAD / f"{job}.sql").read_text()


@dataclass(frozen=True)
class Ticks:
    """The files of workload/generate.py."""

    rate: int
    seed: int
    seconds: int = 60
    ending: str = "parquet"

    def write(self, job: str, folder: Path, ticks: range) -> None:
        command = [sys.executable, WORKLOAD / "generate.py", job, folder, f"--rate={self.rate}", f"--seed={self.seed}"]
        command += [f"--tick-seconds={self.seconds}", f"--format={self.ending}"]
        step = -(-len(ticks) // min(os.cpu_count() or 1, 8))
        shares = [f"--ticks={first}:{min(first + step, ticks.stop)}" for first in ticks[::step]]
        with ThreadPoolExecutor(len(shares)) as pool:
            list(pool.map(lambda share: output(*command, share), shares))

    def end(self, tick: int) -> datetime:
        return START + timedelta(seconds=(tick + 1) * self.seconds)

    def deliver(self, folder: Path, landing: Path, tick: int) -> datetime:
        """Lands one tick that was written to `folder`, and returns the clock for the run that takes it."""
        link(folder, landing, f"*/t{tick:06}-*")
        return self.end(tick)


def link(folder: Path, landing: Path, pattern: str) -> None:
    """Lands files without copying them."""
    for path in folder.glob(pattern):
        target = landing / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.hardlink_to(path)


def database(folder: Path) -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": str(folder / "spill")})
    return db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def server(command: list[object], is_ready: Callable[[], bool], log: Path, user: int | None = None) -> Iterator[None]:
    """Runs a server in the folder of its log until the block ends."""
    with log.open("w") as out:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=out, cwd=log.parent, user=user)
    try:
        deadline = time.monotonic() + 60
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"{command[0]} did not start\n{log.read_text()}")
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        process.wait()


class Table:
    """A Markdown table that prints each row at once. Used as a block, it exits with 1 if a row failed."""

    def __init__(self, *headings: str) -> None:
        self.failed = False
        self.row(*headings)
        print("|---|" + "--:|" * (len(headings) - 1), flush=True)

    def row(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    @contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """A failure costs this row and no other."""
        try:
            yield
        except Failure as failure:
            self.failed = True
            self.row(label, "failed")
            print(failure, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self.failed and error is None:
            sys.exit(1)
