//! What views must hold, worked out naively and with none of the engine's code.

use std::collections::{BTreeMap, HashSet};

use datafusion::prelude::SessionContext;

use super::history::{BOUND, Event, History, IDLE, LATENESS, SOURCES, Tick};
use super::{lines, minute};

/// Stands for no watermark.
const NEVER: i64 = -1 << 40;

/// The rules of time, followed run by run.
pub struct Model {
    /// For each source: its first events, each with both sources' watermarks as its run began.
    events: [Vec<(Event, [i64; 2])>; 2],
    seen: [HashSet<i64>; 2],
    /// For each source and shard: its newest event, and the clock of its last.
    partitions: [BTreeMap<i64, (i64, i64)>; 2],
    pub watermarks: [i64; 2],
}

/// An interval join on `k`, in minutes.
#[derive(Clone, Copy)]
pub struct Join {
    pub lo: i64,
    pub hi: i64,
    pub outer: [bool; 2],
}

fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort();
    rows
}

impl Model {
    pub fn new() -> Self {
        Self {
            events: Default::default(),
            seen: Default::default(),
            partitions: Default::default(),
            watermarks: [NEVER; 2],
        }
    }

    pub fn run(&mut self, tick: &Tick) {
        let before = self.watermarks;
        for source in 0..2 {
            for event in tick.files[source].concat() {
                let (newest, last_seen) = self.partitions[source].entry(event.shard).or_insert((NEVER, 0));
                (*newest, *last_seen) = (event.time.max(*newest), tick.clock);
                self.events[source].extend(self.seen[source].insert(event.id).then_some((event, before)));
            }
            let active = self.partitions[source].values().filter(|(_, last_seen)| tick.clock - last_seen <= IDLE);
            self.watermarks[source] =
                before[source].max(active.map(|(newest, _)| newest - BOUND).min().unwrap_or(NEVER));
        }
    }

    /// Over `o`: the window's start, `k`, the sum, count, least and distinct count of `n`, and the state.
    pub fn windows(&self, slide: i64, size: i64) -> Vec<String> {
        let mut groups = BTreeMap::<_, Vec<i64>>::new();
        for (event, before) in &self.events[0] {
            let starts = (event.time - size + 1..=event.time)
                .filter(|start| start % slide == 0 && start + size + LATENESS > before[0]);
            starts.for_each(|start| groups.entry((start, event.key)).or_default().push(event.amount));
        }
        let row = |((start, key), amounts): ((i64, Option<i64>), Vec<i64>)| {
            let state = match self.watermarks[0] - (start + size) {
                ..0 => "EARLY",
                0..LATENESS => "ON_TIME",
                _ => "FINAL",
            };
            let (sum, least) = (amounts.iter().sum::<i64>(), amounts.iter().min().unwrap());
            let (key, distinct) =
                (key.map_or("NULL".into(), |key| key.to_string()), amounts.iter().collect::<HashSet<_>>().len());
            format!("{} | {key} | {sum} | {} | {least} | {distinct} | {state}", minute(start), amounts.len())
        };
        sorted(groups.into_iter().map(row).collect())
    }

    /// Of `o` with `p`: the two ids and the state.
    pub fn joined(&self, Join { lo, hi, outer }: Join) -> Vec<String> {
        let watermark = self.watermarks[0].min(self.watermarks[1]);
        let sides = self.events.each_ref().map(|events| {
            events
                .iter()
                .filter(|(event, before)| event.time + LATENESS >= before[0].min(before[1]))
                .map(|(event, _)| event)
                .collect::<Vec<_>>()
        });
        let pairs = sides[0].iter().flat_map(|o| sides[1].iter().map(move |p| [o, p]));
        let pairs: Vec<_> = pairs
            .filter(|[o, p]| o.key.is_some() && o.key == p.key && (lo..=hi).contains(&(p.time - o.time)))
            .collect();
        let mut rows: Vec<_> = pairs.iter().map(|[o, p]| format!("{} | {} | FINAL", o.id, p.id)).collect();
        for side in (0..2).filter(|&side| outer[side]) {
            for event in sides[side].iter().filter(|event| pairs.iter().all(|pair| pair[side].id != event.id)) {
                let deadline = event.time + [hi, -lo][side].max(0);
                let state = if deadline + LATENESS < watermark { "FINAL" } else { "ON_TIME" };
                let ids = if side == 0 { format!("{} | NULL", event.id) } else { format!("NULL | {}", event.id) };
                rows.extend((deadline < watermark).then(|| format!("{ids} | {state}")));
            }
        }
        sorted(rows)
    }
}

/// Each view's rows, as an unmodified DataFusion gives them in one shot over the deduplicated events.
pub fn one_shot(history: &History, views: &[(String, String)]) -> Vec<Vec<String>> {
    let (context, runtime) = (SessionContext::new(), tokio::runtime::Runtime::new().unwrap());
    let run = |sql: String| {
        runtime
            .block_on(async { context.sql(&sql).await?.collect().await })
            .unwrap_or_else(|error| panic!("{sql}: {error}"))
    };
    for (source, name) in SOURCES.iter().enumerate() {
        run(format!("CREATE TABLE {name} (id INT, t TIMESTAMP, k INT, n INT)"));
        let row = |event: &Event| {
            format!(
                "({}, '{}', {}, {})",
                event.id,
                minute(event.time),
                event.key.map_or("NULL".into(), |key| key.to_string()),
                event.amount
            )
        };
        let rows: Vec<_> = history.firsts(source).iter().map(row).collect();
        if !rows.is_empty() {
            run(format!("INSERT INTO {name} VALUES {}", rows.join(", ")));
        }
    }
    let each = views.iter().map(|(name, select)| {
        run(format!("CREATE TABLE {name} AS {select}"));
        lines(&run(format!("SELECT * FROM {name}")))
    });
    each.collect()
}
