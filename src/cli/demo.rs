//! `demo`: the sample pipelines on the sample files, which land over five runs and two days.

use std::path::{Path, PathBuf};

use latecomer::{Clock, Error, Pipeline, ReconcileOptions, Result, RunOptions, Store};

use super::arguments::RowFormat;
use super::console::{failed_to, print};
use super::query::run_all;

macro_rules! samples {
    ($($path:literal),*) => { &[$(($path, include_str!(concat!("../../data/", $path)))),*] };
}

const PIPELINE: &str =
    concat!(include_str!("../../sql/hourly_revenue.sql"), "\n", include_str!("../../sql/orders_payments.sql"));
const REVENUE: &str = "SELECT window_start, revenue, purchases, revision, result_state FROM hourly_revenue ORDER BY 1;";
const ORDERS: &str = "SELECT order_id, total, payment_id, amount, result_state FROM order_payments ORDER BY 1, 3;";
const CLOSE: &str = "
    SELECT revision, revenue, result_state, revision_reason FROM hourly_revenue_revisions WHERE window_start = '2026-03-01T10:00:00Z' ORDER BY 1;
    SELECT * FROM hourly_orders ORDER BY 1;";

struct Step {
    clock: &'static str,
    story: &'static str,
    files: &'static [(&'static str, &'static str)],
    show: &'static [&'static str],
}

const STEPS: [Step; 5] = [
    Step {
        clock: "2026-03-01T10:30:00Z",
        story: "Purchase A comes twice and counts once. Order o1 is paid in two parts.",
        files: samples!("purchases/1.csv", "orders/1.ndjson", "payments/1.ndjson", "adjustments/1.csv"),
        show: &[REVENUE],
    },
    Step {
        clock: "2026-03-01T13:00:00Z",
        story: "The watermark passes 11:00, so that hour is ON_TIME. Three orders are unpaid after two hours. One row is bad.",
        files: samples!("purchases/2.csv", "orders/2.ndjson", "payments/2.ndjson", "adjustments/2.csv"),
        show: &[REVENUE, ORDERS],
    },
    Step {
        clock: "2026-03-01T13:30:00Z",
        story: "Late purchase C corrects 10:00, and a late payment corrects o2. A comes with another amount: a conflict.",
        files: samples!("purchases/3.csv", "payments/3.ndjson"),
        show: &[REVENUE, ORDERS],
    },
    Step {
        clock: "2026-03-02T18:00:00Z",
        story: "More than a day has passed, so the first day is FINAL.",
        files: samples!("purchases/4.csv", "orders/4.ndjson", "payments/4.ndjson", "adjustments/4.csv"),
        show: &[],
    },
    Step {
        clock: "2026-03-02T18:30:00Z",
        story: "Purchase D and the payment for o3 are too late. They are kept, and no FINAL figure moves.",
        files: samples!("purchases/5.csv", "payments/5.ndjson"),
        show: &[REVENUE],
    },
];

fn write(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)
        .and_then(|()| std::fs::write(path, text))
        .map_err(failed_to(format!("write {}", path.display())))
}

pub fn demo(folder: Option<PathBuf>) -> Result<()> {
    let fresh = || tempfile::Builder::new().prefix("latecomer-demo-").tempdir().map(tempfile::TempDir::keep);
    let folder = folder.map_or_else(fresh, Ok).map_err(failed_to("make a folder for the demo"))?;
    if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::Usage(format!("{} is not empty; name a new folder, or none", folder.display())));
    }
    let (file, location) = (folder.join("pipeline.sql"), folder.join("store").display().to_string());
    write(&file, &PIPELINE.replace("${landing}", "landing"))?;
    let (pipeline, store) = (Pipeline::load(&file, &Default::default())?, Store::open(&location)?);
    let mut clock = Clock::System;
    for step in STEPS {
        step.files.iter().try_for_each(|(path, text)| write(&folder.join("landing").join(path), text))?;
        clock = Clock::Fixed(step.clock.parse().map_err(Error::Usage)?);
        let summary = store.run(&pipeline, &RunOptions { clock, ..RunOptions::default() })?;
        print(format_args!("== run at {}\n{}\n\n", step.clock, step.story))?;
        summary
            .to_string()
            .lines()
            .filter(|line| line.contains("rows read") || line.starts_with("  "))
            .try_for_each(|line| print(format_args!("{line}\n")))?;
        run_all(&store.session(None)?, &step.show.concat(), RowFormat::Table)?;
        print("\n")?;
    }
    print(
        "== reconcile --apply\nA recomputation from the event logs finds them, and corrects every view in one revision.\n\n",
    )?;
    let report = store.reconcile(&ReconcileOptions { apply: true, clock, ..ReconcileOptions::default() })?;
    report.differences.iter().filter(|difference| difference.cause.starts_with("too-late")).try_for_each(print)?;
    run_all(&store.session(None)?, CLOSE, RowFormat::Table)?;
    print(format_args!(
        "\nThe pipeline, files and store are in {}. Try:\n  latecomer query --store {location}\n",
        folder.display()
    ))?;
    print(format_args!("  latecomer trace --store {location} purchases A\n"))
}
