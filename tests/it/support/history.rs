//! Random histories of two sources, `o` and `p`: late, out of order, twice, and sometimes silent.
//! Times are whole minutes on a coarse grid, so that they often fall on a boundary.

use std::collections::HashSet;

use fastrand::Rng;

use super::{Project, minute};

pub const SOURCES: [&str; 2] = ["o", "p"];
pub const BOUND: i64 = 5;
pub const IDLE: i64 = 180;
pub const LATENESS: i64 = 120;

/// The two sources, as SQL.
pub fn tables() -> String {
    let table = |name| {
        format!(
            "CREATE TABLE {name} (id INT PRIMARY KEY, t TIMESTAMP, k INT, n INT, shard INT, WATERMARK FOR t AS t - INTERVAL '{BOUND} minutes')
             WITH (location = '{name}', partition_column = 'shard', idle_timeout = '{IDLE} minutes', amount_column = 'n');"
        )
    };
    SOURCES.map(table).concat()
}

pub fn view(name: &str, select: &str) -> String {
    format!("CREATE MATERIALIZED VIEW {name} WITH (allowed_lateness = '{LATENESS} minutes') AS {select};")
}

/// A left join, and hourly figures over it.
pub fn paid_and_hourly() -> String {
    tables()
        + &view(
            "paid",
            "SELECT o.id, o.t, p.id AS payment, p.n FROM o LEFT JOIN p ON p.k = o.k AND p.t BETWEEN o.t AND o.t + INTERVAL '1 hour'",
        )
        + &view(
            "hourly",
            "SELECT date_trunc('hour', t) AS hour, sum(n) AS total, count(*) AS pairs FROM paid GROUP BY 1",
        )
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub id: i64,
    pub time: i64,
    pub key: Option<i64>,
    pub amount: i64,
    pub shard: i64,
}

/// What lands before one run: for each source, its files.
pub struct Tick {
    pub clock: i64,
    pub files: [Vec<Vec<Event>>; 2],
}

pub struct History(pub Vec<Tick>);

impl History {
    pub fn random(seed: u64, ticks: usize) -> Self {
        let (mut rng, mut clock, mut sent) = (Rng::with_seed(seed), 600, [Vec::<Event>::new(), Vec::new()]);
        let mut tick = || {
            clock += 5 * rng.i64(1..20);
            let files = sent.each_mut().map(|sent| {
                let count = rng.choice([0, 1, 1, 2]).unwrap();
                (0..count).map(|_| (0..rng.usize(1..7)).map(|_| next_event(&mut rng, clock, sent)).collect()).collect()
            });
            Tick { clock, files }
        };
        Self((0..ticks).map(|_| tick()).collect())
    }

    /// A clock by which everything is final.
    pub fn end(&self) -> i64 {
        self.0[self.0.len() - 1].clock + 10 * 24 * 60
    }

    /// The first event with each id.
    pub fn firsts(&self, source: usize) -> Vec<Event> {
        let mut seen = HashSet::new();
        self.0.iter().flat_map(|tick| tick.files[source].concat()).filter(|event| seen.insert(event.id)).collect()
    }
}

fn next_event(rng: &mut Rng, clock: i64, sent: &mut Vec<Event>) -> Event {
    if let Some(earlier) = rng.choice(sent.iter()).filter(|_| rng.u8(..5) == 0) {
        return Event { amount: earlier.amount + i64::from(rng.u8(..3) == 0), ..*earlier };
    }
    let most_delay = rng.choice([3, 3, 3, 24, 80]).unwrap();
    sent.push(Event {
        id: sent.len() as i64,
        time: clock - 5 * rng.i64(0..most_delay),
        key: Some(rng.i64(0..3)).filter(|_| rng.u8(..10) > 0),
        amount: rng.i64(-5..20),
        shard: rng.i64(0..2),
    });
    sent[sent.len() - 1]
}

impl Tick {
    pub fn land(&self, project: &Project) {
        for (source, files) in SOURCES.iter().zip(&self.files) {
            std::fs::create_dir_all(project.path(source)).unwrap();
            for (number, events) in files.iter().enumerate() {
                let line = |Event { id, time, key, amount, shard }: &Event| {
                    format!(
                        "{id},{},{},{amount},{shard}\n",
                        minute(*time),
                        key.map(|key| key.to_string()).unwrap_or_default()
                    )
                };
                let text = "id,t,k,n,shard\n".to_owned() + &events.iter().map(line).collect::<String>();
                project.write(&format!("{source}/{:08}-{number}.csv", self.clock), text);
            }
        }
    }
}
