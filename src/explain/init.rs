//! Guesses a pipeline from a sample of files. Types are tried with the converters that a run uses, and
//! each guess is marked as one, since a wrong key would drop real events as conflicts.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use arrow::datatypes::DataType;
use datafusion::sql::sqlparser::keywords::{ALL_KEYWORDS, ALL_KEYWORDS_INDEX, RESERVED_FOR_COLUMN_ALIAS};

use crate::columns::{TEXT, time_type};
use crate::error::{Error, Result};
use crate::ingest::convert::{Converter, plain_name};
use crate::ingest::discover::{self, Skip};
use crate::ingest::sample::{Sample, Sampled};
use crate::ingest::scan::Cell;
use crate::pipeline::Spelling;
use crate::sql::{literal, quoted};

const FILES: usize = 8;
const TIME_WORDS: [&str; 7] = ["event_time", "timestamp", "time", "_at", "ts", "date", "created"];
const MONEY_WORDS: [&str; 5] = ["amount", "total", "revenue", "price", "value"];

struct Guess<'a> {
    sampled: &'a Sampled,
    /// As SQL.
    name: String,
    kind: String,
    /// Why its values will not convert until an option is set.
    obstacle: Option<String>,
}

/// The text of a pipeline that reads the files at `location`, with a likely key and event time.
pub fn suggest_pipeline(location: &str) -> Result<String> {
    let files = discover::list(location, &Skip { store: "\0", before: None })?.files;
    let (mut sample, mut first_fault) = (Sample::default(), None);
    for file in files.iter().rev().step_by(files.len().div_ceil(FILES).max(1)) {
        first_fault = first_fault.or(sample.add(file).err().map(|stop| format!(" ({}: {stop})", file.path)));
    }
    if sample.rows == 0 {
        return Err(Error::Usage(format!(
            "no rows could be read at {location}{}; name a folder of event files",
            first_fault.unwrap_or_default()
        )));
    }
    let mut taken = HashSet::new();
    let guesses: Vec<_> =
        sample.columns.iter().map(|sampled| guess(sampled, sample.has_semicolons, &mut taken)).collect();
    let rank = |guess: &Guess<'_>, words: &[&str]| {
        words.iter().position(|word| guess.name.contains(word)).unwrap_or(words.len())
    };
    let times = guesses.iter().filter(|guess| guess.kind == "TIMESTAMP");
    let time = times.min_by_key(|guess| {
        (
            guess.sampled.values.len() * 10 < sample.rows * 9,
            guess.name.contains("recei") || guess.name.contains("ingest"),
            rank(guess, &TIME_WORDS),
        )
    });
    let time = time.or_else(|| guesses.iter().find(|guess| guess.kind == "DATE")).ok_or_else(|| {
        let names: Vec<_> = guesses.iter().map(|guess| guess.sampled.name.as_str()).collect();
        Error::Usage(format!(
            "no column looks like a time ({}); write the table by hand, with a timestamp_format",
            names.join(", ")
        ))
    })?;
    let key = likely_key(&guesses, sample.rows);
    let amount = guesses.iter().filter(|guess| {
        guess.kind.starts_with("DECIMAL")
            || rank(guess, &MONEY_WORDS) < MONEY_WORDS.len() && ["BIGINT", "DOUBLE"].contains(&&*guess.kind)
    });
    let amount = amount.min_by_key(|guess| rank(guess, &MONEY_WORDS));

    let folder = location
        .split(['*', '?'])
        .next()
        .unwrap_or_default()
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    let stem = plain_word(folder.split('.').next().unwrap_or_default(), "events");
    let (table, at) = (as_sql(&stem), &time.name);
    let mut text =
        format!("-- Guessed from {} rows. Check the types, the key and the event time, then:\n", sample.rows);
    let _ = writeln!(text, "--   latecomer run pipeline.sql --store store\n\nCREATE TABLE {table} (");
    let width = guesses.iter().map(|guess| guess.name.len()).max().unwrap_or(0);
    for guess in &guesses {
        let from = if plain_name(&guess.sampled.name) == guess.name.trim_matches('"') {
            String::new()
        } else {
            format!(" FROM {}", literal(&guess.sampled.name))
        };
        let (kind, role) = match () {
            () if guess.name == time.name => ("TIMESTAMP", " NOT NULL,  -- the likely event time"),
            () if key.is_some_and(|key| key.name == guess.name) => {
                (&*guess.kind, " PRIMARY KEY,  -- the likely key: a second row with it is dropped")
            }
            () => (&*guess.kind, ","),
        };
        let _ = writeln!(text, "    {:width$} {kind}{from}{role}", guess.name);
        text.extend(guess.obstacle.iter().map(|obstacle| {
            format!("    -- Until this is settled such rows are quarantined: {}\n", obstacle.replace(['\r', '\n'], " "))
        }));
    }
    if key.is_none() {
        text += "    -- No column looks like an event's id. Without a PRIMARY KEY, a retry is counted twice.\n";
    }
    let place = if location.contains("://") {
        location.into()
    } else {
        std::path::absolute(location).unwrap_or(location.into())
    };
    let header = if sample.is_headerless { ", header = 'false'" } else { "" };
    let total = amount
        .map(|amount| {
            format!(", sum({0}) AS {1}", amount.name, as_sql(&format!("total_{}", amount.name.trim_matches('"'))))
        })
        .unwrap_or_default();
    let _ = write!(
        text,
        "    -- How far out of order events usually are. `latecomer advise` measures it.\n    WATERMARK FOR {at} AS {at} - INTERVAL '5 minutes'\n\
         ) WITH (location = {}{header});\n\n-- Late rows go on correcting an hour for this long.\n\
         CREATE MATERIALIZED VIEW {stem}_hourly WITH (allowed_lateness = '24 hours') AS\nSELECT window_start, window_end, count(*) AS events{total}\n\
         FROM TUMBLE({table}, {at}, INTERVAL '1 hour')\nGROUP BY window_start, window_end;\n",
        literal(&place.display().to_string())
    );
    Ok(text)
}

fn plain_word(name: &str, fallback: &str) -> String {
    let word: String =
        plain_name(name).chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' }).collect();
    match word.trim_matches('_') {
        "" => fallback.to_owned(),
        word if word.starts_with(|letter: char| letter.is_ascii_digit()) => format!("{fallback}_{word}"),
        word => word.to_owned(),
    }
}

fn as_sql(word: &str) -> String {
    let keyword = ALL_KEYWORDS.binary_search(&word.to_uppercase().as_str()).map(|at| ALL_KEYWORDS_INDEX[at]);
    let is_reserved = keyword.is_ok_and(|keyword| RESERVED_FOR_COLUMN_ALIAS.contains(&keyword));
    if is_reserved
        || ["constraint", "primary", "user", "interval", "case", "not", "null", "true", "false", "table"]
            .contains(&word)
    {
        quoted(word)
    } else {
        word.to_owned()
    }
}

fn guess<'a>(sampled: &'a Sampled, semicolons: bool, taken: &mut HashSet<String>) -> Guess<'a> {
    let mut word = plain_word(&sampled.name, "column");
    while !taken.insert(word.clone()) {
        word.push('_');
    }
    let values: Vec<_> = sampled.values.iter().map(|(_, value)| value.as_str()).collect();
    let (kind, obstacle) = sampled
        .kind
        .as_ref()
        .and_then(|kind| declared(kind, &word))
        .map_or_else(|| inferred(&word, &values, semicolons), |kind| (kind, None));
    Guess { sampled, name: as_sql(&word), kind, obstacle }
}

fn is_time_name(name: &str) -> bool {
    name.split('_')
        .any(|word| ["at", "ts", "timestamp", "date", "created", "epoch"].contains(&word) || word.ends_with("time"))
}

/// The SQL for a typed file's type, where its values need not be looked at.
fn declared(kind: &DataType, name: &str) -> Option<String> {
    Some(match kind {
        DataType::Boolean => "BOOLEAN".into(),
        DataType::Timestamp(..) => "TIMESTAMP".into(),
        DataType::Date32 | DataType::Date64 => "DATE".into(),
        DataType::Decimal32(precision, scale)
        | DataType::Decimal64(precision, scale)
        | DataType::Decimal128(precision, scale) => format!("DECIMAL({precision}, {scale})"),
        DataType::List(item) | DataType::LargeList(item) => {
            format!("ARRAY<{}>", declared(item.data_type(), "").unwrap_or("TEXT".into()))
        }
        _ if is_time_name(name) => return None,
        DataType::UInt64 => "DECIMAL(20, 0)".into(),
        kind if kind.is_integer() => "BIGINT".into(),
        kind if kind.is_floating() => "DOUBLE".into(),
        _ => "TEXT".into(),
    })
}

/// The narrowest type that nearly all `values` have, and what stops them converting if an option must settle it.
fn inferred(name: &str, values: &[&str], semicolons: bool) -> (String, Option<String>) {
    let cells: Vec<_> = values.iter().map(|value| Cell::Text((*value).into())).collect();
    let converter = Converter { spelling: &Spelling::default(), semicolons, required: false };
    let is_number = |value: &&str| value.parse::<f64>().is_ok();
    let is_code = values.iter().any(|value| {
        value.len() > 1 && value.starts_with(['0', '+']) && value.bytes().skip(1).all(|byte| byte.is_ascii_digit())
    });
    let places_of = |value: &&str| {
        let (digits, exponent) = value.split_once(['e', 'E']).filter(|_| is_number(value)).unwrap_or((value, "0"));
        let written = digits.rfind(['.', ',']).map_or(0, |mark| digits.len() - mark - 1);
        written.saturating_add_signed(exponent.parse::<isize>().unwrap_or(0).saturating_neg())
    };
    let places = values.iter().map(places_of).max().unwrap_or(0);
    let may_be_time = is_time_name(name) || !values.iter().any(is_number);
    let candidates = [
        ("BOOLEAN".into(), DataType::Boolean, values.iter().all(|value| value.len() > 1 && !is_number(value))),
        (
            "DATE".into(),
            DataType::Date32,
            may_be_time && values.iter().all(|value| value.len() <= 10 && !(value.len() == 10 && is_number(value))),
        ),
        ("TIMESTAMP".into(), time_type(), may_be_time),
        ("BIGINT".into(), DataType::Int64, !is_code && (places == 0 || name.ends_with("id"))),
        (
            format!("DECIMAL(18, {})", places.max(2)),
            DataType::Decimal128(18, places.clamp(2, 6) as i8),
            !is_code && (1..=6).contains(&places),
        ),
        ("DOUBLE".into(), DataType::Float64, !is_code && places > 0),
        ("ARRAY<TEXT>".into(), DataType::new_list(TEXT, true), true),
    ];
    for (sql, kind, _) in candidates.into_iter().filter(|(.., is_plausible)| *is_plausible) {
        let Ok(converted) = converter.cells(&cells, &kind) else { continue };
        let (ambiguous, wrong): (Vec<_>, Vec<_>) = converted
            .faults
            .into_iter()
            .map(|(_, fault)| fault)
            .partition(|fault| fault.contains("month first") || fault.contains("decimal_separator"));
        let fitting = converted.values.len() - converted.values.null_count() + ambiguous.len();
        // A few bad rows are for the quarantine, and should not make a column TEXT.
        if fitting >= 9 * wrong.len() && fitting > 0 || wrong.len() == 1 && fitting >= 4 {
            return (sql, ambiguous.into_iter().next());
        }
    }
    ("TEXT".into(), None)
}

/// A column with an id's name that tells nearly all different rows apart.
fn likely_key<'a, 'b>(guesses: &'a [Guess<'b>], rows: usize) -> Option<&'a Guess<'b>> {
    let mut whole_rows = HashMap::<usize, Vec<&str>>::new();
    guesses
        .iter()
        .flat_map(|guess| &guess.sampled.values)
        .for_each(|(row, value)| whole_rows.entry(*row).or_default().push(value));
    let different = whole_rows.into_values().collect::<HashSet<_>>().len();
    let is_id = |name: &str| name.trim_matches('"').ends_with("id") || name.contains("key");
    let candidates = guesses.iter().filter(|guess| {
        is_id(&guess.name)
            && ["TEXT", "BIGINT"].contains(&&*guess.kind)
            && guess.sampled.values.len() * 100 >= rows * 95
    });
    let distinct =
        |guess: &Guess<'_>| guess.sampled.values.iter().map(|(_, value)| value).collect::<HashSet<_>>().len();
    let names_someone = |guess: &Guess<'_>| {
        ["user", "customer", "account", "session", "device", "product"].iter().any(|word| guess.name.contains(word))
    };
    candidates
        .filter(|guess| !names_someone(guess) && distinct(guess) + 1 + different / 100 >= different)
        .rev()
        .max_by_key(|guess| distinct(guess))
}
