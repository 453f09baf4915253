//! A pipeline in words, as `latecomer check` prints it: what each part does, and what state it keeps
//! for how long.

use std::fmt::{self, Formatter};

use super::steps::Step;
use super::{Branch, Fold, Join, Mode, Operator, Pipeline, Steps, View, Window};
use crate::time::Span;

impl Pipeline {
    /// About how long after its own time some view still accepts an event of `source`.
    pub(crate) fn acceptance(&self, source: usize) -> Span {
        let spans = self.readers(source).map(|(view, _)| {
            view.inputs.iter().map(|input| view.lateness - input.offsets.least).max().unwrap_or_default()
        });
        spans.max().unwrap_or(Span::DAY)
    }

    fn describe_source(&self, out: &mut Formatter<'_>, index: usize) -> fmt::Result {
        let source = &self.sources[index];
        let name = |column: &usize| source.columns[*column].name.as_str();
        writeln!(out, "source {}, from {}", source.name, source.location)?;
        let by = source.partition.map(|column| format!(", for each {}", name(&column))).unwrap_or_default();
        let idle = source.idle_timeout.map_or("never idle".into(), |timeout| format!("idle after {timeout}"));
        writeln!(out, "  watermark: {} less {}{by}; {idle}", name(&source.time), source.bound)?;
        let (key, needed) = (source.key.iter().map(name).collect::<Vec<_>>().join(", "), self.acceptance(index));
        match source.dedup_horizon {
            _ if key.is_empty() => {
                writeln!(out, "  state: none; with no PRIMARY KEY, a copy of an event is counted again")?
            }
            None => writeln!(
                out,
                "  state: each ({key}), while any view would accept its event: about {needed} behind the watermark"
            )?,
            Some(horizon) => writeln!(out, "  state: each ({key}), for {horizon} behind the watermark")?,
        }
        if let Some(horizon) = source.dedup_horizon.filter(|horizon| *horizon < needed && !key.is_empty()) {
            writeln!(
                out,
                "  at risk: views accept events for {needed}, so a copy that comes after the dedup_horizon of {horizon} is counted twice until reconcile"
            )?;
        }
        let kept = source
            .retention
            .map_or("for ever".into(), |retention| format!("for {retention}, and while any view needs it"));
        writeln!(out, "  event log: kept {kept}")
    }

    fn describe_view(&self, out: &mut Formatter<'_>, view: &View) -> fmt::Result {
        let columns: Vec<_> = view.schema.fields().iter().map(|field| field.name().as_str()).collect();
        match view.hidden {
            true => writeln!(out, "step {} of view {}", view.name, view.owner)?,
            false => writeln!(out, "view {} ({})", view.name, columns.join(", "))?,
        }
        for branch in view.branches() {
            writeln!(out, "  read {}", self.name_of(branch.from))?;
            describe_steps(out, "    ", &branch.steps)?;
        }
        let reads_source = !view.branches().all(Branch::reads_view);
        let late = if reads_source {
            format!("the watermark is {} past", view.lateness)
        } else {
            "its inputs are final up to".into()
        };
        match &view.operator {
            Operator::Map if reads_source => {
                writeln!(out, "  state: none; a row is too late {} behind the watermark", view.lateness)?
            }
            Operator::Map => writeln!(out, "  state: none")?,
            Operator::Window(window) => describe_window(out, window, view.inputs[0].is_retractable(), &late)?,
            Operator::Join(join) => describe_join(out, join, &late)?,
        }
        describe_steps(out, "  then ", &view.finish)
    }
}

fn describe_steps(out: &mut Formatter<'_>, indent: &str, steps: &Steps) -> fmt::Result {
    for (_, step) in &steps.0 {
        let (verb, scalars, between) = match step {
            Step::Filter(condition) => ("keep rows where", &condition.0, " AND "),
            Step::Project(values) => ("compute", values, ", "),
            Step::Hop(_, windows) => {
                writeln!(
                    out,
                    "{indent}copy each row into its windows of {}, one every {}",
                    windows.size, windows.slide
                )?;
                continue;
            }
            Step::Tag(_) => continue,
        };
        let shown = scalars.iter().filter(|scalar| !scalar.label.is_empty() && !scalar.is_trivial());
        let labels: Vec<_> = shown.map(|scalar| scalar.label.as_str()).collect();
        if !labels.is_empty() {
            writeln!(out, "{indent}{verb} {}", labels.join(between))?;
        }
    }
    Ok(())
}

fn describe_window(out: &mut Formatter<'_>, window: &Window, retractable: bool, late: &str) -> fmt::Result {
    writeln!(out, "  group by {} keys, with {} aggregates", window.keys, window.aggregates.len())?;
    let distinct =
        if window.aggregates.iter().any(|aggregate| aggregate.distinct) { ", each distinct value" } else { "" };
    let rows = if window.keeps_rows(retractable) { ", and the arguments of every row" } else { "" };
    writeln!(out, "  state: one row a group{distinct}{rows}, until {late} the window's end")?;
    if window.aggregates.iter().any(|aggregate| aggregate.fold == Fold::Whole) {
        writeln!(out, "  cost: an aggregate here cannot be merged, so a new row has its whole group recomputed")?;
    }
    Ok(())
}

fn describe_join(out: &mut Formatter<'_>, join: &Join, late: &str) -> fmt::Result {
    let kind = ["inner", "left", "right", "full"][usize::from(join.outer[0]) + 2 * usize::from(join.outer[1])];
    let further: String = join.condition.0.iter().map(|test| format!(", and {}", test.label)).collect();
    writeln!(
        out,
        "  {kind} join on {} keys, with right time less left time from {} to {}{further}",
        join.keys[0].len(),
        join.bounds.least,
        join.bounds.greatest
    )?;
    writeln!(out, "  deadlines: {} after a left row, {} after a right row", join.wait(0), join.wait(1))?;
    writeln!(out, "  state: the rows of both sides, until {late} the last deadline of a row and its possible partners")
}

impl fmt::Display for Pipeline {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        (0..self.sources.len())
            .try_for_each(|source| self.describe_source(out, source).and_then(|()| writeln!(out)))?;
        self.views.iter().try_for_each(|view| self.describe_view(out, view).and_then(|()| writeln!(out)))?;
        self.sinks.iter().try_for_each(|sink| {
            let rows = if sink.mode == Mode::Upsert { "the current rows" } else { "every version" };
            writeln!(out, "sink {}: {rows} of {}, to the PostgreSQL table {}\n", sink.name, sink.view, sink.table)
        })
    }
}
