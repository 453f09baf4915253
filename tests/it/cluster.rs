//! A scheduler and two executors as separate processes, with the store on MinIO.

use std::process::Stdio;

use crate::support::Project;
use crate::support::history::{History, paid_and_hourly, view};
use crate::support::servers::{Minio, Running, free_port, wait_until};

struct Cluster {
    /// The option that names it.
    option: String,
    executors: Vec<Running>,
    _scheduler: Running,
    _minio: Minio,
}

fn pipeline() -> String {
    paid_and_hourly()
        + &view(
            "hopping",
            "SELECT window_start, k, avg(n) AS mean, count(DISTINCT n) AS kinds, sum(n * 2 + 1) AS odd
            FROM HOP(o, t, INTERVAL '30 minutes', INTERVAL '1 hour') WHERE 100 / (n + 100) >= 0 GROUP BY 1, 2",
        )
}

/// With a store whose every row is final, and some of them wrong for want of too-late events.
fn start() -> (Project, Cluster) {
    let (mut project, history, port) = (Project::new(&pipeline()), History::random(3, 20), free_port());
    let minio = Minio::start(&mut project);
    for tick in &history.0 {
        tick.land(&project);
        project.run(tick.clock);
    }
    project.ok(&format!("{} --advance-to now", Project::run_at(history.end())));
    let scheduler = Running::listening(&mut project.command(&format!("cluster scheduler --bind {port}")), port);
    let executor = |own: u16| {
        Running::listening(
            &mut project.command(&format!("cluster executor --scheduler 127.0.0.1:{port} --bind {own}")),
            own,
        )
    };
    let executors = vec![executor(free_port()), executor(free_port())];
    (
        project,
        Cluster { option: format!("--cluster df://127.0.0.1:{port}"), executors, _scheduler: scheduler, _minio: minio },
    )
}

const VIEWS: &str = "SELECT * FROM paid; SELECT * FROM hourly; SELECT * FROM hopping";

fn differences(project: &Project, status: i32, options: &str) -> Vec<String> {
    project
        .exits(status, &format!("reconcile --all {options}"))
        .lines()
        .filter(|line| !line.contains(" in revision "))
        .map(str::to_owned)
        .collect()
}

#[test]
#[ignore = "needs minio"]
fn queries_reconciles_and_rebuilds_give_what_they_give_locally() {
    let (project, cluster) = start();
    for (sql, options) in [
        (VIEWS, ""),
        (VIEWS, "--as-of 9"),
        ("SELECT * FROM paid_revisions; SELECT * FROM paid_unmatched; SELECT * FROM o_too_late", ""),
        ("SELECT source, sum(rows_read) AS n FROM system.batches GROUP BY 1; SELECT path FROM system.files", ""),
        (
            "SELECT window_start, sum(n - 1) AS s, (SELECT max(n) FROM p) AS m FROM TUMBLE(o, t, INTERVAL '1 day') GROUP BY 1",
            "",
        ),
    ] {
        let local = project.rows_with(sql, options);
        assert!(!local.is_empty());
        assert_eq!(project.rows_with(sql, &format!("{options} {}", cluster.option)), local, "{sql}");
    }
    project.says(1, &format!("query {} 'SELECT n + 9223372036854775807 FROM o'", cluster.option), &["overflow"]);
    assert_eq!(differences(&project, 3, &cluster.option), differences(&project, 3, ""));
    project.says(0, &format!("reconcile --view hourly --apply {}", cluster.option), &["applied"]);
    project.ok(&format!("{} --rebuild hopping {}", Project::run_at(100_000), cluster.option));
    project.says(0, "reconcile --all", &["no differences"]);
}

#[test]
#[ignore = "needs minio"]
fn a_killed_executor_gives_the_right_answer_or_commits_nothing() {
    let (project, mut cluster) = start();
    let (before, commits) = (project.rows(VIEWS), "SELECT max(revision) AS r FROM system.commits");
    let revision = project.rows(commits);
    // Stopped first, so that it surely holds tasks of the job when it dies.
    cluster.executors[0].signal("STOP");
    let mut job = Running(
        project.command(&format!("reconcile --all --apply {}", cluster.option)).stdout(Stdio::null()).spawn().unwrap(),
    );
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(job.0.try_wait().unwrap().is_none());
    cluster.executors.remove(0);

    wait_until("the job ends", || job.0.try_wait().unwrap().is_some());
    if job.0.wait().unwrap().code() == Some(1) {
        assert_eq!((project.rows(VIEWS), project.rows(commits)), (before, revision));
        project.ok(&format!("reconcile --all --apply {}", cluster.option));
    }
    project.says(0, "reconcile --all", &["no differences"]);
}

#[test]
#[ignore = "runs with the other tests of the cluster build"]
fn an_unreachable_scheduler_or_one_with_no_executor_is_an_error() {
    let project = Project::new(&pipeline());
    project.run(0);
    let port = free_port();
    let query = format!("query --cluster 127.0.0.1:{port} 'SELECT count(*) FROM o'");
    project.says(1, &query, &["cannot reach the scheduler"]);
    let _scheduler = Running::listening(&mut project.command(&format!("cluster scheduler --bind {port}")), port);
    project.says(1, &query, &["no executor"]);
}
