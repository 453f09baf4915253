//! Splits text into records and fields. A damaged record ends as early as it can, so it costs no
//! other. The library readers cannot do that: they fail a whole batch, or read on into the next row.
//! Nothing here depends on the rest of the crate, so that it can be fuzzed alone.

pub mod csv;
pub mod json;

use std::borrow::Cow;

/// A word whose every byte is 1, and one with the top bit of each.
pub const ONES: u64 = u64::MAX / 255;
pub const HIGH_BITS: u64 = ONES << 7;

/// A field as it was written.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Cell<'a> {
    #[default]
    Null,
    /// Text from a person or a program, with its quoting undone.
    Text(Cow<'a, str>),
    /// A number or boolean in a program's spelling, or a JSON object or array.
    Literal(&'a str),
}

impl Cell<'_> {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Null => None,
            Self::Text(text) => Some(text),
            Self::Literal(text) => Some(text),
        }
    }
}

/// The first position at or after `from` that holds one of `wanted`, or else the end. Fields are
/// short, so comparing a word at a time beats a call to a vectorised search.
#[inline]
fn find<const N: usize>(bytes: &[u8], mut from: usize, wanted: [u8; N]) -> usize {
    while let Some(word) = bytes[from..].first_chunk().map(|word| u64::from_le_bytes(*word)) {
        let zero_where_equal = wanted.map(|byte| word ^ (ONES * u64::from(byte)));
        let hits = zero_where_equal.iter().fold(0, |hits, word| hits | word.wrapping_sub(ONES) & !word & HIGH_BITS);
        if hits != 0 {
            return from + hits.trailing_zeros() as usize / 8;
        }
        from += 8;
    }
    from + bytes[from..].iter().take_while(|byte| !wanted.contains(byte)).count()
}
