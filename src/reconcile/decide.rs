//! Decides which differences are applied. Those that share an event stand or fall together, so that no
//! event is ever both matched and unmatched.

use std::str::FromStr;

use arrow::array::{Array, RecordBatch};
use hashbrown::HashMap;

use super::difference::{Difference, Sides};
use super::recompute::Found;
use super::{Range, ReconcileOptions};
use crate::columns::{self, integers, keys, micros};
use crate::error::{Error, Result};
use crate::operator::changes::Changes;
use crate::pipeline::{Branch, Pipeline, View};
use crate::time::Time;

/// The largest change to a column that is applied without approval. Parses from `revenue=100` or `revenue=0.5%`.
#[derive(Clone, Debug)]
pub struct Limit {
    column: String,
    size: f64,
    is_percent: bool,
}

impl FromStr for Limit {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let limit = text.rsplit_once('=').and_then(|(column, size)| {
            let number = size.trim().trim_end_matches('%').parse().ok().filter(|size| *size >= 0.0)?;
            Some(Self { column: column.trim().to_owned(), size: number, is_percent: size.trim().ends_with('%') })
        });
        limit.ok_or_else(|| format!("'{text}' is not a limit; write it like revenue=100 or revenue=0.5%"))
    }
}

impl Limit {
    fn position(&self, view: &View) -> Option<usize> {
        view.schema.fields().iter().position(|field| {
            !view.hidden && field.name().eq_ignore_ascii_case(&self.column) && field.data_type().is_numeric()
        })
    }

    pub(super) fn check(&self, pipeline: &Pipeline) -> Result<()> {
        match pipeline.views.iter().any(|view| self.position(view).is_some()) {
            true => Ok(()),
            false => Err(Error::Usage(format!(
                "no view has a number column named {}; --max-change takes a column of a view's result",
                self.column
            ))),
        }
    }

    fn is_exceeded(&self, view: &View, sides: &Sides<'_>) -> bool {
        self.position(view).is_some_and(|column| {
            let number = |text: Option<String>| text.and_then(|text| text.parse::<f64>().ok()).unwrap_or(0.0).abs();
            let allowed = if self.is_percent { number(sides.streamed(column)) * self.size / 100.0 } else { self.size };
            let change = number(sides.change(column));
            change > allowed || change.is_nan()
        })
    }
}

/// One result key that differs.
struct Candidate<'a> {
    sides: Sides<'a>,
    key: (i64, i64),
    due: Time,
    /// In a join, the ids of its two rows; otherwise its own id.
    ids: [Option<i64>; 2],
    /// Whether it lies in the periods that were asked for.
    is_asked: bool,
}

impl Candidate<'_> {
    fn is_pair(&self) -> bool {
        self.ids.iter().all(Option::is_some)
    }

    fn events(&self) -> impl Iterator<Item = (usize, i64)> + '_ {
        self.ids.iter().enumerate().filter_map(|(side, id)| Some((side, (*id)?)))
    }
}

fn candidates<'a>(
    view: &View,
    streamed: &'a RecordBatch,
    recomputed: &'a RecordBatch,
    found: &Found,
) -> Vec<Candidate<'a>> {
    let key = view.schema.fields().len();
    let mut rows = HashMap::<_, [Option<usize>; 2]>::new();
    for (which, batch) in [streamed, recomputed].into_iter().enumerate() {
        keys(batch, key).enumerate().for_each(|(row, id)| rows.entry(id).or_default()[which] = Some(row));
    }
    let each = rows.into_iter().filter_map(|(id, [old, new])| {
        let (batch, row) = new.map(|row| (recomputed, row)).or(old.map(|row| (streamed, row)))?;
        let side = |side: usize| {
            batch.column(key + 4 + side).is_valid(row).then(|| integers(batch.column(key + 4 + side))[row])
        };
        let ids = if view.join().is_some() { [side(0), side(1)] } else { [Some(id.0.wrapping_add(id.1)), None] };
        let due = Time(micros(batch.column(key + 2))[row]);
        let sides = Sides { streamed: old.map(|row| (streamed, row)), recomputed: new.map(|row| (recomputed, row)) };
        Some(Candidate { sides, key: id, due, ids, is_asked: found.periods.iter().any(|period| period.contains(due)) })
    });
    let mut all: Vec<_> = each.collect();
    all.sort_unstable_by_key(|candidate| (candidate.due, candidate.sides.recomputed.is_some(), candidate.key));
    all
}

/// Leaves out the differences of a join that must wait for a pair that is not compared yet.
fn comparable(all: Vec<Candidate<'_>>) -> Vec<Candidate<'_>> {
    // For each event: whether one of its pairs that differ is compared, and whether one is not.
    let mut pairs = HashMap::<_, (bool, bool)>::new();
    for pair in all.iter().filter(|candidate| candidate.is_pair()) {
        for event in pair.events() {
            let (compared, waiting) = pairs.entry(event).or_default();
            *if pair.is_asked { compared } else { waiting } = true;
        }
    }
    let goes_ahead = |candidate: &Candidate<'_>| match candidate
        .events()
        .find_map(|event| pairs.get(&event))
        .filter(|_| !candidate.is_pair())
    {
        None => candidate.is_asked,
        Some(&(compared, waiting)) => compared && (candidate.sides.recomputed.is_none() || !waiting),
    };
    all.into_iter().filter(goes_ahead).collect()
}

/// For each candidate, the first of those that it is linked to by shared events.
fn linked(candidates: &[Candidate<'_>]) -> Vec<usize> {
    fn root(parents: &mut [usize], mut at: usize) -> usize {
        while parents[at] != at {
            parents[at] = parents[parents[at]];
            at = parents[at];
        }
        at
    }
    let (mut parents, mut first_with) = (Vec::from_iter(0..candidates.len()), HashMap::new());
    for (at, candidate) in candidates.iter().enumerate() {
        for event in candidate.events() {
            let (own, other) = (root(&mut parents, at), root(&mut parents, *first_with.entry(event).or_insert(at)));
            parents[own.max(other)] = own.min(other);
        }
    }
    (0..candidates.len()).map(|at| root(&mut parents, at)).collect()
}

/// The corrections to make, and every difference with its status. `has_approvals` says whether some
/// of the view's own differences are being approved; otherwise they follow from its inputs'.
pub fn decide(
    pipeline: &Pipeline,
    view: &View,
    found: Found,
    options: &ReconcileOptions,
    has_approvals: bool,
) -> Result<(Changes, Vec<Difference>)> {
    let Some(schema) = found.streamed.first().map(RecordBatch::schema) else {
        return Ok((Changes::new(0), Vec::new()));
    };
    let (streamed, recomputed) =
        (columns::concat(&schema, &found.streamed)?, columns::concat(&schema, &found.recomputed)?);
    let candidates = comparable(candidates(view, &streamed, &recomputed, &found));
    let groups = linked(&candidates);
    // What a limit let through upstream must not be held here, or a day would not be the sum of its hours.
    let is_first = |limit: &&Limit| !pipeline.is_downstream(view, &|input| limit.position(input).is_some());
    let limits: Vec<_> = options.limits.iter().filter(is_first).collect();
    let mut differences: Vec<_> = candidates
        .iter()
        .map(|candidate| Difference::new(view, candidate.key, candidate.due, &candidate.sides))
        .collect();

    // For each group: has a too-late event, has a copy, is over a limit, is approved.
    let mut facts = vec![[false; 4]; candidates.len()];
    for ((candidate, difference), &group) in candidates.iter().zip(&differences).zip(&groups) {
        let fed_by = |ids: &[hashbrown::HashSet<i64>; 2]| candidate.events().any(|(side, id)| ids[side].contains(&id));
        let is_approved = matches!(&options.range, Range::Approve(ids) if ids.contains(&difference.id));
        let own = [
            fed_by(&found.too_late),
            fed_by(&found.copies),
            limits.iter().any(|limit| limit.is_exceeded(view, &candidate.sides)),
            is_approved,
        ];
        facts[group].iter_mut().zip(own).for_each(|(fact, own)| *fact |= own);
    }
    let other_cause = match view.join() {
        Some(join) if join.reconciling != join.matching => "a partner after the interval (reconcile_within)",
        _ if view.branches().any(Branch::reads_view) => "a corrected input",
        _ => "unexplained",
    };
    let (mut removed, mut added, mut listed) = (Vec::new(), Vec::new(), Vec::new());
    for ((candidate, mut difference), group) in candidates.iter().zip(differences.drain(..)).zip(groups) {
        let [too_late, copies, is_large, is_approved] = facts[group];
        difference.cause = match (too_late, copies) {
            (true, true) => "too-late events, and copies past the dedup horizon",
            (true, false) => "too-late events",
            (false, true) => "copies past the dedup horizon",
            (false, false) => other_cause,
        };
        difference.status = match () {
            () if is_approved => "approved",
            () if has_approvals => continue,
            () if !options.applies() => "found",
            () if is_large => "pending",
            () => "applied",
        };
        if difference.status != "pending" {
            removed.extend(candidate.sides.streamed.map(|(_, row)| row as u32));
            added.extend(candidate.sides.recomputed.map(|(_, row)| row as u32));
        }
        listed.push(difference);
    }
    let unnamed = |rows: &RecordBatch, picks: Vec<u32>| {
        columns::unnamed(columns::take(rows, picks)?.columns().to_vec()).map(|rows| columns::chunks(&rows).collect())
    };
    Ok((Changes::of(unnamed(&streamed, removed)?, unnamed(&recomputed, added)?), listed))
}
