//! The commands that case scripts cannot cover.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use latecomer::{Error, Range, ReconcileOptions};

use crate::support::history::{History, paid_and_hourly};
use crate::support::{Project, at, closing, minute};

const HOURLY: &str =
    "CREATE TABLE e (id INT PRIMARY KEY, t TIMESTAMP, n INT, WATERMARK FOR t AS t) WITH (location = 'e');
    CREATE MATERIALIZED VIEW hourly AS SELECT date_trunc('hour', t) AS hour, sum(n) AS revenue FROM e GROUP BY 1;";

fn land(project: &Project, clock: i64, events: &[(i64, i64, i64)]) {
    let rows: String = events.iter().map(|(id, time, n)| format!("{id},{},{n}\n", minute(*time))).collect();
    project.write(&format!("e/{clock}.csv"), format!("id,t,n\n{rows}"));
    project.ok(&format!("{} --advance-to now", Project::run_at(clock)));
}

#[test]
fn the_demo_runs_and_so_do_the_ready_queries() {
    let project = Project::new("");
    project.says(0, "demo sample", &["177.00", "reconciled"]);
    let queries = concat!(env!("CARGO_MANIFEST_DIR"), "/sql/reconciliation.sql");
    project.says(0, &format!("query --store sample/store -f {}", shlex::try_quote(queries).unwrap()), &["7.00"]);
    assert_eq!(
        project.rows_with("SELECT key FROM system.reconciliations WHERE key LIKE '%\"c0\"%'", "--store sample/store"),
        [""; 0]
    );
}

#[test]
fn a_large_difference_waits_for_approval_of_that_very_difference() {
    let project = Project::new(HOURLY);
    land(&project, 5000, &[(1, 0, 1000), (2, 60, 1000)]);
    land(&project, 5001, &[(3, 0, 5), (4, 60, 6)]);
    project.says(3, "reconcile --apply --max-change revenue=0.5%", &["1 wait"]);
    assert_eq!(project.rows("SELECT revenue FROM hourly"), ["1000", "1005"]);
    let pending = || project.rows("SELECT id FROM system.reconciliations WHERE status = 'pending'").remove(0);
    let stale = pending();
    land(&project, 5002, &[(5, 60, 1)]);
    project.says(2, &format!("reconcile --approve {stale}"), &["has changed"]);
    project.exits(3, "reconcile --apply --max-change revenue=5");
    project.ok(&format!("reconcile --approve {} --by finance --note checked --now {}", pending(), minute(5003)));
    assert_eq!(project.rows("SELECT revenue FROM hourly"), ["1005", "1007"]);
    let record = project.rows("SELECT decided_by, note, clock FROM system.reconciliations WHERE status = 'approved'");
    assert_eq!(record, [format!("finance | checked | {}", minute(5003))]);
    project.says(0, "reconcile --all", &["no differences"]);
}

#[test]
fn reconcile_applies_beside_a_running_job() {
    let (project, history, done) = (Project::new(&paid_and_hourly()), History::random(3, 40), AtomicBool::new(false));
    let (store, pipeline) = (project.open(), project.pipeline());
    let apply = |range| store.reconcile(&ReconcileOptions { apply: true, range, ..Default::default() });
    store.run(&pipeline, &at(0)).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            for tick in &history.0 {
                tick.land(&project);
                while let Err(Error::LostRace(_)) = store.run(&pipeline, &at(tick.clock)) {}
                std::thread::sleep(std::time::Duration::from_millis(300));
            }
            done.store(true, SeqCst);
        });
        while !done.load(SeqCst) {
            assert!(matches!(apply(Range::Pending), Ok(_) | Err(Error::LostRace(_))));
        }
    });
    assert_ne!(project.rows("SELECT count(*) AS n FROM system.reconciliations"), ["0"]);
    store.run(&pipeline, &closing(history.end())).unwrap();
    apply(Range::Pending).unwrap();
    assert_eq!(apply(Range::All).unwrap().differences.len(), 0);
}

#[test]
fn earlier_reports_can_be_read_by_revision_or_time() {
    let project = Project::new(HOURLY);
    land(&project, 10, &[(1, 0, 1)]);
    land(&project, 20, &[(2, 0, 2)]);
    for (as_of, revenue) in [("1".to_owned(), "1"), (minute(19).to_string(), "1"), (minute(20).to_string(), "3")] {
        assert_eq!(project.rows_with("SELECT revenue FROM hourly", &format!("--as-of {as_of}")), [revenue]);
    }
    project.says(2, "query --as-of 3 'SELECT 1'", &["no revision 3"]);
    project.says(2, "query --as-of 1 'SELECT * FROM system.files'", &["error: this table"]);
}

#[test]
fn a_join_holds_its_smaller_side_in_memory_however_it_is_written() {
    let project = Project::new(HOURLY);
    land(&project, 10, &[(1, 0, 1), (2, 0, 1), (3, 0, 1), (3, 0, 2)]);
    project.says(0, "query 'EXPLAIN SELECT n FROM e WHERE id IN (SELECT id FROM e_conflicts)'", &["RightSemi"]);
}

#[test]
fn queries_only_read_and_are_exact() {
    let project = Project::new(HOURLY);
    land(&project, 10, &[(1, 0, 1), (2, 0, 2)]);
    for statement in
        ["DROP TABLE e", "DELETE FROM e", "CREATE VIEW v AS SELECT 1", "SET datafusion.execution.batch_size = 1"]
    {
        project.says(2, &format!("query \"{statement}\""), &["only read"]);
    }
    project.says(2, "query \"COPY e TO 'e.csv'\"", &["unsupported"]);
    for value in [
        "9223372036854775807 + n",
        "sum(9223372036854775806 + 0 * n)",
        "sum(arrow_cast(9223372036854775806 + 0 * n, $$Duration(Microsecond)$$))",
        "CAST(9e37 AS DECIMAL(38, 0)) + CAST(n * 1e37 AS DECIMAL(38, 0))",
    ] {
        project.exits(1, &format!("query 'SELECT {value} FROM e'"));
    }
    let exact = "SELECT 0.1 + 0.2 AS d, CAST('inf' AS DOUBLE) AS f, arrow_cast(9e18::BIGINT, 'Timestamp(Microsecond, None)') AS t";
    assert_eq!(project.rows(exact), ["0.3 | inf | 9000000000000000000"]);
    assert_eq!(
        project.rows("SELECT n * 2.5e3 AS a, n / 1e1 AS b, n < 1e300 AS c FROM e WHERE id = 1"),
        ["2500 | 0.1 | true"]
    );
    project.says(
        0,
        "query 'SHOW TABLES; DESCRIBE hourly; SELECT * FROM state.hourly_groups'",
        &["e_too_late", "result_state"],
    );
}

#[test]
fn a_variable_stays_text_and_a_mistyped_folder_is_an_error() {
    let project = Project::new(&format!("{HOURLY} CREATE MATERIALIZED VIEW tagged AS SELECT '${{tag}}' AS tag FROM e"));
    project.write("e/1.csv", format!("id,t,n\n1,{},1\n", minute(0)));
    project.ok(r#"run pipeline.sql --var "tag=' FROM e; --""#);
    assert_eq!(project.rows("SELECT tag FROM tagged"), ["' FROM e; --"]);
    project.write("pipeline.sql", HOURLY.replace("'e'", "'nowhere/e'"));
    project.says(2, "run pipeline.sql", &["nowhere/e", "does not exist"]);
}
