//! Delimited text as in RFC 4180, with any line end. A quote opens a field only at its start.

use std::borrow::Cow;

use memchr::{memchr, memrchr2};

use super::find;

fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

/// Where the line that holds `from` ends, before its line end.
pub fn line_end(bytes: &[u8], from: usize) -> usize {
    find(bytes, from, [b'\n', b'\r'])
}

/// The position after the quote that closes the one at `open`, if there is one.
fn after_closing_quote(bytes: &[u8], open: usize) -> Option<usize> {
    let mut at = open + 1;
    loop {
        at += memchr(b'"', &bytes[at..])? + 1;
        if bytes.get(at) != Some(&b'"') {
            return Some(at);
        }
        at += 1;
    }
}

fn skip_spaces(bytes: &[u8], from: usize, delimiter: u8) -> usize {
    from + bytes[from..].iter().take_while(|&&byte| byte == b' ' && byte != delimiter).count()
}

/// The length of the longest prefix of `bytes` that is whole records.
pub fn whole_records(bytes: &[u8], delimiter: u8) -> usize {
    let (mut at, mut whole) = (0, 0);
    loop {
        let quote = memchr(b'"', &bytes[at..]).map_or(bytes.len(), |found| at + found);
        whole = memrchr2(b'\n', b'\r', &bytes[at..quote]).map_or(whole, |found| at + found + 1);
        if quote == bytes.len() {
            return whole;
        }
        let before = bytes[..quote].iter().rfind(|&&byte| byte != b' ' || byte == delimiter);
        at = match before.is_none_or(|&byte| byte == delimiter || is_line_end(byte)) {
            false => quote + 1,
            true => match after_closing_quote(bytes, quote).map(|end| skip_spaces(bytes, end, delimiter)) {
                Some(end) if end < bytes.len() && (bytes[end] == delimiter || is_line_end(bytes[end])) => end,
                // A stray quote spoils only its own line.
                Some(end) if end < bytes.len() => line_end(bytes, quote),
                _ => return whole,
            },
        };
    }
}

/// Gives `field` each field of the record at `from`, with whether it was quoted, and returns where
/// the record ends. `None` if a quoted field does not end as one must.
#[inline]
pub fn record<'a>(
    text: &'a str,
    from: usize,
    delimiter: u8,
    mut field: impl FnMut(Cow<'a, str>, bool),
) -> Option<usize> {
    let (bytes, mut at) = (text.as_bytes(), from);
    loop {
        let open = skip_spaces(bytes, at, delimiter);
        let end = if bytes.get(open) == Some(&b'"') {
            let closed = after_closing_quote(bytes, open)?;
            let inner = &text[open + 1..closed - 1];
            field(if inner.contains('"') { inner.replace("\"\"", "\"").into() } else { inner.into() }, true);
            skip_spaces(bytes, closed, delimiter)
        } else {
            let end = find(bytes, at, [delimiter, b'\n', b'\r']);
            field(text[at..end].into(), false);
            end
        };
        match bytes.get(end) {
            Some(&byte) if byte == delimiter => at = end + 1,
            Some(&byte) if !is_line_end(byte) => return None,
            _ => return Some(end),
        }
    }
}

/// The start of the next line that is not empty.
pub fn next_record(bytes: &[u8], from: usize) -> usize {
    from + bytes[from..].iter().take_while(|&&byte| is_line_end(byte)).count()
}
