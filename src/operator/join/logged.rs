//! The values that a join side's index leaves in the event log. Only a late partner seeks the side that
//! comes last, so copying its values into the index, and through every merge, would seldom pay.

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType::Int64;

use crate::columns::{self, integers};
use crate::error::Result;
use crate::operator::Context;
use crate::pipeline::Input;
use crate::sorted::{Sorted, seek};
use crate::state::schemas::SEQUENCE;

#[derive(Default)]
pub struct Logged {
    source: usize,
    /// The row's columns.
    pub columns: Vec<usize>,
    /// The source's column for each.
    origins: Vec<usize>,
}

impl Logged {
    /// Those of `columns` that the log has as they are.
    pub fn among(input: &Input, columns: impl Iterator<Item = usize>) -> Self {
        let mut logged = Self::default();
        for (column, (source, origin)) in columns.filter_map(|column| Some((column, input.event_column(column)?))) {
            logged.source = source;
            logged.columns.push(column);
            logged.origins.push(origin);
        }
        logged
    }

    /// The columns of the events with these `numbers`. Retention drops only events that are too old to pair,
    /// and theirs are NULL.
    pub fn read(&self, context: Context<'_>, numbers: &[i64]) -> Result<Vec<ArrayRef>> {
        if self.columns.is_empty() {
            return Ok(Vec::new());
        }
        let source = &context.pipeline.sources[self.source];
        let mut wanted = self.origins.clone();
        wanted.sort_unstable();
        wanted.dedup();
        let schema = columns::extended(&source.schema.project(&wanted)?, [(SEQUENCE, Int64)]);

        let order = Sorted::new(&Vec::from_iter(numbers.iter().map(|number| number.cast_unsigned())));
        let mut distinct = order.hashes.clone();
        distinct.dedup();
        let log = &context.committed.sources[&source.name].log;
        let events = columns::concat(&schema, &log.fetch(&context.tx.objects, &schema, &distinct)?)?;
        let found = Vec::from_iter(integers(events.column(wanted.len())).iter().map(|number| number.cast_unsigned()));
        let (mut places, mut at) = (vec![None; numbers.len()], 0);
        for (number, row) in order.hashes.into_iter().zip(order.positions) {
            at = seek(&found, at, number);
            places[row as usize] = (found.get(at) == Some(&number)).then_some(at as u32);
        }
        let places = UInt32Array::from(places);
        let column = |origin| Ok(take(events.column(wanted.partition_point(|other| other < origin)), &places, None)?);
        self.origins.iter().map(column).collect()
    }
}
