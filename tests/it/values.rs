//! Values come back from the store as they went in, whichever encoding they were given.

use std::sync::Arc;

use fastrand::Rng;
use latecomer::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use latecomer::arrow::compute::{cast, concat_batches};

use crate::support::{Project, at, minute, seeds};

/// Each type with the least and greatest of its test values.
const TYPES: [(&str, i64, i64); 7] = [
    ("TINYINT", i8::MIN as i64, i8::MAX as i64),
    ("INT", i32::MIN as i64, i32::MAX as i64),
    ("BIGINT", i64::MIN, i64::MAX),
    ("DECIMAL(7, 2)", -99_999, 99_999),
    ("DECIMAL(18, 2)", -9_999_999_999_999_999, 9_999_999_999_999_999),
    ("DECIMAL(30, 2)", i64::MIN, i64::MAX),
    ("TEXT", i64::MIN, i64::MAX),
];
/// Around the ends of a packed group, a block, a page and a row group.
const LENGTHS: [usize; 8] = [1, 2, 65, 257, 258, 1025, 2049, 66_000];

fn values(rng: &mut Rng, (kind, least, greatest): (&str, i64, i64), length: usize) -> ArrayRef {
    let (pattern, nulls, base, shift) = (rng.u8(..5), rng.u8(..5), rng.i64(least..=greatest), rng.u32(..64));
    let values = (0..length).map(|row| {
        let value = match pattern {
            0 => base,
            1 => base.saturating_add(row as i64).min(greatest),
            2 => [least, greatest, 0][rng.usize(..3)],
            3 => rng.i64(least..=greatest),
            _ => rng.i64(least..=greatest) >> shift,
        };
        let is_null = [true, rng.bool(), row % 5000 < 2500, false, false][usize::from(nulls)];
        (!is_null).then_some(value)
    });
    let values: Int64Array = values.collect();
    if kind != "TEXT" {
        return Arc::new(values);
    }
    let padding = "é".repeat([0, 4, 30][rng.usize(..3)]);
    Arc::new(values.iter().map(|value| Some(format!("{padding}{}", value?))).collect::<StringArray>())
}

/// Queries decode the event log with the library's reader; the join reads its state with the store's own.
#[test]
fn every_type_and_pattern_survives_the_event_log_and_a_join() {
    let names: Vec<_> = (0..TYPES.len()).map(|at| format!("v{at}")).collect();
    let declared: Vec<_> = names.iter().zip(TYPES).map(|(name, (kind, ..))| format!("{name} {kind}")).collect();
    let (declared, listed) = (declared.join(", "), names.join(", "));
    for seed in seeds(24) {
        let project = Project::new(&format!(
            "CREATE TABLE a (id BIGINT, t TIMESTAMP, {declared}, WATERMARK FOR t AS t) WITH (location = 'a');
             CREATE TABLE b (id BIGINT, t TIMESTAMP, WATERMARK FOR t AS t) WITH (location = 'b');
             CREATE MATERIALIZED VIEW pairs AS
             SELECT a.id, a.t, {listed} FROM a JOIN b ON a.id = b.id AND b.t BETWEEN a.t AND a.t"
        ));
        let (store, pipeline, rng) = (project.open(), project.pipeline(), &mut Rng::with_seed(seed));
        let length = LENGTHS[seed as usize % LENGTHS.len()];
        let times = TimestampMicrosecondArray::from_iter_values((0..length).map(|_| minute(0).0 - rng.i64(0..1000)));
        let mut columns: Vec<(&str, ArrayRef)> = vec![
            ("id", Arc::new(Int64Array::from_iter_values(0..length as i64))),
            ("t", Arc::new(times.with_timezone("UTC"))),
        ];
        columns.extend(names.iter().zip(TYPES).map(|(name, kind)| (name.as_str(), values(rng, kind, length))));
        let rows = RecordBatch::try_from_iter(columns).unwrap();
        store.feed(&pipeline, "a", "rows", std::slice::from_ref(&rows), &at(0)).unwrap();
        // Two single rows far apart, then all the rest.
        let keys = rows.project(&[0, 1]).unwrap();
        let (ends, middle) = match length {
            ..3 => (vec![keys], Vec::new()),
            _ => (vec![keys.slice(0, 1), keys.slice(length - 1, 1)], vec![keys.slice(1, length - 2)]),
        };
        store.feed(&pipeline, "b", "ends", &ends, &at(0)).unwrap();
        store.feed(&pipeline, "b", "middle", &middle, &at(0)).unwrap();

        for table in ["a", "pairs"] {
            let got = store.query(&format!("SELECT id, t, {listed} FROM {table} ORDER BY id")).unwrap();
            let got = concat_batches(got[0].schema_ref(), &got).unwrap();
            for (at, (got, sent)) in got.columns().iter().zip(rows.columns()).enumerate() {
                let is_same = *got == cast(sent, got.data_type()).unwrap();
                assert!(is_same, "seed {seed}: column {at} of {table} differs");
            }
        }
    }
}

#[test]
fn integers_survive_packing_at_every_width() {
    let project = Project::new("CREATE TABLE a (n BIGINT, t TIMESTAMP, WATERMARK FOR t AS t) WITH (location = 'a')");
    let (rng, mut sum) = (&mut Rng::with_seed(1), 0i64);
    // Each block of 256 steps needs one bit more than the last.
    let sent = Int64Array::from_iter_values((0..64 * 256).map(|row| {
        sum = sum.wrapping_add_unsigned(rng.u64(..) >> (63 - row / 256));
        sum
    }));
    let times = TimestampMicrosecondArray::from_value(minute(0).0, sent.len()).with_timezone("UTC");
    let rows = RecordBatch::try_from_iter([("n", Arc::new(sent) as ArrayRef), ("t", Arc::new(times))]).unwrap();
    project.open().feed(&project.pipeline(), "a", "rows", std::slice::from_ref(&rows), &at(0)).unwrap();
    let got = project.open().query("SELECT n FROM a ORDER BY _row").unwrap();
    assert_eq!(concat_batches(got[0].schema_ref(), &got).unwrap().column(0), rows.column(0));
}

#[test]
fn numbers_of_every_length_are_exact_and_one_wrong_character_is_refused() {
    let project = Project::new(
        "CREATE TABLE a (n BIGINT, d DECIMAL(30, 4), t TIMESTAMP, WATERMARK FOR t AS t) WITH (location = 'a')",
    );
    let (rng, mut lines, mut expected, mut wrong) = (&mut Rng::with_seed(1), String::new(), Vec::new(), 0);
    let mut line = |n: &str, d: &str| lines += &format!("{{\"n\":{n},\"d\":{d},\"t\":\"{}\"}}\n", minute(0));
    for (length, places, sign) in
        (1..=18).flat_map(|length| (1..=4).map(move |places| (length, places, ["", "-"][places % 2])))
    {
        let mut digits = |count| (0..count).map(|_| rng.char('1'..='9')).collect::<String>();
        let whole = format!("{sign}{}", digits(length));
        let decimal = format!("{whole}.{}", digits(places));
        line(&whole, &decimal);
        expected.push(format!("{whole} | {decimal}"));
        // The neighbours of the digits, in ASCII and in their low bits.
        for (at, stray) in (0..decimal.len()).flat_map(|at| ["/", ":", "p", "\u{b9}"].map(|stray| (at, stray))) {
            let spoilt = format!("{}{stray}{}", &decimal[..at], &decimal[at + 1..]);
            line("0", &format!("\"{spoilt}\""));
            line("0", &spoilt);
            wrong += 2;
        }
    }
    project.write("a/1.ndjson", lines);
    project.run(0);
    expected.sort();
    assert_eq!(project.rows("SELECT n, d FROM a"), expected);
    assert_eq!(project.rows("SELECT count(*) FROM a_quarantine"), [wrong.to_string()]);
}
