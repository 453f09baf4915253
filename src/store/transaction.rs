//! The files of one commit in the making. They upload while the batch computes, and their names
//! start with the revision they are for, so vacuum can tell an orphan from work in progress.

use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use object_store::PutMode;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use super::draft::Draft;
use super::objects::RUNTIME;
use super::{DataFile, Encoder, Layout, Objects, Rows, block_on};
use crate::error::{Error, Result};
use crate::time::{Period, Revision, Time};

/// Encoded bytes that may wait for a slow store before writers pause.
const IN_FLIGHT_BYTES: u32 = 64 << 20;
/// And files that may wait for a slow disk.
const OPEN_FILES: u32 = 64;
/// A smaller file is not worth keeping out of the system's cache.
const UNCACHED_ROWS: usize = 1 << 12;
const VECTOR: &str = "deletion_vector_";

pub struct Transaction {
    pub objects: Objects,
    pub revision: Revision,
    /// The processing time of the command.
    pub clock: Time,
    /// Of the store's hashes.
    pub seed: u64,
    room: Arc<Semaphore>,
    uploads: Mutex<Vec<JoinHandle<Result<()>>>>,
    written: Mutex<Vec<String>>,
}

impl Transaction {
    pub fn new(objects: &Objects, revision: Revision, clock: Time, seed: u64) -> Self {
        let room = Arc::new(Semaphore::new(IN_FLIGHT_BYTES as usize));
        Self {
            objects: objects.clone(),
            revision,
            clock,
            seed,
            room,
            uploads: Mutex::default(),
            written: Mutex::default(),
        }
    }

    /// Starts writing a file, which can be read after [`Self::flush`].
    pub fn write(&self, folder: &str, rows: &Rows, layout: Layout, attachment: &[u8]) -> Result<DataFile> {
        self.close(self.open(folder, rows, layout)?, attachment)
    }

    /// Starts a file with its `first` rows. It can take more, and is lost unless it is closed.
    pub fn open(&self, folder: &str, first: &Rows, layout: Layout) -> Result<Encoder> {
        let path = format!("{folder}/{}-{}.parquet", self.revision, Uuid::new_v4().simple());
        let draft = Draft::new(&self.objects, &path, !layout.is_reread && first.len() >= UNCACHED_ROWS);
        Encoder::new(path, first, layout, draft)
    }

    pub fn close(&self, file: Encoder, attachment: &[u8]) -> Result<DataFile> {
        file.finish(attachment).map(|(file, draft)| self.upload(file, draft))
    }

    /// Starts writing a Delta deletion vector. Delta names it by a UUID, whose first half here is the revision.
    pub fn write_vector(&self, folder: &str, content: Bytes) -> (Uuid, DataFile) {
        let id = Uuid::from_u64_pair(self.revision.0, Uuid::new_v4().as_u64_pair().1);
        let (path, size, checksum) = (format!("{folder}/{VECTOR}{id}.bin"), content.len() as u64, xxh3_64(&content));
        let file = DataFile { path, size, body: 0, checksum, rows: 0, first: 0, times: Period::ALL };
        (id, self.upload(file, Draft::Memory(vec![content])))
    }

    fn upload(&self, file: DataFile, draft: Draft) -> DataFile {
        let (objects, path) = (self.objects.clone(), file.path.clone());
        self.written.lock().unwrap_or_else(PoisonError::into_inner).push(path.clone());
        let failure = format!("write {}", objects.name(&path));
        let share = draft.held_bytes(file.size).min(IN_FLIGHT_BYTES.into()) as u32;
        let share = if let Draft::Disk(_) = draft { share.max(IN_FLIGHT_BYTES / OPEN_FILES) } else { share };
        let permit = block_on(self.room.clone().acquire_many_owned(share));
        let upload = match draft {
            Draft::Disk(staged) => {
                objects.count(1, 0, file.size as usize);
                RUNTIME.spawn_blocking(move || {
                    let _permit = permit;
                    staged.place().map_err(Error::io(failure))
                })
            }
            Draft::Memory(pieces) => {
                if let Some(cache) = objects.cache.as_ref() {
                    cache.put(&path, &pieces);
                }
                RUNTIME.spawn(async move {
                    let (_permit, content) = (permit, pieces.into_iter().collect());
                    objects.put(&path, content, PutMode::Overwrite).await.map_err(Error::io(failure))
                })
            }
        };
        self.uploads.lock().unwrap_or_else(PoisonError::into_inner).push(upload);
        file
    }

    /// Waits until every file written so far is durable.
    pub fn flush(&self) -> Result<()> {
        // Held while waiting, so that a second caller cannot find nothing to wait for too soon.
        let mut uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        block_on(futures::future::join_all(uploads.drain(..)))
            .into_iter()
            .try_for_each(|upload| upload.map_err(Error::io("write a file"))?)
    }

    /// Whether `file` is one of this transaction's, and so perhaps not yet readable.
    pub fn has_written(&self, file: &DataFile) -> bool {
        Self::revision_of(&file.path) == Some(self.revision)
    }

    /// The paths written so far, which the caller now answers for.
    pub fn take_written(&self) -> Vec<String> {
        std::mem::take(&mut self.written.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The revision that a file in the store was written for.
    pub fn revision_of(path: &str) -> Option<Revision> {
        let name = path.rsplit('/').next()?;
        match name.strip_prefix(VECTOR) {
            Some(id) => Some(Revision(id.split('.').next()?.parse::<Uuid>().ok()?.as_u64_pair().0)),
            None => name.split(['-', '.']).next()?.parse().ok().map(Revision),
        }
    }
}

impl Drop for Transaction {
    /// Work that never reached its commit frees its space at once, which matters on a full disk.
    fn drop(&mut self) {
        let _ = self.flush();
        let _ = self.objects.delete(&self.take_written());
    }
}
