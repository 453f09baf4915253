//! An object store in memory that fails when it is told to.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use latecomer::object_store::memory::InMemory;
use latecomer::object_store::path::Path;
use latecomer::object_store::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The operation has no effect, and nor has any later one.
    DiesBefore,
    /// The operation takes effect and reports an error; no later one has any.
    DiesAfter,
    /// The operation takes effect and reports an error; later ones work.
    LosesReply,
}

#[derive(Clone, Debug)]
pub struct Faulty {
    pub inner: Arc<InMemory>,
    /// The number of the operation that fails, and how.
    fault: Option<(usize, Fault)>,
    started: Arc<AtomicUsize>,
    /// The operation that failed, once one has.
    pub struck: Arc<OnceLock<String>>,
    pub ignores_conditions: bool,
}

impl Faulty {
    /// Over a copy of `content`.
    pub fn new(content: &InMemory, fault: Option<(usize, Fault)>) -> Self {
        Self {
            inner: content.fork().into(),
            fault,
            started: Arc::default(),
            struck: Arc::default(),
            ignores_conditions: false,
        }
    }

    async fn perform<T>(&self, name: String, operation: impl Future<Output = Result<T>>) -> Result<T> {
        let number = self.started.fetch_add(1, SeqCst);
        match self.fault {
            Some((at, fault)) if number == at => {
                self.struck.get_or_init(|| name);
                if fault != Fault::DiesBefore {
                    let _ = operation.await;
                }
            }
            Some((at, fault)) if number > at && fault != Fault::LosesReply => {}
            _ => return operation.await,
        }
        Err(Error::Generic { store: "faulty", source: "an injected fault".into() })
    }
}

impl std::fmt::Display for Faulty {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("faulty")
    }
}

#[async_trait::async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let options = if self.ignores_conditions { PutOptions::default() } else { options };
        self.perform(format!("put {path}"), self.inner.put_opts(path, payload, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.perform(format!("get {path}"), self.inner.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move { store.perform(format!("delete {path}"), store.inner.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, listed) = (self.clone(), self.inner.list(prefix));
        futures::stream::once(async move { store.perform("list".into(), async { Ok(listed) }).await })
            .try_flatten()
            .boxed()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("the engine writes whole objects")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        unreachable!("the engine lists a store recursively")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("the engine copies nothing")
    }
}
