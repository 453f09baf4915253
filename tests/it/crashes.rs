//! Real processes that are killed, race each other, or run out of room.

use std::time::Instant;

use fastrand::Rng;

use crate::support::Project;
use crate::support::history::{History, paid_and_hourly};
use crate::support::servers::{Minio, Running};

const TABLES: &str = "
    SELECT 'paid' AS name, * EXCLUDE (revision) FROM paid;
    SELECT 'hourly' AS name, * EXCLUDE (revision) FROM hourly;
    SELECT source, sum(rows_read) AS r, sum(accepted + duplicates + conflicts) AS a FROM system.batches GROUP BY 1";

/// Gives the store 200 kills and 20 races, and compares it with one that ran in peace.
fn survives_kills_and_races(project: &Project) {
    let (calm, mut rng, mut kills) = (Project::new(&paid_and_hourly()), Rng::with_seed(1), 0);
    for (number, tick) in History::random(11, 400).0.iter().enumerate() {
        let run = format!("{} --max-batch-files 1", Project::run_at(tick.clock));
        tick.land(&calm);
        tick.land(project);
        let started = Instant::now();
        calm.ok(&run);
        let usual = started.elapsed();
        for _ in 0..if number % 2 == 0 { 10 } else { 2 } {
            let mut running = Running::start(&mut project.command(&run));
            std::thread::sleep(usual.mul_f64(0.1 + rng.f64()));
            match running.0.try_wait().unwrap() {
                None => kills += 1,
                Some(_) => break,
            }
        }
        for racer in [(); 2].map(|()| project.command(&run).stderr(std::process::Stdio::piped()).spawn().unwrap()) {
            let output = racer.wait_with_output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.success() || output.status.code() == Some(1) && said.contains("another process"),
                "{said}"
            );
        }
        project.ok(&run);
        if kills >= 200 && number >= 20 {
            break;
        }
    }
    assert!(kills >= 200);
    project.ok("vacuum --grace 0s");
    project.says(0, "verify", &["0 faults"]);
    assert_eq!(project.rows(TABLES), calm.rows(TABLES));
}

#[test]
fn on_disk() {
    survives_kills_and_races(&Project::new(&paid_and_hourly()));
}

#[test]
#[ignore = "needs minio"]
fn on_minio() {
    let mut project = Project::new(&paid_and_hourly());
    let _minio = Minio::start(&mut project);
    survives_kills_and_races(&project);
}

#[test]
fn a_disk_that_refuses_writes_leaves_the_store_whole() {
    let (project, history) = (Project::new(&paid_and_hourly()), History::random(2, 6));
    history.0[..3].iter().for_each(|tick| tick.land(&project));
    project.run(history.0[2].clock);
    history.0[3..].iter().for_each(|tick| tick.land(&project));
    let (before, files, run) = (project.rows(TABLES), project.files("store"), Project::run_at(history.0[5].clock));
    let script = format!("trap '' XFSZ; ulimit -f 4; exec \"$0\" {run}");
    let output = project.program("sh").args(["-c", &script, env!("CARGO_BIN_EXE_latecomer")]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && said.contains("cannot write store/") && said.contains("too large"),
        "{said}"
    );
    assert_eq!((project.rows(TABLES), project.files("store")), (before.clone(), files));
    project.ok(&run);
    assert_ne!(project.rows(TABLES), before);
}
