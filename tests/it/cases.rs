//! Runs the scripts in `tests/cases`. A script is a list of commands, each with the lines below it as its body:
//!
//! - `$ write PATH`, `$ append PATH`: the body is the file's text. `$ touch PATH`, `$ remove PATH`.
//! - `$ query SQL`: the body is the rows, in any order, with cells between bars.
//! - Any other command of the binary: the body lists words that it must print. `=> 3` gives its exit status.
//!
//! After the last, every row read must be accounted for, and every view must equal its newest versions.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use crate::support::{Project, cell, lines};

fn perform(project: &Project, verb: &str, rest: &str, body: &[&str], run_options: &str) {
    let text = || body.iter().map(|line| format!("{line}\n")).collect::<String>();
    match verb {
        "write" => project.write(rest, text()),
        "append" => project.append(rest, text()),
        "touch" => fs::File::open(project.path(rest))
            .unwrap()
            .set_modified(UNIX_EPOCH + Duration::from_secs(1_900_000_000))
            .unwrap(),
        "remove" => fs::remove_file(project.path(rest)).unwrap(),
        "query" => {
            let mut expected: Vec<_> =
                body.iter().map(|line| line.split('|').map(cell).collect::<Vec<_>>().join(" | ")).collect();
            expected.sort();
            assert_eq!(project.rows(rest), expected, "{rest}");
        }
        _ => {
            let (arguments, status) = rest.split_once("=>").unwrap_or((rest, "0"));
            let options = if arguments.contains("--max-batch-files") { "" } else { run_options };
            let command = if verb == "run" { format!("run pipeline.sql {options}") } else { verb.to_owned() };
            project.says(status.trim().parse().unwrap(), &format!("{command} {arguments}"), body);
        }
    }
}

fn check_invariants(project: &Project) {
    let (session, pipeline) =
        (project.open().session(None).unwrap(), fs::read_to_string(project.path("pipeline.sql")).unwrap());
    let rows = |sql: String| lines(&session.query(&sql).unwrap());
    let named = |kind| pipeline.split(kind).skip(1).filter_map(|rest: &str| rest.split([' ', '\n', '(']).next());
    for source in named("CREATE TABLE ") {
        let sum = |column: &str| format!("coalesce(sum({column}), 0)");
        let sums =
            ["rows_read - accepted - duplicates - conflicts - quarantined", "accepted", "conflicts", "quarantined"]
                .map(sum);
        let stored = ["", "_conflicts", "_quarantine"]
            .map(|ending| rows(format!("SELECT count(*) FROM {source}{ending}")).remove(0));
        let counted = rows(format!("SELECT {} FROM system.batches WHERE source = '{source}'", sums.join(", ")));
        assert_eq!(counted, [format!("0 | {}", stored.join(" | "))], "the accounts of {source}");
    }
    for view in named("MATERIALIZED VIEW ") {
        let sql = format!(
            "SELECT result_key, revision + 1000000, deleted, * EXCLUDE (result_key, revision, deleted, revision_reason) FROM {view}_revisions"
        );
        let mut newest = BTreeMap::<String, (i64, String)>::new();
        for version in rows(sql) {
            let [key, revision, content] = version.splitn(3, " | ").collect::<Vec<_>>()[..] else {
                panic!("{version}")
            };
            let version = (revision.parse::<i64>().unwrap() - 1_000_000, content.to_owned());
            let before = newest.insert(key.to_owned(), version.clone());
            assert!(
                before.is_none_or(|before| before.0 < version.0 && before.1 != version.1),
                "{view}: needless {version:?}"
            );
        }
        let live = newest
            .values()
            .filter_map(|(revision, content)| Some(format!("{revision} | {}", content.strip_prefix("false | ")?)));
        let mut live: Vec<_> = live.collect();
        live.sort();
        assert_eq!(
            rows(format!("SELECT revision, * EXCLUDE (revision) FROM {view}")),
            live,
            "{view} against its revisions"
        );
    }
}

fn run_folder(folder: &str, run_options: &str) {
    let scripts: Vec<_> = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases").join(folder))
        .unwrap()
        .flatten()
        .collect();
    assert!(!scripts.is_empty());
    for script in scripts {
        println!("{}", script.path().display());
        let (project, mut has_committed) = (Project::new(""), false);
        for command in format!("\n{}", fs::read_to_string(script.path()).unwrap()).split("\n$ ").skip(1) {
            let mut lines = command.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
            let head = lines.next().unwrap();
            let (verb, rest) = head.split_once(' ').unwrap_or((head, ""));
            perform(&project, verb, rest, &lines.collect::<Vec<_>>(), run_options);
            has_committed |= verb == "run" && !rest.contains("=> 2");
        }
        if has_committed {
            check_invariants(&project);
        }
    }
}

macro_rules! folders {
    ($($folder:ident),*) => {$(
        mod $folder {
            #[test]
            fn in_whole_batches() {
                super::run_folder(stringify!($folder), "");
            }

            #[test]
            fn a_file_at_a_time() {
                super::run_folder(stringify!($folder), "--max-batch-files 1");
            }
        }
    )*};
}

folders!(changes, files, joins, random, reconcile, refusals, windows);
