//! A data file until it is durable. For a local store its bytes go to disk as they are made, so that
//! they take no memory; a bucket takes a file in one request.

use std::io;

use bytes::Bytes;

use super::Objects;
use super::local::Staged;

pub enum Draft {
    /// Or the first error, which is reported when the transaction is flushed, as a bucket's is.
    Disk(io::Result<Staged>),
    Memory(Vec<Bytes>),
}

impl Draft {
    pub fn new(objects: &Objects, path: &str) -> Self {
        objects.local_folder().map_or(Self::Memory(Vec::new()), |folder| Self::Disk(Staged::new(folder.join(path))))
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        match self {
            Self::Memory(pieces) => pieces.push(Bytes::copy_from_slice(bytes)),
            Self::Disk(Ok(staged)) => {
                if let Err(error) = staged.extend(bytes) {
                    *self = Self::Disk(Err(error));
                }
            }
            Self::Disk(Err(_)) => {}
        }
    }
}
