//! Judges a pipeline against the one that a store last ran. Both are planned by this build and
//! compared by their plans, so comments, layout and aliases are no change.

use std::fmt;

use super::{Pipeline, Source};
use crate::error::{Error, Result};
use crate::state::{Snapshot, SourceState};

/// What running a pipeline does to a view.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// It goes on from its state.
    Kept,
    /// It is filled from the event logs.
    New,
    /// It means something else now, and is refused until it is rebuilt.
    Changed,
    /// It is recomputed: by request, or because a view that it reads is.
    Rebuilt,
    /// It is no longer maintained, and keeps its tables.
    Dropped,
}

/// What running a pipeline would do to each view of a store.
#[derive(Debug)]
pub struct Changes(pub Vec<(String, Verdict)>);

impl Pipeline {
    /// Everything that decides the results of the view `owner`.
    fn meaning(&self, owner: &str) -> String {
        let parts = self.views.iter().filter(|view| view.owner == owner).map(|view| {
            let branches = view.branches().map(|branch| {
                let schema = self.schema_of(branch.from);
                (
                    self.name_of(branch.from),
                    branch.columns.iter().map(|&column| schema.field(column)).collect::<Vec<_>>(),
                    &branch.steps,
                )
            });
            let times: Vec<_> = view.inputs.iter().map(|input| input.time).collect();
            format!(
                "{:?}",
                (
                    branches.collect::<Vec<_>>(),
                    times,
                    &view.operator,
                    &view.finish,
                    view.schema.fields(),
                    view.lateness
                )
            )
        });
        parts.collect()
    }

    /// Fails on a change to a source that no rebuild can follow.
    pub(crate) fn changes(&self, snapshot: &Snapshot, rebuild: &[String]) -> Result<Changes> {
        rebuild.iter().try_for_each(|name| self.view_named(name).map(drop))?;
        for source in &self.sources {
            snapshot.sources.get(&source.name).map_or(Ok(()), |stored| check_source(source, stored))?;
            snapshot.views.get(&source.name).map_or(Ok(()), |_| Err(name_in_use(&source.name, "view")))?;
        }
        let other = (snapshot.pipeline != self.stored && !snapshot.pipeline.is_empty())
            .then(|| Self::stored_in(snapshot))
            .transpose()?;
        let before = other.as_ref().or((snapshot.pipeline == self.stored).then_some(self));
        let mut verdicts: Vec<(String, Verdict)> = Vec::new();
        for view in self.views.iter().filter(|view| !view.hidden) {
            snapshot.sources.get(&view.name).map_or(Ok(()), |_| Err(name_in_use(&view.name, "source")))?;
            let mut inputs = self.views.iter().filter(|part| part.owner == view.name).flat_map(|part| part.branches());
            let recomputed =
                |name: &str| verdicts.iter().any(|(input, verdict)| input == name && *verdict != Verdict::Kept);
            let verdict = match before.filter(|before| before.view_named(&view.name).is_ok()) {
                None => Verdict::New,
                Some(_)
                    if rebuild.contains(&view.name) || inputs.any(|branch| recomputed(self.name_of(branch.from))) =>
                {
                    Verdict::Rebuilt
                }
                Some(before) if other.is_some() && before.meaning(&view.name) != self.meaning(&view.name) => {
                    Verdict::Changed
                }
                Some(_) => Verdict::Kept,
            };
            verdicts.push((view.name.clone(), verdict));
        }
        let dropped = other
            .iter()
            .flat_map(|before| &before.views)
            .filter(|view| !view.hidden && self.view_named(&view.name).is_err());
        verdicts.extend(dropped.map(|view| (view.name.clone(), Verdict::Dropped)));
        Ok(Changes(verdicts))
    }
}

fn name_in_use(name: &str, kind: &str) -> Error {
    Error::Usage(format!("the store keeps the tables of a {kind} named {name}; choose another name"))
}

fn check_source(source: &Source, stored: &SourceState) -> Result<()> {
    let refuse = |change: String| {
        let remedy = "Declare a table with a new name over the same location, and point the views at it with --rebuild; or start a new store";
        Err(Error::Usage(format!(
            "table {}: {change}, and the events already stored cannot follow. {remedy}",
            source.name
        )))
    };
    let before = stored.columns.schema();
    let mut key: Vec<_> = source.key.iter().map(|&column| source.columns[column].name.clone()).collect();
    key.sort();
    if key != stored.key {
        return refuse(format!("its key changed from ({}) to ({})", stored.key.join(", "), key.join(", ")));
    } else if source.columns[source.time].name != stored.event_time {
        return refuse(format!(
            "its event time changed from {} to {}",
            stored.event_time, source.columns[source.time].name
        ));
    }
    for column in &source.columns {
        match before.field_with_name(&column.name) {
            Ok(field) if *field.data_type() != column.kind => {
                return refuse(format!(
                    "the type of {} changed from {} to {}",
                    column.name,
                    field.data_type(),
                    column.kind
                ));
            }
            Err(_) if column.required && stored.log.appended > 0 => {
                return Err(Error::Usage(format!(
                    "table {}: the stored events have no {}; declare it without NOT NULL",
                    source.name, column.name
                )));
            }
            _ => {}
        }
    }
    Ok(())
}

impl Changes {
    pub(crate) fn of(&self, view: &str) -> Option<Verdict> {
        self.0.iter().find(|(name, _)| name == view).map(|(_, verdict)| *verdict)
    }

    /// Fails if a view has changed and is not to be rebuilt.
    pub fn ensure_runnable(&self) -> Result<()> {
        let changed: Vec<_> =
            self.0.iter().filter(|(_, verdict)| *verdict == Verdict::Changed).map(|(name, _)| name.as_str()).collect();
        if changed.is_empty() {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "the meaning of {} has changed since the last run; undo the change, or add --rebuild {} to recompute from the event logs",
            changed.join(" and "),
            changed.join(" --rebuild ")
        )))
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, verdict)| match verdict {
            Verdict::Kept => writeln!(out, "{name}: kept, with its state"),
            Verdict::New => writeln!(out, "{name}: new; it will be filled from the event logs"),
            Verdict::Changed => writeln!(out, "{name}: changed; it needs --rebuild {name}"),
            Verdict::Rebuilt => writeln!(out, "{name}: will be rebuilt with what it reads"),
            Verdict::Dropped => writeln!(out, "{name}: dropped; its tables stay as they are"),
        })
    }
}
