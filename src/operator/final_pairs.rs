//! Writes a join's pairs as they are made. A pair of two events is new and FINAL, so if no view reads
//! it, it need not wait in memory for the batch's other changes.

use std::sync::{Mutex, PoisonError};

use arrow::array::RecordBatch;

use super::results::Stamp;
use crate::columns;
use crate::error::Result;
use crate::state::{Appender, Results};
use crate::store::Rows;

pub struct FinalPairs<'a> {
    stamp: Stamp<'a>,
    files: Appender<'a>,
    /// Too few as yet for a row group.
    few: Mutex<Vec<RecordBatch>>,
}

impl<'a> FinalPairs<'a> {
    pub fn new(stamp: Stamp<'a>) -> Self {
        Self { stamp, files: Appender::new(stamp.tx, &stamp.tables.finals), few: Mutex::default() }
    }

    pub fn push(&self, pairs: RecordBatch) -> Result<()> {
        let mut enough = vec![pairs];
        if enough[0].num_rows() < Rows::LEAST_GROUP {
            let mut few = self.few.lock().unwrap_or_else(PoisonError::into_inner);
            few.append(&mut enough);
            if columns::row_count(&few) < Rows::LEAST_GROUP {
                return Ok(());
            }
            enough.append(&mut few);
        }
        let versions = enough.iter().map(|pairs| self.stamp.on(pairs, false, |_| false));
        self.files.push(&Rows::of(&versions.collect::<Result<Vec<_>>>()?))
    }

    /// Makes those that are written current. Gives their number, and the pairs that are left over.
    pub fn add_to(&self, results: &mut Results) -> Result<(usize, Vec<RecordBatch>)> {
        let files = self.files.finish()?;
        let count: u64 = files.iter().map(|file| file.rows).sum();
        results.counts.pairs += count.cast_signed();
        results.finals.adopt(files);
        Ok((count as usize, std::mem::take(&mut self.few.lock().unwrap_or_else(PoisonError::into_inner))))
    }
}
