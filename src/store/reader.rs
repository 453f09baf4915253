//! Reads ranges and rows of a data file. No byte leaves here unless its block's checksum matches.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Fields, Schema, SchemaRef};
use bytes::{Buf, Bytes};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::file::metadata::PageIndexPolicy;
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::reader::{ChunkReader, Length};
use xxhash_rust::xxh3::xxh3_64;

use super::encode::{BLOCK, block_checksum};
use super::pick::Picker;
use super::{DataFile, Objects};
use crate::columns::{CHUNK_ROWS, conform};
use crate::disk;
use crate::error::{Error, Result};
use crate::time::{Period, Time};

const MISSING: &str = "is missing";
const ALTERED: &str = "does not match its checksum";

enum Content {
    Local(File),
    Memory(Bytes),
    /// Each range is a request.
    Remote,
}

pub struct Pages {
    metadata: ArrowReaderMetadata,
    /// Each page's times and rows.
    pub bounds: Vec<(Period, Range<usize>)>,
}

#[derive(Clone)]
pub struct Reader {
    objects: Objects,
    file: Arc<DataFile>,
    content: Arc<Content>,
    /// The block checksums and the Parquet footer.
    tail: Bytes,
}

impl Reader {
    /// For many small reads: a file in a bucket is downloaded whole, into the cache.
    pub fn open(objects: &Objects, file: &DataFile) -> Result<Self> {
        if let Some(reader) = Self::nearby(objects, file)? {
            return Ok(reader);
        }
        let bytes = objects.get(&file.path, None)?.ok_or_else(|| damaged(objects, file, MISSING))?;
        let cached = objects.cache.as_ref().and_then(|cache| cache.put(&file.path, [&bytes]));
        Self::over(objects, file, cached.map_or(Content::Memory(bytes), Content::Local))
    }

    /// For a few large reads: only those ranges are downloaded.
    pub fn open_ranged(objects: &Objects, file: &DataFile) -> Result<Self> {
        Self::nearby(objects, file)?.map_or_else(|| Self::over(objects, file, Content::Remote), Ok)
    }

    fn nearby(objects: &Objects, file: &DataFile) -> Result<Option<Self>> {
        if let Some(folder) = &objects.folder {
            return match File::open(folder.join(&file.path)) {
                Ok(opened) => Self::over(objects, file, Content::Local(opened)).map(Some),
                Err(error) if error.kind() == ErrorKind::NotFound => Err(damaged(objects, file, MISSING)),
                Err(error) => Err(Error::io(format!("read {}", objects.name(&file.path)))(error)),
            };
        }
        let cached = objects.cache.as_ref().and_then(|cache| cache.get(&file.path));
        Ok(cached.and_then(|opened| Self::over(objects, file, Content::Local(opened)).ok()))
    }

    fn over(objects: &Objects, file: &DataFile, content: Content) -> Result<Self> {
        let mut reader = Self {
            objects: objects.clone(),
            file: Arc::new(file.clone()),
            content: Arc::new(content),
            tail: Bytes::new(),
        };
        reader.tail = reader.verified(file.body..file.size, |tail| xxh3_64(tail) == file.checksum)?;
        Ok(reader)
    }

    fn unverified(&self, content: &Content, range: Range<u64>) -> Result<Bytes> {
        match content {
            Content::Memory(bytes) if range.end <= bytes.len() as u64 => {
                Ok(bytes.slice(range.start as usize..range.end as usize))
            }
            Content::Memory(_) => Ok(Bytes::new()),
            Content::Remote => self
                .objects
                .get(&self.file.path, Some(range))?
                .ok_or_else(|| damaged(&self.objects, &self.file, MISSING)),
            Content::Local(file) => disk::read_at(file, range.start, (range.end - range.start) as usize)
                .map_err(|error| Error::io(format!("read {}", self.objects.name(&self.file.path)))(error)),
        }
    }

    fn verified(&self, range: Range<u64>, matches: impl Fn(&[u8]) -> bool) -> Result<Bytes> {
        let whole = |bytes: &Bytes| bytes.len() as u64 == range.end - range.start && matches(bytes);
        let mut bytes = Some(self.unverified(&self.content, range.clone())?).filter(whole);
        // The cache is not synced, so after a power cut the bucket may have what the cache has not.
        if let (None, Some(cache)) = (&bytes, &self.objects.cache) {
            cache.remove(&self.file.path);
            bytes = Some(self.unverified(&Content::Remote, range.clone())?).filter(whole);
        }
        bytes.ok_or_else(|| damaged(&self.objects, &self.file, ALTERED))
    }

    pub fn bytes(&self, range: Range<u64>) -> Result<Bytes> {
        let (body, block) = (self.file.body, BLOCK as u64);
        if range.start > range.end || range.end > self.file.size {
            return Err(damaged(&self.objects, &self.file, ALTERED));
        } else if range.start >= body {
            return Ok(self.tail.slice((range.start - body) as usize..(range.end - body) as usize));
        } else if range.end > body {
            return Ok([self.bytes(range.start..body)?, self.bytes(body..range.end)?].concat().into());
        }
        let start = range.start / block * block;
        let checksums = self.tail[(start / block * 4) as usize..].chunks(4);
        let matches = |bytes: &[u8]| {
            bytes.chunks(BLOCK).zip(checksums.clone()).all(|(block, checksum)| block_checksum(block) == checksum)
        };
        let bytes = self.verified(start..body.min(range.end.next_multiple_of(block)), matches)?;
        Ok(bytes.slice((range.start - start) as usize..(range.end - start) as usize))
    }

    /// Checks every byte of the file.
    pub fn verify(&self) -> Result<()> {
        const STEP: u64 = 8 << 20;
        (0..self.file.body)
            .step_by(STEP as usize)
            .try_for_each(|start| self.bytes(start..self.file.body.min(start + STEP)).map(drop))
    }

    fn metadata(&self, page_bounds: PageIndexPolicy) -> Result<ArrowReaderMetadata> {
        let options = ArrowReaderOptions::new()
            .with_offset_index_policy(PageIndexPolicy::Required)
            .with_column_index_policy(page_bounds);
        Ok(ArrowReaderMetadata::load(self, options)?)
    }

    /// All rows, as `schema`: columns are found by name, and one that the file lacks is NULL.
    pub fn rows(&self, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
        let whole = 0..self.file.rows as usize;
        self.rows_in(schema, &[whole])
    }

    /// The rows in `ranges`, which ascend and do not overlap.
    pub fn rows_in(&self, schema: &SchemaRef, ranges: &[Range<usize>]) -> Result<Vec<RecordBatch>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        self.decode(&self.metadata(PageIndexPolicy::Skip)?, schema, ranges)
    }

    /// The pages of a file that was laid out by its column `time`.
    pub fn pages(&self, time: &str) -> Result<Pages> {
        let metadata = self.metadata(PageIndexPolicy::Optional)?;
        let column = metadata.parquet_schema().columns().iter().position(|column| column.path().parts() == [time]);
        let (mut bounds, mut first) = (Vec::new(), 0);
        for (group, rows) in metadata.metadata().row_groups().iter().map(|group| group.num_rows()).enumerate() {
            let (times, offsets) = (metadata.metadata().column_index(), metadata.metadata().offset_index());
            let indexes = column.and_then(|column| Some((&times?[group][column], &offsets?[group][column])));
            let Some((ColumnIndexMetaData::INT64(times), offsets)) = indexes else {
                return Err(damaged(&self.objects, &self.file, "has no page index"));
            };
            let start = |page: usize| {
                (first + offsets.page_locations().get(page).map_or(rows, |page| page.first_row_index)) as usize
            };
            let times = times.min_values().iter().zip(times.max_values());
            let times = times.map(|(&from, &to)| Period { from: Time(from), to: Time(to) });
            bounds.extend(times.enumerate().map(|(page, times)| (times, start(page)..start(page + 1))));
            first += rows;
        }
        Ok(Pages { metadata, bounds })
    }

    /// The rows of every page that may hold a time in `period`.
    pub fn rows_near(&self, schema: &SchemaRef, pages: &Pages, period: Period) -> Result<Vec<RecordBatch>> {
        let ranges: Vec<_> =
            pages.bounds.iter().filter(|(times, _)| times.overlaps(period)).map(|(_, rows)| rows.clone()).collect();
        self.decode(&pages.metadata, schema, &ranges)
    }

    fn decode(
        &self,
        metadata: &ArrowReaderMetadata,
        schema: &SchemaRef,
        ranges: &[Range<usize>],
    ) -> Result<Vec<RecordBatch>> {
        let (picker, mut picked, mut encoded) = (Picker::new(self, metadata, ranges), Vec::new(), Vec::new());
        for (root, field) in schema.fields().iter().filter_map(|field| metadata.schema().fields().find(field.name())) {
            match picker.pick(root)? {
                Some(column) => picked.push((field, column)),
                None => encoded.push(root),
            }
        }
        // With no column left to decode, the library still gives batches of the right lengths.
        let mut decoded = ParquetRecordBatchReaderBuilder::new_with_metadata(self.clone(), metadata.clone())
            .with_projection(ProjectionMask::roots(metadata.parquet_schema(), encoded.iter().copied()))
            .with_batch_size(CHUNK_ROWS);
        decoded = match encoded.is_empty() {
            true => decoded.with_limit(ranges.iter().map(Range::len).sum()),
            false => decoded.with_row_selection(RowSelection::from_consecutive_ranges(
                ranges.iter().cloned(),
                self.file.rows as usize,
            )),
        };
        let mut start = 0;
        let whole = decoded.build()?.map(|rows| {
            let (decoded, mut columns, length) = rows?.into_parts();
            let fields = decoded.fields().iter().chain(picked.iter().map(|(field, _)| *field)).cloned();
            columns.extend(picked.iter().map(|(_, column)| column.slice(start, length)));
            start += length;
            let options = RecordBatchOptions::new().with_row_count(Some(length));
            let found = Arc::new(Schema::new(fields.collect::<Fields>()));
            conform(&RecordBatch::try_new_with_options(found, columns, &options)?, schema)
        });
        whole.collect()
    }
}

fn damaged(objects: &Objects, file: &DataFile, fault: &'static str) -> Error {
    Error::Damaged { path: objects.name(&file.path), fault }
}

impl Length for Reader {
    fn len(&self) -> u64 {
        self.file.size
    }
}

impl ChunkReader for Reader {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(self.bytes(start..self.file.size)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        Ok(self.bytes(start..start + length as u64)?)
    }
}
