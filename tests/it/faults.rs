//! Fails each store operation of a command in turn, before and after it takes effect. After a retry the
//! store must be as if nothing had happened.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::TryStreamExt;
use futures::executor::block_on;
use latecomer::object_store::memory::InMemory;
use latecomer::object_store::{ObjectStore, ObjectStoreExt};
use latecomer::{Range, ReconcileOptions, RunOptions, Span, Store};

use crate::support::faulty::{Fault, Faulty};
use crate::support::history::{History, paid_and_hourly};
use crate::support::{Project, at, closing, lines};

const TABLES: &str = "
    SELECT 'paid', * EXCLUDE (revision) FROM paid;
    SELECT 'hourly', * EXCLUDE (revision) FROM hourly;
    SELECT 'o', id, n, _file, _row FROM o;
    SELECT 'p', id, n, _file, _row FROM p;
    SELECT 'o_too_late', id FROM o_too_late;
    SELECT source, sum(rows_read), sum(duplicates), sum(conflicts), sum(too_late) FROM system.batches GROUP BY 1;
    SELECT source, watermark FROM system.watermarks";

/// How many rows the Delta log of `table` says that it has. Every file that it names must be there.
fn published_rows(store: &InMemory, table: &str) -> u64 {
    let log: Vec<_> = block_on(store.list(Some(&format!("tables/{table}/_delta_log").into())).try_collect()).unwrap();
    let mut files = BTreeMap::new();
    for (version, commit) in log.iter().enumerate() {
        assert_eq!(commit.location.filename().unwrap(), format!("{version:020}.json"));
        let text = block_on(async { store.get(&commit.location).await?.bytes().await }).unwrap();
        for action in serde_json::Deserializer::from_slice(&text).into_iter::<serde_json::Value>().map(Result::unwrap) {
            if let Some(path) = action["add"]["path"].as_str() {
                let statistics: serde_json::Value = action["add"]["stats"].as_str().unwrap().parse().unwrap();
                files.insert(path.to_owned(), statistics["numRecords"].as_u64().unwrap());
            } else if let Some(path) = action["remove"]["path"].as_str() {
                files.remove(path).unwrap();
            }
        }
    }
    files.keys().for_each(|file| drop(block_on(store.head(&format!("tables/{table}/{file}").into())).unwrap()));
    files.values().sum()
}

fn tables(content: &Arc<InMemory>) -> Vec<String> {
    let store = Store::from_object_store(content.clone());
    assert!(store.verify().unwrap().faults.is_empty());
    let rows = lines(&store.query(TABLES).unwrap());
    for table in ["paid", "hourly", "o_too_late"] {
        let count = rows.iter().filter(|row| row.starts_with(&format!("{table} |"))).count();
        assert_eq!(published_rows(content, table), count as u64, "the Delta table {table}");
    }
    rows
}

/// Gives the store that an undisturbed `command` leaves, and each fault with the operation that it struck.
fn survives_every_fault(
    start: &InMemory,
    command: impl Fn(&Store) -> latecomer::Result<()>,
) -> (Arc<InMemory>, BTreeSet<String>) {
    let undisturbed = Arc::new(start.fork());
    command(&Store::from_object_store(undisturbed.clone())).unwrap();
    let (expected, mut struck) = (tables(&undisturbed), BTreeSet::new());
    for fault in [Fault::DiesBefore, Fault::DiesAfter, Fault::LosesReply] {
        for operation in 0.. {
            let faulty = Faulty::new(start, Some((operation, fault)));
            let outcome = command(&Store::from_object_store(Arc::new(faulty.clone())));
            let Some(name) = faulty.struck.get() else { break };
            // To a read, dying after is dying before.
            if fault == Fault::DiesAfter && !name.starts_with("put") && !name.starts_with("delete") {
                continue;
            }
            assert!(outcome.as_ref().err().is_none_or(|error| !error.is_usage()), "{fault:?} {name}: {outcome:?}");
            if outcome.is_err() {
                command(&Store::from_object_store(faulty.inner.clone())).unwrap();
            }
            assert_eq!(tables(&faulty.inner), expected, "{fault:?} {name}");
            struck.insert(format!("{fault:?} {name}"));
        }
    }
    (undisturbed, struck)
}

/// A store that has taken all of a history but its last two ticks, whose files have landed.
fn nearly_done() -> (Project, Arc<InMemory>, History) {
    let (project, content, history) =
        (Project::new(&paid_and_hourly()), Arc::new(InMemory::new()), History::random(3, 12));
    let (store, pipeline) = (Store::from_object_store(content.clone()), project.pipeline());
    for (number, tick) in history.0.iter().enumerate() {
        tick.land(&project);
        if number < 10 {
            store.run(&pipeline, &at(tick.clock)).unwrap();
        }
    }
    (project, content, history)
}

#[test]
fn a_run_of_several_batches() {
    let (project, start, history) = nearly_done();
    let (pipeline, options) = (project.pipeline(), RunOptions { max_batch_files: Some(2), ..at(history.0[11].clock) });
    assert!(Store::from_object_store(Arc::new(start.fork())).run(&pipeline, &options).unwrap().revisions.len() > 1);
    let (done, struck) = survives_every_fault(&start, |store| store.run(&pipeline, &options).map(drop));
    for (boundary, fault, ending) in [
        ("after reading, before state is written", "DiesBefore put state/", ".parquet"),
        ("after state is written, before the commit", "DiesBefore put _log/", ".json"),
        ("after the commit, before it is acknowledged", "DiesAfter put _log/", ".json"),
    ] {
        assert!(struck.iter().any(|name| name.starts_with(fault) && name.ends_with(ending)), "no fault {boundary}");
    }
    // What every retry equalled differs from the offline recomputation only by too-late events.
    let store = Store::from_object_store(done);
    store.run(&pipeline, &closing(history.end())).unwrap();
    let found = store.reconcile(&ReconcileOptions { range: Range::All, ..Default::default() }).unwrap().differences;
    assert!(
        found.iter().all(|difference| ["too-late events", "a corrected input"].contains(&difference.cause)),
        "{found:?}"
    );
}

#[test]
fn a_reconcile_that_applies() {
    let (project, start, history) = nearly_done();
    Store::from_object_store(start.clone()).run(&project.pipeline(), &closing(history.end())).unwrap();
    let apply = |store: &Store| store.reconcile(&ReconcileOptions { apply: true, ..Default::default() }).map(drop);
    assert_ne!(tables(&survives_every_fault(&start, apply).0), tables(&start), "there was nothing to correct");
}

#[test]
fn a_vacuum() {
    let (_project, start, _) = nearly_done();
    let (done, struck) = survives_every_fault(&start, |store| store.vacuum(Some(Span(0)), false).map(drop));
    assert_eq!(tables(&done), tables(&start));
    assert!(
        struck.iter().any(|name| name.contains("delete tables/"))
            && struck.iter().any(|name| name.contains("delete _log/"))
    );
}

#[test]
fn a_server_that_ignores_conditional_writes_is_refused() {
    let (project, mut server) = (Project::new(&paid_and_hourly()), Faulty::new(&InMemory::new(), None));
    server.ignores_conditions = true;
    let refusal = Store::from_object_store(Arc::new(server.clone())).run(&project.pipeline(), &at(0)).unwrap_err();
    assert!(refusal.to_string().contains("ignores conditional writes"), "{refusal}");
    let left = block_on(server.inner.list(None).map_ok(|file| file.location.to_string()).try_collect::<Vec<_>>());
    assert_eq!(left.unwrap(), ["_log/probe"]);
}
