//! The top level of JSON objects. Numbers keep their digits; escapes and nested values go to serde_json.

use std::borrow::Cow;

use serde::de::{Deserializer, IgnoredAny, Visitor};

use super::{Cell, HIGH_BITS, ONES, find};

pub const MAX_DEPTH: usize = 128;

/// What is wrong with a record.
pub type Fault = &'static str;

const NOT_JSON: Fault = "the record is not a whole JSON object";
const TOO_DEEP: Fault = "the record is nested deeper than the limit of 128 levels";

#[inline]
fn skip_space(bytes: &[u8], mut at: usize) -> usize {
    while bytes.get(at).is_some_and(|byte| *byte <= b' ') {
        at += 1;
    }
    at
}

/// The start of the next record: past space, and the brackets and commas of an array of records.
pub fn next_record(bytes: &[u8], from: usize) -> usize {
    from + bytes[from..].iter().take_while(|byte| **byte <= b' ' || b"[],".contains(byte)).count()
}

/// The position after the string that opens at `open`, or of the line end that cuts it short.
fn string_end(bytes: &[u8], open: usize) -> Option<usize> {
    let mut at = open + 1;
    loop {
        at = find(bytes, at.min(bytes.len()), [b'"', b'\\', b'\n']);
        match bytes.get(at)? {
            b'"' => return Some(at + 1),
            b'\n' => return Some(at),
            _ => at += 2,
        }
    }
}

#[inline(always)]
fn string(text: &str, open: usize) -> Result<(Cow<'_, str>, usize), Fault> {
    let stop = find(text.as_bytes(), open + 1, [b'"', b'\\']);
    match text.as_bytes().get(stop) {
        Some(b'"') => Ok((text[open + 1..stop].into(), stop + 1)),
        _ => escaped_string(text, open),
    }
}

#[inline(never)]
fn escaped_string(text: &str, open: usize) -> Result<(Cow<'_, str>, usize), Fault> {
    let end = string_end(text.as_bytes(), open).ok_or(NOT_JSON)?;
    let unescaped = serde_json::Deserializer::from_str(&text[open..end]).deserialize_bytes(Unescaped);
    Ok((unescaped.map_err(|_| "a string has a bad escape")?.into(), end))
}

/// Half of a surrogate pair, as JavaScript leaves when it cuts an emoji, becomes U+FFFD.
struct Unescaped;

impl Visitor<'_> for Unescaped {
    type Value = String;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}

/// Valid JSON without the space between its parts, so that two layouts of one value are one text.
pub fn compact(text: &str) -> String {
    let (bytes, mut compact, mut at) = (text.as_bytes(), String::with_capacity(text.len()), 0);
    while at < bytes.len() {
        let end = if bytes[at] == b'"' {
            string_end(bytes, at).unwrap_or(bytes.len())
        } else {
            find(bytes, at, *b"\" \n\r\t")
        };
        compact += &text[at..end];
        at = skip_space(bytes, end);
    }
    compact
}

/// The value at `from`, or after space there, and the position after it.
#[inline(always)]
pub fn value(text: &str, from: usize) -> Result<(Cell<'_>, usize), Fault> {
    let bytes = text.as_bytes();
    let at = skip_space(bytes, from);
    if bytes.get(at) == Some(&b'"') {
        return string(text, at).map(|(text, end)| (Cell::Text(text), end));
    }
    match number_end(bytes, at) {
        end if end > at && bytes[end - 1].is_ascii_digit() => Ok((Cell::Literal(&text[at..end]), end)),
        _ => word_or_nested(text, at),
    }
}

/// Digits and points are passed eight at a time, since a loop would mispredict each number's length.
#[inline(always)]
fn number_end(bytes: &[u8], mut at: usize) -> usize {
    if let Some(word) = bytes[at..].first_chunk().map(|word| u64::from_le_bytes(*word)) {
        let above = |least: u8| (word & !HIGH_BITS) + ONES * u64::from(0x80 - least);
        let passed = (above(b'0') & !above(b'9' + 1) | above(b'.') & !above(b'.' + 1)) & !word;
        at += (!passed & HIGH_BITS).trailing_zeros() as usize / 8;
    }
    at + bytes[at..].iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'-' | b'+' | b'e' | b'E')).count()
}

#[inline(never)]
fn word_or_nested(text: &str, at: usize) -> Result<(Cell<'_>, usize), Fault> {
    if text[at..].starts_with(['{', '[']) {
        let mut nested = serde_json::Deserializer::from_str(&text[at..]).into_iter::<IgnoredAny>();
        nested.next().and_then(Result::ok).ok_or(NOT_JSON)?;
        let nested = &text[at..at + nested.byte_offset()];
        let is_too_deep = nested.len() > 2 * MAX_DEPTH && depth(nested.as_bytes()) >= MAX_DEPTH;
        return if is_too_deep { Err(TOO_DEEP) } else { Ok((Cell::Literal(nested), at + nested.len())) };
    }
    // Python writes the last three.
    let words = ["null", "true", "false", "NaN", "Infinity", "-Infinity"];
    let word = words.into_iter().find(|word| text[at..].starts_with(word)).ok_or(NOT_JSON)?;
    Ok((if word == "null" { Cell::Null } else { Cell::Literal(word) }, at + word.len()))
}

fn depth(bytes: &[u8]) -> usize {
    let (mut at, mut depth, mut deepest) = (0, 0usize, 0);
    while let Some(byte) = bytes.get(at) {
        at = if *byte == b'"' { string_end(bytes, at).unwrap_or(bytes.len()) } else { at + 1 };
        depth = (depth + usize::from(b"{[".contains(byte))).saturating_sub(usize::from(b"}]".contains(byte)));
        deepest = deepest.max(depth);
    }
    deepest
}

/// Calls `item` at each member between `brackets`, the first of which is at `from`, and returns the position after them.
#[inline]
pub fn members(
    text: &str,
    from: usize,
    brackets: [u8; 2],
    mut item: impl FnMut(usize) -> Result<usize, Fault>,
) -> Result<usize, Fault> {
    let bytes = text.as_bytes();
    if bytes.get(from) != Some(&brackets[0]) {
        return Err(NOT_JSON);
    }
    let mut at = skip_space(bytes, from + 1);
    while bytes.get(at) != Some(&brackets[1]) {
        at = skip_space(bytes, item(at)?);
        match bytes.get(at) {
            Some(b',') => at = skip_space(bytes, at + 1),
            Some(byte) if *byte == brackets[1] => {}
            _ => return Err(NOT_JSON),
        }
    }
    Ok(at + 1)
}

/// The name of the member at `at`, and the position after its colon.
#[inline]
pub fn name(text: &str, at: usize) -> Result<(Cow<'_, str>, usize), Fault> {
    let bytes = text.as_bytes();
    let (name, end) = if bytes.get(at) == Some(&b'"') { string(text, at)? } else { return Err(NOT_JSON) };
    let colon = skip_space(bytes, end);
    if bytes.get(colon) == Some(&b':') { Ok((name, colon + 1)) } else { Err(NOT_JSON) }
}

/// Gives `field` each name and value of the object at `from`, and returns the position after it.
pub fn object<'a>(text: &'a str, from: usize, mut field: impl FnMut(&str, Cell<'a>)) -> Result<usize, Fault> {
    members(text, from, *b"{}", |at| {
        let (name, at) = name(text, at)?;
        value(text, at).map(|(cell, end)| (field(&name, cell), end).1)
    })
}

/// Gives `item` each value of the array at `from`, and returns the position after it.
pub fn array<'a>(text: &'a str, from: usize, mut item: impl FnMut(Cell<'a>)) -> Result<usize, Fault> {
    members(text, from, *b"[]", |at| value(text, at).map(|(cell, end)| (item(cell), end).1))
}

/// Where the record at `from` ends, by its brackets alone; `None` if it goes on past `bytes`. A
/// damaged one ends where another plainly starts, since its quotes and brackets no longer pair up.
pub fn record_end(bytes: &[u8], from: usize) -> Option<usize> {
    let indent = |at: usize| {
        let spaces = bytes[..at].iter().rev().take_while(|byte| b" \t".contains(byte)).count();
        bytes[..at - spaces].last().is_none_or(|byte| *byte == b'\n').then_some(spaces)
    };
    if bytes[from] != b'{' {
        return Some(find(bytes, from, [b'{', b'\n'])).filter(|end| *end < bytes.len());
    }
    let (own_indent, mut at, mut depth) = (indent(from), from + 1, 1usize);
    let mut is_valid = None;
    let mut is_damaged = || is_valid.get_or_insert_with(|| is_whole(&bytes[from..])).map(|whole| !whole);
    loop {
        let part = find(bytes, at, [b'"', b'{', b'}']);
        let is_suspect = match bytes.get(part)? {
            b'"' => {
                at = string_end(bytes, part)?;
                !b":,}]".contains(bytes.get(skip_space(bytes, at))?)
            }
            b'}' if depth == 1 => return Some(part + 1),
            b'}' => {
                (at, depth) = (part + 1, depth - 1);
                false
            }
            _ if bytes[part - 1] == b'}' || own_indent.is_some() && indent(part) == own_indent && is_damaged()? => {
                return Some(part);
            }
            _ => {
                (at, depth) = (part + 1, depth + 1);
                !matches!(last_before(bytes, part), Some(b':' | b'['))
            }
        };
        if is_suspect && is_damaged()? {
            let starts = memchr::memchr_iter(b'{', &bytes[part..]).map(|found| part + found);
            return starts
                .into_iter()
                .find(|&next| own_indent.is_some() && indent(next) == own_indent || starts_record(bytes, from, next));
        }
    }
}

fn last_before(bytes: &[u8], at: usize) -> Option<u8> {
    bytes[..at].trim_ascii_end().last().copied()
}

/// Whether the `{` at `next` starts a record, and not an object inside the damaged one at `from`.
fn starts_record(bytes: &[u8], from: usize, next: usize) -> bool {
    let opens_alike = || bytes[next..].starts_with(&bytes[from..find(bytes, from, [b':']).min(next)]);
    let before = last_before(bytes, next);
    (matches!(before, Some(b',' | b'}')) || !matches!(before, Some(b':' | b'[')) && next > from && opens_alike())
        && bytes.get(skip_space(bytes, next + 1)) == Some(&b'"')
        && match memchr::memrchr2(b'[', b']', &bytes[from..next]).map(|at| bytes[from + at]) {
            None => true,
            // An item of the open array meets its `]` first, and a record its own `[`.
            Some(b'[') => opens_alike() && bytes.get(find(bytes, next, *b"[]")) == Some(&b'['),
            Some(_) => opens_alike(),
        }
}

/// Whether `bytes` start with valid JSON; `None` if they end too soon to tell.
fn is_whole(bytes: &[u8]) -> Option<bool> {
    match serde_json::Deserializer::from_slice(bytes).into_iter::<IgnoredAny>().next()? {
        Err(error) if error.is_eof() => None,
        parsed => Some(parsed.is_ok()),
    }
}

/// The length of the longest prefix of `bytes` that is whole records, however they lie on lines.
pub fn whole_records(bytes: &[u8]) -> usize {
    let mut whole = 0;
    loop {
        let start = next_record(bytes, whole);
        match if start == bytes.len() { None } else { record_end(bytes, start) } {
            Some(end) => whole = end,
            None => return if start == bytes.len() { start } else { whole },
        }
    }
}
