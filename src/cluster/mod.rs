//! Runs batch plans on Apache DataFusion Ballista. A plan names the files of one revision and the
//! store's URL, and no credential: each server reads the store with its own. Only the client commits.

mod client;
mod codec;
mod scan;
mod servers;

pub(crate) use client::Client;
pub use servers::{ExecutorOptions, serve_executor, serve_scheduler};

/// The largest plan or batch that travels. A plan lists its files, at about 200 bytes each.
const MESSAGE_BYTES: u32 = 512 << 20;
