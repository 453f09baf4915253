//! Seeded random histories against a naive recomputation. `SEEDS=100..200` runs others.

use std::collections::HashSet;

use fastrand::Rng;
use latecomer::{AsOf, Range, ReconcileOptions, Revision, RunOptions, Store};

use crate::support::history::{History, paid_and_hourly, tables, view};
use crate::support::model::{Join, Model, one_shot};
use crate::support::{Project, at, closing, lines, seeds};

const KINDS: [(&str, [bool; 2]); 4] =
    [("inner", [false, false]), ("left", [true, false]), ("right", [false, true]), ("full", [true, true])];

fn rows(store: &Store, sql: &str) -> Vec<String> {
    lines(&store.query(sql).unwrap())
}

fn bounds(rng: &mut Rng) -> (i64, i64) {
    rng.choice([(0, 60), (-20, 30), (10, 45), (-60, -10), (0, 0)]).unwrap()
}

fn joins((lo, hi): (i64, i64)) -> Vec<(String, String)> {
    let select = |kind| {
        format!(
            "SELECT o.id AS oid, p.id AS pid, o.t AS ot, p.t AS pt, o.k, p.n FROM o {kind} JOIN p
             ON p.k = o.k AND p.t BETWEEN o.t + INTERVAL '{lo} minutes' AND o.t + INTERVAL '{hi} minutes'"
        )
    };
    KINDS.map(|(kind, _)| (format!("{kind}_join"), select(kind))).into()
}

fn pipeline(views: &[(String, String)]) -> String {
    tables() + &views.iter().map(|(name, select)| view(name, select)).collect::<String>()
}

/// Aggregates that must survive the withdrawal of rows.
const OVER_JOIN: &str = "SELECT date_trunc('hour', ot) AS hour, k, sum(n) AS total, count(*) AS pairs, min(n) AS least,
    max(pid) AS last, count(DISTINCT n) AS kinds FROM left_join GROUP BY 1, 2";

#[test]
fn every_run_leaves_what_the_rules_of_time_say() {
    for seed in seeds(8) {
        let mut rng = Rng::with_seed(seed);
        let ((lo, hi), (slide, size)) = (bounds(&mut rng), rng.choice([(20, 60), (30, 45), (60, 30)]).unwrap());
        let grouped = |from: String| {
            format!("SELECT window_start, k, sum(n), count(*), min(n), count(DISTINCT n) FROM {from} GROUP BY 1, 2")
        };
        let mut views = joins((lo, hi));
        views.push(("tumbling".into(), grouped("TUMBLE(o, t, INTERVAL '1 hour')".into())));
        views.push((
            "hopping".into(),
            grouped(format!("HOP(o, t, INTERVAL '{slide} minutes', INTERVAL '{size} minutes')")),
        ));
        views.push(("over_join".into(), OVER_JOIN.into()));
        let (project, mut model) = (Project::new(&pipeline(&views)), Model::new());
        let (store, pipeline) = (project.open(), project.pipeline());
        for tick in History::random(seed, 14).0 {
            tick.land(&project);
            store.run(&pipeline, &RunOptions { max_batch_files: rng.bool().then_some(1), ..at(tick.clock) }).unwrap();
            model.run(&tick);
            let check = |sql: &str, expected| {
                assert_eq!(rows(&store, sql), expected, "seed {seed}, minute {}: {sql}", tick.clock)
            };
            check("SELECT * EXCLUDE (revision) FROM tumbling", model.windows(60, 60));
            check("SELECT * EXCLUDE (revision) FROM hopping", model.windows(slide, size));
            for (kind, outer) in KINDS {
                check(&format!("SELECT oid, pid, result_state FROM {kind}_join"), model.joined(Join { lo, hi, outer }));
            }
            check("SELECT * EXCLUDE (revision, result_state) FROM over_join", rows(&store, OVER_JOIN));
        }
    }
}

const CHAINS: [(&str, &str); 9] = [
    (
        "hourly",
        "SELECT date_trunc('hour', t) AS hour, k, sum(n) AS total, median(n * 2) AS middle FROM o GROUP BY 1, 2",
    ),
    ("window_over_join", OVER_JOIN),
    (
        "window_over_window",
        "SELECT date_bin(INTERVAL '3 hours', hour) AS part, max(total) AS best, count(*) AS hours FROM hourly GROUP BY 1",
    ),
    (
        "join_over_join",
        "SELECT j.oid, j.pid, o.id FROM left_join j LEFT JOIN o ON o.n = j.n AND o.t BETWEEN j.ot AND j.ot + INTERVAL '90 minutes'",
    ),
    (
        "join_over_window",
        "SELECT h.hour, h.total, p.id FROM hourly h FULL JOIN p ON p.k = h.k AND p.t >= h.hour AND p.t < h.hour + INTERVAL '1 hour'",
    ),
    (
        "over_union",
        "SELECT date_trunc('hour', t) AS hour, sum(n) AS total FROM
        (SELECT t, n FROM o UNION ALL SELECT t, -n FROM p UNION ALL SELECT ot, 1 FROM left_join) u GROUP BY 1",
    ),
    (
        "self_join",
        "SELECT a.id, b.id AS later FROM o a JOIN o b ON b.k = a.k AND b.t > a.t AND b.t <= a.t + INTERVAL '30 minutes' AND b.n > a.n",
    ),
    (
        "answered",
        "SELECT id FROM o WHERE EXISTS (SELECT 1 FROM p WHERE p.k = o.k AND p.t BETWEEN o.t AND o.t + INTERVAL '20 minutes')",
    ),
    (
        "unanswered",
        "SELECT id FROM o WHERE NOT EXISTS (SELECT 1 FROM p WHERE p.k = o.k AND p.t BETWEEN o.t AND o.t + INTERVAL '20 minutes')",
    ),
];

fn assert_never_matched_and_unmatched(store: &Store, revision: Revision, seed: u64) {
    let session = store.session(Some(AsOf::Revision(revision))).unwrap();
    let joined = lines(&session.query("SELECT oid, pid FROM full_join").unwrap());
    let joined: Vec<Vec<_>> = joined.iter().map(|row| row.split(" | ").collect()).collect();
    for side in 0..2 {
        let ids = |is_paired| {
            joined
                .iter()
                .filter(|row| (row[1 - side] != "NULL") == is_paired)
                .map(|row| row[side])
                .collect::<HashSet<_>>()
        };
        assert!(ids(true).is_disjoint(&ids(false)), "seed {seed}, revision {revision}: {joined:?}");
    }
}

#[test]
fn once_reconciled_every_view_equals_its_plain_sql() {
    let mut corrected = 0;
    for seed in seeds(6) {
        let mut rng = Rng::with_seed(seed);
        let views = [joins(bounds(&mut rng)), CHAINS.map(|(name, select)| (name.to_owned(), select.to_owned())).into()]
            .concat();
        let (project, history) = (Project::new(&pipeline(&views)), History::random(seed + 1000, 12));
        let (store, pipeline) = (project.open(), project.pipeline());
        let apply = |range| {
            store.reconcile(&ReconcileOptions { apply: true, range, ..Default::default() }).unwrap().differences
        };
        for tick in &history.0 {
            tick.land(&project);
            let rebuild = rng.choice(&views).filter(|_| rng.u8(..12) == 0).map(|(name, _)| name.clone());
            store.run(&pipeline, &RunOptions { rebuild: rebuild.into_iter().collect(), ..at(tick.clock) }).unwrap();
            corrected += if rng.u8(..4) == 0 { apply(Range::Pending).len() } else { 0 };
        }
        let last = store.run(&pipeline, &closing(history.end())).unwrap().revisions[0];
        corrected += apply(Range::Pending).len();
        for ((name, _), expected) in views.iter().zip(one_shot(&history, &views)) {
            assert_eq!(
                rows(&store, &format!("SELECT * EXCLUDE (revision, result_state) FROM {name}")),
                expected,
                "seed {seed}: {name}"
            );
        }
        assert!(apply(Range::All).is_empty(), "seed {seed}");
        let status = store.status(Default::default()).unwrap();
        assert!(
            status.state.is_empty() && status.views.iter().all(|view| view.open_rows == 0),
            "seed {seed}: {:?}",
            status.state
        );
        (last.0 / 3..=status.revision.0)
            .for_each(|revision| assert_never_matched_and_unmatched(&store, Revision(revision), seed));
    }
    assert!(corrected > 0, "no history had a too-late event");
}

#[test]
fn state_and_live_files_stay_bounded_as_time_passes() {
    let (project, history) = (Project::new(&paid_and_hourly()), History::random(7, 160));
    let (store, pipeline) = (project.open(), project.pipeline());
    let sizes = history.0.iter().map(|tick| {
        tick.land(&project);
        store.run(&pipeline, &at(tick.clock)).unwrap();
        (
            store.status(Default::default()).unwrap().state.iter().map(|part| part.rows).sum::<u64>(),
            store.verify().unwrap().files as u64,
        )
    });
    let (rows, files): (Vec<_>, Vec<_>) = sizes.unzip();
    for sizes in [rows, files] {
        let (early, late) = (sizes[..50].iter().max().unwrap(), sizes[120..].iter().max().unwrap());
        assert!(*late < 2 * early, "{early} grew to {late}");
    }
}
