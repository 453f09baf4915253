//! Writes the `_delta_log` folders, and keeps them short with checkpoints. It never reads a log to
//! learn what a table holds: the snapshot says that.

use std::error::Error as StdError;
use std::sync::Arc;

use bytes::Bytes;
use deltalake_core::logstore::{StorageConfig, default_logstore};
use deltalake_core::{DeltaTable, checkpoints};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use rayon::prelude::*;
use serde_json::json;

use super::{Content, Published, actions, contents};
use crate::error::{Error, Result};
use crate::state::Snapshot;
use crate::state::vacuum::GRACE;
use crate::store::{Objects, block_on};
use crate::time::{Clock, Period, Revision, Time};

pub const FOLDER: &str = "_delta_log";
const CHECKPOINT_EVERY: u64 = 50;
const CHECKPOINT: &str = "checkpoint.parquet";

fn path(version: u64, ending: &str) -> String {
    format!("{FOLDER}/{version:020}.{ending}")
}

/// Writes the snapshot's Delta commits, and says whether any was missing. If `is_new`, all are.
pub fn write_missing(objects: &Objects, snapshot: &Snapshot, is_new: bool) -> Result<bool> {
    let written = snapshot.published.par_iter().map(|(folder, table)| {
        let Some(text) = &table.newest else { return Ok(false) };
        let version = table.commits - 1;
        let commit = format!("{folder}/{}", path(version, "json"));
        if !is_new && objects.get(&commit, None)?.is_some_and(|found| found == text.as_bytes()) {
            return Ok(false);
        }
        objects.replace(&commit, text.clone().into())?;
        if version > 0 && version.is_multiple_of(CHECKPOINT_EVERY) {
            checkpoint(objects, folder, table, &contents(snapshot)[folder], snapshot.revision)?;
            trim(objects, folder)?;
        }
        Ok(true)
    });
    written.try_reduce(|| false, |one, other| Ok(one || other))
}

fn checkpoint(
    objects: &Objects,
    folder: &str,
    table: &Published,
    content: &Content<'_>,
    revision: Revision,
) -> Result<()> {
    let files = content.table.files(objects, &[Period::ALL])?;
    let entries: Vec<_> = files.into_iter().map(|file| (file, None)).chain(content.open_entries(table)).collect();
    let whole = actions::commit(table, revision, true, &[], &entries)?;
    let bytes = block_on(as_checkpoint(whole)).map_err(Error::io(format!("checkpoint {}", objects.name(folder))))?;
    let version = table.commits - 1;
    objects.replace(&format!("{folder}/{}", path(version, CHECKPOINT)), bytes)?;
    let pointer = json!({"version": version, "size": entries.len() + 3});
    objects.replace(&format!("{folder}/{FOLDER}/_last_checkpoint"), pointer.to_string().into())
}

/// A checkpoint does not hold its own version, so that of a table with one commit serves for any.
async fn as_checkpoint(commit: String) -> Result<Bytes, Box<dyn StdError + Send + Sync>> {
    let memory = Arc::new(InMemory::new());
    memory.put(&path(0, "json").into(), commit.into()).await?;
    let log = default_logstore(memory.clone(), memory.clone(), &"memory:///".parse()?, &StorageConfig::default());
    let mut table = DeltaTable::new(log);
    table.load().await?;
    checkpoints::create_checkpoint(&table, None).await?;
    Ok(memory.get(&path(0, CHECKPOINT).into()).await?.bytes().await?)
}

/// Deletes what lies before the newest checkpoint that every reader has had time to see.
fn trim(objects: &Objects, folder: &str) -> Result<()> {
    let (listed, before) = (objects.list(&format!("{folder}/{FOLDER}"))?, Clock::System.now() - GRACE);
    let old = listed.iter().filter(|meta| Time::from(meta.last_modified) <= before);
    let old: Vec<_> = old.map(|meta| meta.location.to_string()).collect();
    let newest = old.iter().filter(|path| path.ends_with(CHECKPOINT)).max().cloned();
    objects.delete(
        &old.into_iter().filter(|path| Some(path) < newest.as_ref() || path.ends_with(".tmp")).collect::<Vec<_>>(),
    )
}
