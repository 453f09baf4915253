//! What an operator sees: status, metrics, traces, advice and the report.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::servers::{Running, free_port, wait_until};
use crate::support::{Project, minute};

const ODD: &str = "<script>\"a\\\nb'";

/// Three runs, whose figures are worked out in the tests below.
fn project() -> Project {
    let project = Project::new(
        "CREATE TABLE e (id TEXT PRIMARY KEY, t TIMESTAMP, n INT, region TEXT, WATERMARK FOR t AS t - INTERVAL '5 minutes')
         WITH (location = 'e', partition_column = 'region', amount_column = 'n', idle_timeout = '1 day');
         CREATE MATERIALIZED VIEW hourly WITH (allowed_lateness = '1 hour') AS
         SELECT date_trunc('hour', t) AS hour, sum(n) AS total FROM e GROUP BY 1;
         CREATE MATERIALIZED VIEW next AS SELECT a.id, b.id AS later FROM e a LEFT JOIN e b
         ON b.region = a.region AND b.t > a.t AND b.t <= a.t + INTERVAL '15 minutes'",
    );
    let land = |name: &str, clock: i64, events: &[(&str, i64, i64, &str)]| {
        let line = |&(id, time, n, region): &(&str, i64, i64, &str)| {
            format!("{}\n", serde_json::json!({"id": id, "t": minute(time).to_string(), "n": n, "region": region}))
        };
        project.write(&format!("e/{name}.ndjson"), events.iter().map(line).collect::<String>());
        project.run(clock);
    };
    land("1", 30, &[("a", 10, 1, "east"), ("b", 20, 2, "east"), (ODD, 25, 4, ODD), ("a", 10, 1, "east")]);
    land("2", 300, &[("c", 290, 8, "east"), ("d", 200, 16, ODD), ("b", 20, 3, "east"), ("future", 9999, 0, "east")]);
    land(ODD, 310, &[("late", 150, 32, "east"), ("too-late", 50, 64, "east")]);
    project.write(&format!("e/{ODD}.parquet"), "not Parquet");
    project.exits(3, &Project::run_at(310));
    project
}

fn status(options: &str) -> String {
    format!("status --now {} {options}", minute(320))
}

#[test]
fn metrics_equal_what_the_events_say() {
    let text = project().ok(&status("--format prometheus"));
    let value = |sample: &str| -> f64 {
        let found =
            text.lines().find_map(|line| line.strip_prefix("latecomer_")?.strip_prefix(sample)?.strip_prefix(' '));
        found.unwrap_or_else(|| panic!("no {sample} in\n{text}")).parse().unwrap()
    };
    for (sample, expected) in [
        (r#"rows_read_total{source="e"}"#, 10.0),
        (r#"rows_accepted_total{source="e",timing="on_time"}"#, 5.0),
        (r#"rows_accepted_total{source="e",timing="late"}"#, 1.0),
        (r#"rows_accepted_total{source="e",timing="too_late"}"#, 1.0),
        (r#"accepted_amount{source="e",timing="on_time"}"#, 31.0),
        (r#"accepted_amount{source="e",timing="late"}"#, 32.0),
        (r#"accepted_amount{source="e",timing="too_late"}"#, 64.0),
        (r#"duplicate_ratio{source="e"}"#, 0.1),
        (r#"conflict_ratio{source="e"}"#, 0.1),
        (r#"rows_quarantined{source="e",reason="future_time"}"#, 1.0),
        (r#"source_lag_seconds{source="e"}"#, (320.0 - 195.0) * 60.0),
        (r#"partition_lag_seconds{source="e",partition="east"}"#, (320.0 - 285.0) * 60.0),
        (r#"partition_lag_seconds{source="e",partition="<script>\"a\\\nb'"}"#, (320.0 - 195.0) * 60.0),
        (r#"arrival_delay_seconds{source="e",quantile="1"}"#, 260.0 * 60.0),
        (r#"view_open_windows{view="hourly"}"#, 3.0),
        // One pair; and b, the odd id, late and too-late are past their deadlines.
        (r#"join_hit_ratio{view="next"}"#, 0.2),
        (r#"state_rows{owner="next",operator="left"}"#, 7.0),
        (r#"failed_files{source="e"}"#, 1.0),
    ] {
        assert_eq!(value(sample), expected, "{sample}");
    }
    // The delays are 5, 10, 10, 20, 100, 160 and 260 minutes, and a quantile is at most a sixteenth too high.
    assert!((1200.0..=1275.0).contains(&value(r#"arrival_delay_seconds{source="e",quantile="0.5"}"#)));
}

#[test]
#[ignore = "needs python3 with prometheus_client"]
fn a_prometheus_client_parses_the_metrics() {
    let project = project();
    project.write("metrics.txt", project.ok(&status("--format prometheus")));
    let script = "import sys; from prometheus_client.parser import text_string_to_metric_families as parse
samples = [sample for family in parse(open('metrics.txt').read()) for sample in family.samples]
assert len(samples) > 50 and {sample.labels.get('partition') for sample in samples} == {None, 'east', sys.argv[1]}";
    assert!(project.program("python3").args(["-c", script, ODD]).status().unwrap().success());
}

#[test]
fn status_says_what_holds_a_view_and_alerts_on_lag() {
    let project = project();
    let said = project.says(0, &status("--max-lag 3h"), &["failed file"]);
    let line = said.lines().find(|line| line.starts_with("view hourly")).unwrap();
    assert!(line.contains(&format!("held by e, partition {ODD:?} since {}", minute(300))), "{line}");
    project.says(3, &status("--max-lag 2h"), &["hourly"]);
    let json: serde_json::Value = project.ok(&status("--format json")).parse().unwrap();
    assert_eq!(json["views"][0]["held_by"]["partition"], ODD);
    project.says(0, &Project::run_at(9000), &["stalled", "--advance-to"]);
    assert!(!project.ok(&format!("{} --advance-to now", Project::run_at(9001))).contains("stalled"));
}

#[test]
fn trace_advise_and_report_tell_the_story_and_keep_text_as_text() {
    let project = project();
    project.says(0, "trace e b", &["1.ndjson row 2", "conflict", "2.ndjson row 3", "total=7", "FINAL"]);
    project.says(0, "trace e too-late", &["too late", "hourly"]);
    project.says(0, &format!("trace e {}", shlex::try_quote(ODD).unwrap()), &["1.ndjson row 3"]);
    project.says(3, "trace e nobody", &["no event"]);
    project.says(0, "advise --by region", &["east", "lateness"]);
    project.says(0, "advise", &["watermark bound", "lateness", "horizon"]);
    project.ok("report -o report.html");
    let page = std::fs::read_to_string(project.path("report.html")).unwrap();
    assert!(
        page.contains("&lt;script&gt;") && page.contains("<svg") && !page.contains("<script") && !page.contains("src=")
    );
}

#[test]
fn a_loop_serves_metrics_outlives_a_failing_store_and_stops_on_sigterm() {
    let (project, port) = (project(), free_port());
    let mut command = project.command(&format!("run pipeline.sql --every 100ms --metrics {port} --log-format json"));
    let mut running = Running(command.stderr(std::fs::File::create(project.path("log")).unwrap()).spawn().unwrap());
    let scraped = |text: &str| {
        let (Ok(mut connection), mut reply) = (TcpStream::connect(("127.0.0.1", port)), String::new()) else {
            return false;
        };
        connection
            .write_all(b"GET /metrics HTTP/1.1\r\n\r\n")
            .and_then(|()| connection.read_to_string(&mut reply))
            .unwrap();
        reply.contains(text)
    };
    let log = || std::fs::read_to_string(project.path("log")).unwrap();
    wait_until("metrics are served", || scraped("rows_read_total{source=\"e\"} 10"));
    std::fs::rename(project.path("store/tables/e_conflicts"), project.path("aside")).unwrap();
    project.write("store/tables/e_conflicts", "a file where a folder should be");
    project.write("e/4.csv", format!("id,t,n,region\nc,{},9,east\n", minute(290)));
    wait_until("a run fails", || log().contains(r#""level":"error""#));
    std::fs::remove_file(project.path("store/tables/e_conflicts")).unwrap();
    project.copy("aside", "store/tables/e_conflicts");
    wait_until("a later run takes the file", || scraped("rows_read_total{source=\"e\"} 11"));
    running.signal("TERM");
    assert!(running.0.wait().unwrap().success());
    assert!(log().lines().all(|line| line.parse::<serde_json::Value>().is_ok()));
}
