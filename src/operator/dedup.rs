//! Tells new events from copies and conflicts. The first row with a key wins. Equal hash and
//! fingerprint is a copy; equal hash alone is settled by the real keys, from the event log.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType::{Int64, UInt64};
use hashbrown::HashMap;
use rayon::prelude::*;

use crate::chunked::Chunked;
use crate::columns::{self, display, hashes, integer_column, integers, text_column};
use crate::error::Result;
use crate::hash::Hashes;
use crate::ingest::judge::identify;
use crate::pipeline::Source;
use crate::sorted::{Sorted, seek};
use crate::state::schemas::{SEQUENCE, SourceTables};
use crate::state::{Index, Probe, STATE, Shape, SourceState, folder};
use crate::store::Transaction;
use crate::time::{Span, Time};

/// Each id: the hash of its key, its fingerprint, and its number in the event log.
pub fn shape(source: &str, lifetime: Span) -> Shape {
    Shape {
        folder: folder(STATE, source, "/ids"),
        schema: columns::schema([("_hash", UInt64), ("_fingerprint", Int64), (SEQUENCE, Int64)]),
        identity: Vec::new(),
        time: None,
        // Rewriting an id once costs about as much as asking forty more segments for it.
        fan_in: 16,
        lifetime,
        packed: true,
        is_reread: true,
    }
}

pub struct Deduplicated {
    /// For each row, whether it is a new event.
    pub accepted: Vec<bool>,
    /// Each conflicting row with what is known of the first: the columns of the conflicts table.
    pub conflicts: Vec<RecordBatch>,
    pub ids: NewIds,
}

/// What a batch adds to the index.
pub struct NewIds {
    /// Of all its rows.
    order: Sorted,
    fingerprints: Vec<u64>,
    accepted: Vec<bool>,
    /// The number of its first new event.
    first: i64,
    renewed: Vec<(usize, Remembered)>,
}

impl NewIds {
    /// They are kept at least until `expires`.
    pub fn add_to(self, tx: &Transaction, source: &str, index: &mut Index, expires: Time) -> Result<()> {
        let Self { mut order, mut fingerprints, accepted: mut indexed, first, renewed } = self;
        let mut next = first - 1;
        let mut numbers: Vec<_> = indexed.iter().map(|&is_new| (next += i64::from(is_new), next).1).collect();
        // An id must outlast the rows that conflicted with it too, so it enters this segment again.
        for (row, id) in renewed {
            (indexed[row], fingerprints[row], numbers[row]) = (true, id.fingerprint, id.number);
        }
        order.retain(|row| indexed[row]);
        let fingerprints: Vec<_> = fingerprints.into_iter().map(u64::cast_signed).collect();
        let payload = columns::unnamed(vec![integer_column(fingerprints), integer_column(numbers)])?;
        let shape = shape(source, Span::ZERO);
        index.add(tx, &shape, &shape.ordered(order, Chunked::of(payload)), expires)
    }
}

/// An id that the index holds, and where rows with its hash start in the batch's order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Remembered {
    run: usize,
    number: i64,
    fingerprint: u64,
}

/// Rows with one hash, not all of which are copies of the first.
struct Dispute<'a> {
    rows: &'a [u32],
    remembered: &'a [Remembered],
}

/// `rows` have the declared columns, `_file` and `_row`; `ids` are theirs.
pub fn deduplicate(
    tx: &Transaction,
    source: &Source,
    state: &SourceState,
    rows: &[RecordBatch],
    ids: Vec<Hashes>,
) -> Result<Deduplicated> {
    let (order, fingerprints) = rayon::join(
        || Sorted::of(ids.iter().map(|ids| ids.high.as_slice())),
        || ids.iter().map(|ids| ids.low.as_slice()).collect::<Vec<_>>().concat(),
    );
    drop(ids);
    let found = state.ids.probe(
        &tx.objects,
        &shape(&source.name, Span::ZERO).schema,
        &Probe { hashes: &order.hashes, times: None },
    )?;
    let mut remembered: Vec<_> = found.par_iter().flat_map_iter(|found| remembered_in(found, &order.hashes)).collect();
    remembered.sort_unstable();
    remembered.dedup();

    let mut accepted = vec![true; columns::row_count(rows)];
    let (mut disputes, mut rest, mut start) = (Vec::new(), remembered.as_slice(), 0);
    for run in order.hashes.chunk_by(PartialEq::eq) {
        if run.len() > 1 || rest.first().is_some_and(|next| next.run == start) {
            let (remembered, later) = rest.split_at(rest.iter().take_while(|id| id.run == start).count());
            let rows = &order.positions[start..start + run.len()];
            let first = remembered.first().map_or(fingerprints[rows[0] as usize], |id| id.fingerprint);
            rows[usize::from(remembered.is_empty())..].iter().for_each(|&row| accepted[row as usize] = false);
            if rows.iter().any(|&row| fingerprints[row as usize] != first) {
                disputes.push(Dispute { rows, remembered });
            }
            rest = later;
        }
        start += run.len();
    }
    let Settled { conflicts, renewed } = settle(tx, source, state, rows, &disputes, &fingerprints, &mut accepted)?;

    let ids =
        NewIds { order, fingerprints, accepted: accepted.clone(), first: state.log.appended.cast_signed(), renewed };
    Ok(Deduplicated { accepted, conflicts, ids })
}

fn remembered_in<'a>(found: &'a RecordBatch, sorted: &'a [u64]) -> impl Iterator<Item = Remembered> + 'a {
    let (fingerprints, numbers, mut run) = (integers(found.column(1)), integers(found.column(2)), 0);
    hashes(found.column(0)).iter().enumerate().filter_map(move |(row, &hash)| {
        run = seek(sorted, run, hash);
        (sorted.get(run) == Some(&hash)).then(|| Remembered {
            run,
            number: numbers[row],
            fingerprint: fingerprints[row].cast_unsigned(),
        })
    })
}

#[derive(Default)]
struct Settled {
    conflicts: Vec<RecordBatch>,
    /// A conflicting row for each remembered id that had one.
    renewed: Vec<(usize, Remembered)>,
}

/// A row that was accepted, as later rows with its hash are compared with it.
struct First {
    /// Its place among the rows that were looked up; `None` if retention has dropped it.
    at: Option<u32>,
    fingerprint: u64,
    remembered: Option<Remembered>,
}

fn settle(
    tx: &Transaction,
    source: &Source,
    state: &SourceState,
    rows: &[RecordBatch],
    disputes: &[Dispute<'_>],
    fingerprints: &[u64],
    accepted: &mut [bool],
) -> Result<Settled> {
    if disputes.is_empty() {
        return Ok(Settled::default());
    }
    let tables = SourceTables::new(&source.name, state);
    let mut numbers: Vec<_> =
        disputes.iter().flat_map(|dispute| dispute.remembered).map(|id| id.number.cast_unsigned()).collect();
    let mut disputed: Vec<_> = disputes.iter().flat_map(|dispute| dispute.rows).map(|&row| row as usize).collect();
    numbers.sort_unstable();
    numbers.dedup();
    disputed.sort_unstable();
    let mut stamped = columns::conform(&columns::pick(rows, &disputed)?, &tables.log.schema)?.columns().to_vec();
    let revision = stamped.len() - 3;
    stamped[revision] = integer_column(vec![tx.revision.0.cast_signed(); disputed.len()]);
    stamped[revision + 1] = columns::time_column(vec![tx.clock.0; disputed.len()]);
    let mut looked_up = vec![columns::batch(&tables.log.schema, stamped)?];
    looked_up.extend(state.log.fetch(&tx.objects, &tables.log.schema, &numbers)?);
    let looked_up = columns::concat(&tables.log.schema, &looked_up)?;
    let logged: HashMap<_, _> =
        integers(looked_up.column(looked_up.num_columns() - 1)).iter().zip(0u32..).skip(disputed.len()).collect();

    // Worked out anew, since the columns that a fingerprint covers may have changed.
    let declared = columns::conform(&looked_up, &source.schema)?;
    let current = identify(source, &declared, tx.seed)?.low;
    let key =
        |at: u32| source.key.iter().map(|&column| display(declared.column(column), at as usize)).collect::<Vec<_>>();
    let (mut settled, mut conflicts) = (Settled::default(), Vec::new());
    for dispute in disputes {
        let remembered = dispute.remembered.iter().map(|id| {
            let at = logged.get(&id.number).copied();
            First { at, fingerprint: at.map_or(id.fingerprint, |at| current[at as usize]), remembered: Some(*id) }
        });
        let mut firsts: Vec<_> = remembered.collect();
        for row in dispute.rows.iter().map(|&row| row as usize) {
            let at = disputed.partition_point(|&other| other < row) as u32;
            let own_key = key(at);
            match firsts.iter_mut().find(|first| first.at.is_none_or(|first| key(first) == own_key)) {
                None => {
                    accepted[row] = true;
                    firsts.push(First { at: Some(at), fingerprint: fingerprints[row], remembered: None });
                }
                Some(first) if first.fingerprint != fingerprints[row] => {
                    conflicts.push((at, first.at, first.fingerprint));
                    settled.renewed.extend(first.remembered.take().map(|id| (row, id)));
                }
                Some(_) => {}
            }
        }
    }

    conflicts.sort_unstable();
    let copies = columns::take(&looked_up, conflicts.iter().map(|(at, ..)| *at).collect::<Vec<_>>())?;
    let firsts = columns::take(&looked_up, conflicts.iter().map(|(_, first, _)| *first).collect::<Vec<_>>())?;
    let hex = |fingerprint: u64| Some(format!("{fingerprint:012x}"));
    let both = [
        text_column(conflicts.iter().map(|(at, ..)| hex(current[*at as usize]))),
        text_column(conflicts.iter().map(|(.., first)| hex(*first))),
    ];
    let (declared, number) = (looked_up.num_columns() - 5, looked_up.num_columns() - 1);
    settled.conflicts.push(columns::batch(
        &tables.conflicts.schema,
        [&copies.columns()[..number], &both, &firsts.columns()[declared..declared + 3]].concat(),
    )?);
    Ok(settled)
}
