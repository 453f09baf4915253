//! What a run takes in: each source's new files.

use std::path::Path;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::Run;
use crate::error::{Error, Result};
use crate::ingest::discover::{self, Skip};
use crate::ingest::{Intake, ledger};
use crate::pipeline::Source;
use crate::state::schemas::SourceTables;

pub fn location_id(source: &Source) -> u64 {
    xxh3_64(
        std::path::absolute(&source.location)
            .ok()
            .filter(|_| !source.location.contains("://"))
            .unwrap_or(source.location.clone().into())
            .as_os_str()
            .as_encoded_bytes(),
    )
}

impl Run<'_> {
    pub(super) fn list(&self, rescan: bool) -> Result<Vec<Intake>> {
        let (objects, snapshot) = (&self.head.objects, &self.head.snapshot);
        let store = objects.location();
        let listings = self.pipeline.sources.par_iter().map(|source| {
            let before = source.lookback.filter(|_| !rescan).map(|lookback| self.clock - lookback);
            discover::list(&source.location, &Skip { store: &store, before })
        });
        let listings = listings.collect::<Result<Vec<_>>>()?;
        let intakes = self.pipeline.sources.iter().zip(listings).map(|(source, listing)| {
            let state = snapshot.sources.get(&source.name).cloned().unwrap_or_default();
            let known = ledger::look_up(
                objects,
                &state.ledger,
                &SourceTables::new(&source.name, &state).ledger,
                snapshot.seed,
                &listing.files,
            )?;
            let mut intake = Intake::new(source, listing.files, known);
            intake
                .findings
                .problems
                .extend(listing.unlisted.iter().map(|(path, cause)| format!("{path} cannot be listed: {cause}")));
            if let Some(folder) = &listing.missing {
                if let Some(remedy) = self.mistake_in(source, folder, state.location) {
                    return Err(Error::Usage(format!(
                        "table {}: its location {} does not exist; {remedy}",
                        source.name,
                        folder.display()
                    )));
                }
                intake.findings.notices.push(format!(
                    "its location {} does not exist; if that is a mistake, correct it",
                    folder.display()
                ));
            }
            Ok(intake)
        });
        intakes.collect()
    }

    /// What to do about a missing folder, if it looks mistyped. A feed's folder may also appear only
    /// with its first file, or be cleared away once it is taken.
    fn mistake_in(&self, source: &Source, folder: &Path, last_used: Option<u64>) -> Option<String> {
        let name = folder.file_name()?.to_string_lossy();
        let siblings =
            std::fs::read_dir(folder.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")));
        let is_unclaimed = |other: &str| {
            self.pipeline.sources.iter().all(|source| !Path::new(&source.location).iter().any(|part| part == other))
        };
        let is_alike = |other: &String| {
            strsim::normalized_damerau_levenshtein(&other.to_lowercase(), &name.to_lowercase()) > 0.7
                && is_unclaimed(other)
        };
        let has_parent = siblings.is_ok();
        let folders = siblings.into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
        match folders.map(|entry| entry.file_name().to_string_lossy().into_owned()).find(is_alike) {
            _ if last_used == Some(location_id(source)) => None,
            Some(alike) => Some(format!("did you mean {alike}? If not, create the folder")),
            None => (!has_parent || last_used.is_some()).then(|| "correct it, or create the folder".into()),
        }
    }
}
