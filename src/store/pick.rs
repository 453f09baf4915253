//! Picks rows out of a 64-bit column without decoding it: where it is a plain array, only the blocks
//! that hold them are read, and where it is a constant, none.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, Decimal128Array, make_array};
use arrow::datatypes::DataType;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use parquet::basic::{Compression, Encoding, Type};
use parquet::file::statistics::Statistics;

use super::Reader;
use crate::error::Result;

/// Reading through a gap of fewer rows is cheaper than another read.
const GAP_ROWS: usize = 1024;

/// A column in one row group.
enum Stored {
    Constant(i64),
    /// Where its first value is in the file.
    Plain(u64),
}

pub struct Picker<'a> {
    reader: &'a Reader,
    metadata: &'a ArrowReaderMetadata,
    /// For each row group, the wanted rows by their numbers in it.
    wanted: Vec<Vec<Range<usize>>>,
    rows: usize,
}

impl<'a> Picker<'a> {
    /// `ranges` ascend and do not overlap.
    pub fn new(reader: &'a Reader, metadata: &'a ArrowReaderMetadata, ranges: &[Range<usize>]) -> Self {
        let mut end = 0;
        let wanted = metadata.metadata().row_groups().iter().map(|group| {
            let start = end;
            end += group.num_rows() as usize;
            let inside = ranges[ranges.partition_point(|range| range.end <= start)..].iter();
            inside
                .take_while(|range| range.start < end)
                .map(|range| range.start.max(start) - start..range.end.min(end) - start)
                .collect()
        });
        Self { reader, metadata, wanted: wanted.collect(), rows: ranges.iter().map(Range::len).sum() }
    }

    fn stored(&self, group: usize, leaf: usize) -> Option<Stored> {
        let file = self.metadata.metadata();
        let chunk = file.row_group(group).column(leaf);
        if let Some(Statistics::Int64(bounds)) = chunk.statistics()
            && let Some(&only) = bounds.min_opt().filter(|&least| Some(least) == bounds.max_opt())
        {
            return Some(Stored::Constant(only));
        }
        let [page] = file.offset_index()?[group][leaf].page_locations().as_slice() else { return None };
        let is_plain = chunk.compression() == Compression::UNCOMPRESSED
            && chunk.encodings().all(|encoding| [Encoding::PLAIN, Encoding::RLE].contains(&encoding));
        let end = page.offset + i64::from(page.compressed_page_size);
        is_plain.then(|| Stored::Plain((end - chunk.num_values() * 8).cast_unsigned()))
    }

    /// The wanted rows of the file's column `root`, or `None` if it must be decoded.
    pub fn pick(&self, root: usize) -> Result<Option<ArrayRef>> {
        let (leaves, kind) = (self.metadata.parquet_schema(), self.metadata.schema().field(root).data_type());
        let leaf = (0..leaves.num_columns()).find(|&leaf| leaves.get_column_root_idx(leaf) == root).filter(|&leaf| {
            let leaf = leaves.column(leaf);
            leaf.physical_type() == Type::INT64 && leaf.max_def_level() == 0
        });
        let is_known =
            matches!(kind, DataType::Int64 | DataType::UInt64 | DataType::Timestamp(..) | DataType::Decimal128(..));
        let groups = self.wanted.iter().enumerate().filter(|(_, wanted)| !wanted.is_empty());
        let groups: Option<Vec<_>> = groups.map(|(group, wanted)| Some((self.stored(group, leaf?)?, wanted))).collect();
        let Some(groups) = groups.filter(|_| is_known) else { return Ok(None) };

        let mut values = Vec::with_capacity(self.rows);
        for (stored, wanted) in groups {
            match stored {
                Stored::Constant(only) => {
                    values.resize(values.len() + wanted.iter().map(Range::len).sum::<usize>(), only)
                }
                Stored::Plain(at) => self.read(at, wanted, &mut values)?,
            }
        }
        Ok(Some(match kind {
            DataType::Decimal128(..) => Arc::new(
                Decimal128Array::from_iter_values(values.into_iter().map(i128::from)).with_data_type(kind.clone()),
            ),
            _ => make_array(ArrayData::builder(kind.clone()).len(self.rows).add_buffer(values.into()).build()?),
        }))
    }

    fn read(&self, at: u64, wanted: &[Range<usize>], values: &mut Vec<i64>) -> Result<()> {
        for near in wanted.chunk_by(|range, next| next.start - range.end < GAP_ROWS) {
            let (first, end) = (near[0].start, near[near.len() - 1].end);
            let bytes = self.reader.bytes(at + first as u64 * 8..at + end as u64 * 8)?;
            let stored = bytes.as_chunks().0;
            for range in near {
                match &stored[range.start - first..range.end - first] {
                    [only] => values.push(i64::from_le_bytes(*only)),
                    run => values.extend(run.iter().copied().map(i64::from_le_bytes)),
                }
            }
        }
        Ok(())
    }
}
