//! Local copies of a bucket's data files. Names are unique and files never change, so a copy cannot
//! be stale, and every failure here is ignored: it costs only another download.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::SystemTime;

use bytes::Bytes;

/// Where and how much of a bucket's store is kept on local disk.
#[derive(Clone, Debug)]
pub struct CacheOptions {
    /// The folder; it may be shared by several stores.
    pub folder: PathBuf,
    /// The most that the folder holds after a commit.
    pub max_bytes: u64,
}

impl Default for CacheOptions {
    /// 20 GB in the user's cache folder.
    fn default() -> Self {
        let base = std::env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache")));
        Self { folder: base.unwrap_or_else(std::env::temp_dir).join("latecomer/files"), max_bytes: 20_000_000_000 }
    }
}

/// Marks our files, so that trimming never touches others in a folder that the user chose.
const ENDING: &str = ".latecomer";

impl CacheOptions {
    fn place(&self, path: &str) -> PathBuf {
        self.folder.join(format!("{}{ENDING}", path.rsplit('/').next().unwrap_or(path)))
    }

    pub(super) fn get(&self, path: &str) -> Option<File> {
        let file = File::open(self.place(path)).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    pub(super) fn put<'a>(&self, path: &str, content: impl IntoIterator<Item = &'a Bytes>) -> Option<File> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder).ok()?;
        let mut staged = tempfile::Builder::new().suffix(ENDING).tempfile_in(&self.folder).ok()?;
        content.into_iter().try_for_each(|bytes| staged.write_all(bytes)).ok()?;
        staged.persist(self.place(path)).ok()
    }

    pub(super) fn remove(&self, path: &str) {
        let _ = fs::remove_file(self.place(path));
    }

    /// Removes the files used longest ago until the rest fit.
    pub(super) fn trim(&self) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let ours = entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(ENDING));
        let mut files: Vec<_> = ours
            .filter_map(|entry| entry.metadata().and_then(|meta| Ok((meta.modified()?, meta.len(), entry.path()))).ok())
            .collect();
        files.sort_unstable_by(|a, b| b.cmp(a));
        let mut kept = 0;
        for (_, size, path) in files {
            kept += size;
            if kept > self.max_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }
}
