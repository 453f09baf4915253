//! A local folder as an [`ObjectStore`] whose writes survive a power cut, which `object_store`'s own
//! do not: content is synced before it has its name, and the folder after.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path as FilePath, PathBuf};

use async_trait::async_trait;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use tempfile::TempPath;

use super::encode::BLOCK;
use crate::disk;

#[derive(Debug)]
pub struct DurableFolder(LocalFileSystem);

impl DurableFolder {
    pub fn new(root: &FilePath) -> Result<Self> {
        LocalFileSystem::new_with_prefix(root).map(Self)
    }
}

/// Creates a folder and its parents so that they survive a power cut.
pub fn create_folder(folder: &FilePath) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    let parent = folder.parent().unwrap_or(folder);
    create_folder(parent)?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists || !folder.is_dir() => Err(error),
        _ => File::open(parent)?.sync_all(),
    }
}

/// A file that does not have its name yet, and is removed if it never gets it.
pub struct Staged {
    file: File,
    path: TempPath,
    target: PathBuf,
    length: u64,
}

impl Staged {
    pub fn new(target: PathBuf) -> io::Result<Self> {
        create_folder(target.parent().unwrap_or(&target))?;
        // The name is one that listings show, so that vacuum finds what a crash leaves.
        let path = PathBuf::from(format!("{}.{}.tmp", target.display(), uuid::Uuid::new_v4().simple()));
        Ok(Self { file: File::create_new(&path)?, path: TempPath::try_from_path(path)?, target, length: 0 })
    }

    pub fn extend(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.length)?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    /// Past the system's cache. Where the file system or the bytes' alignment rules that out, through it;
    /// an error with another cause comes again.
    pub fn extend_uncached(&mut self, bytes: &[u8]) -> io::Result<()> {
        let is_whole_blocks = bytes.len().is_multiple_of(BLOCK);
        let mut write = |is_direct| disk::set_direct(&self.file, is_direct).and_then(|()| self.extend(bytes));
        if is_whole_blocks { write(true).or_else(|_| write(false)) } else { write(false) }
    }

    pub fn place(self, mode: &PutMode) -> io::Result<()> {
        self.file.sync_data()?;
        if *mode == PutMode::Create {
            fs::hard_link(&self.path, &self.target)?;
            drop(self.path);
        } else {
            self.path.persist(&self.target)?;
        }
        File::open(self.target.parent().unwrap_or(&self.target))?.sync_all()
    }
}

fn write(target: PathBuf, payload: &PutPayload, mode: &PutMode) -> io::Result<()> {
    let mut staged = Staged::new(target)?;
    payload.iter().try_for_each(|bytes| staged.extend(bytes))?;
    staged.place(mode)
}

#[async_trait]
impl ObjectStore for DurableFolder {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let target = self.0.path_to_filesystem(location)?;
        match tokio::task::spawn_blocking(move || write(target, &payload, &options.mode)).await? {
            Ok(()) => Ok(PutResult { e_tag: None, version: None }),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::AlreadyExists { path: location.to_string(), source: error.into() })
            }
            Err(error) => Err(Error::Generic { store: "disk", source: error.into() }),
        }
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        Err(Error::NotSupported { source: "a multipart upload would not be durable".into() })
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.0.get_opts(location, options).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.0.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.0.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.copy_opts(from, to, options).await
    }
}

impl std::fmt::Display for DurableFolder {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(out)
    }
}
