//! The stateful steps of a batch. Each takes the state that the last commit left and the batch's
//! changes, and gives the state for the next commit and changes of its own.

pub mod changes;
pub mod dedup;
mod feeder;
mod final_pairs;
mod join;
pub mod results;
pub mod watermark;
mod window;

pub use feeder::{Feeder, Flow, SetAside};
pub use final_pairs::FinalPairs;

use rayon::prelude::*;

use self::changes::{Changes, Kind};
use crate::error::Result;
use crate::pipeline::{Operator, Pipeline, View};
use crate::state::{Index, Marks, OperatorState, Shape, Snapshot};
use crate::store::Transaction;

/// What every operator works within.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub tx: &'a Transaction,
    pub pipeline: &'a Pipeline,
    /// Its event logs have every event that an operator was given before this batch.
    pub committed: &'a Snapshot,
    /// The bytes of one kind of change that a view may hold in memory.
    pub room: usize,
}

/// A view's marks as the batch began, and as it ends.
#[derive(Clone, Copy, Default)]
pub struct Advance {
    pub before: Marks,
    pub after: Marks,
}

/// Takes a view's operator through one batch.
pub fn step(feeder: &Feeder<'_>, state: &mut OperatorState) -> Result<Changes> {
    let changes = Changes::new(feeder.context.room);
    match &feeder.view.operator {
        Operator::Window(plan) => window::step(feeder, plan, state, &changes)?,
        Operator::Join(plan) => join::step(feeder, plan, &mut state.sides, &changes)?,
        Operator::Map => {
            for kind in [Kind::Removed, Kind::Added, Kind::Finalized] {
                feeder.fold(0, kind, || Ok(()), |(), rows| feeder.emit(&changes, kind, rows))?;
            }
        }
    }
    Ok(changes)
}

/// The keyed state of a view's operator, by the names that [`OperatorState::parts`] gives.
pub fn indexes<'a>(view: &View, state: &'a mut OperatorState) -> Vec<(&'static str, &'a mut Index, Shape)> {
    match &view.operator {
        Operator::Map => Vec::new(),
        Operator::Window(plan) => {
            let [groups, distinct, admitted] = window::shapes(view, plan);
            vec![
                ("groups", &mut state.groups, groups),
                ("distinct", &mut state.distinct, distinct),
                ("admitted", &mut state.admitted, admitted),
            ]
        }
        Operator::Join(plan) => {
            let sides = state.sides.iter_mut().zip(["left", "right"]).enumerate();
            sides
                .map(|(side, (state, name))| (name, &mut state.rows, join::Layout::new(view, plan, side).index))
                .collect()
        }
    }
}

/// Does the merge work that an operator's new rows have paid for.
pub fn merge(tx: &Transaction, view: &View, state: &mut OperatorState) -> Result<()> {
    indexes(view, state).into_par_iter().try_for_each(|(_, index, shape)| index.merge(tx, &shape))
}
