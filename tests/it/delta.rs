//! The published Delta tables, as Python's `deltalake` and Polars read them.

use crate::support::history::{History, paid_and_hourly};
use crate::support::servers::Minio;
use crate::support::{Project, minute};

#[track_caller]
fn readers_agree(project: &Project, tables: &str) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/readers/delta_equals_query.py");
    let output = project
        .program("python3")
        .args([script, env!("CARGO_BIN_EXE_latecomer")])
        .args(tables.split(' '))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn follows_a_history(project: &Project) {
    const TABLES: &str = "paid hourly o_too_late o_conflicts o_quarantine p_too_late p_conflicts p_quarantine";
    let history = History::random(5, 80);
    project.write("o/0.csv", "id,t,n\n-1,2026-03-01T00:00:00Z,1\n-2,1.3.2026 00:00,2\n-3,soon,3\n");
    for (number, tick) in history.0.iter().enumerate() {
        tick.land(project);
        project.run(tick.clock);
        if number % 25 == 0 {
            readers_agree(project, TABLES);
        }
    }
    let changed = paid_and_hourly()
        .replace("shard INT,", "shard INT, note TEXT,")
        .replace("amount_column", "timestamp_format = '%d.%m.%Y %H:%M', amount_column");
    project.write(
        "pipeline.sql",
        changed.replace("AS pairs", "AS pairs, array_agg(id ORDER BY id) AS ids, max(t) - min(t) AS spread"),
    );
    project.ok(&format!("{} --rebuild hourly", Project::run_at(history.0[79].clock)));
    project.says(0, "requeue", &["1 rows requeued"]);
    project.says(0, "reconcile --apply", &["applied"]);
    project.ok("vacuum --grace 0s");
    assert!(readers_agree(project, TABLES).contains("\no_quarantine: 1 rows\n"));
}

#[test]
#[ignore = "needs python3 with deltalake and polars"]
fn on_disk_and_from_a_checkpoint_alone() {
    let project = Project::new(&paid_and_hourly());
    follows_a_history(&project);
    (0..50).for_each(|version| {
        std::fs::remove_file(project.path(&format!("store/tables/hourly/_delta_log/{version:020}.json"))).unwrap()
    });
    readers_agree(&project, "hourly");
}

#[test]
#[ignore = "needs minio, and python3 with deltalake and polars"]
fn on_minio() {
    let mut project = Project::new(&paid_and_hourly());
    let _minio = Minio::start(&mut project);
    follows_a_history(&project);
}

#[test]
#[ignore = "needs python3 with deltalake and polars"]
fn many_open_rows_are_withdrawn_by_deletion_vectors() {
    let project = Project::new(&paid_and_hourly());
    let land = |path: &str, ids: &mut dyn Iterator<Item = i64>, time: &dyn Fn(i64) -> i64| {
        project.write(
            path,
            "id,t,k,n\n".to_owned() + &ids.map(|id| format!("{id},{},{id},1\n", minute(time(id)))).collect::<String>(),
        );
    };
    let step = |clock: i64| project.ok(&format!("{} --advance-to now", Project::run_at(clock)));
    land("o/0.csv", &mut (0..120_000), &|id| id % 60);
    land("p/0.csv", &mut (0..1), &|_| 0);
    step(125);
    assert_eq!(readers_agree(&project, "paid"), "paid: 120000 rows\n");
    // Late payments, more unpaid orders whose layers merge, and then a floor that cuts through the first file.
    for round in 1..=7 {
        land(&format!("p/{round}.csv"), &mut (round..120_000 + 300 * round).step_by(997), &|_| 59);
        land(&format!("o/{round}.csv"), &mut (120_000 + 300 * round..120_300 + 300 * round), &|id| 20 + id % 30);
        step(125 + round);
    }
    assert!(readers_agree(&project, "paid").contains("deletion vectors"));
    for clock in [200, 225, 900] {
        step(clock);
        project.ok("vacuum --grace 0s");
        readers_agree(&project, "paid hourly");
    }
    assert!(project.files("store").iter().all(|file| file.extension().is_none_or(|ending| ending != "bin")));
}
