//! One event, written in every format and spelling, is one accepted row and no conflict.

use std::io::Write;
use std::sync::Arc;

use chrono::{DateTime, FixedOffset, Utc};
use fastrand::Rng;
use latecomer::arrow::array::*;
use latecomer::arrow::compute::cast;
use latecomer::arrow::datatypes::{DataType, TimeUnit};
use latecomer::arrow::ipc::writer::{FileWriter, StreamWriter};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use serde_json::json;

use crate::support::{Project, at, lines, minute, seeds};

const NAMES: [&str; 6] = ["id", "t", "amount", "paid", "note", "absent"];

struct Event {
    id: i64,
    time: DateTime<Utc>,
    cents: i64,
    paid: bool,
    note: String,
}

pub fn parquet(rows: &RecordBatch, codec: &str) -> Vec<u8> {
    let properties = WriterProperties::builder().set_compression(codec.parse().unwrap()).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties)).unwrap();
    writer.write(rows).unwrap();
    writer.into_inner().unwrap()
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}

impl Event {
    fn amount(&self) -> String {
        format!("{}{}.{:02}", if self.cents < 0 { "-" } else { "" }, self.cents.abs() / 100, self.cents.abs() % 100)
    }

    fn texts(&self, rng: &mut Rng) -> [String; 6] {
        let (time, east) = (self.time, self.time.with_timezone(&FixedOffset::east_opt(19_800).unwrap()));
        let pattern = pick(
            rng,
            [
                "%FT%TZ",
                "%F %T",
                "%F %R",
                "%FT%T%.3f+00:00",
                "%F %T+00",
                "%F %T%.6f UTC",
                "%Y/%m/%d %T",
                "%s",
                "%s000",
                "%s000000000",
                "%s.0",
            ],
        );
        let times = [time.format(pattern).to_string(), time.format(pattern).to_string(), east.to_rfc3339()];
        let amounts = [
            self.amount(),
            format!("{}00", self.amount()),
            format!("{}49", self.amount()),
            format!("{}e-2", self.cents),
        ];
        let booleans = if self.paid { ["true", "TRUE", "t", "1", "Yes"] } else { ["false", "False", "f", "0", "no"] };
        let (id, null) = (format!("{}{}", self.id, pick(rng, ["", ".0"])), pick(rng, ["", "NULL", "\\N", "NA"]));
        [id, pick(rng, times), pick(rng, amounts), pick(rng, booleans).into(), self.note.clone(), null.into()]
    }

    fn delimited(&self, rng: &mut Rng) -> (&str, Vec<u8>) {
        let (ending, delimiter) = pick(rng, [("csv", b','), ("csv", b';'), ("csv", b'|'), ("tsv", b'\t')]);
        let mut fields: Vec<_> = NAMES.map(str::to_owned).into_iter().zip(self.texts(rng)).collect();
        if delimiter == b';' {
            fields[2].1 = self.amount().replace('.', ",");
        }
        rng.shuffle(&mut fields);
        let mut writer = csv::WriterBuilder::new()
            .delimiter(delimiter)
            .terminator(pick(rng, [csv::Terminator::CRLF, csv::Terminator::Any(b'\n')]))
            .quote_style(pick(rng, [csv::QuoteStyle::Always, csv::QuoteStyle::Necessary]))
            .from_writer(pick(rng, ["", "\u{feff}", "Sales export\n\n"]).as_bytes().to_vec());
        writer
            .write_record(
                fields.iter().map(|(name, _)| pick(rng, [name.clone(), name.to_uppercase(), format!("{name} ")])),
            )
            .unwrap();
        writer.write_record(fields.iter().map(|(_, value)| value)).unwrap();
        (ending, writer.into_inner().unwrap())
    }

    fn json(&self, rng: &mut Rng) -> (&str, Vec<u8>) {
        let bare = [
            self.id.to_string(),
            self.time.timestamp_millis().to_string(),
            self.amount(),
            self.paid.to_string(),
            json!(self.note).to_string(),
            "null".into(),
        ];
        let values =
            bare.into_iter().zip(self.texts(rng)).map(|(bare, text)| pick(rng, [bare, json!(text).to_string()]));
        let mut members: Vec<_> =
            NAMES.iter().zip(values).map(|(name, value)| format!("\"{name}\": {value}")).collect();
        members.push(r#""other": {"id": [1, "}"]}"#.into());
        rng.shuffle(&mut members);
        let (start, between, end) = pick(
            rng,
            [("{", ",", "}\n"), ("{", ", ", "}"), ("[{", ",", "}]"), ("[\r\n {\r\n  ", ",\r\n  ", "\r\n }\r\n]")],
        );
        (pick(rng, ["json", "ndjson"]), format!("{start}{}{end}", members.join(between)).into_bytes())
    }

    fn typed(&self, rng: &mut Rng) -> (&str, Vec<u8>) {
        use DataType::*;
        let unit = pick(rng, [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond, TimeUnit::Nanosecond]);
        let zone = pick(rng, [None, Some("UTC".into()), Some("Asia/Kolkata".into())]);
        let columns: [(ArrayRef, DataType); 5] = [
            (Arc::new(Int64Array::from(vec![self.id])), pick(rng, [Int32, Int64, UInt64, Float64, Utf8])),
            (
                Arc::new(TimestampSecondArray::from(vec![self.time.timestamp()]).with_timezone("UTC")),
                Timestamp(unit, zone),
            ),
            (
                Arc::new(StringArray::from(vec![self.amount()])),
                pick(rng, [Decimal128(9, 2), Decimal128(18, 4), Decimal128(38, 9), Decimal256(50, 2), Float64, Utf8]),
            ),
            (Arc::new(BooleanArray::from(vec![self.paid])), pick(rng, [Boolean, Int8])),
            (
                Arc::new(StringArray::from(vec![&*self.note])),
                pick(rng, [Utf8, LargeUtf8, Binary, Dictionary(Int8.into(), Utf8.into())]),
            ),
        ];
        let rows = RecordBatch::try_from_iter(
            NAMES.into_iter().zip(columns.map(|(column, kind)| cast(&column, &kind).unwrap())),
        )
        .unwrap();
        let mut bytes = Vec::new();
        match rng.u8(..4) {
            0 => FileWriter::try_new(&mut bytes, &rows.schema())
                .and_then(|mut out| out.write(&rows).and_then(|()| out.finish()))
                .unwrap(),
            1 => StreamWriter::try_new(&mut bytes, &rows.schema())
                .and_then(|mut out| out.write(&rows).and_then(|()| out.finish()))
                .unwrap(),
            _ => {
                return (
                    "parquet",
                    parquet(
                        &rows,
                        pick(rng, ["uncompressed", "snappy", "gzip(1)", "zstd(1)", "lz4", "lz4_raw", "brotli(1)"]),
                    ),
                );
            }
        }
        ("arrow", bytes)
    }

    fn file(&self, rng: &mut Rng) -> (String, Vec<u8>) {
        let (ending, text) = match rng.u8(..3) {
            0 => return Some(self.typed(rng)).map(|(ending, bytes)| (ending.to_owned(), bytes)).unwrap(),
            1 => self.json(rng),
            _ => self.delimited(rng),
        };
        let member = |part: &[u8]| {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(part).and_then(|()| encoder.finish()).unwrap()
        };
        match rng.u8(..4) {
            0 => (format!("{ending}.gz"), text.chunks(40).flat_map(member).collect()),
            1 => (format!("{ending}.zst"), zstd::encode_all(&text[..], 1).unwrap()),
            _ => (ending.to_owned(), text),
        }
    }
}

#[test]
fn one_event_in_every_form_is_one_row() {
    const COPIES: i64 = 100;
    for seed in seeds(20) {
        let mut rng = Rng::with_seed(seed);
        let event = Event {
            id: rng.i64(1..1 << 30),
            time: DateTime::from_timestamp_micros(minute(-rng.i64(0..1_000_000)).0).unwrap(),
            cents: rng.i64(-9_999_999..9_999_999),
            paid: rng.bool(),
            note: format!(
                "<{}>",
                (0..8)
                    .map(|_| pick(&mut rng, ["a", ",", ";", "\"", "\n", "\t", "\\", "é", "𠮷", "{", " "]))
                    .collect::<String>()
            ),
        };
        let project = Project::new(
            "CREATE TABLE e (id BIGINT PRIMARY KEY, t TIMESTAMP, amount DECIMAL(12, 2), paid BOOLEAN, note TEXT, absent INT,
             WATERMARK FOR t AS t) WITH (location = 'e')",
        );
        for copy in 0..COPIES {
            let (ending, bytes) = event.file(&mut rng);
            project.write(&format!("e/{copy}.{ending}"), bytes);
        }
        let (store, pipeline) = (project.open(), project.pipeline());
        let summary = store.run(&pipeline, &at(0)).unwrap();
        let fates = &summary.sources[0].rows;
        assert_eq!(
            (fates.rows_read, fates.accepted, fates.duplicates),
            (COPIES, 1, COPIES - 1),
            "seed {seed}: {summary}"
        );
        let expected = [
            event.id.to_string(),
            event.time.to_rfc3339(),
            event.amount(),
            event.paid.to_string(),
            event.note,
            "NULL".into(),
        ];
        let stored = lines(&store.query(&format!("SELECT {} FROM e", NAMES.join(", "))).unwrap());
        assert_eq!(stored, [expected.map(|value| crate::support::cell(&value)).join(" | ")], "seed {seed}");
    }
}
