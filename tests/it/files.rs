//! Files as producers write them, whole and damaged.

use std::io::Write;
use std::sync::Arc;

use latecomer::arrow::array::*;
use latecomer::arrow::datatypes::{DataType, Field};

use crate::spellings::parquet;
use crate::support::{Project, minute};

fn project(columns: &str, options: &str) -> Project {
    Project::new(&table(columns, options))
}

fn table(columns: &str, options: &str) -> String {
    format!("CREATE TABLE e (t TIMESTAMP, {columns}, WATERMARK FOR t AS t) WITH (location = 'e'{options})")
}

const T: &str = "2026-03-01T00:00:00Z";

fn record(id: u32) -> String {
    format!(r#"{{"id":{id},"t":"{T}","s":"x","items":[{{"id":90,"t":"{T}"}},{{"id":91,"t":"{T}"}}]}}"#)
}

#[test]
fn a_damaged_json_record_costs_no_other_in_any_layout() {
    let whole = record(2);
    let damaged = [
        whole.replace(r#""x""#, r#""x"#),
        whole.replace(r#""x""#, r#"x""#),
        whole[..whole.len() - 1].to_owned(),
        format!(r#"{{"id":2,"t":"{T}"#),
        format!(r#"{{"id:2,"t":"{T}"}}"#),
    ];
    for (start, between, end) in
        [("[", ",", "]"), ("[", ", ", "]\n"), ("[\n", ",\n", "\n]"), ("", "", ""), ("", "\n", "\n")]
    {
        let project = project("id INT, s TEXT", "");
        for (number, damaged) in damaged.iter().enumerate() {
            let records = [record(1), damaged.clone(), record(3), record(4)];
            project.write(&format!("e/{number}.json"), format!("{start}{}{end}", records.join(between)));
        }
        project.run(1);
        let taken = project.rows("SELECT id, count(*) AS n FROM e GROUP BY 1");
        assert_eq!(taken, ["1 | 5", "3 | 5", "4 | 5"], "between records: {between:?}");
        assert_eq!(project.rows("SELECT count(DISTINCT _file) AS n FROM e_quarantine"), ["5"]);
    }
}

#[test]
fn a_half_written_record_counts_once_when_it_is_completed() {
    let (json, csv) = (record(1) + &record(2) + &record(3), format!("id,t,s\n1,{T},x\n2,{T},x\n3,{T},x\n"));
    for (name, text) in [("a.csv", csv), ("a.ndjson", json.replace("]}", "]}\n")), ("a.json", json)] {
        let (project, (first, rest)) = (
            project("id INT, s TEXT", ""),
            text.split_at(text.match_indices(":00Z").nth(if name == "a.csv" { 1 } else { 3 }).unwrap().0),
        );
        project.write(&format!("e/{name}"), first);
        project.run(1);
        project.append(&format!("e/{name}"), rest);
        project.says(3, &Project::run_at(2), &["grew"]);
        assert_eq!(project.rows("SELECT id FROM e"), ["1", "2", "3"], "{name}");
    }
}

#[test]
fn a_line_that_was_counted_is_not_counted_again_when_it_grows() {
    let project = project("n INT", "");
    project.write("e/a.csv", format!("t,n\n{T},12"));
    project.run(1);
    project.append("e/a.csv", format!("5\n{T},7\n"));
    project.says(3, &Project::run_at(2), &["grew"]);
    assert_eq!(project.rows("SELECT n FROM e"), ["12", "7"]);
    assert_eq!(project.rows("SELECT raw FROM e_quarantine"), [format!("{T},125")]);
}

#[test]
fn typed_values_survive_nesting_and_the_quarantine() {
    let (bytes, infinite): (ArrayRef, ArrayRef) =
        (Arc::new(BinaryArray::from_vec(vec![b"abc"])), Arc::new(Float64Array::from(vec![f64::INFINITY])));
    let inner = StructArray::from(vec![
        (Arc::new(Field::new("b", DataType::Binary, true)), bytes.clone()),
        (Arc::new(Field::new("f", DataType::Float64, true)), infinite.clone()),
    ]);
    let mut map = MapBuilder::new(None, Int32Builder::new(), StringBuilder::new());
    map.keys().append_value(1);
    map.values().append_value("one");
    map.append(true).unwrap();
    let columns: [(_, ArrayRef); 7] = [
        ("t", Arc::new(TimestampMicrosecondArray::from(vec![minute(600).0]))),
        ("b", bytes),
        ("f", infinite),
        ("u", Arc::new(FixedSizeBinaryArray::try_from_iter([[17u8; 16]].into_iter()).unwrap())),
        ("s", Arc::new(inner)),
        ("m", Arc::new(map.finish())),
        ("meta", Arc::new(StringArray::from(vec![r#"{"id": 7}"#]))),
    ];
    let project = project("b TEXT, f DOUBLE, u TEXT, s STRUCT<b TEXT, f DOUBLE>, m TEXT, id INT FROM 'meta.id'", "");
    let file = parquet(&RecordBatch::try_from_iter(columns).unwrap(), "snappy");
    project.write("e/early.parquet", &file);
    project.says(3, &Project::run_at(0), &["future_time"]);
    project.write("e/timely.parquet", &file);
    project.run(600);
    project.ok(&format!("requeue --now {}", minute(600)));
    let expected = r#"abc | inf | 11111111-1111-1111-1111-111111111111 | {"b":"abc","f":"inf"} | {"1":"one"} | 7"#;
    assert_eq!(project.rows("SELECT b, f, u, s, m, id FROM e"), [expected, expected]);
    assert_eq!(project.rows("SELECT reason FROM e_quarantine").len(), 0);
    assert_eq!(project.rows_with("SELECT reason FROM e_quarantine", "--as-of 2"), ["future_time"]);
}

#[test]
fn what_is_ambiguous_names_the_option_that_settles_it() {
    for (name, text, option, settled, expected) in [
        ("a.csv", "t,n\n01/03/2026 00:00,1\n".to_owned(), "timestamp_format", "'%d/%m/%Y %H:%M'", "1"),
        ("a.csv", format!("t,n\n{T},\"1,200\"\n"), "decimal_separator", "'.'", "1200"),
        ("a.csv", format!("t;n\n{T};1.200\n"), "decimal_separator", "','", "1200"),
        ("a.tsv", format!("t\tn\n{T}\t2.000\n{T}\t1,50\n"), "decimal_separator", "','", "2001.5"),
    ] {
        let project = project("n DECIMAL(9, 2)", "");
        project.write(&format!("e/{name}"), &text);
        project.command(&Project::run_at(1)).output().unwrap();
        project.ok("requeue");
        assert!(project.rows("SELECT detail FROM e_quarantine")[0].contains(option), "{text}");
        project.write("pipeline.sql", table("n DECIMAL(9, 2)", &format!(", {option} = {settled}")));
        project.run(2);
        project.ok("requeue");
        assert_eq!(project.rows("SELECT sum(n) AS n FROM e"), [expected], "{text}");
    }
}

#[test]
fn a_misspelt_column_or_field_is_said() {
    let project = project("amount INT, place STRUCT<city TEXT, zip INT>", "");
    project.write("e/a.json", format!(r#"{{"t": "{T}", "ammount": 1, "place": {{"citty": "x", "zip": 1}}}}"#));
    let said = project.says(0, &Project::run_at(1), &["column amount", "'ammount'", "place.city"]);
    assert!(!said.contains("place.zip"));
}

#[test]
fn half_an_emoji_and_the_layout_of_nested_json_cost_no_row() {
    let project = project("id INT PRIMARY KEY, body TEXT", "");
    let line = |body: &str| format!("{{\"t\": \"{T}\", \"id\": 1, \"agent\": \"\\ud83d\", \"body\": {body}}}\n");
    project.write("e/a.ndjson", line(r#"{"a": [1, "x y"]}"#) + &line(r#"{"a":[1,"x y"]}"#));
    project.says(0, &Project::run_at(1), &["1 accepted", "1 duplicates"]);
    assert_eq!(project.rows("SELECT body FROM e"), [r#"{"a":[1,"x y"]}"#]);
}

#[test]
fn records_past_the_limits_are_refused_alone() {
    let project = project("id INT", "");
    let (long, deep) = ("x".repeat(17 << 20), "[".repeat(5000) + &"]".repeat(5000));
    project.write("e/a.ndjson", format!("{}\n{{\"s\":\"{long}\"}}\n{{\"s\":{deep}}}\n{}\n", record(1), record(2)));
    project.run(1);
    assert_eq!(project.rows("SELECT id, _row FROM e"), ["1 | 1", "2 | 4"]);
    assert_eq!(project.rows("SELECT _row FROM e_quarantine WHERE detail LIKE '%limit%'"), ["2", "3"]);
}

#[test]
fn a_file_larger_than_a_batch_is_taken_whole_and_in_order() {
    let (project, mut file) = (
        project("id INT PRIMARY KEY, s TEXT", ""),
        flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none()),
    );
    let (padding, rows) = ("y".repeat(1000), 30_000);
    writeln!(file, "t,id,s").unwrap();
    (1..=rows).for_each(|id| writeln!(file, "{T},{id},\"{padding}\n{id}\"").unwrap());
    project.write("e/a.csv.gz", file.finish().unwrap());
    project.says(0, &format!("{} --memory-limit 64MB", Project::run_at(1)), &["committed revisions"]);
    assert_eq!(project.rows("SELECT count(*) AS n FROM e WHERE id = _row AND s LIKE '%y_' || id"), [rows.to_string()]);
}

#[test]
fn init_writes_a_pipeline_that_runs() {
    let rows = |first: &str| {
        (1..=9).map(|id| format!("{first}{id},2026-03-01 0{id}:00,{id}.5,{id}e-07\n")).collect::<String>()
    };
    for (text, sums, guessed) in [
        (
            "Event ID,Created At,Amount,Rate\n".to_owned() + &rows("e"),
            "sum(amount) AS a, min(rate) * 1e7 AS r",
            "PRIMARY KEY",
        ),
        (rows("e"), "sum(column_3) AS a, min(column_4) * 1e7 AS r", "header = 'false'"),
    ] {
        let project = Project::new("");
        project.write("sales/a.csv", text);
        project.write("pipeline.sql", project.says(0, "init sales", &[guessed]));
        project.says(0, &Project::run_at(600), &["9 accepted"]);
        assert_eq!(project.rows(&format!("SELECT {sums} FROM sales")), ["49.5 | 1"]);
    }
}
