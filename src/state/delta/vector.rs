//! Deletion vectors for a view with too many open rows to rewrite. Our readers cancel rows by key;
//! Delta's need their positions, which are found by reading only the pages that removals fall in.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake_core::kernel::{DeletionVectorDescriptor, StorageType};
use rayon::prelude::*;
use roaring::{RoaringBitmap, RoaringTreemap};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Published;
use crate::columns::{keys, micros};
use crate::error::{Error, Result};
use crate::keymap::{Key, KeyMap};
use crate::state::{Timeline, TimelineShape};
use crate::store::{DataFile, Reader, Transaction};
use crate::time::Time;

const MAGIC: u32 = 1_681_511_377;
/// A file is a version byte, a length, the magic number with the bitmap, and a CRC.
const BITMAP_AT: u64 = 9;
const FRAME_BYTES: u64 = 9;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Vector {
    /// Its `rows` are those that it hides.
    pub file: DataFile,
    id: Uuid,
}

impl Vector {
    pub fn descriptor(&self) -> DeletionVectorDescriptor {
        DeletionVectorDescriptor {
            storage_type: StorageType::UuidRelativePath,
            path_or_inline_dv: z85::encode(self.id.as_bytes()),
            offset: Some(1),
            size_in_bytes: (self.file.size - FRAME_BYTES) as i32,
            cardinality: self.file.rows.cast_signed(),
        }
    }

    fn read(&self, tx: &Transaction) -> Result<RoaringTreemap> {
        let bytes = Reader::open(&tx.objects, &self.file)?.bytes(BITMAP_AT..self.file.size)?;
        RoaringTreemap::deserialize_from(&bytes[..]).map_err(Error::io(format!("read {}", self.file.path)))
    }

    fn write(tx: &Transaction, folder: &str, hidden: &RoaringTreemap) -> Result<Self> {
        let (mut data, mut crc) = (MAGIC.to_le_bytes().to_vec(), flate2::Crc::new());
        hidden.serialize_into(&mut data).map_err(Error::io("write a deletion vector"))?;
        crc.update(&data);
        let content = [&[1][..], &(data.len() as u32).to_be_bytes(), &data, &crc.sum().to_be_bytes()].concat();
        let (id, file) = tx.write_vector(folder, content.into());
        Ok(Self { file: DataFile { rows: hidden.len(), ..file }, id })
    }
}

/// The removals that some vector does not yet know of.
struct Removals {
    /// For each key, the newest layer that removes it.
    layers: KeyMap<u32>,
    /// Ascending.
    times: Vec<i64>,
}

impl Removals {
    fn read(tx: &Transaction, timeline: &Timeline, shape: &TimelineShape) -> Result<Self> {
        let (mut batches, mut follows_new_rows, schema) = (Vec::new(), false, shape.stored_removals()?);
        for (layer, (rows, removals)) in timeline.layers().enumerate() {
            if let Some(file) = removals.filter(|file| follows_new_rows || tx.has_written(file)) {
                batches.extend(Reader::open(&tx.objects, file)?.rows(&schema)?.into_iter().map(|rows| (layer, rows)));
            }
            follows_new_rows |= rows.is_some_and(|file| tx.has_written(file));
        }
        let count = batches.iter().map(|(_, removals)| removals.num_rows()).sum();
        let mut found = Self { layers: KeyMap::new(count), times: Vec::new() };
        for (layer, removals) in batches {
            found.layers.extend(keys(&removals, 1).map(|key| (key, layer as u32)));
            found.times.extend(micros(removals.column(0)).chunk_by(PartialEq::eq).map(|same| same[0]));
        }
        found.times.sort_unstable();
        found.times.dedup();
        Ok(found)
    }

    fn cancel(&self, key: Key, layer: usize) -> bool {
        self.layers.get(key).is_some_and(|&newest| newest as usize > layer)
    }

    fn any_between(&self, from: Time, to: Time) -> bool {
        self.times.get(self.times.partition_point(|&time| time < from.0)).is_some_and(|&time| time <= to.0)
    }
}

/// The vectors of the timeline's files, given those that the last commit published.
pub(super) fn update(
    tx: &Transaction,
    timeline: &Timeline,
    shape: &TimelineShape,
    was: &Published,
) -> Result<BTreeMap<String, Vector>> {
    let (removals, floor) = (Removals::read(tx, timeline, shape)?, timeline.floor.unwrap_or(Time::MIN));
    let schema = Arc::new(shape.schema.project(&[shape.time, shape.key, shape.key + 1])?);
    let files: Vec<_> = timeline.layers().enumerate().filter_map(|(layer, (rows, _))| Some((layer, rows?))).collect();
    let updated = files.into_par_iter().map(|(layer, file)| {
        let old = was.vectors.get(&file.path);
        let has_expired = file.times.from < floor && (timeline.floor != was.floor || tx.has_written(file));
        if !has_expired && !removals.any_between(file.times.from, file.times.to) {
            return Ok(old.map(|old| (file.path.clone(), old.clone())));
        }
        let mut hidden = old.map(|old| old.read(tx)).transpose()?.unwrap_or_default();
        let (reader, mut ranges) = (Reader::open(&tx.objects, file)?, Vec::new());
        for (times, rows) in reader.pages(schema.field(0).name())?.bounds {
            if times.to < floor {
                hidden.insert_range(rows.start as u64..rows.end as u64);
            } else if times.from < floor || removals.any_between(times.from, times.to) {
                ranges.push(rows);
            }
        }
        let mut positions = ranges.iter().cloned().flatten();
        for rows in reader.rows_in(&schema, &ranges)? {
            let each = micros(rows.column(0)).iter().zip(keys(&rows, 1)).zip(&mut positions);
            let gone = each.filter(|((time, key), _)| Time(**time) < floor || removals.cancel(*key, layer));
            let gone = RoaringBitmap::from_sorted_iter(gone.map(|(_, position)| position as u32)).expect("they ascend");
            hidden |= RoaringTreemap::from_bitmaps([(0, gone)].into_iter().filter(|(_, gone)| !gone.is_empty()));
        }
        let is_same = hidden.len() == old.map_or(0, |old| old.file.rows);
        let vector = if is_same { old.cloned() } else { Some(Vector::write(tx, &shape.folder, &hidden)?) };
        Ok(vector.map(|vector| (file.path.clone(), vector)))
    });
    updated.filter_map(Result::transpose).collect()
}
