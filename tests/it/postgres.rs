//! Sinks, against a real PostgreSQL.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::support::history::{History, paid_and_hourly};
use crate::support::servers::{PASSWORD, Postgres, Running, free_port};
use crate::support::{Project, minute};

const SINKS: &str = "
    CREATE SINK rows FROM paid WITH (url = '${PG_URL}', table = 'paid');
    CREATE SINK changes FROM paid WITH (url = '${PG_URL}', table = 'public.log', mode = 'append');";

fn start(sinks: &str) -> (Project, Postgres) {
    let (mut project, postgres) = (Project::new(&(paid_and_hourly() + sinks)), Postgres::start());
    project.set("PG_URL", postgres.url());
    (project, postgres)
}

#[track_caller]
fn assert_equal(project: &Project, postgres: &Postgres) {
    let select = |table: &str| format!("SELECT id, t, payment, n, revision, result_state FROM {table}");
    assert_eq!(postgres.rows(&select("paid")), project.rows(&select("paid")));
    assert_eq!(postgres.rows(&select("log_current")), project.rows(&select("paid")));
    assert_eq!(postgres.rows(&select("log")), project.rows(&select("paid_revisions")));
}

fn metric(project: &Project, name: &str) -> String {
    project
        .rows(&format!(
            "SELECT value FROM system.metrics WHERE name = 'latecomer_sink_{name}' AND labels LIKE '%rows%'"
        ))
        .remove(0)
}

#[test]
#[ignore = "needs postgres"]
fn follows_the_view_and_catches_up_after_an_outage() {
    let ((project, mut postgres), history, mut said) = (start(SINKS), History::random(3, 24), String::new());
    for (number, tick) in history.0.iter().enumerate() {
        tick.land(&project);
        if (10..20).contains(&number) {
            postgres.stop();
            said += &project.says(3, &Project::run_at(tick.clock), &["sink rows", "connect"]);
            said += &project.says(0, "status", &["sink rows", "last delivery failed"]);
            assert!(number < 19 || metric(&project, "lag_revisions") != "0");
            continue;
        } else if number == 20 {
            postgres.resume();
        }
        said += &project.run(tick.clock);
        assert_equal(&project, &postgres);
    }
    project.says(0, "reconcile --apply", &["applied"]);
    // An order goes out as unpaid, and its late payment withdraws that row.
    let last = history.0[23].clock;
    for source in ["o", "p"] {
        project.write(&format!("{source}/last.csv"), format!("id,t,k\n9000,{},9000\n", minute(last + 10)));
        project.says(0, &format!("{} --advance-to now", Project::run_at(last + 100)), &["sink rows: at revision"]);
        assert_equal(&project, &postgres);
    }
    assert_ne!(postgres.rows("SELECT count(*) FROM log WHERE deleted"), ["0"]);
    assert_eq!([metric(&project, "lag_revisions"), metric(&project, "rejected_revisions_total")], ["0", "0"]);
    said += &project.ok("check pipeline.sql");
    said.extend(
        project.files("store").iter().map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned()),
    );
    assert!(!said.contains(PASSWORD));
}

/// Passes a run's traffic on until it sends `word`, and kills it then, before or after the server has that.
fn kill_at(project: &Project, postgres: &Postgres, run: &str, word: &str, is_passed_on: bool) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("postgres://tester:{PASSWORD}@{}/postgres?sslmode=disable", listener.local_addr().unwrap());
    let running = Running::start(project.command(run).env("PG_URL", url));
    let (mut client, mut server) =
        (listener.accept().unwrap().0, TcpStream::connect(("127.0.0.1", postgres.port)).unwrap());
    let (mut replies, mut to_client) = (server.try_clone().unwrap(), client.try_clone().unwrap());
    let replier =
        std::thread::spawn(move || (std::io::copy(&mut replies, &mut to_client), replies.read_to_end(&mut Vec::new())));
    let mut buffer = vec![0; 1 << 16];
    let last = loop {
        let length = client.read(&mut buffer).unwrap();
        assert!(length > 0, "the run never sent {word}");
        if String::from_utf8_lossy(&buffer[..length]).contains(word) {
            break length;
        }
        server.write_all(&buffer[..length]).unwrap();
    };
    drop(running);
    server.write_all(&buffer[..if is_passed_on { last } else { 0 }]).unwrap();
    server.shutdown(Shutdown::Write).unwrap();
    drop(replier.join().unwrap());
}

#[test]
#[ignore = "needs postgres"]
fn a_kill_at_any_step_of_a_delivery_changes_nothing() {
    let append_first = SINKS.split_inclusive(';').rev().collect::<String>();
    for sinks in [SINKS, &append_first] {
        let ((project, postgres), history) = (start(sinks), History::random(3, 9));
        let steps = [("pg_advisory", false), ("INSERT INTO", false), ("COMMIT\0", false), ("COMMIT\0", true)];
        for (tick, (word, is_passed_on)) in history.0.iter().zip(steps.into_iter().cycle()) {
            tick.land(&project);
            let run = format!("{} --advance-to now", Project::run_at(tick.clock));
            kill_at(&project, &postgres, &run, word, is_passed_on);
            project.ok(&run);
            assert_equal(&project, &postgres);
        }
        assert_eq!(metric(&project, "rejected_revisions_total"), if sinks == SINKS { "2" } else { "0" });
    }
}

#[test]
#[ignore = "needs postgres"]
fn replayed_and_overtaken_deliveries_bring_no_old_row_back() {
    let ((mut project, postgres), history) = (start(SINKS), History::random(3, 14));
    for (number, tick) in history.0.iter().enumerate() {
        tick.land(&project);
        project.run(tick.clock);
        if number == 6 {
            project.copy("store", "earlier");
        }
    }
    std::fs::remove_dir_all(project.path("store/_sinks")).unwrap();
    project.run(history.0[13].clock);
    assert_equal(&project, &postgres);
    assert_eq!(
        vec![metric(&project, "rejected_revisions_total")],
        project.rows("SELECT max(revision) AS r FROM system.commits")
    );

    // A store from before, which makes revisions that the tables have long passed.
    project.says(3, &format!("{} --store earlier", Project::run_at(history.0[13].clock)), &["restored"]);
    project.says(3, &format!("{} --store another", Project::run_at(history.0[13].clock)), &["another store"]);
    assert_equal(&project, &postgres);

    postgres.rows("DROP TABLE paid, log CASCADE");
    project.store = "earlier".into();
    project.run(history.0[13].clock);
    assert_equal(&project, &postgres);
}

#[test]
#[ignore = "needs postgres"]
fn append_needs_no_right_to_change_or_read_rows() {
    let ((mut project, postgres), history) =
        (start(SINKS.split_inclusive(';').next_back().unwrap()), History::random(3, 8));
    project.run(0);
    postgres.rows("CREATE USER writer PASSWORD 'dummy'; GRANT INSERT ON log TO writer; GRANT SELECT, INSERT ON latecomer_deliveries TO writer");
    project.set("PG_URL", format!("postgres://writer@127.0.0.1:{}/postgres", postgres.port));
    project.set("PGPASSWORD", "dummy");
    history.0.iter().for_each(|tick| tick.land(&project));
    project.run(history.0[7].clock);
    assert_eq!(postgres.rows("SELECT id, payment FROM log_current"), project.rows("SELECT id, payment FROM paid"));
    assert!(!project.rows("SELECT id FROM paid").is_empty());
}

#[test]
#[ignore = "needs postgres"]
fn names_and_values_arrive_as_written() {
    let (project, postgres) = start("");
    let pipeline = r#"
        CREATE TABLE e (t TIMESTAMP, s TEXT, d DECIMAL(30, 10), f DOUBLE, old TIMESTAMP, l ARRAY<TEXT>, WATERMARK FOR t AS t) WITH (location = 'e');
        CREATE MATERIALIZED VIEW v AS SELECT s AS "it's ""s""; --", d, f, old, l, t - (t + INTERVAL '90 seconds') AS gap, CAST('a' AS BYTEA) AS b FROM e;
        CREATE SINK out FROM v WITH (url = '${PG_URL}', table = 'a"; DROP TABLE ''x')"#;
    project.write("pipeline.sql", pipeline);
    let record = r#"{"t": 1772323200, "s": "a'b\"c\\N\t\r\n\\.\n\u0000é", "d": "-12345678901234567890.0000000001", "f": -Infinity, "old": "0000-06-01T00:00:00Z", "l": ["x\u0000", "\\u0000", null]}"#;
    project.write("e/1.json", record);
    project.run(1);
    let found = postgres.rows(r#"SELECT "it's ""s""; --", d, f, old, l, gap, b FROM "a""; DROP TABLE 'x""#);
    let rest = r#"-12345678901234567890.0000000001 | -Infinity | 0001-06-01 00:00:00+00 BC | ["x�", "\\u0000", null] | -00:01:30 | \x61"#;
    assert_eq!(found, [format!("a'b\"c\\N\t\r\n\\.\n\u{fffd}é | {rest}")]);
}

#[test]
#[ignore = "needs postgres"]
fn tls_is_checked_as_far_as_the_url_asks() {
    let (mut project, postgres) = start(SINKS);
    postgres.folder.write("data/pg_hba.conf", "hostssl all all 127.0.0.1/32 scram-sha-256\n");
    postgres.rows("SELECT pg_reload_conf()");
    let attempts = [
        ("127.0.0.1", "", "", 0),
        ("127.0.0.1", "require", "", 0),
        ("localhost", "verify-full", "ca.crt", 0),
        ("127.0.0.1", "verify-ca", "ca.crt", 0),
        ("127.0.0.1", "verify-full", "ca.crt", 3),
        ("localhost", "verify-full", "other.crt", 3),
        ("localhost", "require", "other.crt", 3),
        ("localhost", "verify-full", "", 3),
        ("127.0.0.1", "disable", "", 3),
    ];
    for (clock, (host, mode, authority, status)) in (0..).zip(attempts) {
        let mut url = postgres.url().replace("127.0.0.1", host) + "?connect_timeout=30";
        url.extend((!mode.is_empty()).then(|| format!("&sslmode={mode}")));
        url.extend(
            (!authority.is_empty()).then(|| format!("&sslrootcert={}", postgres.folder.path(authority).display())),
        );
        project.set("PG_URL", url);
        let cause = if mode == "disable" { "no encryption" } else { "certificate" };
        project.says(
            status,
            &format!("{} --advance-to now", Project::run_at(clock)),
            &[if status == 0 { "committed" } else { cause }],
        );
    }
}

#[test]
fn no_mistake_shows_the_password() {
    let (project, port) = (Project::new(""), free_port());
    let url = |rest: &str| format!("postgres://tester:{PASSWORD}{rest}127.0.0.1:{port}/db");
    for (status, options) in [
        (2, format!("url '{}'", url("@"))),
        (2, format!("'{}'", url("@"))),
        (2, format!("url = '{}?sslmode=always'", url("@"))),
        (2, format!("url = '{}'", url("@x@"))),
        (2, format!("url = '{}'", url("/x@"))),
        (2, format!("url = '{}', mode = 'merge'", url("@"))),
        (2, format!("url = '{}') '{}'", url("@"), url("@"))),
        (3, format!("\"URL\" = '{}'", url("@"))),
    ] {
        project.write("pipeline.sql", paid_and_hourly() + &format!("CREATE SINK s FROM paid WITH ({options})"));
        assert!(!project.exits(status, &Project::run_at(0)).contains(PASSWORD), "{options}");
    }
    assert!(project.files("store").iter().all(|file| !std::fs::read_to_string(file).unwrap().contains(PASSWORD)));
}
