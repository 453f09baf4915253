"""Many shapes of input and query, each at a usual size and at ten times that.

A shape takes two runs, so that the second meets state. The seconds are their sum, and each result is checked.
"""

import gzip
import shutil
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

from common import Cost, Engine, Table, arguments, database, expect, link, scaled, scratch
from shapes import SHAPES, Files, Shape

HOUR = datetime(2026, 3, 1, 10, tzinfo=UTC)
RUN_SPAN = timedelta(minutes=25)  # so that both runs fall in one hour
RUNS = 2


class Data:
    """Events as a function of their number: `rows` new ones a run, and 2% more that repeat the first run's."""

    def __init__(self, folder: Path, rows: int, seed: int) -> None:
        self.folder, self.rows, self.written = folder, rows, dict[Files, Path]()
        self.db = database(folder)
        self.db.execute(f"""
            CREATE MACRO numbered(first, stop, step) AS TABLE
            SELECT printf('%016x%016x', hash(id, {seed}, 1), hash(id, {seed}, 2)) AS event_id, id,
                   TIMESTAMP '{HOUR:%F %T}' + to_microseconds(id * {RUN_SPAN.seconds * 10**6 // rows}) AS event_time,
                   (id * 1000000007 + {seed}) % {rows} AS user_id, 'C' || hash(id, {seed}, 3) % 20 AS country,
                   1 AS tenant, ((hash(id, {seed}, 4) % 50000)::INT * 0.01)::DECIMAL(12, 2) AS amount
            FROM range(first, stop, step) numbers(id);

            CREATE VIEW events AS FROM numbered(0, {RUNS * rows}, 1);
            CREATE VIEW retries AS FROM numbered(0, {rows}, 50);
            CREATE VIEW delivered AS FROM events {"UNION ALL FROM retries " * RUNS};
        """)

    def files(self, files: Files) -> Path:
        """A folder with a folder for each run, written once."""
        if files not in self.written:
            self.written[files] = self.folder / f"{self.rows}-{len(self.written)}"
            for run in range(RUNS):
                self.write(files, run, self.written[files] / f"run{run}")
        return self.written[files]

    def write(self, files: Files, run: int, folder: Path) -> None:
        folder.mkdir(parents=True)
        count = 1 if files.rows_a_file else files.count
        extras = "".join(f", ({value})::{kind} AS {name}" for name, kind, value in files.extras())
        for part in range(count):
            first, stop = (run * self.rows + self.rows * edge // count for edge in (part, part + 1))
            rows = f"FROM numbered({first}, {stop}, 1)" + (" UNION ALL FROM retries" if part == count - 1 else "")
            path = folder / f"{part}.{files.ending.removesuffix('.gz')}"
            self.db.execute(f"COPY (SELECT *{extras} FROM ({rows})) TO '{path}'")
            if files.ending.endswith(".gz"):
                compress(path)
            if files.rows_a_file:
                split(path, files.rows_a_file)


def compress(path: Path) -> None:
    with path.open("rb") as plain, gzip.open(f"{path}.gz", "wb", compresslevel=1) as packed:
        shutil.copyfileobj(plain, packed)
    path.unlink()


def split(path: Path, rows_a_file: int) -> None:
    with path.open() as lines:
        header = next(lines)
        for number, rows in enumerate(iter(lambda: "".join(islice(lines, rows_a_file)), "")):
            path.with_stem(f"{number:07}").write_text(header + rows)
    path.unlink()


def time_shape(binary: str, shape: Shape, data: Data) -> Cost:
    with scratch(data.folder) as folder:
        engine, costs = Engine.inside(folder, binary, shape.pipeline()), []
        for run in range(RUNS):
            link(data.files(shape.files), engine.landing, f"run{run}/*")
            costs.append(engine.run(HOUR + RUN_SPAN * (run + 1)))
        if shape.timed == "query":
            costs = [engine.command("query", shape.check)]
        elif shape.timed == "reconcile":
            engine.close(later := HOUR + timedelta(days=2))
            costs = [engine.command("reconcile", "--all", "--now", later.isoformat())]
        expect(shape.label, engine.rows(shape.check), data.db.sql(shape.expected).fetchall())
    return Cost(sum(cost.seconds for cost in costs), max(cost.peak_mib for cost in costs))


def main() -> None:
    args = arguments(__doc__, SHAPES, "the rows")
    headings = ("Shape", "Rows a run", "Seconds", "Peak, MiB", "At 10x, s", "At 10x, MiB", "Time grew", "Peak grew")
    with Table(*headings) as table, scratch() as folder:
        data: dict[int, Data] = {}
        for shape in (SHAPES[name] for name in args.only):
            sizes = [scaled(shape.rows, args.scale * factor) for factor in (1, shape.growth)]
            data |= {rows: Data(folder, rows, args.seed) for rows in sizes if rows not in data}
            with table.attempt(shape.label):
                usual, large = (time_shape(args.binary, shape, data[rows]) for rows in sizes)
                figures = [text for cost in (usual, large) for text in (f"{cost.seconds:.2f}", f"{cost.peak_mib:.0f}")]
                growth = (f"{large.seconds / usual.seconds:.1f}x", f"{large.peak_mib / usual.peak_mib:.1f}x")
                table.row(shape.label, f"{sizes[0]:,}", *figures, *growth)


if __name__ == "__main__":
    main()
