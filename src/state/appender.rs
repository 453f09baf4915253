//! Writes rows for a table from any thread, in any order, and holds none of them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::TableShape;
use crate::error::Result;
use crate::store::{DataFile, Encoder, Rows, Transaction};

/// A file is closed once it has this many.
const CLOSING_BYTES: usize = 32 << 20;

pub struct Appender<'a> {
    tx: &'a Transaction,
    shape: &'a TableShape,
    files: Mutex<Files>,
}

#[derive(Default)]
struct Files {
    /// Those that no thread is writing to.
    open: Vec<Encoder>,
    closed: Vec<DataFile>,
}

impl<'a> Appender<'a> {
    pub fn new(tx: &'a Transaction, shape: &'a TableShape) -> Self {
        Self { tx, shape, files: Mutex::default() }
    }

    fn files(&self) -> MutexGuard<'_, Files> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn close(&self, file: Encoder) -> Result<()> {
        let closed = self.tx.close(file, &[])?;
        self.files().closed.push(closed);
        Ok(())
    }

    /// `rows` end a row group, so they should be thousands.
    pub fn push(&self, rows: &Rows) -> Result<()> {
        let idle = self.files().open.pop();
        let file = match idle {
            Some(mut file) if file.takes(rows) => file.write(rows).map(|()| file)?,
            unfit => {
                unfit.map_or(Ok(()), |file| self.close(file))?;
                self.tx.open(&self.shape.folder, rows, self.shape.layout())?
            }
        };
        if file.bytes() >= CLOSING_BYTES {
            return self.close(file);
        }
        self.files().open.push(file);
        Ok(())
    }

    /// Gives the files, for the table to adopt.
    pub fn finish(&self) -> Result<Vec<DataFile>> {
        let open = std::mem::take(&mut self.files().open);
        open.into_iter().try_for_each(|file| self.close(file))?;
        Ok(std::mem::take(&mut self.files().closed))
    }
}
