"""A revenue tick with the store on MinIO, which this starts on loopback. Needs `minio` on the PATH.

Each row has its own store, takes the same 10 ticks, and is the mean of the 3 ticks after them. Landing files are local.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import mean

from common import LOOPBACK, RATE, Engine, Table, Ticks, arguments, free_port, job_sql, scaled, scratch, server
from proxy import Proxy, delaying

HISTORY, TIMED = 10, 3
BUCKET, KEY, SECRET = "bench", "dummy-key", "dummy-secret"
DELAY_SECONDS = 0.03
# Label, whether the cache is emptied before each tick, and whether requests are delayed.
ROWS = {
    "warm": ("Warm cache", False, False),
    "cold": ("Cold cache", True, False),
    "warm-delayed": ("Warm cache, 30 ms a request", False, True),
    "cold-delayed": ("Cold cache, 30 ms a request", True, True),
}


def use_dummy_settings() -> None:
    """Keeps the caller's own account, endpoints and proxies out of it."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "MINIO_")) or name.upper().endswith("_PROXY")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_REGION="us-east-1")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(MINIO_ROOT_USER=KEY, MINIO_ROOT_PASSWORD=SECRET, MINIO_BROWSER="off", MINIO_UPDATE="off")


def use_port(port: int) -> None:
    os.environ["AWS_ENDPOINT_URL"] = f"http://{LOOPBACK}:{port}"


@contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Yields the port."""
    port = free_port()

    def is_ready() -> bool:
        try:
            with closing(HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200
        except OSError:
            return False

    (folder / "data" / BUCKET).mkdir(parents=True)
    options = [f"--address={LOOPBACK}:{port}", f"--certs-dir={folder / 'certs'}"]
    with server(["minio", "server", *options, folder / "data"], is_ready, folder / "minio.log"):
        yield port


def time_row(name: str, binary: str, ticks: Ticks, folder: Path, proxy: Proxy) -> tuple[str, ...]:
    _, is_cold, is_delayed = ROWS[name]
    engine, cache = Engine.inside(folder / name, binary, job_sql("revenue")), folder / name / "cache"
    engine.store, engine.options = f"s3://{BUCKET}/{name}", ["--cache-dir", cache]
    use_port(proxy.upstream_port)
    for tick in range(HISTORY):
        engine.run(ticks.deliver(folder / "ticks", engine.landing, tick))
    before = engine.value("SELECT max(revision) FROM system.batches")

    use_port(proxy.port if is_delayed else proxy.upstream_port)
    proxy.requests.clear()
    costs = []
    for tick in range(HISTORY, HISTORY + TIMED):
        if is_cold:
            shutil.rmtree(cache)
        costs.append(engine.run(ticks.deliver(folder / "ticks", engine.landing, tick)))

    use_port(proxy.upstream_port)
    [(requests, read, written)] = engine.rows(
        f"SELECT sum(requests), sum(bytes_read), sum(bytes_written) FROM system.batches WHERE revision > {before}"
    )
    return (
        f"{mean(cost.seconds for cost in costs):.2f}",
        f"{max(cost.peak_mib for cost in costs):.0f}",
        f"{requests / TIMED:.1f}",
        f"{len(proxy.requests) / TIMED:.1f}" if is_delayed else "",
        f"{read / TIMED / 1e6:.1f}",
        f"{written / TIMED / 1e6:.1f}",
    )


def main() -> None:
    args = arguments(__doc__, ROWS, "the event rate")
    use_dummy_settings()
    ticks = Ticks(scaled(RATE, args.scale), args.seed)
    with scratch() as folder, minio(folder) as port, delaying(port, DELAY_SECONDS) as proxy:
        ticks.write("revenue", folder / "ticks", range(HISTORY + TIMED))
        requests = ("Requests in `system.batches`", "Requests at the proxy")
        with Table("Tick", "Seconds", "Peak, MiB", *requests, "Read, MB", "Written, MB") as table:
            for name in args.only:
                with table.attempt(label := ROWS[name][0]):
                    table.row(label, *time_row(name, args.binary, ticks, folder, proxy))


if __name__ == "__main__":
    main()
