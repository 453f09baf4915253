//! Numbers from text. Digits never pass through a float, extra places round half away from zero, and
//! a separator that could be read two ways is a fault unless the source declares it.

use std::borrow::Cow;
use std::str::FromStr;

use crate::ingest::scan::{HIGH_BITS, ONES};

pub const TOO_LARGE: &str = "is too large for the column's type";
const NOT_A_NUMBER: &str = "is not a number";
pub const AMBIGUOUS: &str = "could have a decimal or a thousands separator; set decimal_separator to '.' or ','";

/// What is known of a value's decimal separator.
#[derive(Clone, Copy, PartialEq)]
pub enum Separator {
    Declared(u8),
    /// A lone point is one.
    LikelyPoint,
    Unknown,
}

/// `text` as a program would write it: a point before its fraction, and nothing between its thousands.
#[inline]
fn plain(text: &str, separator: Separator) -> Result<Cow<'_, str>, &'static str> {
    let point_is_decimal = matches!(separator, Separator::Declared(b'.') | Separator::LikelyPoint);
    let is_plain =
        |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'+' || byte == b'.' && point_is_decimal;
    if text.bytes().all(is_plain) && text.bytes().filter(|byte| *byte == b'.').count() < 2 {
        Ok(text.into())
    } else {
        ungrouped(text, separator).map(Cow::Owned)
    }
}

fn ungrouped(text: &str, separator: Separator) -> Result<String, &'static str> {
    let (sign, digits) =
        text.strip_prefix(['-', '\u{2212}']).map_or(("", text.trim_start_matches('+')), |digits| ("-", digits));
    let is_grouping = |letter: char| matches!(letter, '.' | ',' | ' ' | '\'' | '\u{2019}' | '\u{a0}' | '\u{202f}');
    let is_grouped = |whole: &str| {
        let groups: Vec<_> = whole.split(is_grouping).collect();
        let [first, middle @ .., last] = groups.as_slice() else { return true };
        // Indian grouping has pairs before the last three.
        (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && middle.iter().all(|group| (2..=3).contains(&group.len()))
            && last.len() == 3
    };
    let mark = match (separator, digits.rfind(['.', ','])) {
        (Separator::Declared(mark), _) => digits.rfind(char::from(mark)),
        (_, Some(last)) if digits[..last].contains(&digits[last..=last]) => None,
        (_, Some(last)) if !digits[..last].contains(is_grouping) && is_grouped(digits) => return Err(AMBIGUOUS),
        (_, last) => last,
    };
    let (whole, fraction) = mark.map_or((digits, ""), |mark| (&digits[..mark], &digits[mark + 1..]));
    if !is_grouped(whole) || mark.is_some_and(|mark| whole.contains(&digits[mark..=mark])) {
        return Err(NOT_A_NUMBER);
    }
    Ok(format!("{sign}{}.{fraction}", whole.replace(is_grouping, "")))
}

/// The plain number `text` times ten to the `scale`, cut toward zero, and what was cut: its first
/// digit, and whether any of it was not zero.
pub fn scaled(text: &str, scale: i32) -> Result<(i128, u8, bool), &'static str> {
    let (negative, text) = match text.as_bytes() {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] | rest => (false, rest),
    };
    let digits = |bytes: &[u8]| bytes.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let (whole, rest) = text.split_at(digits(text));
    let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), |rest| rest.split_at(digits(rest)));
    let exponent = match rest {
        _ if whole.is_empty() && fraction.is_empty() => return Err(NOT_A_NUMBER),
        [] => 0,
        [b'e' | b'E', exponent @ ..] => {
            std::str::from_utf8(exponent).ok().and_then(|exponent| exponent.parse::<i16>().ok()).ok_or(NOT_A_NUMBER)?
        }
        _ => return Err(NOT_A_NUMBER),
    };
    let kept = whole.len() as i64 + i64::from(exponent) + i64::from(scale);
    let (mut value, mut first_cut, mut lost) = (0i128, 0, false);
    for (place, digit) in (0..).zip(whole.iter().chain(fraction).map(|byte| byte - b'0')) {
        if place < kept {
            value = value.checked_mul(10).and_then(|value| value.checked_add(digit.into())).ok_or(TOO_LARGE)?;
        } else {
            (first_cut, lost) = (if place == kept { digit } else { first_cut }, lost || digit > 0);
        }
    }
    if let (Ok(zeros @ 1..), 1..) = (u32::try_from(kept - (whole.len() + fraction.len()) as i64), value) {
        value = 10i128.checked_pow(zeros).and_then(|power| value.checked_mul(power)).ok_or(TOO_LARGE)?;
    }
    Ok((if negative { -value } else { value }, first_cut, lost))
}

const POWERS: [i64; 19] = {
    let (mut powers, mut at) = ([1; 19], 1);
    while at < powers.len() {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

/// The value of at most eight digits. They are taken as one word, since a loop would mispredict their number.
#[inline(always)]
pub fn digits(text: &[u8]) -> Option<u32> {
    let length = text.len() as u32;
    let word = match (text.first_chunk(), text.last_chunk(), text) {
        (Some(first), Some(last), _) if length <= 8 => {
            u64::from(u32::from_le_bytes(*first)) | u64::from(u32::from_le_bytes(*last)) << (8 * (length - 4))
        }
        (None, _, [first, ..]) => {
            let byte = |at: u32| u64::from(text[at as usize]) << (8 * at);
            u64::from(*first) | byte(length / 2) | byte(length - 1)
        }
        _ => return text.is_empty().then_some(0),
    };
    let word = (word ^ (ONES * u64::from(b'0'))) << (64 - 8 * length);
    let pairs = word.wrapping_mul(10 << 8 | 1) >> 8 & 0x00ff_00ff_00ff_00ff;
    let fours = pairs.wrapping_mul(100 << 16 | 1) >> 16 & 0x0000_ffff_0000_ffff;
    let are_digits = (word | word.wrapping_add(ONES * (0x80 - 10))) & HIGH_BITS == 0;
    are_digits.then_some((fours.wrapping_mul(10_000 << 32 | 1) >> 32) as u32)
}

/// The common case: at most 18 digits before the point, and no more places than `scale`.
#[inline(always)]
fn quickly(text: &str, scale: usize) -> Option<i128> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text.as_bytes()), |digits| (-1, digits.as_bytes()));
    let point = text.iter().rev().take(if scale == 0 { 0 } else { scale + 1 }).position(|byte| *byte == b'.');
    let (whole, fraction) =
        point.map_or((text, &[][..]), |places| (&text[..text.len() - places - 1], &text[text.len() - places..]));
    // Three places might be a thousands group.
    if !(1..=18).contains(&whole.len()) || fraction.len() == 3 {
        return None;
    }
    let whole = whole.rchunks(8).try_rfold(0, |high, low| Some(high * POWERS[8] + i64::from(digits(low)?)))?;
    let (unit, place) = (*POWERS.get(scale)?, POWERS[scale - fraction.len()]);
    Some(i128::from(sign * whole) * i128::from(unit) + i128::from(sign * i64::from(digits(fraction)?) * place))
}

#[inline]
pub fn integer(text: &str, separator: Separator) -> Result<i128, &'static str> {
    quickly(text, 0).map_or_else(
        || match scaled(&plain(text, separator)?, 0)? {
            (value, _, false) => Ok(value),
            _ => Err("is not a whole number"),
        },
        Ok,
    )
}

/// The unscaled value, whose size is below `limit`.
#[inline]
pub fn decimal(text: &str, separator: Separator, scale: i8, limit: u128) -> Result<i128, &'static str> {
    let value = match quickly(text, scale.unsigned_abs().into()).filter(|_| separator != Separator::Declared(b',')) {
        Some(value) => value,
        None => {
            let plain = plain(text, separator)?;
            let (value, first_cut, _) = scaled(&plain, scale.into())?;
            value.saturating_add(i128::from(first_cut >= 5) * if plain.starts_with('-') { -1 } else { 1 })
        }
    };
    if value.unsigned_abs() < limit { Ok(value) } else { Err(TOO_LARGE) }
}

pub fn float<T: FromStr>(text: &str, separator: Separator) -> Result<T, &'static str> {
    plain(text, separator)?.parse().map_err(|_| NOT_A_NUMBER)
}
