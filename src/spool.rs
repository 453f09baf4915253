//! Rows set aside for a later step: in memory up to a limit, and past it in a temporary file.

use std::fs::File;
use std::io::BufWriter;
use std::sync::{Mutex, MutexGuard, PoisonError};

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use tempfile::NamedTempFile;

use crate::columns::{self, compacted, value_bytes};
use crate::error::{Error, Result};

const SPILL: &str = "spill rows to the temporary folder (set TMPDIR to one with room)";

pub struct Spool {
    limit: usize,
    content: Mutex<Content>,
}

#[derive(Default)]
struct Content {
    held: Vec<RecordBatch>,
    bytes: usize,
    rows: usize,
    spilled: Option<(StreamWriter<BufWriter<File>>, NamedTempFile)>,
}

impl Spool {
    pub fn new(limit: usize) -> Self {
        Self { limit, content: Mutex::default() }
    }

    /// Rows that are in memory already.
    pub fn of(held: Vec<RecordBatch>) -> Self {
        Self {
            limit: usize::MAX,
            content: Mutex::new(Content { rows: columns::row_count(&held), held, ..Content::default() }),
        }
    }

    fn content(&self) -> MutexGuard<'_, Content> {
        self.content.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn rows(&self) -> usize {
        self.content().rows
    }

    pub fn push(&self, rows: RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        let (bytes, mut content) = (value_bytes(&rows), self.content());
        content.rows += rows.num_rows();
        content.bytes += bytes;
        if content.bytes <= self.limit {
            content.held.push(rows);
            return Ok(());
        }
        let (writer, _) = match &mut content.spilled {
            Some(spilled) => spilled,
            unopened => {
                let file = NamedTempFile::new().map_err(Error::io(SPILL))?;
                unopened.insert((
                    StreamWriter::try_new_buffered(file.reopen().map_err(Error::io(SPILL))?, rows.schema_ref())?,
                    file,
                ))
            }
        };
        writer.write(&compacted(&rows)?).map_err(Error::io(SPILL))
    }

    /// Its rows, in the order in which they came.
    pub fn batches(&self) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let mut content = self.content();
        let spilled = content.spilled.as_mut().map(|(writer, file)| -> Result<_> {
            writer.flush().map_err(Error::io(SPILL))?;
            Ok(StreamReader::try_new_buffered(file.reopen().map_err(Error::io(SPILL))?, None)?)
        });
        let spilled = spilled.transpose()?.into_iter().flatten().map(|rows| Ok(rows?));
        Ok(content.held.clone().into_iter().map(Ok).chain(spilled))
    }

    pub fn load(&self) -> Result<Vec<RecordBatch>> {
        self.batches()?.collect()
    }
}

/// Rows dealt by hash into parts that each fit in memory.
pub struct Partitioned(pub Vec<Spool>);

impl Partitioned {
    /// Each holds two files open.
    const MOST_PARTS: usize = 96;

    /// For about `bytes` of rows, of which `room` may be in memory at a time.
    pub fn new(bytes: u64, room: usize) -> Self {
        let parts = (bytes as usize).div_ceil(room).clamp(1, Self::MOST_PARTS);
        Self((0..parts).map(|_| Spool::new(if parts == 1 { room } else { 0 })).collect())
    }

    pub fn push(&self, rows: &RecordBatch, hashes: impl Iterator<Item = u64>) -> Result<()> {
        if let [only] = self.0.as_slice() {
            return only.push(compacted(rows)?);
        }
        let mut dealt = vec![Vec::new(); self.0.len()];
        (0..).zip(hashes).for_each(|(row, hash)| dealt[(hash as u32 % self.0.len() as u32) as usize].push(row));
        self.0.iter().zip(dealt).try_for_each(|(part, positions)| part.push(columns::take(rows, positions)?))
    }
}
