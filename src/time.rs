//! Instants, spans and revisions. Arithmetic on them saturates, so it never wraps.

use std::fmt;
use std::ops::{Add, Neg, Sub};
use std::str::FromStr;

use arrow::compute::kernels::cast_utils::{parse_interval_month_day_nano, string_to_datetime};
use arrow::datatypes::IntervalMonthDayNano;
use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};

/// An instant: microseconds since the Unix epoch, UTC. Parses from and prints as RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub i64);

/// A length of time in microseconds. Parses from `90s`, `1m` or `2 hours 30 minutes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span(pub i64);

/// The number of a commit. A store's first is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Revision(pub u64);

/// Where a command gets its processing time.
#[derive(Clone, Copy, Debug, Default)]
pub enum Clock {
    /// The system's clock.
    #[default]
    System,
    /// A set time, for replays and tests.
    Fixed(Time),
}

impl Clock {
    /// The time now, by this clock.
    pub fn now(self) -> Time {
        match self {
            Self::System => Utc::now().into(),
            Self::Fixed(time) => time,
        }
    }
}

impl Time {
    /// Before every event: the watermark of a source that has none yet.
    pub(crate) const MIN: Self = Self(i64::MIN);
    pub(crate) const MAX: Self = Self(i64::MAX);

    /// `None` for [`Time::MIN`], which users see as no watermark.
    pub(crate) fn known(self) -> Option<Self> {
        (self != Self::MIN).then_some(self)
    }

    fn is_endless(self) -> bool {
        self == Self::MIN || self == Self::MAX
    }
}

impl Span {
    pub(crate) const ZERO: Self = Self(0);
    pub(crate) const SECOND: Self = Self(1_000_000);
    pub(crate) const MINUTE: Self = Self(60 * Self::SECOND.0);
    pub(crate) const HOUR: Self = Self(60 * Self::MINUTE.0);
    pub(crate) const DAY: Self = Self(24 * Self::HOUR.0);

    /// `None` for an interval with months, which have no fixed length.
    pub(crate) fn from_interval(interval: IntervalMonthDayNano) -> Option<Self> {
        let days = i64::from(interval.days).checked_mul(Self::DAY.0)?;
        (interval.months == 0).then_some(Self(days.checked_add(interval.nanoseconds / 1000)?))
    }

    pub(crate) fn seconds(self) -> f64 {
        self.0 as f64 / 1e6
    }

    /// Without the parts too small to matter beside the whole, for people to read.
    pub(crate) fn rounded(self) -> Self {
        let unit = match self.0.saturating_abs() {
            length if length >= Self::DAY.0 => Self::HOUR,
            length if length >= Self::HOUR.0 => Self::MINUTE,
            length if length >= Self::SECOND.0 => Self::SECOND,
            _ => Self(1000),
        };
        Self(self.0 / unit.0 * unit.0)
    }
}

impl Revision {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl From<DateTime<Utc>> for Time {
    fn from(time: DateTime<Utc>) -> Self {
        Self(time.timestamp_micros())
    }
}

impl Add<Span> for Time {
    type Output = Self;
    fn add(self, span: Span) -> Self {
        if self.is_endless() { self } else { Self(self.0.saturating_add(span.0)) }
    }
}

impl Sub<Span> for Time {
    type Output = Self;
    fn sub(self, span: Span) -> Self {
        self + -span
    }
}

impl Sub for Time {
    type Output = Span;
    fn sub(self, earlier: Self) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl Add for Span {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Span {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl Neg for Span {
    type Output = Self;
    fn neg(self) -> Self {
        Self(self.0.saturating_neg())
    }
}

impl FromStr for Time {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = string_to_datetime(&Utc, text)
            .or_else(|_| string_to_datetime(&Utc, &format!("{}:00", text.trim_end_matches('Z'))));
        parsed.map(Self::from).map_err(|_| format!("'{text}' is not a time; write it like 2026-03-01T10:00:00Z"))
    }
}

impl FromStr for Span {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        // Arrow reads a bare number as months, so only zero may go without a unit.
        let span = parse_interval_month_day_nano(text).ok().and_then(Self::from_interval);
        span.filter(|span| (0..=Self::DAY.0 * 366_000).contains(&span.0)).ok_or_else(|| {
            format!(
                "'{text}' is not a length of time; write it like '90 seconds', '10 minutes', '24 hours' or '30 days'"
            )
        })
    }
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DateTime::from_timestamp_micros(self.0) {
            Some(time) => out.write_str(&time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
            None if self.0 < 0 => out.write_str("the beginning of time"),
            None => out.write_str("the end of time"),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [
            (Self::DAY, "day"),
            (Self::HOUR, "hour"),
            (Self::MINUTE, "minute"),
            (Self::SECOND, "second"),
            (Self(1000), "millisecond"),
            (Self(1), "microsecond"),
        ];
        let mut rest = self.0.unsigned_abs();
        let mut parts = Vec::new();
        for (unit, name) in units {
            let count = rest / unit.0.unsigned_abs();
            rest %= unit.0.unsigned_abs();
            if count > 0 {
                parts.push(format!("{count} {name}{}", if count == 1 { "" } else { "s" }));
            }
        }
        match self.0 {
            0 => out.write_str("0 seconds"),
            ..0 => write!(out, "-{}", parts.join(" ")),
            _ => out.write_str(&parts.join(" ")),
        }
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// The instants from `from` to `to`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Period {
    pub from: Time,
    pub to: Time,
}

impl Period {
    pub const ALL: Self = Self { from: Time::MIN, to: Time::MAX };

    pub fn at(time: Time) -> Self {
        Self { from: time, to: time }
    }

    /// From `from` up to, but without, `end`.
    pub fn until(from: Time, end: Time) -> Option<Self> {
        (from < end).then(|| Self { from, to: end - Span(1) })
    }

    pub fn contains(self, time: Time) -> bool {
        self.from <= time && time <= self.to
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.from <= other.to && other.from <= self.to
    }

    pub fn intersect(self, other: Self) -> Option<Self> {
        self.overlaps(other).then(|| Self { from: self.from.max(other.from), to: self.to.min(other.to) })
    }

    pub fn hull(self, other: Self) -> Self {
        Self { from: self.from.min(other.from), to: self.to.max(other.to) }
    }
}
