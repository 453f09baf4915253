//! Publishes result and side tables as Delta tables over the files that they already have.
//!
//! A commit holds the text of the Delta commits that follow from it, and whoever next writes to the
//! store puts any that are missing. So a Delta reader never sees uncommitted rows, a crash only
//! delays what it sees, and publishing twice changes nothing.

mod actions;
mod log;
mod vector;

use std::collections::BTreeMap;

use arrow::datatypes::{Schema, SchemaRef};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

pub use self::log::{FOLDER, write_missing};
use self::vector::Vector;
use super::schemas::{SourceTables, ViewTables, shown};
use super::{Snapshot, Table, Timeline, TimelineShape};
use crate::error::Result;
use crate::store::{DataFile, Transaction};
use crate::time::Time;

/// How one Delta table stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Published {
    id: String,
    /// How many Delta commits it has; the last has this number less one.
    commits: u64,
    /// As Delta spells it.
    schema: String,
    /// Whether it has ever had a deletion vector. Some readers refuse such a table, so it is asked for late.
    needs_vectors: bool,
    /// By the path of the file whose rows they hide.
    vectors: BTreeMap<String, Vector>,
    /// The floor of the open rows when the vectors were made.
    floor: Option<Time>,
    /// The text of its last commit, if this revision made it.
    newest: Option<String>,
}

impl Published {
    pub(super) fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.vectors.values().map(|vector| &vector.file)
    }
}

/// What one revision has of a published table.
struct Content<'a> {
    schema: SchemaRef,
    table: &'a Table,
    open: Option<(&'a Timeline, TimelineShape)>,
}

/// A data file, with the rows of it that are no longer current.
type Entry = (DataFile, Option<Vector>);

impl Content<'_> {
    fn open_entries(&self, published: &Published) -> Vec<Entry> {
        let files = self.open.iter().flat_map(|(timeline, _)| timeline.rows_and_removals().0);
        files.map(|file| (file.clone(), published.vectors.get(&file.path).cloned())).collect()
    }
}

/// The published tables, by folder.
fn contents(snapshot: &Snapshot) -> BTreeMap<String, Content<'_>> {
    let mut contents = BTreeMap::new();
    for (name, source) in &snapshot.sources {
        let shapes = SourceTables::new(name, source);
        let tables = [
            (&source.too_late, shapes.too_late),
            (&source.conflicts, shapes.conflicts),
            (&source.quarantine, shapes.quarantine),
        ];
        for (table, shape) in tables {
            let fields: Vec<_> = shape.schema.fields().iter().filter(|field| shown(field.name())).cloned().collect();
            contents.insert(shape.folder, Content { schema: Schema::new(fields).into(), table, open: None });
        }
    }
    for (name, view) in snapshot.views.iter().filter(|(_, view)| !view.hidden) {
        let ViewTables { finals, open, current, .. } = ViewTables::new(name, view);
        let content = Content { schema: current, table: &view.results.finals, open: Some((&view.results.open, open)) };
        contents.insert(finals.folder, content);
    }
    contents
}

/// Gives `next` the Delta commits that lead to it from `before`. The files of `tx` must be readable.
pub(super) fn prepare(tx: &Transaction, before: &Snapshot, next: &mut Snapshot) -> Result<()> {
    let earlier = contents(before);
    let prepared = contents(next).into_par_iter().map(|(folder, content)| {
        let was = before.published.get(&folder).cloned().unwrap_or_default();
        let mut now = Published { schema: actions::schema(&content.schema), newest: None, ..was.clone() };
        if let Some((timeline, shape)) = &content.open {
            (now.vectors, now.floor) = (vector::update(tx, timeline, shape, &was)?, timeline.floor);
            now.needs_vectors |= !now.vectors.is_empty();
        }
        let entries = |of: Option<&Content<'_>>, other: Option<&Content<'_>>, published| -> Result<Vec<Entry>> {
            let Some(of) = of else { return Ok(Vec::new()) };
            let files = of.table.files_apart_from(&tx.objects, other.map_or(&Table::default(), |other| other.table))?;
            Ok(files.into_iter().map(|file| (file, None)).chain(of.open_entries(published)).collect())
        };
        let (old, new) = (earlier.get(&folder), Some(&content));
        let (old, new) = (entries(old, new, &was)?, entries(new, old, &now)?);
        let (removed, added) = (without(&old, &new), without(&new, &old));
        let is_redefined = (&was.schema, was.needs_vectors) != (&now.schema, now.needs_vectors);
        if is_redefined || !removed.is_empty() || !added.is_empty() {
            if now.commits == 0 {
                now.id = uuid::Uuid::new_v4().to_string();
            }
            now.newest = Some(actions::commit(&now, tx.revision, is_redefined, &removed, &added)?);
            now.commits += 1;
        }
        Ok((folder, now))
    });
    next.published = prepared.collect::<Result<_>>()?;
    Ok(())
}

fn without(entries: &[Entry], others: &[Entry]) -> Vec<Entry> {
    let others: BTreeMap<_, _> = others.iter().map(|(file, vector)| (&file.path, vector)).collect();
    entries.iter().filter(|(file, vector)| others.get(&file.path) != Some(&vector)).cloned().collect()
}
