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
