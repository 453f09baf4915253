//! What the standard library lacks for local files.

use std::fs::File;
use std::io;
use std::path::Path;

use bytes::Bytes;
use rustix::buffer::spare_capacity;

/// Any number of threads may share the file. Gives fewer than `length` bytes only where it ends.
/// The standard library would first fill the buffer with zeros.
pub fn read_at(file: &File, start: u64, length: usize) -> io::Result<Bytes> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let at = start + bytes.len() as u64;
        if rustix::io::retry_on_intr(|| rustix::io::pread(file, spare_capacity(&mut bytes), at))? == 0 {
            break;
        }
    }
    bytes.truncate(length);
    Ok(bytes.into())
}

/// Turns on or off writing straight to the disk, which only Linux does this way.
pub fn set_direct(file: &File, is_direct: bool) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::fs::fcntl_setfl(file, if is_direct { rustix::fs::OFlags::DIRECT } else { rustix::fs::OFlags::empty() })?;
    #[cfg(not(target_os = "linux"))]
    let _ = (file, is_direct);
    Ok(())
}

/// Has the system fetch the first `length` bytes of a file while we do something else. It is only a hint.
pub fn read_ahead(path: &Path, length: u64) {
    #[cfg(target_os = "linux")]
    if let Ok(file) = File::open(path) {
        // The system takes no more than its own read-ahead at a time.
        const STEP: u64 = 128 << 10;
        let hint = |at| rustix::fs::fadvise(&file, at, std::num::NonZero::new(STEP), rustix::fs::Advice::WillNeed);
        let _ = (0..length).step_by(STEP as usize).try_for_each(hint);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (path, length);
}
