//! Streams a text file as blocks of whole records, in bounded memory. A checksum of the text taken so
//! far tells a file that was appended to from one that was rewritten.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use memchr::{memchr, memrchr};
use xxhash_rust::xxh3::Xxh3;

use super::delimited::Header;
use super::records::{Records, decode_json, is_one_a_line};
use super::{Decoded, Next, Sink, Stop, Task, Tasks};
use crate::ingest::discover::LandingFile;
use crate::ingest::ledger::Position;
use crate::ingest::scan::{csv, json};
use crate::pipeline::{Format, Source, Spelling};

const BLOCK_BYTES: usize = 2 << 20;
const MAX_RECORD_BYTES: usize = 16 << 20;
const TOO_LONG: &str = "the record is longer than the limit of 16 MiB; only its start is kept here";
const GREW: &str =
    "this line was taken before it had a line end, and has grown since; only its earlier form was counted";
const NOT_UTF8: &str =
    "the row is not UTF-8 text; set encoding, such as 'windows-1252', and land these rows again in a new file";

#[derive(Clone)]
enum Syntax {
    Delimited(Arc<Header>),
    JsonLines,
    /// Records that may span or share lines.
    Json,
}

/// A file's text as UTF-8, and whether it was compressed.
pub fn decoded_text(file: &LandingFile, spelling: &Spelling) -> io::Result<(Box<dyn Read + Send>, bool)> {
    let mut raw = BufReader::with_capacity(32 << 10, file.open()?);
    let (bytes, compressed): (Box<dyn Read + Send>, _) = match raw.fill_buf()? {
        [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(raw)), true),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            (Box::new(zstd::Decoder::with_buffer(raw)?), true)
        }
        _ => (Box::new(raw), false),
    };
    let text = DecodeReaderBytesBuilder::new()
        .encoding(spelling.encoding)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes);
    Ok((Box::new(text), compressed))
}

/// Text that has been read and not yet taken.
struct Buffer {
    reader: Box<dyn Read + Send>,
    bytes: Vec<u8>,
    /// The file's size where that is a guide to its text's, to allocate by.
    expected: usize,
    ended: bool,
    offset: u64,
    hasher: Xxh3,
}

impl Buffer {
    fn fill(&mut self, to: usize) -> io::Result<()> {
        while !self.ended && self.bytes.len() < to {
            let mut filled = self.bytes.len();
            self.bytes.resize(to.min(filled + self.expected.max(filled) + 1), 0);
            while !self.ended && filled < self.bytes.len() {
                let read = self.reader.read(&mut self.bytes[filled..])?;
                (filled, self.ended) = (filled + read, read == 0);
            }
            self.bytes.truncate(filled);
        }
        Ok(())
    }

    fn take(&mut self, length: usize) -> Vec<u8> {
        let rest = self.bytes.split_off(length);
        self.hasher.update(&self.bytes);
        self.offset += length as u64;
        std::mem::replace(&mut self.bytes, rest)
    }

    /// Takes text up to `offset`, and says whether there was that much.
    fn skip_to(&mut self, offset: u64) -> io::Result<bool> {
        while self.offset < offset {
            self.fill(BLOCK_BYTES)?;
            if self.bytes.is_empty() {
                return Ok(false);
            }
            self.take(self.bytes.len().min((offset - self.offset) as usize));
        }
        Ok(true)
    }

    /// Takes the rest of a line, however long, and gives its start.
    fn take_line(&mut self) -> io::Result<Vec<u8>> {
        let start = self.bytes[..csv::line_end(&self.bytes, 0).min(4096)].to_vec();
        loop {
            let end = csv::line_end(&self.bytes, 0);
            let is_last = end < self.bytes.len() || self.ended;
            self.take(end);
            if is_last {
                return Ok(start);
            }
            self.fill(BLOCK_BYTES)?;
        }
    }
}

struct TextTasks {
    source: Arc<Source>,
    buffer: Buffer,
    syntax: Syntax,
    /// Whether a last line may be taken without its line end.
    is_complete: bool,
    /// The start of the last line, as an earlier run took it, if that line has grown since.
    grown: Option<Vec<u8>>,
    /// Whether the next task starts with a record whose first part an earlier run quarantined.
    is_completing: bool,
}

struct Nothing(Option<Next>);

impl Tasks for Nothing {
    fn next(&mut self) -> Result<Next, Stop> {
        Ok(self.0.take().unwrap_or(Next::End))
    }
}

pub fn open(source: &Arc<Source>, file: &LandingFile, format: Format, from: Position) -> Result<Box<dyn Tasks>, Stop> {
    let (reader, compressed) = decoded_text(file, &source.spelling)?;
    let mut buffer = Buffer {
        reader,
        bytes: Vec::new(),
        expected: file.size as usize,
        ended: false,
        offset: 0,
        hasher: Xxh3::new(),
    };
    buffer.fill(BLOCK_BYTES)?;
    let is_complete = compressed || file.is_still;
    let is_json = format == Format::Json;
    if from.offset == 0 && buffer.ended && buffer.bytes.trim_ascii().is_empty() {
        return Ok(Box::new(Nothing(None)));
    } else if from.offset == 0
        && buffer.ended
        && !is_complete
        && !is_json
        && csv::line_end(&buffer.bytes, 0) == buffer.bytes.len()
    {
        return Ok(Box::new(Nothing(Some(Next::Wait))));
    }
    let syntax = match is_json {
        true if is_one_a_line(&buffer.bytes) => Ok(Syntax::JsonLines),
        true => Ok(Syntax::Json),
        false => Header::find(
            source,
            &String::from_utf8_lossy(&buffer.bytes[..buffer.bytes.len().min(256 << 10)]),
            format,
            &file.path,
        )
        .map(|header| Syntax::Delimited(Arc::new(header))),
    };

    let (mut grown, mut is_completing) = (None, false);
    if from.offset > 0 {
        let open_line = from.open_line as usize;
        let reached = buffer.skip_to(from.offset - from.open_line)?;
        buffer.fill(open_line + BLOCK_BYTES)?;
        let (line, mut hasher) =
            (buffer.bytes.get(..open_line).ok_or(Stop::Rewritten)?.to_vec(), buffer.hasher.clone());
        hasher.update(&line);
        if !reached || hasher.digest() != from.checksum {
            return Err(Stop::Rewritten);
        } else if open_line > 0 {
            let Some(next) = buffer.bytes.get(open_line) else { return Ok(Box::new(Nothing(None))) };
            let has_grown = !b"\r\n".contains(next);
            let counted = match &syntax {
                Ok(Syntax::Delimited(header)) if has_grown && is_refused(source, header, &line)? => 0,
                Ok(Syntax::Delimited(_)) => open_line,
                Ok(Syntax::JsonLines) if !has_grown => open_line,
                _ => json::whole_records(&line),
            };
            buffer.take(counted);
            is_completing = counted < open_line;
            grown = (has_grown && !is_json && !is_completing).then_some(line);
        }
    } else if let Ok(Syntax::Delimited(header)) = &syntax {
        for _ in 0..header.line_ends {
            buffer.take(csv::next_record(&buffer.bytes, csv::line_end(&buffer.bytes, 0)));
        }
    }
    Ok(Box::new(TextTasks { source: source.clone(), buffer, syntax: syntax?, is_complete, grown, is_completing }))
}

/// Whether a line went to the quarantine, so that its longer form can be taken without counting it twice.
fn is_refused(source: &Source, header: &Header, line: &[u8]) -> Result<bool, Stop> {
    let mut refused = false;
    header.decode(source, &String::from_utf8_lossy(line), &|_| None, &mut |decoded| {
        let mut columns =
            source.columns.iter().zip(&decoded.columns).filter_map(|(column, got)| Some((column, got.as_ref()?)));
        refused = decoded.rows == 0
            || !decoded.malformed.is_empty()
            || columns.any(|(column, got)| !got.faults.is_empty() || column.required && got.values.null_count() > 0);
        Ok(())
    })?;
    Ok(refused)
}

impl TextTasks {
    fn task(&self, open_line: usize, decode: impl FnOnce(&mut Sink<'_>) -> Result<(), Stop> + Send + 'static) -> Task {
        let reaches = Position {
            rows: 0,
            offset: self.buffer.offset,
            checksum: self.buffer.hasher.digest(),
            open_line: open_line as u64,
        };
        Task { decode: Box::new(decode), reaches }
    }

    /// Takes the rest of a line that starts with `start`, as one malformed row.
    fn refuse_line(&mut self, mut start: Vec<u8>, cause: &'static str) -> Result<Task, Stop> {
        start.extend(self.buffer.take_line()?);
        let columns = self.source.columns.len();
        Ok(self.task(usize::from(self.buffer.bytes.is_empty()), move |sink| {
            let original = |_| (String::from_utf8_lossy(&start).into_owned(), None);
            let columns = (0..columns).map(|_| None).collect();
            sink(Decoded {
                rows: 1,
                columns,
                malformed: vec![(0, cause.into())],
                unclaimed: Default::default(),
                original: &original,
            })
        }))
    }

    fn block(&mut self, length: usize, open_line: usize) -> Next {
        let (bytes, source, syntax) = (self.buffer.take(length), self.source.clone(), self.syntax.clone());
        let next = if std::mem::take(&mut self.is_completing) { Next::GrownLine } else { Next::Task };
        next(self.task(open_line, move |sink| {
            let text = simdutf8::basic::from_utf8(&bytes).map_or_else(|_| Cow::Owned(marked(&bytes)), Cow::Borrowed);
            let fault = |record: &str| (matches!(text, Cow::Owned(_)) && record.contains(INVALID)).then_some(NOT_UTF8);
            match syntax {
                Syntax::Delimited(header) => header.decode(&source, &text, &fault, sink),
                Syntax::JsonLines => decode_json(&source, &text, Records::OneALine, &fault, sink),
                Syntax::Json => decode_json(&source, &text, Records::Anywhere, &fault, sink),
            }
        }))
    }
}

/// Stands for a byte that is not UTF-8. Unicode promises that no text uses it.
const INVALID: char = '\u{ffff}';

fn marked(bytes: &[u8]) -> String {
    bytes.utf8_chunks().flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().map(|_| INVALID))).collect()
}

impl Tasks for TextTasks {
    fn next(&mut self) -> Result<Next, Stop> {
        let mut wanted = BLOCK_BYTES;
        loop {
            self.buffer.fill(wanted)?;
            let (bytes, ended) = (&self.buffer.bytes, self.buffer.ended);
            let has_line_end = csv::line_end(bytes, 0) < bytes.len();
            if bytes.is_empty() {
                return Ok(Next::End);
            } else if self.grown.is_some() && ended && !has_line_end && !self.is_complete {
                return Ok(Next::Wait);
            } else if let Some(start) = self.grown.take() {
                return self.refuse_line(start, GREW).map(Next::GrownLine);
            }
            let whole = match &self.syntax {
                Syntax::Delimited(header) => csv::whole_records(bytes, header.delimiter),
                Syntax::JsonLines => memrchr(b'\n', bytes).map_or(0, |end| end + 1),
                Syntax::Json => json::whole_records(bytes),
            };
            match whole {
                1.. => return Ok(self.block(whole, 0)),
                _ if ended && self.is_complete => {
                    let spans_lines = matches!(self.syntax, Syntax::Json);
                    let open_line =
                        bytes.iter().rev().take_while(|byte| spans_lines || !b"\r\n".contains(byte)).count();
                    return Ok(self.block(bytes.len(), open_line));
                }
                // A quote that never closes holds up only the lines after it, and only until the file is still.
                _ if ended => return Ok(Next::Wait),
                _ if bytes.len() < MAX_RECORD_BYTES => wanted = bytes.len() * 2,
                _ => match (&self.syntax, memchr(b'\n', bytes)) {
                    (Syntax::Delimited(_), Some(end)) => return Ok(self.block(end + 1, 0)),
                    (Syntax::Json, _) => {
                        return Err(Stop::Undecodable(
                            "a record is longer than the limit of 16 MiB; write one event to a record".into(),
                        ));
                    }
                    _ => return self.refuse_line(Vec::new(), TOO_LONG).map(Next::Task),
                },
            }
        }
    }
}
