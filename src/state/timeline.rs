//! A changing set of keyed rows that is read by time and forgotten from the old end. Each batch adds
//! a layer of new rows and of removals, which cancel the rows with their key in older layers.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::worth_merging;
use crate::chunked::Selection;
use crate::columns::{self, integer_column, keep, keys, micros, row_count};
use crate::error::Result;
use crate::keymap::KeyMap;
use crate::sorted::{Scale, counted_order, picked};
use crate::store::{DataFile, Layout, Objects, Pages, Reader, Rows, Transaction};
use crate::time::{Period, Revision, Time};

const TINY_BYTES: u64 = 64 << 10;
const FAN_IN: usize = 4;
/// Within about eight seconds rows keep their order, in which they are quicker to gather and pack better.
const MOMENT_BITS: u32 = 23;
/// Moments grow longer where a layer would have more.
const MOST_MOMENTS: u64 = 1 << 16;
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
    /// Whether the next runs are likely to read most of a layer that is written now.
    pub is_reread: bool,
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

    /// All of `batches`, which came from [`Self::removals_of`].
    pub fn removals(&self, batches: Vec<RecordBatch>) -> Result<Selection> {
        Ok(Selection::all(self.removals_of(&RecordBatch::new_empty(self.schema.clone()))?.schema_ref(), batches))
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

    fn write(tx: &Transaction, shape: &TimelineShape, rows: &Selection, removals: &Selection) -> Result<Self> {
        let write = |chosen: &Selection, time: usize| {
            let Some(order) = rough_order(chosen.times(time)) else { return Ok(None) };
            let sorted = Selection { rows: chosen.rows.clone(), positions: picked(&chosen.positions, &order).into() };
            drop(order);
            let layout = Layout { page_rows: 1024, time: Some(time), packed: true, is_reread: shape.is_reread };
            tx.write(&shape.folder, &Rows::Picked(sorted), layout, &[]).map(Some)
        };
        let (rows, removals) = rayon::join(|| write(rows, shape.time), || write(removals, 0));
        Ok(Self { rows: rows?, removals: removals? })
    }

    fn write_whole(tx: &Transaction, shape: &TimelineShape, Content { rows, removals }: Content) -> Result<Self> {
        let removals = Selection::all(&shape.stored_removals()?, removals);
        Self::write(tx, shape, &Selection::all(&shape.stored_rows(), rows), &removals)
    }
}

/// The order of `times` by moment, if there are any.
fn rough_order(times: Vec<i64>) -> Option<Vec<u32>> {
    let all = columns::hull(&times)?;
    let length = all.to.0.abs_diff(all.from.0);
    let count = ((length >> MOMENT_BITS) + 1).min(MOST_MOMENTS);
    let scale = Scale::new(0, length, count);
    let moments: Vec<_> = times.iter().map(|time| scale.of(time.abs_diff(all.from.0)) as u32).collect();
    drop(times);
    Some(counted_order(&moments, count as usize))
}

fn within(rows: &RecordBatch, time: usize, period: Period) -> Result<RecordBatch> {
    let times = micros(rows.column(time));
    keep(rows, |row| period.contains(Time(times[row])))
}

/// Applies each layer's removals to the layers before it; a removal that found its row is spent.
fn cancel(layers: Vec<Content>, key: usize) -> Result<Content> {
    let expected = layers.iter().map(|layer| row_count(&layer.removals)).sum();
    let (mut pending, mut merged) = (KeyMap::new(expected), Content::default());
    for layer in layers.into_iter().rev() {
        for rows in &layer.rows {
            let live: Vec<bool> =
                keys(rows, key).map(|key| pending.is_empty() || pending.remove(key).is_none()).collect();
            merged.rows.push(keep(rows, |row| live[row])?);
        }
        layer.removals.iter().for_each(|removals| pending.extend(keys(removals, 1).map(|key| (key, ()))));
        merged.removals.extend(layer.removals);
    }
    // Oldest first: of several removals of one key, only the oldest can be unspent.
    for removals in merged.removals.iter_mut().rev() {
        let unspent: Vec<bool> =
            keys(removals, 1).map(|key| !pending.is_empty() && pending.remove(key).is_some()).collect();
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

    /// Applies `removals`, each with the time and key of its row, then adds `rows`. The positions of both ascend.
    pub fn change(
        &mut self,
        tx: &Transaction,
        shape: &TimelineShape,
        removals: &Selection,
        rows: &Selection,
    ) -> Result<()> {
        let longest = removals.rows.ranges().chain(rows.rows.ranges()).map(|batch| batch.len()).max().unwrap_or(0);
        let number = integer_column(vec![self.added; longest]);
        let numbered = |chosen: &Selection, schema: SchemaRef, time: usize| {
            let kept = chosen.within(time, self.kept());
            kept.map(|rows| columns::batch(&schema, [rows.columns(), &[number.slice(0, rows.num_rows())]].concat()))
        };
        let (rows, removals) =
            (numbered(rows, shape.stored_rows(), shape.time)?, numbered(removals, shape.stored_removals()?, 0)?);
        let is_small = self.files().map(|file| file.rows).sum::<u64>() <= shape.small_rows;
        let is_stale = is_small && self.files().any(|file| file.times.from < self.kept().from);
        if rows.len() + removals.len() == 0 && !is_stale {
            return Ok(());
        }
        self.added += 1;
        if self.files().any(|file| tx.has_written(file)) {
            tx.flush()?;
        }
        if is_small {
            let mut layers = Self::read_layers(&self.layers, &tx.objects, shape, self.kept())?;
            layers.push(Content { rows: vec![rows.copied()?], removals: vec![removals.copied()?] });
            let live = Content { removals: Vec::new(), ..cancel(layers, shape.key)? };
            self.layers = vec![Layer::write_whole(tx, shape, live)?];
        } else {
            let (layer, merged) = rayon::join(|| Layer::write(tx, shape, &rows, &removals), || self.merge(tx, shape));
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
        self.layers.splice(run, [Layer::write_whole(tx, shape, content)?]);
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
