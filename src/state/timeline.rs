//! A changing set of keyed rows that is read by time and forgotten from the old end. Each batch adds
//! a layer of new rows and of removals, which cancel the rows with their key in older layers.

use crate::chunked::Chunked;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use hashbrown::HashSet;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::worth_merging;
use crate::columns::{self, integer_column, keep, keys, micros, row_count};
use crate::error::Result;
use crate::sorted::Sorted;
use crate::store::{DataFile, Layout, Objects, Pages, Reader, Rows, Transaction};
use crate::time::{Period, Revision, Time};

const TINY_BYTES: u64 = 64 << 10;
const FAN_IN: usize = 4;
/// Within about eight seconds rows keep their order, in which they are quicker to gather and pack better.
const MOMENT_BITS: u32 = 23;
const SLICE_ROWS: usize = 1 << 21;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    layers: Vec<Layer>,
    /// Rows before this time are gone, though files may still hold them.
    pub floor: Option<Time>,
    /// How many layers were ever added; each row and removal holds its layer's number.
    added: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Layer {
    rows: Option<DataFile>,
    removals: Option<DataFile>,
}

pub struct TimelineShape {
    pub folder: String,
    pub schema: SchemaRef,
    pub time: usize,
    /// The first of the key's two `Int64` columns.
    pub key: usize,
    /// Layers merge up to this size.
    pub merged_bytes: u64,
    /// With no more rows than this it is rewritten whole, so it is one file of only live rows.
    pub small_rows: u64,
}

impl TimelineShape {
    pub const LAYER: &str = "_layer";

    pub fn stored_rows(&self) -> SchemaRef {
        columns::extended(&self.schema, [(Self::LAYER, DataType::Int64)])
    }

    /// The time, the key and the layer.
    pub fn stored_removals(&self) -> Result<SchemaRef> {
        Ok(Arc::new(self.stored_rows().project(&[self.time, self.key, self.key + 1, self.schema.fields().len()])?))
    }

    /// What [`Timeline::change`] takes to remove `rows`.
    pub fn removals_of(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        Ok(rows.project(&[self.time, self.key, self.key + 1])?)
    }
}

/// A layer's content in memory.
#[derive(Default)]
struct Content {
    rows: Vec<RecordBatch>,
    removals: Vec<RecordBatch>,
}

/// A file whose pages are known. It is not held open: a timeline may have thousands.
struct Paged {
    file: DataFile,
    pages: Pages,
}

/// Some layers, ready to be read within a period.
struct Opened(Vec<[Option<Paged>; 2]>);

impl Opened {
    fn new(layers: &[Layer], objects: &Objects, shape: &TimelineShape, period: Period) -> Result<Self> {
        layers.par_iter().map(|layer| layer.open(objects, shape, period)).collect::<Result<_>>().map(Self)
    }

    fn read(&self, objects: &Objects, shape: &TimelineShape, period: Period) -> Result<Vec<Content>> {
        let (row_schema, removal_schema) = (shape.stored_rows(), shape.stored_removals()?);
        let read = |paged: &Option<Paged>, schema: &SchemaRef, time: usize| -> Result<Vec<RecordBatch>> {
            let Some(Paged { file, pages }) = paged else { return Ok(Vec::new()) };
            Reader::open(objects, file)?
                .rows_near(schema, pages, period)?
                .iter()
                .map(|rows| within(rows, time, period))
                .collect()
        };
        self.0
            .par_iter()
            .map(|[rows, removals]| {
                Ok(Content {
                    rows: read(rows, &row_schema, shape.time)?,
                    removals: read(removals, &removal_schema, 0)?,
                })
            })
            .collect()
    }

    /// `period`, cut into pieces that each fit in memory.
    fn slices(&self, period: Period) -> Vec<Period> {
        let pages = self.0.iter().flatten().flatten().flat_map(|paged| &paged.pages.bounds);
        let mut pages: Vec<_> =
            pages.filter(|(times, _)| times.overlaps(period)).map(|(times, rows)| (times.from, rows.len())).collect();
        pages.sort_unstable();
        let (mut slices, mut from, mut rows) = (Vec::new(), period.from, 0);
        for (start, length) in pages {
            if let Some(slice) = Period::until(from, start).filter(|_| rows >= SLICE_ROWS) {
                slices.push(slice);
                (from, rows) = (start, 0);
            }
            rows += length;
        }
        slices.push(Period { from, to: period.to });
        slices
    }
}

impl Layer {
    fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.rows.iter().chain(&self.removals)
    }

    fn open(&self, objects: &Objects, shape: &TimelineShape, period: Period) -> Result<[Option<Paged>; 2]> {
        let open = |file: &Option<DataFile>| -> Result<Option<Paged>> {
            let Some(file) = file.clone().filter(|file| file.times.overlaps(period)) else { return Ok(None) };
            Ok(Some(Paged { pages: Reader::open(objects, &file)?.pages(shape.schema.field(shape.time).name())?, file }))
        };
        Ok([open(&self.rows)?, open(&self.removals)?])
    }

    /// Writes the removals of `content`, and those of its rows that `is_wanted` says of by position.
    fn write(
        tx: &Transaction,
        shape: &TimelineShape,
        content: &Content,
        is_wanted: &(dyn Fn(usize) -> bool + Sync),
    ) -> Result<Self> {
        let write = |batches: &[RecordBatch], time: usize, is_wanted: &(dyn Fn(usize) -> bool + Sync)| {
            let (mut wanted, mut moments) = (Vec::new(), Vec::new());
            for (row, time) in batches.iter().flat_map(|rows| micros(rows.column(time))).enumerate() {
                if is_wanted(row) {
                    wanted.push(row as u32);
                    moments.push(time.abs_diff(i64::MIN) >> MOMENT_BITS);
                }
            }
            if wanted.is_empty() {
                return Ok(None);
            }
            let mut order = Sorted::new(&moments).positions;
            order.iter_mut().for_each(|at| *at = wanted[*at as usize]);
            drop((wanted, moments));
            let schema = batches[0].schema_ref();
            let sorted = Rows::gathered(schema, Vec::new(), Chunked::new(schema, batches.to_vec()), &order);
            tx.write(&shape.folder, &sorted, Layout { page_rows: 1024, time: Some(time), packed: true }, &[]).map(Some)
        };
        let (rows, removals) =
            rayon::join(|| write(&content.rows, shape.time, is_wanted), || write(&content.removals, 0, &|_| true));
        Ok(Self { rows: rows?, removals: removals? })
    }
}

fn within(rows: &RecordBatch, time: usize, period: Period) -> Result<RecordBatch> {
    let times = micros(rows.column(time));
    keep(rows, |row| period.contains(Time(times[row])))
}

/// Applies each layer's removals to the layers before it; a removal that found its row is spent.
fn cancel(layers: Vec<Content>, key: usize) -> Result<Content> {
    let (mut pending, mut merged) = (HashSet::new(), Content::default());
    pending.reserve(layers.iter().map(|layer| row_count(&layer.removals)).sum());
    for layer in layers.into_iter().rev() {
        for rows in &layer.rows {
            let live: Vec<bool> = keys(rows, key).map(|key| pending.is_empty() || !pending.remove(&key)).collect();
            merged.rows.push(keep(rows, |row| live[row])?);
        }
        layer.removals.iter().for_each(|removals| pending.extend(keys(removals, 1)));
        merged.removals.extend(layer.removals);
    }
    // Oldest first: of several removals of one key, only the oldest can be unspent.
    for removals in merged.removals.iter_mut().rev() {
        let unspent: Vec<bool> = keys(removals, 1).map(|key| !pending.is_empty() && pending.remove(&key)).collect();
        *removals = keep(removals, |row| unspent[row])?;
    }
    Ok(merged)
}

impl Timeline {
    fn kept(&self) -> Period {
        Period { from: self.floor.unwrap_or(Time::MIN), to: Time::MAX }
    }

    fn read_layers(layers: &[Layer], objects: &Objects, shape: &TimelineShape, period: Period) -> Result<Vec<Content>> {
        Opened::new(layers, objects, shape, period)?.read(objects, shape, period)
    }

    /// Gives `each` the rows whose time is in `period`, a bounded slice at a time.
    pub fn read(
        &self,
        objects: &Objects,
        shape: &TimelineShape,
        period: Period,
        mut each: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let Some(period) = period.intersect(self.kept()) else { return Ok(()) };
        let opened = Opened::new(&self.layers, objects, shape, period)?;
        for slice in opened.slices(period) {
            let live = cancel(opened.read(objects, shape, slice)?, shape.key)?.rows;
            each(columns::conform(
                &columns::compacted(&columns::concat(&shape.stored_rows(), &live)?)?,
                &shape.schema,
            )?)?;
        }
        Ok(())
    }

    /// Applies `removals`, each with the time and key of its row, then adds `rows`.
    pub fn change(
        &mut self,
        tx: &Transaction,
        shape: &TimelineShape,
        removals: &[RecordBatch],
        rows: &[RecordBatch],
    ) -> Result<()> {
        self.change_some(tx, shape, removals, rows, vec![true; row_count(rows)])
    }

    /// As [`Self::change`], but adds only the rows that `is_added` says of, which spares the caller a copy.
    pub fn change_some(
        &mut self,
        tx: &Transaction,
        shape: &TimelineShape,
        removals: &[RecordBatch],
        rows: &[RecordBatch],
        mut is_added: Vec<bool>,
    ) -> Result<()> {
        let longest = removals.iter().chain(rows).map(RecordBatch::num_rows).max().unwrap_or(0);
        let (number, kept) = (integer_column(vec![self.added; longest]), self.kept());
        let numbered = |rows: &RecordBatch, schema: &SchemaRef| {
            columns::batch(schema, [rows.columns(), &[number.slice(0, rows.num_rows())]].concat())
        };
        let (row_schema, removal_schema) = (shape.stored_rows(), shape.stored_removals()?);
        let removals = removals.iter().map(|removals| within(&numbered(removals, &removal_schema)?, 0, kept));
        let new = Content {
            rows: rows.iter().map(|rows| numbered(rows, &row_schema)).collect::<Result<_>>()?,
            removals: removals.collect::<Result<_>>()?,
        };
        let times = rows.iter().flat_map(|rows| micros(rows.column(shape.time)));
        times.zip(&mut is_added).for_each(|(&time, is_added)| *is_added &= kept.contains(Time(time)));
        let is_small = self.files().map(|file| file.rows).sum::<u64>() <= shape.small_rows;
        let is_stale = is_small && self.files().any(|file| file.times.from < self.kept().from);
        if !is_added.contains(&true) && row_count(&new.removals) == 0 && !is_stale {
            return Ok(());
        }
        self.added += 1;
        if self.files().any(|file| tx.has_written(file)) {
            tx.flush()?;
        }
        if is_small {
            let mut layers = Self::read_layers(&self.layers, &tx.objects, shape, self.kept())?;
            layers.push(Content { rows: columns::keep_flagged(&new.rows, &is_added)?, ..new });
            let live = Content { removals: Vec::new(), ..cancel(layers, shape.key)? };
            self.layers = vec![Layer::write(tx, shape, &live, &|_| true)?];
        } else {
            let (layer, merged) =
                rayon::join(|| Layer::write(tx, shape, &new, &|row| is_added[row]), || self.merge(tx, shape));
            merged?;
            self.layers.push(layer?);
        }
        self.layers.retain(|layer| layer.files().next().is_some());
        Ok(())
    }

    fn merge(&mut self, tx: &Transaction, shape: &TimelineShape) -> Result<()> {
        let sizes: Vec<_> =
            self.layers.iter().map(|layer| layer.files().map(|file| file.size).sum::<u64>().max(TINY_BYTES)).collect();
        let Some(run) = worth_merging(&sizes, FAN_IN, |run| sizes[run].iter().sum::<u64>() <= shape.merged_bytes)
        else {
            return Ok(());
        };
        let mut content =
            cancel(Self::read_layers(&self.layers[run.clone()], &tx.objects, shape, self.kept())?, shape.key)?;
        if run.start == 0 {
            content.removals.clear();
        }
        self.layers.splice(run, [Layer::write(tx, shape, &content, &|_| true)?]);
        Ok(())
    }

    /// Forgets the rows before `floor`.
    pub fn expire(&mut self, floor: Time) {
        self.floor = self.floor.max(floor.known());
        for layer in &mut self.layers {
            layer.rows.take_if(|file| file.times.to < floor);
            layer.removals.take_if(|file| file.times.to < floor);
        }
        self.layers.retain(|layer| layer.files().next().is_some());
    }

    pub fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.layers.iter().flat_map(Layer::files)
    }

    /// The layers that were written after `revision`. They hold every row that was, and all that removes it.
    pub fn written_after(&self, revision: Revision) -> Self {
        let is_newer = |file: &DataFile| Transaction::revision_of(&file.path) > Some(revision);
        Self { layers: self.layers.iter().filter(|layer| layer.files().any(is_newer)).cloned().collect(), ..*self }
    }

    /// Each layer's rows and removals, oldest first.
    pub(super) fn layers(&self) -> impl Iterator<Item = (Option<&DataFile>, Option<&DataFile>)> {
        self.layers.iter().map(|layer| (layer.rows.as_ref(), layer.removals.as_ref()))
    }

    /// The files of rows, and the files of removals.
    pub fn rows_and_removals(&self) -> (Vec<DataFile>, Vec<DataFile>) {
        (
            self.layers.iter().filter_map(|layer| layer.rows.clone()).collect(),
            self.layers.iter().filter_map(|layer| layer.removals.clone()).collect(),
        )
    }
}
