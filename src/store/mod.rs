//! Bytes at rest. A file is durable before a commit names it, never changes, and is checked against
//! its checksums whenever it is read.

mod bucket;
mod cache;
mod draft;
mod encode;
mod file;
mod local;
pub mod log;
mod objects;
mod pick;
mod reader;
mod transaction;

pub use bucket::Bucket;
pub use cache::CacheOptions;
pub use encode::{Encoder, Layout, Rows, Shuffled};
pub use file::DataFile;
pub use objects::{Objects, block_on};
pub use reader::{Pages, Reader};
pub use transaction::Transaction;
