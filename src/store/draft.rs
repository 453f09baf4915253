//! A data file until it is durable. For a local store its bytes go to disk as they are made, so that
//! they take no memory; a bucket takes a file in one request.

use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use bytes::Bytes;
use object_store::PutMode;

use super::Objects;
use super::local::Staged;

/// Small enough to stay in the processor's cache.
const PIECE_BYTES: usize = 256 << 10;
/// Each is a request to the disk itself.
const UNCACHED_PIECE_BYTES: usize = 1 << 20;
const WAITING_PIECES: usize = 8;

pub enum Draft {
    Disk(OnDisk),
    Memory(Vec<Bytes>),
}

/// The first error is reported when the transaction is flushed, as a bucket's is.
pub enum OnDisk {
    Cached(io::Result<Staged>),
    /// Such writes wait for the disk, so a thread of its own makes them.
    Uncached(SyncSender<Bytes>, JoinHandle<io::Result<Staged>>),
}

impl Draft {
    /// A large file that will not soon be read again is quicker to write past the system's cache, and
    /// then pushes no state out of it.
    pub fn new(objects: &Objects, path: &str, is_uncached: bool) -> Self {
        let Some(target) = objects.local_folder().map(|folder| folder.join(path)) else {
            return Self::Memory(Vec::new());
        };
        if !is_uncached {
            return Self::Disk(OnDisk::Cached(Staged::new(target)));
        }
        let (pieces, waiting) = sync_channel::<Bytes>(WAITING_PIECES);
        let writer = std::thread::Builder::new().spawn(move || {
            let mut staged = Staged::new(target)?;
            waiting.iter().try_for_each(|piece| staged.extend_uncached(&piece)).map(|()| staged)
        });
        Self::Disk(writer.map_or_else(|error| OnDisk::Cached(Err(error)), |writer| OnDisk::Uncached(pieces, writer)))
    }

    /// The size of every piece but the last.
    pub fn piece_bytes(&self) -> usize {
        if let Self::Disk(OnDisk::Uncached(..)) = self { UNCACHED_PIECE_BYTES } else { PIECE_BYTES }
    }

    pub fn extend(&mut self, piece: Bytes) {
        match self {
            Self::Memory(pieces) => pieces.push(piece),
            Self::Disk(OnDisk::Cached(outcome)) => {
                if let Some(error) = outcome.as_mut().ok().and_then(|staged| staged.extend(&piece).err()) {
                    *outcome = Err(error);
                }
            }
            // A writer that has stopped gives its error at the end.
            Self::Disk(OnDisk::Uncached(pieces, _)) => drop(pieces.send(piece)),
        }
    }

    /// The most memory that it holds of a file of `size` bytes.
    pub fn held_bytes(&self, size: u64) -> u64 {
        match self {
            Self::Disk(OnDisk::Cached(_)) => 0,
            Self::Disk(OnDisk::Uncached(..)) => size.min((WAITING_PIECES * UNCACHED_PIECE_BYTES) as u64),
            Self::Memory(_) => size,
        }
    }
}

impl OnDisk {
    /// Makes the file durable, under its name.
    pub fn place(self) -> io::Result<()> {
        let staged = match self {
            Self::Cached(staged) => staged,
            Self::Uncached(pieces, writer) => {
                drop(pieces);
                writer.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))
            }
        };
        staged?.place(&PutMode::Overwrite)
    }
}
