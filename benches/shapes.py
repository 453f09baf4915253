"""The inputs and pipelines that wide.py times."""

from dataclasses import dataclass, field

COLUMNS = (
    "event_id TEXT, id BIGINT, event_time TIMESTAMP, user_id BIGINT, country TEXT, tenant INT, amount DECIMAL(12, 2)"
)
EXTRA_COLUMNS = 93  # which make 100
HOURS = "TUMBLE(events, event_time, INTERVAL '1 hour')"
WITHIN = "b.event_time BETWEEN a.event_time AND a.event_time + INTERVAL '2 hours'"


@dataclass(frozen=True)
class Files:
    """How a run's rows are written. With `rows_a_file` they are CSV, however many files that takes."""

    ending: str = "parquet"
    count: int = 4
    rows_a_file: int | None = None
    extra_columns: int = 0

    def extras(self) -> list[tuple[str, str, str]]:
        """Name, type and DuckDB expression."""
        kinds = [("BIGINT", "id * {} % 1000"), ("DOUBLE", "id * {} % 1000 / 8"), ("TEXT", "'v' || id * {} % 50")]
        return [(f"c{n}", kinds[n % 3][0], kinds[n % 3][1].format(n + 1)) for n in range(self.extra_columns)]


def totals(windows: str = HOURS, by: str = "country", total: str = "sum(amount)") -> str:
    return f"SELECT window_start, {by}, {total} AS total FROM {windows} GROUP BY window_start, {by}"


@dataclass(frozen=True)
class Shape:
    label: str
    rows: int = 500_000  # a run, at the usual size
    growth: float = 10  # of the rows, for ten times the work
    files: Files = field(default_factory=Files)
    key: str | None = "event_id"
    sources: tuple[str, ...] = ("events",)  # all read the same files
    view: str = totals()
    check: str = "SELECT sum(total) FROM result"
    # For DuckDB, where `events` has each event once and `delivered` has the retries too.
    expected: str = "SELECT sum(amount) FROM events"
    timed: str = "run"  # or the command that follows the runs

    def pipeline(self) -> str:
        parts = [
            COLUMNS,
            *(f"{name} {kind}" for name, kind, _ in self.files.extras()),
            *([f"PRIMARY KEY ({self.key})"] if self.key else []),
            "WATERMARK FOR event_time AS event_time - INTERVAL '1 minute'",
        ]
        tables = [
            f"CREATE TABLE {name} ({', '.join(parts)}) WITH (location = '${{landing}}');" for name in self.sources
        ]
        return "\n".join([*tables, f"CREATE MATERIALIZED VIEW result AS {self.view};"])


SHAPES = {
    "parquet": Shape("Parquet, text key"),
    "csv": Shape("CSV", files=Files("csv")),
    "gzip": Shape("CSV in gzip", files=Files("csv.gz")),
    "integer": Shape("Integer key", key="id"),
    "composite": Shape("Composite key", key="country, user_id, id"),
    "keyless": Shape("No key", key=None, expected="SELECT sum(amount) FROM delivered"),
    "columns": Shape("100 columns", rows=100_000, files=Files(extra_columns=EXTRA_COLUMNS)),
    "tiny": Shape("10,000 tiny files", rows=50_000, files=Files("csv", rows_a_file=5)),
    "huge": Shape("One huge CSV file", rows=1_000_000, files=Files("csv", count=1)),
    "groups": Shape("A million groups a window", rows=1_000_000, view=totals(by="user_id")),
    "hop": Shape(
        "HOP, 12 windows a row",
        view=totals("HOP(events, event_time, INTERVAL '5 minutes', INTERVAL '1 hour')"),
        expected="SELECT 12 * sum(amount) FROM events",
    ),
    "distinct": Shape(
        "COUNT DISTINCT",
        view=totals(total="count(DISTINCT user_id)"),
        expected="SELECT count(*) FROM (SELECT DISTINCT country, user_id FROM events)",
    ),
    "join": Shape(
        "An aggregate over a join",
        sources=("events", "partners"),
        view=f"""SELECT date_trunc('hour', a.event_time) AS window_start, a.country, sum(b.amount) AS total
            FROM events a JOIN partners b ON b.event_id = a.event_id AND {WITHIN} GROUP BY 1, 2""",
    ),
    "hot": Shape(
        "A hot key with 2 M pairs",
        rows=1_000,
        growth=10**0.5,
        sources=("events", "partners"),
        view=f"SELECT a.id, b.id AS partner FROM events a JOIN partners b ON b.tenant = a.tenant AND {WITHIN}",
        check="SELECT count(*) FROM result",
        expected="SELECT count(*) * (count(*) + 1) // 2 FROM events",
    ),
    "query": Shape(
        "`query`, grouping the event log by user",
        check="SELECT sum(total) FROM (SELECT sum(amount) AS total FROM events GROUP BY user_id)",
        timed="query",
    ),
    "reconcile": Shape("`reconcile --all`", timed="reconcile"),
}
