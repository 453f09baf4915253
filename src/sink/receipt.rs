//! What a store knows of a sink, for `status` and to spare an idle run a connection. The database
//! keeps the count that decides, so a receipt that is stale or lost costs nothing.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::state::folder;
use crate::store::Objects;
use crate::time::{Revision, Time};

#[derive(Default, Serialize, Deserialize)]
pub struct Receipt {
    /// A hash of where it delivers, without user or password.
    pub(super) target: u64,
    /// The newest revision that it is known to have, with that revision's processing time.
    pub revision: Revision,
    pub clock: Option<Time>,
    /// Revisions that were offered when it already had them.
    pub rejected: u64,
    /// Why the last attempt failed.
    pub error: Option<String>,
}

fn path(sink: &str) -> String {
    format!("{}.json", folder("_sinks", sink, ""))
}

impl Receipt {
    pub fn read(objects: &Objects, sink: &str) -> Result<Option<Self>> {
        Ok(objects.get(&path(sink), None)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub(super) fn write(&self, objects: &Objects, sink: &str) -> Result<()> {
        objects.replace(&path(sink), serde_json::json!(self).to_string().into())
    }
}
