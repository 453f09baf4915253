//! Instants and dates from text. Nothing is guessed: a day and month that could be swapped, a local
//! time that a clock change skips or repeats, and a zone abbreviation are all faults.

use chrono::format::{self, Parsed};
use chrono::{DateTime, LocalResult, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};
use chrono_tz::Tz;

use super::number::{self, digits};
use crate::pipeline::Spelling;

const NOT_A_TIME: &str = "is not a time; expected ISO 8601 such as 2026-03-01T10:05:00Z, or an epoch number; for another spelling set timestamp_format";
const NOT_THE_FORMAT: &str = "does not match timestamp_format, and is neither ISO 8601 nor an epoch number";
const DAY_OR_MONTH: &str = "may put the day or the month first; set timestamp_format with the file's own separators, such as '%d/%m/%Y %H:%M:%S' or '%m/%d/%Y %H:%M:%S'";
const NOT_AN_EPOCH: &str = "is no time in the years 2000 to 2099 as epoch seconds, milliseconds, microseconds or nanoseconds; for another spelling set timestamp_format";
/// 2000-01-01 to 2100-01-01, in microseconds.
const EPOCH_RANGE: std::ops::Range<i128> = 946_684_800_000_000..4_102_444_800_000_000;
/// For each decimal place of a second.
const MICROS_IN_PLACE: [u32; 7] = [1_000_000, 100_000, 10_000, 1000, 100, 10, 1];

enum Zone {
    Unstated,
    /// Seconds east of UTC.
    Offset(i64),
    Named(Tz),
}

pub fn instant(text: &str, spelling: &Spelling) -> Result<i64, &'static str> {
    Instants::new(spelling).read(text)
}

/// Reads a column of instants. Most are in the same hour as the one before.
pub struct Instants<'a> {
    spelling: &'a Spelling,
    /// The last hour that was read, as in `2026-03-01T10`, and its start.
    hour: ([u8; 13], i64),
}

impl<'a> Instants<'a> {
    pub fn new(spelling: &'a Spelling) -> Self {
        Self { spelling, hour: (*b"1970-01-01T00", 0) }
    }

    #[inline]
    pub fn read(&mut self, text: &str) -> Result<i64, &'static str> {
        let quick = self.spelling.timestamp_format.is_none().then(|| self.quickly(text.as_bytes())).flatten();
        quick.map_or_else(|| in_any_spelling(text, self.spelling), Ok)
    }

    /// The common case, by position: `2026-03-01T10:05:00Z`, with up to six places.
    #[inline]
    fn quickly(&mut self, text: &[u8]) -> Option<i64> {
        let (hour, rest) = text.split_first_chunk()?;
        let (&[b':', minutes @ ..], rest) = rest.split_first_chunk::<3>()? else { return None };
        let (&[b':', seconds @ ..], rest) = rest.split_first_chunk::<3>()? else { return None };
        let fraction = match rest {
            [b'Z'] => &[][..],
            [b'.', fraction @ .., b'Z'] if (1..=6).contains(&fraction.len()) => fraction,
            _ => return None,
        };
        if *hour != self.hour.0 {
            self.hour = (*hour, start_of(hour)?);
        }
        let sixtieths = |[tens, ones]: [u8; 2]| {
            ((b'0'..b'6').contains(&tens) && ones.is_ascii_digit()).then(|| i64::from((tens - b'0') * 10 + ones - b'0'))
        };
        let micros = digits(fraction)? * MICROS_IN_PLACE[fraction.len()];
        Some(self.hour.1 + (sixtieths(minutes)? * 60 + sixtieths(seconds)?) * 1_000_000 + i64::from(micros))
    }
}

fn start_of(hour: &[u8; 13]) -> Option<i64> {
    let date = NaiveDate::from_ymd_opt(digits(&hour[..4])? as i32, digits(&hour[5..7])?, digits(&hour[8..10])?)?;
    let start = date.and_hms_opt(digits(&hour[11..])?, 0, 0)?;
    ([hour[4], hour[7], hour[10]] == *b"--T").then(|| start.and_utc().timestamp_micros())
}

fn in_any_spelling(text: &str, spelling: &Spelling) -> Result<i64, &'static str> {
    let (local, zone) = written(text, spelling)?;
    let zone = match zone {
        Zone::Offset(seconds) => return Ok(local.and_utc().timestamp_micros() - seconds * 1_000_000),
        Zone::Named(zone) => zone,
        Zone::Unstated => spelling.time_zone.unwrap_or(Tz::UTC),
    };
    match zone.from_local_datetime(&local) {
        LocalResult::Single(time) => Ok(time.timestamp_micros()),
        LocalResult::Ambiguous(..) => {
            Err("happens twice in its time zone, as the clocks go back; write it with an offset")
        }
        LocalResult::None => Err("does not exist in its time zone, as the clocks go forward; write it with an offset"),
    }
}

/// Days since 1970 of the date as it is written, whatever time follows it.
pub fn date(text: &str, spelling: &Spelling) -> Result<i32, &'static str> {
    Ok(written(text, spelling)?.0.and_utc().timestamp().div_euclid(86_400) as i32)
}

#[inline]
fn written(text: &str, spelling: &Spelling) -> Result<(NaiveDateTime, Zone), &'static str> {
    if let Some(read) = spelling
        .timestamp_format
        .as_ref()
        .and_then(|pattern| formatted(text, pattern))
        .or_else(|| Cursor(text.as_bytes()).year_first())
    {
        return Ok(read);
    }
    let mut fields = text.split(['/', '.', '-', ' ']);
    match epoch(text) {
        Some(micros) => {
            Ok((micros.and_then(DateTime::from_timestamp_micros).ok_or(NOT_AN_EPOCH)?.naive_utc(), Zone::Offset(0)))
        }
        None if spelling.timestamp_format.is_some() => Err(NOT_THE_FORMAT),
        None if (0..2).all(|_| fields.next().is_some_and(|field| field.len() <= 2 && field.parse::<u8>().is_ok())) => {
            Err(DAY_OR_MONTH)
        }
        None => Err(NOT_A_TIME),
    }
}

/// `None` if `text` is no number, and `Some(None)` if it is one that no unit puts in range.
fn epoch(text: &str) -> Option<Option<i64>> {
    number::scaled(text, 0).ok()?;
    let in_units = [6, 3, 0, -3].into_iter().filter_map(|scale| number::scaled(text, scale).ok());
    Some(in_units.map(|(micros, ..)| micros).find(|micros| EPOCH_RANGE.contains(micros)).map(|micros| micros as i64))
}

fn formatted(text: &str, pattern: &[format::Item<'_>]) -> Option<(NaiveDateTime, Zone)> {
    let mut parsed = Parsed::new();
    // chrono reads a zone's name and ignores it, which would shift the time.
    let names_zone = pattern.contains(&format::Item::Fixed(format::Fixed::TimezoneName));
    format::parse(&mut parsed, text, pattern.iter()).ok()?;
    if let Some(seconds) = parsed.timestamp() {
        return Some((
            DateTime::from_timestamp(seconds, parsed.nanosecond().unwrap_or(0))?.naive_utc(),
            Zone::Offset(0),
        ));
    }
    if parsed.hour_mod_12().is_none() {
        parsed.set_hour(0).ok()?;
    }
    if parsed.minute().is_none() {
        parsed.set_minute(0).ok()?;
    }
    let zone = match parsed.offset() {
        Some(seconds) => Zone::Offset(seconds.into()),
        None if names_zone => text
            .split(' ')
            .find_map(|word| Cursor(word.as_bytes()).zone().filter(|_| word.starts_with(char::is_alphabetic)))?,
        None => Zone::Unstated,
    };
    // %Y takes "26" for the year 26.
    parsed.year().is_none_or(|year| year >= 100).then_some((parsed.to_naive_datetime_with_offset(0).ok()?, zone))
}

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    #[inline]
    fn take(&mut self, any_of: &[u8]) -> Option<u8> {
        let (first, rest) = self.0.split_first().filter(|(first, _)| any_of.contains(first))?;
        self.0 = rest;
        Some(*first)
    }

    #[inline]
    fn digits(&mut self, least: usize, most: usize) -> Option<(u32, usize)> {
        let (mut value, mut count) = (0, 0);
        while count < most && self.0.get(count).is_some_and(u8::is_ascii_digit) {
            value = value * 10 + u32::from(self.0[count] - b'0');
            count += 1;
        }
        self.0 = &self.0[count..];
        (count >= least).then_some((value, count))
    }

    #[inline]
    fn number(&mut self, least: usize, most: usize) -> Option<u32> {
        self.digits(least, most).map(|(value, _)| value)
    }

    #[inline]
    fn year_first(&mut self) -> Option<(NaiveDateTime, Zone)> {
        let year = self.number(4, 4)?;
        let mark = self.take(b"-/.");
        let least = if mark.is_some() { 1 } else { 2 };
        let month = self.number(least, 2)?;
        (self.take(b"-/.") == mark).then_some(())?;
        let date = NaiveDate::from_ymd_opt(year as i32, month, self.number(least, 2)?)?;
        if self.0.is_empty() {
            return Some((date.and_time(NaiveTime::MIN), Zone::Unstated));
        }

        self.take(b"Tt ")?;
        let mut hour = self.number(1, 2)?;
        let colons = self.take(b":").is_some();
        let (minute, mut second, mut micros) = (self.number(2, 2)?, 0, 0);
        if if colons { self.take(b":").is_some() } else { self.0.first().is_some_and(u8::is_ascii_digit) } {
            second = self.number(2, 2)?;
            if self.take(b".,").is_some() {
                let (fraction, places) = self.digits(1, 6)?;
                micros = fraction * MICROS_IN_PLACE[places];
                while self.take(b"0123456789").is_some() {}
            }
        }
        self.take(b" ");
        if let [half @ (b'A' | b'a' | b'P' | b'p'), b'M' | b'm', rest @ ..] = self.0
            && rest.first().is_none_or(|next| *next == b' ')
        {
            hour = (1..=12)
                .contains(&hour)
                .then_some(hour % 12 + if half.eq_ignore_ascii_case(&b'p') { 12 } else { 0 })?;
            self.0 = rest.trim_ascii_start();
        }
        // A leap second stays in its minute.
        let (second, micros) = if second == 60 { (59, 999_999) } else { (second, micros) };
        Some((date.and_time(NaiveTime::from_hms_micro_opt(hour, minute, second, micros)?), self.zone()?))
    }

    #[inline]
    fn zone(&mut self) -> Option<Zone> {
        match self.0 {
            b"" => return Some(Zone::Unstated),
            b"Z" | b"z" | b"UTC" | b"GMT" | b"Z[UTC]" => return Some(Zone::Offset(0)),
            _ => self.0 = self.0.strip_prefix(b"UTC").or(self.0.strip_prefix(b"GMT")).unwrap_or(self.0),
        }
        let Some(sign) = self.take(b"+-") else {
            return std::str::from_utf8(self.0).ok().filter(|name| name.contains('/'))?.parse().ok().map(Zone::Named);
        };
        let hours = self.number(1, 2).filter(|hours| *hours < 24)?;
        let has_minutes = self.take(b":").is_some() || self.0.first().is_some_and(u8::is_ascii_digit);
        let minutes = if has_minutes { self.number(2, 2).filter(|minutes| *minutes < 60)? } else { 0 };
        // Java and Go add the zone's name after its offset.
        let is_name = |rest: &[u8]| {
            rest.starts_with(b"[")
                || rest.strip_prefix(b" ").is_some_and(|name| name.iter().all(u8::is_ascii_uppercase))
        };
        (self.0.is_empty() || is_name(self.0))
            .then_some(Zone::Offset(i64::from(hours * 60 + minutes) * if sign == b'-' { -60 } else { 60 }))
    }
}
