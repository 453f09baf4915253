//! A store's files: damage, formats, and readers beside upkeep.

use std::fs;

use crate::support::history::{History, paid_and_hourly};
use crate::support::{Project, lines};

const EVERYTHING: &str =
    "SELECT * FROM paid_revisions; SELECT * FROM paid; SELECT * FROM hourly; SELECT * FROM o; SELECT * FROM p";

fn after_a_history(ticks: usize) -> (Project, History) {
    let (project, history) = (Project::new(&paid_and_hourly()), History::random(3, ticks + 1));
    for tick in &history.0[..ticks] {
        tick.land(&project);
        project.run(tick.clock);
    }
    (project, history)
}

#[test]
fn a_damaged_or_missing_file_is_named_and_never_gives_a_wrong_number() {
    let (project, _) = after_a_history(5);
    project.ok("vacuum --grace 0s");
    let store = project.open();
    let (expected, mut rng, mut refusals) = (lines(&store.query(EVERYTHING).unwrap()), fastrand::Rng::with_seed(1), 0);
    for file in project.files("store").iter().filter(|file| file.extension().unwrap() == "parquet") {
        let (name, whole) = (file.file_name().unwrap().to_str().unwrap(), fs::read(file).unwrap());
        let mut flipped = whole.clone();
        flipped[rng.usize(..whole.len())] ^= 1;
        for damaged in [Some(&flipped[..]), Some(&whole[..whole.len() / 2]), None] {
            damaged.map_or_else(|| fs::remove_file(file), |bytes| fs::write(file, bytes)).unwrap();
            let faults = store.verify().unwrap().faults;
            assert!(faults.len() == 1 && faults[0].to_string().contains(name), "{faults:?}");
            match store.query(EVERYTHING) {
                Ok(rows) => assert_eq!(lines(&rows), expected),
                Err(error) => {
                    assert!(error.to_string().contains(name), "{error}");
                    refusals += 1;
                }
            }
        }
        fs::write(file, whole).unwrap();
    }
    assert!(refusals > 0);
}

#[test]
fn a_run_commits_nothing_over_damaged_state() {
    let (project, history) = after_a_history(5);
    project.files("store/state/o/ids").iter().for_each(|file| fs::write(file, "").unwrap());
    let before = project.rows(EVERYTHING);
    project.copy("o", "o/again");
    project.says(1, &Project::run_at(history.end()), &["state/o/ids", "checksum"]);
    project.says(1, "verify", &["state/o/ids"]);
    assert_eq!(project.rows(EVERYTHING), before);
}

#[test]
fn a_newer_format_or_an_altered_commit_is_refused() {
    let (project, _) = after_a_history(1);
    let commit = project.files("store/_log").pop().unwrap();
    let text = fs::read_to_string(&commit).unwrap();
    fs::write(&commit, text.replacen("\"format\":1", "\"format\":2", 1)).unwrap();
    project.says(1, "status", &["format 2", "upgrade"]);
    fs::write(&commit, text.replacen("\"appended\":0", "\"appended\":1", 1)).unwrap();
    project.says(1, "status", &["checksum"]);
}

#[test]
fn vacuum_spares_a_reader_until_its_grace_is_over() {
    let (project, history) = after_a_history(9);
    let reader = project.open().session(None).unwrap();
    let before = lines(&reader.query(EVERYTHING).unwrap());
    history.0[9].land(&project);
    project.ok(&format!("{} --advance-to now", Project::run_at(history.end())));
    project.ok("vacuum");
    let files = project.files("store");
    project.says(0, "vacuum --grace 0s --dry-run", &["tables/paid/"]);
    assert_eq!((project.files("store"), lines(&reader.query(EVERYTHING).unwrap())), (files, before));
    project.ok("vacuum --grace 0s");
    assert!(reader.query(EVERYTHING).unwrap_err().to_string().contains("is missing"));
}

#[test]
fn runs_alone_delete_what_is_past_its_grace() {
    let (project, history) = (Project::new(&paid_and_hourly()), History::random(3, 180));
    let (store, pipeline) = (project.open(), project.pipeline());
    let counts = history.0.iter().map(|tick| {
        tick.land(&project);
        store.run(&pipeline, &crate::support::at(tick.clock)).unwrap();
        let (files, long_ago) = (project.files("store"), std::time::UNIX_EPOCH);
        files.iter().for_each(|file| fs::File::open(file).unwrap().set_modified(long_ago).unwrap());
        files.len()
    });
    let counts: Vec<_> = counts.collect();
    assert!(counts[179] < 2 * counts[60], "{counts:?}");
    assert_eq!(project.files("store/_log").len(), 8);
    assert!(!project.path("store/tables/paid/_delta_log/00000000000000000000.json").exists());
    assert!(store.verify().unwrap().faults.is_empty());
}

/// The folder is what `latecomer demo` left, after a vacuum. It is never written again.
#[test]
fn a_store_of_format_1_opens_whole_and_goes_on() {
    let project = Project::new("");
    project.copy(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores/format-1"), ".");
    project.says(0, "verify", &["0 faults"]);
    project.says(0, "reconcile --all", &["no differences"]);
    assert_eq!(
        project.rows("SELECT revenue, result_state FROM hourly_revenue ORDER BY window_start LIMIT 1"),
        ["177 | FINAL"]
    );
    assert_eq!(project.rows_with("SELECT revenue FROM hourly_revenue", "--as-of 1"), ["150"]);
    project.copy("landing/purchases", "landing/purchases/again");
    project.says(0, "run pipeline.sql --now 2026-03-02T19:00:00Z", &["orders: no new rows"]);
    project.ok("run pipeline.sql --now 2026-04-01T00:00:00Z --advance-to now");
    project.says(0, "reconcile --all", &["no differences"]);
}
