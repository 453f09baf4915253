//! Blocking, counted access to the objects of one store, wherever it is.

use std::future::Future;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use bytes::Bytes;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tokio::runtime::Runtime;

use super::local::{DurableFolder, create_folder};
use super::{Bucket, CacheOptions};
use crate::error::{Error, Result};

pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("the system can start threads"));

/// Waits for I/O or a DataFusion plan from the engine's blocking code.
pub fn block_on<F: Future>(future: F) -> F::Output {
    RUNTIME.block_on(future)
}

/// What was asked of the store. Reads from a local folder or the cache are not requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub requests: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

#[derive(Clone, Debug)]
pub struct Objects {
    store: Arc<dyn ObjectStore>,
    pub url: Arc<str>,
    /// Set for a local store, whose files are read in place.
    pub(super) folder: Option<Arc<PathBuf>>,
    pub(super) cache: Option<Arc<CacheOptions>>,
    traffic: Arc<Mutex<Traffic>>,
}

impl Objects {
    pub fn new(store: Arc<dyn ObjectStore>, url: &str) -> Self {
        Self { store, url: url.into(), folder: None, cache: None, traffic: Arc::default() }
    }

    pub fn open(location: &str, create: bool, cache: CacheOptions) -> Result<Self> {
        if let Some(bucket) = Bucket::connect(location)? {
            let prefix = Path::parse(&bucket.prefix)
                .map_err(|cause| Error::Usage(format!("cannot use {}: {cause}", bucket.url)))?;
            return Ok(Self {
                cache: Some(Arc::new(cache)),
                ..Self::new(Arc::new(PrefixStore::new(bucket.store, prefix)), &bucket.url)
            });
        }
        let failed = || format!("open the store {location}");
        let folder =
            std::path::absolute(location.strip_prefix("file://").unwrap_or(location)).map_err(Error::io(failed()))?;
        if create {
            create_folder(&folder).map_err(Error::io(failed()))?;
        } else if !folder.is_dir() {
            return Err(Error::Usage(format!(
                "there is no store at {location}; check the path, or make one with `latecomer run`"
            )));
        }
        let store = DurableFolder::new(&folder).map_err(Error::io(failed()))?;
        Ok(Self { folder: Some(Arc::new(folder)), ..Self::new(Arc::new(store), location) })
    }

    pub fn local_folder(&self) -> Option<&std::path::Path> {
        self.folder.as_deref().map(PathBuf::as_path)
    }

    /// What opens the same store from any working directory.
    pub fn location(&self) -> String {
        self.local_folder().map_or(self.url.to_string(), |folder| folder.display().to_string())
    }

    pub fn name(&self, path: &str) -> String {
        format!("{}/{path}", self.url.trim_end_matches('/'))
    }

    /// The traffic since the last call.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.traffic.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn count(&self, requests: usize, read: usize, written: usize) {
        let mut traffic = self.traffic.lock().unwrap_or_else(PoisonError::into_inner);
        traffic.requests += requests as u64;
        traffic.bytes_read += read as u64;
        traffic.bytes_written += written as u64;
    }

    /// `None` if there is no such object.
    pub fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let options = object_store::GetOptions { range: range.map(Into::into), ..Default::default() };
        let got = block_on(async { self.store.get_opts(&Path::from(path), options).await?.bytes().await });
        self.count(1, got.as_ref().map_or(0, Bytes::len), 0);
        match got {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            got => got.map(Some).map_err(Error::io(format!("read {}", self.name(path)))),
        }
    }

    pub(super) async fn put(&self, path: &str, payload: PutPayload, mode: PutMode) -> object_store::Result<()> {
        self.count(1, 0, payload.content_length());
        self.store.put_opts(&Path::from(path), payload, mode.into()).await.map(drop)
    }

    /// Writes a small object whole, over any that has its path.
    pub fn replace(&self, path: &str, content: Bytes) -> Result<()> {
        block_on(self.put(path, content.into(), PutMode::Overwrite))
            .map_err(Error::io(format!("write {}", self.name(path))))
    }

    pub fn list(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        let listed: Vec<_> = block_on(self.store.list(Some(&Path::from(folder))).try_collect())
            .map_err(Error::io(format!("list {}", self.url)))?;
        self.count(1 + listed.len() / 1000, 0, 0);
        Ok(listed)
    }

    /// An object that is already gone counts as deleted.
    pub fn delete(&self, paths: &[String]) -> Result<()> {
        self.count(paths.len(), 0, 0);
        self.cache.iter().for_each(|cache| paths.iter().for_each(|path| cache.remove(path)));
        let deletions = futures::stream::iter(paths).map(|path| async move {
            // S3 deletes by POST, which the client does not repeat when it meets a connection that the server has closed.
            let location = Path::from(path.as_str());
            match self.store.delete(&location).or_else(|_| self.store.delete(&location)).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                deleted => deleted.map_err(Error::io(format!("delete {}", self.name(path)))),
            }
        });
        block_on(deletions.buffer_unordered(16).try_collect())
    }

    pub fn trim_cache(&self) {
        self.cache.iter().for_each(|cache| cache.trim());
    }

    /// The same store, read from the bucket itself.
    pub fn uncached(&self) -> Self {
        Self { cache: None, ..self.clone() }
    }
}
