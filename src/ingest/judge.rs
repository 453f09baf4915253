//! Sorts decoded rows into valid and quarantined, and learns from the valid ones what later steps
//! need while they are still in the processor's cache: ids, fingerprints and partition times.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, Scalar, new_null_array};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{cast, filter_record_batch, is_not_null};
use arrow::datatypes::{DataType, Int64Type};
use hashbrown::HashMap;

use super::convert::{Converter, plain_name};
use super::decode::Decoded;
use super::scan::Cell;
use crate::columns::{self, TEXT, display, micros};
use crate::error::Result;
use crate::hash::Hashes;
use crate::pipeline::{Column, Source};
use crate::time::{Period, Time};

/// The years 1 to 9999.
const PLAUSIBLE: Period = Period { from: Time(-62_135_596_800_000_000), to: Time(253_402_300_799_999_999) };
/// With the id's 64 bits, enough that a new event passes for a copy less than once in 10^15 days.
const FINGERPRINT_MASK: u64 = (1 << 48) - 1;

pub struct Reject {
    pub row: i64,
    pub reason: &'static str,
    pub detail: String,
    pub raw: String,
    /// The row as a JSON object, where `raw` is not one.
    pub record: Option<String>,
}

/// Some consecutive rows of a file. Rows are numbered from 0 within the piece.
pub struct Piece {
    pub read: usize,
    pub valid: RecordBatch,
    pub rejects: Vec<Reject>,
    pub ids: Hashes,
    /// The greatest event time of each partition.
    pub newest: BTreeMap<String, Time>,
    /// For each of [`expected_names`], whether any row had it.
    pub seen: Vec<bool>,
    pub unclaimed: BTreeSet<String>,
}

/// The value that a `name=value` folder in `path` gives; the inner `None` is Hive's NULL.
pub fn folder_value(path: &str, name: &str) -> Option<Option<String>> {
    let folders = path.rsplit('/').skip(1).filter_map(|folder| folder.split_once('='));
    let (_, value) = folders.into_iter().find(|(key, _)| plain_name(key) == plain_name(name))?;
    let decoded = url::form_urlencoded::parse(format!("={}", value.replace('+', "%2B").replace('&', "%26")).as_bytes())
        .next()
        .map(|(_, value)| value.into_owned());
    Some(decoded.filter(|value| value != "__HIVE_DEFAULT_PARTITION__"))
}

/// The declared columns as the files name them, each followed by its fields if it is a STRUCT.
pub fn expected_names(source: &Source) -> impl Iterator<Item = String> + '_ {
    source.columns.iter().flat_map(|column| {
        let fields = if let DataType::Struct(fields) = &column.kind { &fields[..] } else { &[] };
        [column.from.clone()].into_iter().chain(fields.iter().map(|field| format!("{}.{}", column.from, field.name())))
    })
}

/// For each row, the hash of its key in `high` and its fingerprint in `low`.
pub fn identify(source: &Source, rows: &RecordBatch, seed: u64) -> Result<Hashes> {
    if source.key.is_empty() {
        return Ok(Hashes::default());
    }
    let mut hashes = Hashes::zeroed(rows.num_rows());
    let add = |hashes: &mut Hashes, columns: &[usize]| {
        columns.iter().try_for_each(|&at| hashes.add_named(&source.columns[at].name, rows.column(at), seed))
    };
    add(&mut hashes, &source.key)?;
    let high = hashes.high.clone();
    add(&mut hashes, &source.fingerprinted)?;
    hashes.low.iter_mut().for_each(|fingerprint| *fingerprint &= FINGERPRINT_MASK);
    Ok(Hashes { high, low: hashes.low })
}

pub struct Judge<'a> {
    pub source: &'a Source,
    pub clock: Time,
    pub seed: u64,
}

/// For each bad row, the first thing found wrong with it.
type Verdicts = BTreeMap<usize, (&'static str, String)>;

impl Judge<'_> {
    pub fn judge(&self, path: &str, decoded: Decoded<'_>) -> Result<Piece> {
        let (source, read) = (self.source, decoded.rows);
        let mut verdicts: Verdicts =
            decoded.malformed.into_iter().map(|(row, cause)| (row, ("malformed", cause))).collect();
        let (mut values, mut seen) = (Vec::new(), Vec::new());
        for (column, converted) in source.columns.iter().zip(decoded.columns) {
            let folder = folder_value(path, &column.from);
            seen.push(converted.is_some() || folder.is_some());
            let (mut column_values, mut faults) = converted
                .map_or_else(|| (new_null_array(&column.kind, read), Vec::new()), |got| (got.values, got.faults));
            if let Some(text) = folder.flatten().filter(|_| column_values.null_count() > 0) {
                column_values = self.fill_from_folder(column, &column_values, text, &mut faults)?;
            }
            for (row, fault) in faults {
                verdicts.entry(row).or_insert_with(|| ("bad_value", format!("{}: {fault}", column.name)));
            }
            let fields = column_values.as_struct_opt().map(|outer| outer.columns()).unwrap_or_default();
            seen.extend(fields.iter().map(|field| field.null_count() < read || column_values.null_count() == read));
            values.push(column_values);
        }
        for (column, values) in
            source.columns.iter().zip(&values).filter(|(column, values)| column.required && values.null_count() > 0)
        {
            for row in (0..read).filter(|&row| values.is_null(row)) {
                verdicts
                    .entry(row)
                    .or_insert_with(|| ("missing_value", format!("{}: no value, and it must have one", column.name)));
            }
        }
        self.judge_times(&values, &mut verdicts);

        let mut valid = columns::batch(&source.schema, values)?;
        if !verdicts.is_empty() {
            let mut bad = verdicts.keys().copied().peekable();
            valid = filter_record_batch(&valid, &columns::mask(read, |row| bad.next_if_eq(&row).is_none()))?;
        }
        let rejects = verdicts.into_iter().map(|(row, (reason, detail))| {
            let (raw, record) = (decoded.original)(row);
            Reject { row: row as i64, reason, detail, raw, record }
        });
        let (ids, newest) = (identify(source, &valid, self.seed)?, self.newest_by_partition(&valid)?);
        Ok(Piece { read, rejects: rejects.collect(), valid, ids, newest, seen, unclaimed: decoded.unclaimed })
    }

    fn fill_from_folder(
        &self,
        column: &Column,
        values: &ArrayRef,
        text: String,
        faults: &mut Vec<(usize, String)>,
    ) -> Result<ArrayRef> {
        let converter = Converter { spelling: &self.source.spelling, semicolons: false, required: column.required };
        let folder = converter.cells(&[Cell::Text(text.into())], &column.kind)?;
        for (_, fault) in &folder.faults {
            faults.extend(
                (0..values.len()).filter(|&row| values.is_null(row)).map(|row| (row, format!("the folder's {fault}"))),
            );
        }
        Ok(zip(&is_not_null(values)?, values, &Scalar::new(folder.values))?)
    }

    fn judge_times(&self, values: &[ArrayRef], verdicts: &mut Verdicts) {
        let source = self.source;
        let (name, received) = (&source.columns[source.time].name, source.ingestion_time.map(|column| &values[column]));
        let allowed = |reference: Time| Period {
            from: source.max_age.map_or(Time::MIN, |age| reference - age).max(PLAUSIBLE.from),
            to: (reference + source.max_future).min(PLAUSIBLE.to),
        };
        let (by_clock, times) = (allowed(self.clock), micros(&values[source.time]));
        if received.is_none() && times.iter().all(|&time| by_clock.contains(Time(time))) {
            return;
        }
        for (row, &time) in times.iter().enumerate() {
            let (time, received) = (
                Time(time),
                received.filter(|received| received.is_valid(row)).map(|received| Time(micros(received)[row])),
            );
            let allowed = received.map_or(by_clock, allowed);
            if !allowed.contains(time) {
                let reference = received.map_or_else(
                    || format!("the clock, {}", self.clock),
                    |received| format!("its ingestion time, {received}"),
                );
                verdicts.entry(row).or_insert_with(|| match source.max_age {
                    _ if time > allowed.to => (
                        "future_time",
                        format!("{name}: {time} is more than max_future ({}) ahead of {reference}", source.max_future),
                    ),
                    Some(age) => ("too_old", format!("{name}: {time} is more than max_age ({age}) behind {reference}")),
                    None => ("bad_value", format!("{name}: {time} is before the year 1")),
                });
            }
        }
    }

    fn newest_by_partition(&self, rows: &RecordBatch) -> Result<BTreeMap<String, Time>> {
        /// The row of each distinct key that has the greatest time.
        fn newest<K: std::hash::Hash + Eq + Copy>(keys: impl Iterator<Item = Option<K>>, times: &[i64]) -> Vec<usize> {
            let (mut newest, mut last) = (HashMap::new(), None);
            for (row, key) in keys.enumerate() {
                if key.is_some() && last.is_none_or(|(last, time)| Some(last) != key || times[row] > time) {
                    let best = newest.entry(key).or_insert(row);
                    *best = if times[row] > times[*best] { row } else { *best };
                    last = key.map(|key| (key, times[*best]));
                }
            }
            newest.into_values().collect()
        }
        let times = rows.column(self.source.time);
        let Some(keys) = self.source.partition.map(|column| rows.column(column)) else {
            return Ok(columns::period_of(times).map(|times| (String::new(), times.to)).into_iter().collect());
        };
        let best = match keys.data_type().is_integer() {
            true => newest(cast(keys, &DataType::Int64)?.as_primitive::<Int64Type>().iter(), micros(times)),
            false => newest(cast(keys, &TEXT)?.as_string_view().iter(), micros(times)),
        };
        Ok(best.into_iter().filter_map(|row| Some((display(keys, row)?, Time(micros(times)[row])))).collect())
    }
}
