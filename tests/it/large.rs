//! What only batches of many thousand rows do: pairs written as they are made, files that pass the
//! system's cache by, columns decoded side by side, and sources that keep in step through a backlog.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};

use crate::spellings::parquet;
use crate::support::{Project, minute};

const PIPELINE: &str = "
    CREATE TABLE orders (id TEXT PRIMARY KEY, t TIMESTAMP, note TEXT, WATERMARK FOR t AS t) WITH (location = 'orders');
    CREATE TABLE payments (id TEXT PRIMARY KEY, t TIMESTAMP, amount BIGINT, WATERMARK FOR t AS t) WITH (location = 'payments');
    CREATE MATERIALIZED VIEW paid AS
    SELECT o.id, o.note, p.amount FROM orders o LEFT JOIN payments p ON p.id = o.id AND p.t BETWEEN o.t AND o.t + INTERVAL '1 hour'";

/// Event `n` is at minute `n / 10,000`.
fn land(project: &Project, source: &str, column: &str, numbers: &[i64], value: impl Fn(i64) -> String) {
    let rows: String =
        numbers.iter().map(|&n| format!("order-{n:030},{},{}\n", minute(n / 10_000), value(n))).collect();
    project.write(&format!("{source}/{:07}.csv", numbers[0]), format!("id,t,{column}\n{rows}"));
}

#[test]
fn each_of_many_pairs_is_written_once_wherever_its_nulls_begin() {
    let project = Project::new(PIPELINE);
    let note = |n: i64| if n < 70_000 { format!("note {n}") } else { String::new() };
    land(&project, "orders", "note", &Vec::from_iter(0..100_000), note);
    let paid: Vec<_> = (0..100_000).filter(|n| n % 10 > 0).collect();
    let (soon, later): (Vec<_>, Vec<_>) = paid.iter().partition(|n| *n % 10 < 3);
    land(&project, "payments", "amount", &soon, |n| n.to_string());
    project.says(0, &Project::run_at(10), &["paid: 20000 new row versions"]);
    land(&project, "payments", "amount", &later, |n| n.to_string());
    project.says(0, &Project::run_at(11), &["paid: 70000 new row versions"]);
    project.ok(&format!("{} --advance-to now", Project::run_at(3000)));

    let totals = "SELECT count(*), count(DISTINCT id), count(note), count(amount), sum(amount) FROM";
    let expected = [format!("100000 | 100000 | 70000 | 90000 | {}", paid.iter().sum::<i64>())];
    assert_eq!(project.rows(&format!("{totals} paid")), expected);
    assert_eq!(project.rows(&format!("{totals} paid_revisions")), expected);
    assert_eq!(project.rows("SELECT id FROM paid WHERE note <> 'note ' || amount"), [""; 0]);
    project.says(0, "status --format prometheus", &["kind=\"pair\"} 90000"]);
    project.says(0, "verify", &["0 faults"]);
    project.says(0, "reconcile --all", &["no differences"]);
}

#[test]
fn a_backlog_takes_sources_of_unlike_sizes_in_step() {
    let project = Project::new(PIPELINE);
    for numbers in Vec::from_iter(0..400_000).chunks(10_000) {
        land(&project, "orders", "note", numbers, |_| String::new());
        land(&project, "payments", "amount", &numbers[..1000], |n| n.to_string());
    }
    let mut run = project.command(&format!("{} --memory-limit 100MB", Project::run_at(40)));
    assert!(run.env("RAYON_NUM_THREADS", "1").output().unwrap().status.success());
    let newest = |source| format!("(SELECT _revision, max(t) AS t FROM {source} GROUP BY 1) {source}");
    let gaps = project.rows(&format!(
        "SELECT abs(to_unixtime(orders.t) - to_unixtime(payments.t)) <= 60 FROM {} JOIN {} USING (_revision)",
        newest("orders"),
        newest("payments")
    ));
    assert!(gaps.len() >= 3 && gaps.iter().all(|is_small| is_small == "true"), "{gaps:?}");
}

#[test]
fn many_orders_that_come_after_their_payments_get_each_its_own() {
    let project = Project::new(PIPELINE);
    let paid: Vec<_> = (0..100_000).filter(|n| n % 10 > 0).collect();
    land(&project, "orders", "note", &[0], |n| n.to_string());
    for numbers in paid.chunks(40_000) {
        land(&project, "payments", "amount", numbers, |n| n.to_string());
        project.ok(&Project::run_at(10));
    }
    land(&project, "orders", "note", &Vec::from_iter((1..100_000).rev()), |n| n.to_string());
    project.says(0, &Project::run_at(11), &["paid: 90000 new row versions"]);
    assert_eq!(project.rows("SELECT count(*) FROM paid WHERE note::BIGINT = amount"), ["90000"]);
}

#[test]
fn the_columns_of_a_long_row_group_stay_in_line() {
    let project = Project::new(PIPELINE);
    let text = |each: fn(i64) -> String| Arc::new(StringArray::from_iter_values((0..100_000).map(each))) as ArrayRef;
    let columns = [
        ("note", text(|n| n.to_string())),
        ("unused", Arc::new(Int64Array::from_iter_values(0..100_000))),
        ("t", text(|n| if n == 70_000 { "never".into() } else { minute(n / 10_000).to_string() })),
        ("id", text(|n| format!("order {n}"))),
    ];
    project.write("orders/1.parquet", parquet(&RecordBatch::try_from_iter(columns).unwrap(), "snappy"));
    land(&project, "payments", "amount", &[0], |n| n.to_string());
    project.ok(&Project::run_at(10));
    let in_line = "SELECT count(*) FROM orders WHERE id = 'order ' || note AND _row = note::BIGINT + 1";
    assert_eq!(project.rows(in_line), ["99999"]);
    let raw = r#"{"note":"70000","t":"never","id":"order 70000"}"#;
    assert_eq!(project.rows("SELECT _row, raw FROM orders_quarantine"), [format!("70001 | {raw}")]);
}
