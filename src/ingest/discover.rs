//! Lists a source's landing files, in path order. No name is too odd to list, and a folder that
//! cannot be read is reported without stopping the rest.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use chrono::{Days, Months, NaiveDate, NaiveTime};
use futures::StreamExt;
use futures::stream::BoxStream;
use globset::{GlobBuilder, GlobMatcher};
use object_store::{GetOptions, ObjectMeta, ObjectStore};
use rayon::prelude::*;
use walkdir::WalkDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::store::{Bucket, block_on};
use crate::time::{Clock, Span, Time};

/// How long a file must be unchanged before a last line with no line end is taken.
const STILL: Span = Span(2_000_000);

enum Place {
    Local(PathBuf),
    Remote(Arc<dyn ObjectStore>, Box<ObjectMeta>),
}

pub struct LandingFile {
    /// Within the location.
    pub path: String,
    pub size: u64,
    pub modified: Time,
    /// Changes whenever the content may have.
    pub version: u64,
    pub is_still: bool,
    place: Place,
}

#[derive(Default)]
pub struct Listing {
    pub files: Vec<LandingFile>,
    /// What could not be listed, and why.
    pub unlisted: Vec<(String, String)>,
    /// The local folder, if it does not exist.
    pub missing: Option<PathBuf>,
}

/// What a listing leaves out, beyond the names that are never input.
pub struct Skip<'a> {
    /// The store, in case it lies inside the location.
    pub store: &'a str,
    /// Date folders that end before this.
    pub before: Option<Time>,
}

fn is_input(name: &str) -> bool {
    !name.starts_with(['.', '_'])
        && ![".tmp", ".part", ".inprogress", ".crc"].iter().any(|ending| name.ends_with(ending))
}

/// A location's folder, and the pattern that its files must match if it has one.
fn split_glob(location: &str) -> Result<(&str, Option<GlobMatcher>)> {
    let Some(wild) = location.find(['*', '?', '[', '{']).filter(|_| !Path::new(location).exists()) else {
        return Ok((location, None));
    };
    let (folder, pattern) = location.split_at(location[..wild].rfind('/').map_or(0, |slash| slash + 1));
    let glob = GlobBuilder::new(pattern.trim_end_matches('/')).literal_separator(true).build();
    Ok((
        folder,
        Some(
            glob.map_err(|cause| Error::Usage(format!("the location is not a valid pattern: {cause}")))?
                .compile_matcher(),
        ),
    ))
}

pub fn list(location: &str, skip: &Skip<'_>) -> Result<Listing> {
    let (folder, pattern) = split_glob(location)?;
    let mut listing = match Bucket::connect(folder)? {
        Some(bucket) => list_bucket(&bucket, skip)?,
        None => list_folder(
            Path::new(if folder.is_empty() { "." } else { folder.strip_prefix("file://").unwrap_or(folder) }),
            skip,
        ),
    };
    // A pattern that matches a folder takes all that is in it.
    listing.files.retain(|file| {
        pattern.as_ref().is_none_or(|pattern| Path::new(&file.path).ancestors().any(|path| pattern.is_match(path)))
    });
    listing.files.par_sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(listing)
}

fn list_folder(root: &Path, skip: &Skip<'_>) -> Listing {
    let mut listing = Listing::default();
    if root.try_exists().is_ok_and(|exists| !exists) {
        return Listing { missing: Some(root.to_owned()), ..listing };
    }
    let relative = |path: &Path| {
        let within = path.strip_prefix(root).ok().filter(|within| !within.as_os_str().is_empty());
        let chunks = within.map_or(path.file_name().unwrap_or_default(), Path::as_os_str).as_bytes().utf8_chunks();
        chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect::<String>()
    };
    let store = Path::new(skip.store).canonicalize().ok();
    let wanted = |entry: &walkdir::DirEntry| {
        let skipped = || {
            is_past(&relative(entry.path()), skip.before)
                || store.is_some() && entry.path().canonicalize().ok() == store
        };
        entry.depth() == 0
            || is_input(&entry.file_name().to_string_lossy()) && !(entry.file_type().is_dir() && skipped())
    };
    let mut paths = Vec::new();
    for entry in WalkDir::new(root).follow_links(true).into_iter().filter_entry(wanted) {
        match entry {
            Ok(entry) => paths.extend(entry.file_type().is_file().then(|| entry.into_path())),
            // A file that was deleted meanwhile, a link to nothing, or a link back up.
            Err(error) if error.io_error().is_none_or(|cause| cause.kind() == io::ErrorKind::NotFound) => {}
            Err(error) => listing.unlisted.push((error.path().map(relative).unwrap_or_default(), error.to_string())),
        }
    }
    let now = Clock::System.now();
    listing.files.par_extend(paths.into_par_iter().filter_map(|path| {
        let meta = path.metadata().ok()?;
        let stamps = [meta.size().cast_signed(), meta.mtime(), meta.mtime_nsec(), meta.ctime(), meta.ctime_nsec()];
        let (modified, version) = (
            Time(meta.mtime().saturating_mul(1_000_000)) + Span(meta.mtime_nsec() / 1000),
            xxh3_64(stamps.map(i64::to_le_bytes).as_flattened()),
        );
        Some(LandingFile {
            path: relative(&path),
            size: meta.size(),
            modified,
            version,
            is_still: is_still(now, modified),
            place: Place::Local(path),
        })
    }));
    listing
}

fn is_still(now: Time, modified: Time) -> bool {
    (now - modified).0.saturating_abs() >= STILL.0
}

fn list_bucket(bucket: &Bucket, skip: &Skip<'_>) -> Result<Listing> {
    let root = if bucket.prefix.is_empty() { String::new() } else { format!("{}/", bucket.prefix) };
    let store = format!("{}/", skip.store.trim_end_matches('/'));
    let (mut listing, mut folders, now) = (Listing::default(), vec![root.clone()], Clock::System.now());
    while let Some(folder) = folders.pop() {
        // Below a day's folder there is nothing more to leave out.
        let listed = bucket.list(&folder, skip.before.is_none() || dated(&folder[root.len()..]).len() >= 3)?;
        folders.extend(listed.folders.into_iter().filter(|folder| !is_past(&folder[root.len()..], skip.before)));
        let unreachable =
            listed.unreachable.into_iter().map(|key| key.get(root.len()..).unwrap_or_default().to_owned());
        listing.unlisted.extend(
            unreachable
                .map(|key| (key, "its key has '//', '..' or a control character; copy it to a plain name".to_owned())),
        );
        for meta in listed.objects {
            let Some(path) = meta.location.as_ref().get(root.len()..).map(str::to_owned) else { continue };
            if meta.size > 0
                && path.split('/').all(is_input)
                && !format!("{}/{path}", bucket.url.trim_end_matches('/')).starts_with(&store)
            {
                let (size, modified, version) = (
                    meta.size,
                    meta.last_modified.into(),
                    xxh3_64(format!("{:?}", (meta.size, meta.last_modified, &meta.e_tag)).as_bytes()),
                );
                let place = Place::Remote(bucket.store.clone(), Box::new(meta));
                listing.files.push(LandingFile {
                    path,
                    size,
                    modified,
                    version,
                    is_still: is_still(now, modified),
                    place,
                });
            }
        }
    }
    Ok(listing)
}

/// The year, month and day, as far as a folder's path gives them: `2026/03/01`, `dt=2026-03-01`, `year=2026/month=3`.
fn dated(folder: &str) -> Vec<u32> {
    let mut date = Vec::new();
    for part in folder.split('/') {
        let (name, value) = part.rsplit_once('=').unwrap_or(("", part));
        let numbers = match value.len() {
            8 if value.bytes().all(|byte| byte.is_ascii_digit()) => vec![&value[..4], &value[4..6], &value[6..]],
            _ => value.split(['-', 'T']).collect(),
        };
        let numbers: Vec<u32> = numbers.into_iter().map_while(|number| number.parse().ok()).collect();
        let is_next_unit = name.is_empty()
            || ["year", "month", "day"].get(date.len()).is_some_and(|unit| name.eq_ignore_ascii_case(unit));
        match numbers.as_slice() {
            [2000..=2099, _, ..] if date.is_empty() => date = numbers,
            [number] if is_next_unit && (!date.is_empty() || (2000..=2099).contains(number)) => date.push(*number),
            _ if date.is_empty() => {}
            _ => break,
        }
    }
    date
}

fn is_past(folder: &str, before: Option<Time>) -> bool {
    let day = |year: u32, month, day| NaiveDate::from_ymd_opt(year as i32, month, day);
    let end = before.and_then(|_| match dated(folder)[..] {
        [year] => day(year + 1, 1, 1),
        [year, month] => day(year, month, 1)?.checked_add_months(Months::new(1)),
        [year, month, date, ..] => day(year, month, date)?.checked_add_days(Days::new(1)),
        [] => None,
    });
    end.is_some_and(|end| Some(end.and_time(NaiveTime::MIN).and_utc().into()) <= before)
}

impl LandingFile {
    pub fn is_remote(&self) -> bool {
        matches!(self.place, Place::Remote(..))
    }

    /// Its content as it was listed: bytes appended since are for the next run.
    pub fn open(&self) -> io::Result<Box<dyn Read + Send>> {
        Ok(match &self.place {
            Place::Local(path) => Box::new(File::open(path)?.take(self.size)),
            Place::Remote(store, meta) => Box::new(Download {
                store: store.clone(),
                meta: *meta.clone(),
                at: 0,
                ahead: None,
                chunk: Bytes::new(),
            }),
        })
    }

    pub fn local_path(&self) -> Option<&Path> {
        if let Place::Local(path) = &self.place { Some(path) } else { None }
    }
}

/// Reads an object by ranges, so that a pause between batches cannot time a request out.
struct Download {
    store: Arc<dyn ObjectStore>,
    meta: ObjectMeta,
    at: u64,
    ahead: Option<BoxStream<'static, object_store::Result<Bytes>>>,
    chunk: Bytes,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const RANGE: u64 = 16 << 20;
        while self.chunk.is_empty() && self.at < self.meta.size {
            let (store, meta) = (self.store.clone(), self.meta.clone());
            let ranges = self.ahead.get_or_insert_with(|| {
                let get = move |start: u64| {
                    let options = GetOptions {
                        range: Some((start..meta.size.min(start + RANGE)).into()),
                        if_match: meta.e_tag.clone(),
                        ..Default::default()
                    };
                    let (store, location) = (store.clone(), meta.location.clone());
                    async move {
                        tokio::spawn(async move { store.get_opts(&location, options).await?.bytes().await }).await?
                    }
                };
                futures::stream::iter((0..self.meta.size).step_by(RANGE as usize)).map(get).buffered(2).boxed()
            });
            self.chunk = block_on(ranges.next()).ok_or(io::ErrorKind::TimedOut)?.map_err(io::Error::other)?;
            self.at += self.chunk.len() as u64;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}
