//! What a store holds, as structures over immutable files: append-only [`Table`]s, [`Index`]es
//! probed by hash, and [`Timeline`]s read by time. A [`Snapshot`] names them all, and none is ever
//! loaded or rewritten whole.

mod appender;
mod commit;
mod delta;
mod directory;
mod index;
mod journal;
mod merge;
mod probe;
pub mod schemas;
mod snapshot;
mod table;
mod tally;
mod timeline;
pub mod vacuum;

use std::ops::Range;

pub use appender::Appender;
pub use commit::Head;
pub use directory::Match;
pub use index::{Index, Shape};
pub use journal::Journal;
pub use probe::Probe;
pub use snapshot::{
    Columns, JoinSideState, Marks, OperatorState, Partition, Results, Snapshot, SourceState, ViewState,
};
pub use table::{Table, TableShape};
pub use tally::{AMOUNT_TYPE, Delays, Tally};
pub use timeline::{Timeline, TimelineShape};

/// The first run of at least `fan_in` neighbours that is worth merging: one in which no member is
/// much of the whole, so that a row is rewritten only a few times in its life.
fn worth_merging(sizes: &[u64], fan_in: usize, allowed: impl Fn(Range<usize>) -> bool) -> Option<Range<usize>> {
    (0..sizes.len()).find_map(|start| {
        let (mut total, mut largest) = (0, 0);
        let ends = (start + 1..=sizes.len().min(start + 4 * fan_in)).take_while(|&end| allowed(start..end));
        let balanced = ends.filter(|&end| {
            (total, largest) = (total + sizes[end - 1], largest.max(sizes[end - 1]));
            end - start >= fan_in && largest * fan_in as u64 <= total * 2
        });
        balanced.last().map(|end| start..end)
    })
}

/// The folder of `name`'s files of one kind. Any name gives a plain path.
pub fn folder(root: &str, name: &str, kind: &str) -> String {
    let plain: String =
        name.chars().take(100).map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' }).collect();
    // Two names must not share a Delta log.
    if plain == name {
        format!("{root}/{plain}{kind}")
    } else {
        format!("{root}/{plain}{kind}-{:08x}", xxhash_rust::xxh3::xxh3_64(name.as_bytes()) >> 32)
    }
}

/// Files that queries read. They outlive their last commit by a grace period.
pub const TABLES: &str = "tables";
/// Files that only the next commit needs. They go as soon as they are replaced.
pub const STATE: &str = "state";
