//! Parquet and Arrow IPC files. A large one is never held in memory whole.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Fields, Schema, TimeUnit};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use bytes::Bytes;
use datafusion::datasource::file_format::parquet::{Int96Coercer, transform_schema_to_view};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::records::convert_inner;
use super::{Decoded, Next, Sink, Stop, Task, Tasks, converter, locate, unclaimed};
use crate::columns::{self, CHUNK_ROWS};
use crate::ingest::convert::plain_name;
use crate::ingest::discover::LandingFile;
use crate::ingest::feed::guarded;
use crate::ingest::ledger::Position;
use crate::pipeline::{Format, Source};
use crate::{disk, json};

/// The largest local file that is read whole.
const WHOLE_LOCAL_BYTES: u64 = 1 << 20;
/// A larger file in a bucket is downloaded to a temporary one.
const WHOLE_REMOTE_BYTES: u64 = 32 << 20;
const TASK_ROWS: usize = 1 << 19;
const TASK_BYTES: usize = 64 << 20;
const COLUMN_SHARES: usize = 8;

/// A file's bytes, for reading in any order from any thread.
#[derive(Clone)]
pub enum Content {
    Memory(Bytes),
    Disk(Arc<File>, u64),
}

impl Content {
    /// With its checksum.
    fn load(file: &LandingFile) -> io::Result<(Self, u64)> {
        let whole = if file.is_remote() { WHOLE_REMOTE_BYTES } else { WHOLE_LOCAL_BYTES };
        let (mut reader, mut bytes) = (file.open()?, Vec::with_capacity(file.size.min(whole) as usize));
        if file.size <= whole {
            reader.read_to_end(&mut bytes)?;
            let checksum = xxh3_64(&bytes);
            return Ok((Self::Memory(bytes.into()), checksum));
        }
        let (mut disk, mut hasher) = (file.local_path().map_or_else(tempfile::tempfile, File::open)?, Xxh3::new());
        while (&mut reader).take(1 << 20).read_to_end(&mut bytes)? > 0 {
            hasher.update(&bytes);
            if file.is_remote() {
                io::Write::write_all(&mut disk, &bytes)?;
            }
            bytes.clear();
        }
        Ok((Self::Disk(Arc::new(disk), file.size), hasher.digest()))
    }

    fn from(&self, start: u64) -> BufReader<Tail> {
        BufReader::with_capacity(1024, Tail { content: self.clone(), at: start })
    }
}

pub struct Tail {
    content: Content,
    at: u64,
}

impl Read for Tail {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = match &self.content {
            Content::Memory(bytes) => bytes.get(self.at as usize..).unwrap_or_default().read(buffer)?,
            Content::Disk(file, _) => std::os::unix::fs::FileExt::read_at(&**file, buffer, self.at)?,
        };
        self.at += read as u64;
        Ok(read)
    }
}

impl Seek for Tail {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let at = match to {
            io::SeekFrom::Start(at) => Some(at),
            io::SeekFrom::End(by) => self.content.len().checked_add_signed(by),
            io::SeekFrom::Current(by) => self.at.checked_add_signed(by),
        };
        self.at = at.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(self.at)
    }
}

impl Length for Content {
    fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::Disk(_, size) => *size,
        }
    }
}

impl ChunkReader for Content {
    type T = BufReader<Tail>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(self.from(start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        match self {
            Self::Memory(bytes) => bytes.get_bytes(start, length),
            Self::Disk(file, size) => Some(disk::read_at(file, start, length.min(*size as usize))?)
                .filter(|bytes| bytes.len() == length)
                .ok_or_else(|| io::Error::from(io::ErrorKind::UnexpectedEof).into()),
        }
    }
}

impl From<ParquetError> for Stop {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(cause) => cause
                .downcast::<io::Error>()
                .map_or_else(|other| Self::Undecodable(other.to_string()), |cause| (*cause).into()),
            other => Self::Undecodable(other.to_string()),
        }
    }
}

impl From<ArrowError> for Stop {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::IoError(_, cause) => cause.into(),
            // Parquet's batch reader keeps only the text of a system error.
            other if other.to_string().contains("(os error") => Self::Io(io::Error::other(other.to_string())),
            other => Self::Undecodable(other.to_string()),
        }
    }
}

/// Reads text as views, and INT96 as microseconds, since nanoseconds wrap for far dates.
fn metadata_of(content: &Content) -> Result<ArrowReaderMetadata, Stop> {
    let plain = ArrowReaderMetadata::load(content, ArrowReaderOptions::new())?;
    let coerced = Int96Coercer::new(plain.parquet_schema(), plain.schema(), &TimeUnit::Microsecond)
        .with_timezone(Some("UTC".into()))
        .coerce();
    let schema = transform_schema_to_view(coerced.as_ref().unwrap_or(plain.schema()));
    Ok(ArrowReaderMetadata::try_new(plain.metadata().clone(), ArrowReaderOptions::new().with_schema(schema.into()))?)
}

pub fn parquet_metadata(file: &LandingFile) -> Result<(Content, ArrowReaderMetadata), Stop> {
    let (content, _) = Content::load(file)?;
    Ok((content.clone(), metadata_of(&content)?))
}

type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + Send>;

fn batches_of(content: &Content) -> Result<Batches, Stop> {
    Ok(match content.get_bytes(0, 6).is_ok_and(|magic| magic == "ARROW1") {
        true => Box::new(FileReader::try_new(content.from(0), None)?),
        false => Box::new(StreamReader::try_new(content.from(0), None)?),
    })
}

pub fn arrow_batches(file: &LandingFile) -> Result<Batches, Stop> {
    batches_of(&Content::load(file)?.0)
}

pub fn open(source: &Arc<Source>, file: &LandingFile, format: Format, from: Position) -> Result<Box<dyn Tasks>, Stop> {
    let (content, checksum) = Content::load(file)?;
    if from.offset > 0 && checksum != from.checksum {
        return Err(Stop::Rewritten);
    }
    let (source, at) = (source.clone(), Position { checksum, ..from });
    Ok(match format {
        Format::Parquet => Box::new(ParquetTasks { source, metadata: metadata_of(&content)?, content, at }),
        _ => Box::new(ArrowTasks { source, batches: batches_of(&content)?, skip: at.offset as usize, at }),
    })
}

struct ParquetTasks {
    source: Arc<Source>,
    content: Content,
    metadata: ArrowReaderMetadata,
    at: Position,
}

impl Tasks for ParquetTasks {
    fn next(&mut self) -> Result<Next, Stop> {
        let mut skip = self.at.offset as usize;
        for (index, group) in self.metadata.metadata().row_groups().iter().enumerate() {
            let rows = group.num_rows().max(0) as usize;
            if skip >= rows {
                skip -= rows;
                continue;
            }
            let tasks = rows.div_ceil(TASK_ROWS).max((group.total_byte_size().max(0) as usize).div_ceil(TASK_BYTES));
            let length = rows.div_ceil(tasks).min(rows - skip);
            self.at.offset += length as u64;
            let (source, content, metadata) = (self.source.clone(), self.content.clone(), self.metadata.clone());
            let decode = move |sink: &mut Sink<'_>| {
                let names: Vec<_> = metadata.schema().fields().iter().map(|field| field.name().clone()).collect();
                let reader = |columns: &[usize]| {
                    let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(content.clone(), metadata.clone())
                        .with_projection(ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied()))
                        .with_batch_size(CHUNK_ROWS)
                        .with_row_groups(vec![index]);
                    if length == rows { reader } else { reader.with_offset(skip).with_limit(length) }.build()
                };
                // A core with no task of its own takes some of this one's columns. Downloaders have no such help.
                let is_shared = length > CHUNK_ROWS && rayon::current_thread_index().is_some();
                let (wanted, most) = (wanted_columns(&source, &names), if is_shared { COLUMN_SHARES } else { 1 });
                let shares = wanted.chunks(wanted.len().div_ceil(most).max(1));
                let shares = shares.chain(wanted.is_empty().then_some(&[][..]));
                let mut readers = shares.map(reader).collect::<Result<Vec<_>, _>>()?;
                while let Some(rows) = next_of_all(&mut readers)? {
                    decode_typed(&source, &rows, &names, sink)?;
                }
                Ok(())
            };
            return Ok(Next::Task(Task { decode: Box::new(decode), reaches: self.at }));
        }
        Ok(Next::End)
    }
}

/// Which of a file's columns `names` to read, in the file's order.
fn wanted_columns(source: &Source, names: &[String]) -> Vec<usize> {
    // If every row is bound for the quarantine, it keeps all their columns for a requeue.
    if source.columns.iter().any(|column| column.required && locate(column, names).is_none()) {
        return (0..names.len()).collect();
    }
    let wanted = source.columns.iter().filter_map(|column| locate(column, names)).map(|(at, _)| at);
    BTreeSet::from_iter(wanted).into_iter().collect()
}

/// The next rows, with the columns of all the `readers`.
fn next_of_all(readers: &mut [ParquetRecordBatchReader]) -> Result<Option<RecordBatch>, Stop> {
    if let [only] = readers {
        return Ok(only.next().transpose()?);
    }
    let shares = readers.par_iter_mut().map(|reader| guarded(|| Ok(reader.next().transpose()?)));
    let shares: Vec<_> = shares.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect();
    if shares.is_empty() {
        return Ok(None);
    } else if shares.len() < readers.len() {
        return Err(Stop::Undecodable("its columns have different numbers of rows".into()));
    }
    let fields: Fields = shares.iter().flat_map(|share| share.schema_ref().fields().iter().cloned()).collect();
    let all = shares.iter().flat_map(|share| share.columns().iter().cloned()).collect();
    Ok(Some(RecordBatch::try_new(Arc::new(Schema::new(fields)), all)?))
}

struct ArrowTasks {
    source: Arc<Source>,
    batches: Batches,
    skip: usize,
    at: Position,
}

impl Tasks for ArrowTasks {
    fn next(&mut self) -> Result<Next, Stop> {
        while let Some(rows) = self.batches.next().transpose()? {
            let skipped = self.skip.min(rows.num_rows());
            self.skip -= skipped;
            if skipped < rows.num_rows() {
                let (source, rows) = (self.source.clone(), rows.slice(skipped, rows.num_rows() - skipped));
                self.at.offset += rows.num_rows() as u64;
                return Ok(Next::Task(Task {
                    decode: Box::new(move |sink| typed_rows(&source, &rows, sink)),
                    reaches: self.at,
                }));
            }
        }
        Ok(Next::End)
    }
}

/// Decodes rows that are already in Arrow's form.
pub fn typed_rows(source: &Source, rows: &RecordBatch, sink: &mut Sink<'_>) -> Result<(), Stop> {
    let names: Vec<_> = rows.schema_ref().fields().iter().map(|field| field.name().clone()).collect();
    columns::chunks(rows).try_for_each(|rows| decode_typed(source, &rows, &names, sink))
}

/// The value at a dotted `path` inside a struct column.
fn descend(column: &ArrayRef, path: &str) -> Option<ArrayRef> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let outer = column.as_struct_opt()?;
    let inner = outer.column(outer.fields().iter().position(|field| plain_name(field.name()) == plain_name(name))?);
    let nulls = NullBuffer::union(outer.nulls(), inner.nulls()).filter(|_| *inner.data_type() != DataType::Null);
    let inner = make_array(inner.to_data().into_builder().nulls(nulls).build().ok()?);
    rest.map_or(Some(inner.clone()), |rest| descend(&inner, rest))
}

/// `names` are those of all the file's columns, of which `rows` has some.
fn decode_typed(source: &Source, rows: &RecordBatch, names: &[String], sink: &mut Sink<'_>) -> Result<(), Stop> {
    let converted = source.columns.iter().map(|column| {
        let Some((outer, path)) =
            locate(column, names).and_then(|(at, path)| Some((rows.column_by_name(&names[at])?, path)))
        else {
            return Ok(None);
        };
        let convert = |array: &ArrayRef| converter(source, column, false).array(array, &column.kind);
        match path {
            None => convert(outer).map(Some),
            Some(path) if outer.as_struct_opt().is_some() => descend(outer, path).as_ref().map(convert).transpose(),
            // A map, or an object that was written as text.
            Some(path) => {
                let objects = converter(source, column, false).array(outer, &columns::TEXT)?.values;
                convert_inner(source, column, objects.as_string_view().iter(), path, false)
            }
        }
    });
    let original = |row: usize| {
        let value = |column: &ArrayRef| {
            json::values(&column.slice(row, 1)).ok().and_then(|mut json| json.pop()?).unwrap_or("null".into())
        };
        let fields = rows.schema_ref().fields().iter().zip(rows.columns());
        let fields: Vec<_> = fields
            .map(|(field, column)| format!("{}:{}", serde_json::Value::from(field.name().as_str()), value(column)))
            .collect();
        (format!("{{{}}}", fields.join(",")), None)
    };
    let columns = converted.collect::<crate::error::Result<_>>()?;
    sink(Decoded {
        rows: rows.num_rows(),
        columns,
        malformed: Vec::new(),
        unclaimed: unclaimed(source, names),
        original: &original,
    })
}
