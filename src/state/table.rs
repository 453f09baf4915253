//! An append-only list of files, in the order written. Small neighbours merge and old entries move
//! to catalog files, so the commit stays small however long the table grows.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::worth_merging;
use crate::columns::{self, chunks, value_bytes};
use crate::error::{Error, Result};
use crate::store::{DataFile, Layout, Objects, Reader, Rows, Transaction};
use crate::time::{Period, Revision, Span};

/// In memory; a batch's rows become several files, which are encoded side by side.
const FILE_BYTES: usize = 32 << 20;
/// Looking up one event reads a page of each column.
const PAGE_ROWS: usize = 2048;
const MERGED_BYTES: u64 = 16 << 20;
/// A merge holds its rows in memory, and a counter or a constant takes next to no bytes in a file.
const MERGED_VALUES: u64 = 4 << 20;
const TINY_BYTES: u64 = 32 << 10;
const FAN_IN: usize = 8;
const RECENT_FILES: usize = 64;
const CATALOG_ENTRIES: u64 = 2048;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// Files that list the older files; `times` and `first` cover their entries.
    catalogs: Vec<DataFile>,
    recent: Vec<DataFile>,
    /// How many rows were ever appended.
    pub appended: u64,
}

pub struct TableShape {
    pub folder: String,
    pub schema: SchemaRef,
    /// The column that files are skipped by.
    pub time: Option<usize>,
    /// Whether the next runs are likely to read what this one writes.
    pub is_reread: bool,
}

impl TableShape {
    pub(super) fn layout(&self) -> Layout {
        Layout { page_rows: PAGE_ROWS, time: self.time, packed: true, is_reread: self.is_reread }
    }

    /// Writes rows as files of a moderate size, in order.
    pub fn write(&self, tx: &Transaction, batches: &[RecordBatch]) -> Result<Vec<DataFile>> {
        let pieces: Vec<_> = batches.iter().flat_map(chunks).map(|rows| (value_bytes(&rows), rows)).collect();
        let total: usize = pieces.iter().map(|(bytes, _)| bytes).sum();
        let share = total.div_ceil(total.div_ceil(FILE_BYTES).max(1)).max(1);
        let (mut groups, mut before) = (Vec::<Vec<RecordBatch>>::new(), 0);
        for (bytes, rows) in pieces {
            groups.resize_with(groups.len().max(before / share + 1), Vec::new);
            groups[before / share].push(rows);
            before += bytes;
        }
        groups
            .par_iter()
            .filter(|group| !group.is_empty())
            .map(|group| tx.write(&self.folder, &Rows::of(group), self.layout(), &[]))
            .collect()
    }
}

impl Table {
    pub fn append(&mut self, tx: &Transaction, shape: &TableShape, batches: &[RecordBatch]) -> Result<()> {
        self.adopt(shape.write(tx, batches)?);
        Ok(())
    }

    /// Appends files that are already written.
    pub fn adopt(&mut self, files: Vec<DataFile>) {
        let first = self.appended;
        self.appended += files.iter().map(|file| file.rows).sum::<u64>();
        self.recent.extend(numbered_from(first, files));
    }

    /// The files that may hold a time in any of `periods`, oldest first.
    pub fn files(&self, objects: &Objects, periods: &[Period]) -> Result<Vec<DataFile>> {
        let wanted = |file: &DataFile| periods.iter().any(|period| period.overlaps(file.times));
        let mut files = Vec::new();
        for catalog in self.catalogs.iter().filter(|catalog| wanted(catalog)) {
            files.extend(read_catalog(objects, catalog)?);
        }
        files.extend(self.recent.iter().cloned());
        files.retain(wanted);
        Ok(files)
    }

    /// Its files, less those in catalogs that `other` has too.
    pub(super) fn files_apart_from(&self, objects: &Objects, other: &Self) -> Result<Vec<DataFile>> {
        let catalogs = self.catalogs.iter().filter(|catalog| !other.catalogs.contains(catalog)).cloned().collect();
        Self { catalogs, ..self.clone() }.files(objects, &[Period::ALL])
    }

    /// The files that were written after `revision`. They hold every row that was, and may hold others.
    pub fn written_after(&self, objects: &Objects, revision: Revision) -> Result<Self> {
        let is_newer = |file: &DataFile| Transaction::revision_of(&file.path) > Some(revision);
        let catalogs = self.catalogs.iter().filter(|catalog| is_newer(catalog)).cloned().collect();
        let mut recent = Self { catalogs, ..self.clone() }.files(objects, &[Period::ALL])?;
        recent.retain(is_newer);
        Ok(Self { catalogs: Vec::new(), recent, appended: self.appended })
    }

    /// The size of the files that may hold a time in `periods`.
    pub fn bytes(&self, objects: &Objects, periods: &[Period]) -> Result<u64> {
        Ok(self.files(objects, periods)?.iter().map(|file| file.size).sum())
    }

    /// The rows appended as numbers `ordinals`, which ascend, less any that were since dropped.
    pub fn fetch(&self, objects: &Objects, schema: &SchemaRef, ordinals: &[u64]) -> Result<Vec<RecordBatch>> {
        let between = |from: u64, to: u64| {
            &ordinals[ordinals.partition_point(|&at| at < from)..ordinals.partition_point(|&at| at < to)]
        };
        let mut files = Vec::new();
        for (at, catalog) in self.catalogs.iter().enumerate() {
            let end = self.catalogs.get(at + 1).or(self.recent.first()).map_or(self.appended, |next| next.first);
            if !between(catalog.first, end).is_empty() {
                files.extend(read_catalog(objects, catalog)?);
            }
        }
        files.extend(self.recent.iter().cloned());
        files.retain(|file| !between(file.first, file.first + file.rows).is_empty());
        let fetched = files.par_iter().map(|file| {
            let rows =
                between(file.first, file.first + file.rows).iter().map(|ordinal| (ordinal - file.first) as usize);
            let batches =
                Reader::open(objects, file)?.rows_in(schema, &rows.map(|row| row..row + 1).collect::<Vec<_>>())?;
            batches.iter().map(columns::compacted).collect()
        });
        Ok(fetched.collect::<Result<Vec<Vec<_>>>>()?.concat())
    }

    /// Replaces each file that may hold a time in `period` with the files that `edit` gives for it.
    pub fn edit(
        &mut self,
        tx: &Transaction,
        folder: &str,
        period: Period,
        edit: impl Fn(&DataFile) -> Result<Vec<DataFile>> + Sync,
    ) -> Result<()> {
        let edit_all = |files: &[DataFile]| -> Result<Vec<DataFile>> {
            let edited = files.par_iter().map(|file| match file.times.overlaps(period) {
                true => Ok(numbered_from(file.first, edit(file)?)),
                false => Ok(vec![file.clone()]),
            });
            Ok(edited.collect::<Result<Vec<Vec<_>>>>()?.concat())
        };
        let mut catalogs = Vec::new();
        for catalog in &self.catalogs {
            let before = if catalog.times.overlaps(period) { read_catalog(&tx.objects, catalog)? } else { Vec::new() };
            match edit_all(&before)? {
                after if after == before => catalogs.push(catalog.clone()),
                after => catalogs.extend(write_catalog(tx, folder, &after)?),
            }
        }
        (self.catalogs, self.recent) = (catalogs, edit_all(&self.recent)?);
        Ok(())
    }

    /// One bounded step of upkeep, on files that earlier commits wrote. Says whether it did anything.
    pub fn tidy(&mut self, tx: &Transaction, shape: &TableShape, retention: Option<Span>) -> Result<bool> {
        let settled = self.recent.iter().take_while(|file| !tx.has_written(file)).count();
        let sizes: Vec<_> = self.recent[..settled].iter().map(|file| file.size.max(TINY_BYTES)).collect();
        let unbroken = |files: &[DataFile]| files.windows(2).all(|pair| pair[0].first + pair[0].rows == pair[1].first);
        // Retention drops whole files, so those that end far apart stay apart.
        let alike = |files: &[DataFile]| {
            retention.is_none_or(|kept| files[files.len() - 1].times.to - files[0].times.to <= Span(kept.0 / 4))
        };
        let run = worth_merging(&sizes, FAN_IN, |run| {
            sizes[run.clone()].iter().sum::<u64>() <= MERGED_BYTES
                && self.recent[run.clone()].iter().map(|file| file.rows).sum::<u64>()
                    * shape.schema.fields().len() as u64
                    <= MERGED_VALUES
                && unbroken(&self.recent[run.clone()])
                && alike(&self.recent[run])
        });
        if let Some(run) = run {
            let read =
                self.recent[run.clone()].par_iter().map(|file| Reader::open(&tx.objects, file)?.rows(&shape.schema));
            let rows = columns::concat(&shape.schema, &read.collect::<Result<Vec<_>>>()?.concat())?;
            let merged = numbered_from(self.recent[run.start].first, shape.write(tx, &[rows])?);
            self.recent.splice(run, merged);
        } else if self.recent.len() > RECENT_FILES {
            let unfilled = self.catalogs.pop_if(|last| last.rows < CATALOG_ENTRIES);
            let mut entries = unfilled.map_or(Ok(Vec::new()), |catalog| read_catalog(&tx.objects, &catalog))?;
            entries.extend(self.recent.drain(..self.recent.len() - RECENT_FILES / 2));
            self.catalogs.extend(write_catalog(tx, &shape.folder, &entries)?);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// The files that the commit names itself, and the catalogs, which name the rest.
    pub(super) fn named(&self) -> (&[DataFile], &[DataFile]) {
        (&self.recent, &self.catalogs)
    }
}

fn numbered_from(mut next: u64, mut files: Vec<DataFile>) -> Vec<DataFile> {
    for file in &mut files {
        file.first = next;
        next += file.rows;
    }
    files
}

pub(super) fn read_catalog(objects: &Objects, catalog: &DataFile) -> Result<Vec<DataFile>> {
    let batches = Reader::open(objects, catalog)?.rows(&DataFile::list_schema())?;
    let entries: Option<Vec<_>> = batches.iter().map(DataFile::listed_in).collect();
    let damaged = || Error::Damaged { path: objects.name(&catalog.path), fault: "is not a catalog" };
    Ok(entries.ok_or_else(damaged)?.concat())
}

fn write_catalog(tx: &Transaction, folder: &str, entries: &[DataFile]) -> Result<Option<DataFile>> {
    let Some(times) = entries.iter().map(|entry| entry.times).reduce(Period::hull) else { return Ok(None) };
    let file = tx.write(
        &format!("{folder}/_catalog"),
        &Rows::of(&[DataFile::list(entries)?]),
        Layout { page_rows: PAGE_ROWS, time: None, packed: false, is_reread: true },
        &[],
    )?;
    Ok(Some(DataFile { first: entries[0].first, times, ..file }))
}
