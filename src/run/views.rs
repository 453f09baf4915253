//! Takes one view through one batch: its operator, then its result tables.

use arrow::array::RecordBatch;

use crate::columns::{self, CHUNK_ROWS, integer_column};
use crate::error::Result;
use crate::operator::changes::{Changes, Kind, state, state_column};
use crate::operator::results::{Occasion, Stamp, Versions};
use crate::operator::{self, Advance, Context, Feeder, FinalPairs, Flow, SetAside};
use crate::pipeline::{Origin, Pipeline, Source, View};
use crate::state::schemas::ViewTables;
use crate::state::{Marks, Snapshot, ViewState};
use crate::time::Time;

pub struct Outcome {
    /// What changed in the view's current rows.
    pub changes: Changes,
    pub set_aside: SetAside,
    pub versions: usize,
}

/// Each source's watermark, in the pipeline's order.
pub fn watermarks(pipeline: &Pipeline, snapshot: &Snapshot) -> Vec<Time> {
    pipeline
        .sources
        .iter()
        .map(|source| snapshot.sources.get(&source.name).and_then(|state| state.watermark).unwrap_or(Time::MIN))
        .collect()
}

/// Events, which have the columns of the log, as the rows that views take.
pub fn as_changes(source: &Source, events: &[RecordBatch]) -> Result<Changes> {
    let longest = events.iter().map(RecordBatch::num_rows).max().unwrap_or(CHUNK_ROWS);
    let (zeros, finals) = (integer_column(vec![0; longest]), state_column(std::iter::repeat_n(state::FINAL, longest)));
    let rows = events.iter().map(|events| {
        let (all, length) = (events.columns(), events.num_rows());
        let metadata =
            [zeros.slice(0, length), all[all.len() - 1].clone(), all[source.time].clone(), finals.slice(0, length)];
        columns::unnamed([&all[..source.columns.len()], &metadata].concat())
    });
    Ok(Changes::of(Vec::new(), rows.collect::<Result<_>>()?))
}

/// Every row of `view` that is due before this is FINAL, once its own marks are `marks`.
pub fn floor(pipeline: &Pipeline, snapshot: &Snapshot, view: &View, marks: Marks) -> Time {
    let inputs = view
        .branches()
        .filter(|branch| branch.reads_view())
        .map(|branch| &snapshot.views[pipeline.name_of(branch.from)]);
    inputs.map(|input| input.results.open.floor.unwrap_or(Time::MIN)).fold(marks.settled, Time::min)
}

/// `occasion` is for changes that are not a batch's.
pub fn maintain(
    context: Context<'_>,
    view: &View,
    state: &mut ViewState,
    flow: &Flow,
    after: Marks,
    floor: Time,
    occasion: Option<Occasion>,
) -> Result<Outcome> {
    let has_input = view.branches().any(|branch| flow.get(&branch.from).is_some_and(|changes| !changes.is_empty()));
    let marks = Advance { before: state.marks, after };
    let (tables, occasion) = (ViewTables::new(&view.name, state), occasion.unwrap_or(Occasion::Batch(marks)));
    let final_pairs = FinalPairs::new(Stamp { tx: context.tx, tables: &tables, occasion });
    let mut feeder = Feeder::new(context, view, marks, flow);
    feeder.final_pairs = is_between_sources_and_users(context.pipeline, view).then_some(&final_pairs);
    let changes = match has_input || marks.before != after {
        true => operator::step(&feeder, &mut state.operator),
        false => Ok(Changes::new(0)),
    };
    let pairs = final_pairs.add_to(&mut state.results);
    let (changes, (pairs, left_over)) = (changes?, pairs?);
    left_over.into_iter().try_for_each(|pairs| changes.rows(Kind::Added).push(pairs))?;
    state.marks = after;
    state.results.open.expire(floor);
    let (changes, versions) = publish(context, view, state, changes, occasion)?;
    Ok(Outcome { changes, set_aside: feeder.finish(), versions: versions + pairs })
}

/// Whether `view` reads no view, and none reads it.
fn is_between_sources_and_users(pipeline: &Pipeline, view: &View) -> bool {
    let mut read = pipeline.views.iter().flat_map(View::branches).filter(|branch| branch.reads_view());
    !view.branches().any(|branch| branch.reads_view()) && !read.any(|branch| pipeline.name_of(branch.from) == view.name)
}

/// Writes `changes` to the view's tables. Gives those that changed something, and the number of versions.
pub fn publish(
    context: Context<'_>,
    view: &View,
    state: &mut ViewState,
    changes: Changes,
    occasion: Occasion,
) -> Result<(Changes, usize)> {
    let tables = ViewTables::new(&view.name, state);
    let mut versions = Versions::new(Stamp { tx: context.tx, tables: &tables, occasion }, &mut state.results);
    Ok((versions.publish(changes, context.room)?, versions.finish()?))
}

/// Whether any view after `index` reads `origin`.
pub fn is_read_after(pipeline: &Pipeline, index: usize, origin: Origin) -> bool {
    pipeline.views[index + 1..].iter().any(|view| view.branches().any(|branch| branch.from == origin))
}
