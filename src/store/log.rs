//! The commit log: `_log/<revision>.json`, each written only if absent. Of any writers that race for
//! a revision exactly one is told that it won, whatever errors they meet on the way.

use bytes::Bytes;
use object_store::PutMode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64;

use super::{Objects, block_on};
use crate::error::{Error, Result};
use crate::time::{Revision, Time};

pub const FOLDER: &str = "_log";
const PROBE: &str = "_log/probe";
const FORMAT: u32 = 1;
const ATTEMPTS: usize = 4;

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    checksum: u64,
    #[serde(borrow)]
    snapshot: &'a RawValue,
}

pub fn path(revision: Revision) -> String {
    format!("{FOLDER}/{:012}.json", revision.0)
}

/// The commits that the log still holds, oldest first, each with when it was written.
pub fn entries(objects: &Objects) -> Result<Vec<(Revision, Time)>> {
    let revision = |name: &str| name.strip_suffix(".json")?.parse().ok().map(Revision);
    let listed = objects.list(FOLDER)?;
    let mut entries: Vec<_> = listed
        .iter()
        .filter_map(|meta| Some((revision(meta.location.filename()?)?, meta.last_modified.into())))
        .collect();
    entries.sort_unstable();
    Ok(entries)
}

pub fn read<T: DeserializeOwned>(objects: &Objects, revision: Revision) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    let Some(bytes) = objects.get(&path(revision), None)? else { return Ok(None) };
    let damaged = || Error::Damaged { path: objects.name(&path(revision)), fault: "does not match its checksum" };
    let envelope = serde_json::from_slice::<Envelope<'_>>(&bytes);
    let format = envelope
        .as_ref()
        .map(|envelope| envelope.format)
        .or_else(|_| serde_json::from_slice(&bytes).map(|version: Version| version.format));
    if let Some(newer) = format.ok().filter(|format| *format > FORMAT) {
        return Err(Error::Unsupported(format!(
            "{} has store format {newer}, and this build reads up to {FORMAT}; upgrade latecomer",
            objects.url
        )));
    }
    let envelope = envelope
        .ok()
        .filter(|envelope| envelope.checksum == xxh3_64(envelope.snapshot.get().as_bytes()))
        .ok_or_else(damaged)?;
    serde_json::from_str(envelope.snapshot.get()).map(Some).map_err(|_| damaged())
}

/// Writes a commit. `snapshot` must hold an id that no other writer's does.
pub fn append<T: Serialize>(objects: &Objects, revision: Revision, snapshot: &T) -> Result<()> {
    let action = format!("commit {}", objects.name(&path(revision)));
    let snapshot = serde_json::value::to_raw_value(snapshot).map_err(Error::io(&action))?;
    let envelope = Envelope { format: FORMAT, checksum: xxh3_64(snapshot.get().as_bytes()), snapshot: &snapshot };
    let bytes = Bytes::from(serde_json::to_vec(&envelope).map_err(Error::io(&action))?);
    let mut attempts = 1;
    // No error says who won: a retried request of our own may have landed, or may yet.
    while let Err(cause) = block_on(objects.put(&path(revision), bytes.clone().into(), PutMode::Create)) {
        match objects.get(&path(revision), None)? {
            Some(found) if found == bytes => break,
            Some(_) => return Err(Error::LostRace(revision)),
            None if attempts == ATTEMPTS => return Err(Error::io(action)(cause)),
            None => attempts += 1,
        }
    }
    Ok(())
}

/// Refuses a server that overwrites when told not to, since two runs could then both commit. The probe
/// stays in the store, so that after the first time this is one request.
pub fn check_conditional_writes(objects: &Objects) -> Result<()> {
    let create = || block_on(objects.put(PROBE, Bytes::from_static(b"probe").into(), PutMode::Create));
    match create().and_then(|()| create()) {
        Err(object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. }) => Ok(()),
        Err(cause) => Err(Error::io(format!("write to {}", objects.url))(cause)),
        Ok(()) => Err(Error::Unsupported(format!(
            "the server behind {} ignores conditional writes (If-None-Match), so two runs could both commit; upgrade it, or keep the store elsewhere",
            objects.url
        ))),
    }
}
