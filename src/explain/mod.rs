//! Commands that only read, and answer a person's question: how to start, where an event went, which
//! settings fit, and how it all looks.

mod advise;
mod init;
mod report;
mod trace;

pub use advise::advise;
pub use init::suggest_pipeline;
pub use report::report;
pub use trace::trace;

use crate::columns::display;
use crate::error::Result;
use crate::query::Session;

/// A query's rows as text; NULL is empty.
fn texts(session: &Session, sql: &str) -> Result<Vec<Vec<String>>> {
    let batches = session.query(sql)?;
    let rows = batches.iter().flat_map(|rows| {
        (0..rows.num_rows())
            .map(move |row| rows.columns().iter().map(move |column| display(column, row).unwrap_or_default()))
    });
    Ok(rows.map(Iterator::collect).collect())
}

fn number(text: &str) -> f64 {
    text.parse().unwrap_or(0.0)
}
