//! Brings a store's sources and views in line with the pipeline. Nothing that users can query is ever
//! dropped, and views that need filling are filled in one commit of their own.

use std::sync::Arc;

use super::Run;
use crate::columns::{self, names_and_types};
use crate::error::Result;
use crate::pipeline::change::{Changes, Verdict};
use crate::query::Progress;
use crate::state::Columns;

impl Run<'_> {
    pub(super) fn adopt(&mut self, changes: &Changes, progress: &Arc<Progress>) -> Result<()> {
        let pipeline = self.pipeline;
        self.next.pipeline.clone_from(&pipeline.stored);
        for source in &pipeline.sources {
            let state = self.next.sources.entry(source.name.clone()).or_default();
            // A column that is no longer declared keeps its history and its type.
            let stored = state.columns.schema();
            let undeclared = names_and_types(&stored).filter(|(name, _)| source.schema.index_of(name).is_err());
            state.columns = Columns::of(&columns::schema(names_and_types(&source.schema).chain(undeclared)));
            state.key = source.key.iter().map(|&column| source.columns[column].name.clone()).collect();
            state.key.sort();
            state.event_time.clone_from(&source.columns[source.time].name);
        }
        let is_kept = |name: &str| changes.of(name.split('#').next().unwrap_or(name)) == Some(Verdict::Kept);
        let is_in_pipeline = |name: &str| pipeline.view_named(name.split('#').next().unwrap_or(name)).is_ok();
        self.next.views.retain(|name, view| is_kept(name) || !view.hidden || !is_in_pipeline(name));
        for (name, view) in self.next.views.iter_mut().filter(|(name, _)| !is_kept(name)) {
            if changes.of(name) == Some(Verdict::Dropped) {
                view.dropped = Some((self.head.snapshot.revision, self.head.snapshot.pipeline.clone()));
            }
            (view.operator, view.pending) = Default::default();
        }

        let unfilled: Vec<_> = pipeline.views.iter().filter(|view| !is_kept(&view.name)).collect();
        if unfilled.is_empty() {
            return Ok(());
        }
        let has_history = self.next.sources.values().any(|source| source.log.appended > 0);
        let tx = self.head.begin(self.clock);
        for view in unfilled {
            self.fill(&tx, view, changes.of(&view.owner) == Some(Verdict::Rebuilt), progress)?;
        }
        if has_history {
            self.next.rewritten = tx.revision;
            self.commit(tx, "fill")?;
        }
        Ok(())
    }
}
