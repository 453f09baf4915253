//! The interval join. With `kept` for the stored rows that the batch leaves alone, the pairs that go
//! and the pairs that come are both `delta ⋈ delta + delta ⋈ kept + kept ⋈ delta`. An outer row's
//! NULL-padded result changes in the same batch as its pairs.

mod keyed;
mod logged;
mod outer;
mod pairs;
mod side;

use rayon::prelude::*;
pub use side::Layout;

use self::keyed::{Delta, Keyed};
use self::pairs::{Flags, Pairing};
use super::Feeder;
use super::changes::{Changes, Kind};
use crate::error::Result;
use crate::pipeline::Join;
use crate::state::{Index, JoinSideState};

/// Which of a side's rows had a partner in one kind of change.
struct Paired {
    delta: Flags,
    kept: Flags,
}

fn both<T: Send>(each: impl Fn(usize) -> Result<T> + Sync) -> Result<[T; 2]> {
    let (left, right) = rayon::join(|| each(0), || each(1));
    Ok([left?, right?])
}

pub fn step(feeder: &Feeder<'_>, join: &Join, states: &mut [JoinSideState; 2], changes: &Changes) -> Result<()> {
    let layouts = [0, 1].map(|side| Layout::new(feeder.view, join, side));
    let deltas = both(|side| Delta::read(feeder, &layouts[side], changes))?;
    let tx = feeder.context.tx;
    let stored = states.clone();
    let fetch = |side: usize, probes: &Keyed| {
        layouts[side].fetch(feeder.context, &stored[side].rows, &layouts[1 - side], probes, &deltas[side])
    };
    let [left, right] = states.each_mut().map(|state| (&mut state.rows, (&mut state.waiting, &mut state.overdue)));

    let kept = both(|side| fetch(side, &deltas[1 - side].all(&layouts[1 - side], tx.seed)?))?;
    let pair_all = |kind: Kind| -> Result<[Paired; 2]> {
        let delta = [deltas[0].of(kind), deltas[1].of(kind)];
        let paired = [0, 1].map(|side| Paired { delta: Flags::new(delta[side]), kept: Flags::new(&kept[side]) });
        let pairing = Pairing { feeder, join, layouts: &layouts, output: Some((changes, kind)) };
        let sets = [
            [(delta[0], &paired[0].delta), (delta[1], &paired[1].delta)],
            [(delta[0], &paired[0].delta), (&kept[1], &paired[1].kept)],
            [(&kept[0], &paired[0].kept), (delta[1], &paired[1].delta)],
        ];
        sets.into_par_iter().try_for_each(|sides| pairing.run(sides))?;
        Ok(paired)
    };
    let (before, after) = (pair_all(Kind::Removed)?, pair_all(Kind::Added)?);

    let follow_unmatched = || -> Result<()> {
        let sides = [left.1, right.1].into_iter().zip(kept).enumerate();
        for (side, (timelines, kept)) in sides.filter(|(side, _)| join.outer[*side]) {
            let has_kept_partner = |rows: &Keyed| {
                let (partners, flags) = (fetch(1 - side, rows)?, Flags::new(rows));
                let unused = Flags::new(&partners);
                let mut sides = [(rows, &flags), (&partners, &unused)];
                sides.swap(0, side);
                Pairing { feeder, join, layouts: &layouts, output: None }.run(sides).map(|()| flags)
            };
            let outer = outer::Outer { feeder, layout: &layouts[side], changes };
            let paired = [&before[side], &after[side]];
            let transitions = outer.transitions(&deltas[side], &kept, paired, has_kept_partner)?;
            drop(kept);
            outer.step(timelines, transitions)?;
        }
        Ok(())
    };
    // Following unmatched rows keeps only one core busy, so the indexes are written beside it.
    let store = |(side, index): (usize, &mut Index)| layouts[side].store(feeder, index, &deltas[side]);
    let (followed, stored) =
        rayon::join(follow_unmatched, || [left.0, right.0].into_par_iter().enumerate().try_for_each(store));
    followed.and(stored)
}
