//! A data file's bytes on their way out: in pieces that lie on block boundaries, both in memory and
//! in the file, and with a checksum noted for every block.

use std::io;

use bytes::Bytes;

use crate::store::draft::Draft;

pub const BLOCK: usize = 4096;

/// Processors have instructions for a CRC, which make it several times quicker than a hash.
pub fn block_checksum(block: &[u8]) -> [u8; 4] {
    crc32fast::hash(block).to_le_bytes()
}

/// Bytes that start on a block boundary.
struct Piece {
    padded: Vec<u8>,
    start: usize,
}

impl Piece {
    fn new(capacity: usize) -> Self {
        let mut padded = Vec::with_capacity(capacity + BLOCK);
        let start = (padded.as_ptr() as usize).wrapping_neg() % BLOCK;
        padded.resize(start, 0);
        Self { padded, start }
    }

    fn bytes(&self) -> &[u8] {
        &self.padded[self.start..]
    }
}

pub struct Body {
    draft: Draft,
    unsent: Piece,
    /// How many of its bytes have their checksums.
    summed: usize,
    length: u64,
    checksums: Vec<u8>,
}

impl Body {
    pub fn new(draft: Draft) -> Self {
        Self { unsent: Piece::new(draft.piece_bytes()), draft, summed: 0, length: 0, checksums: Vec::new() }
    }

    /// Blocks are summed as they fill, while they are in the processor's cache.
    fn extend(&mut self, mut bytes: &[u8]) {
        let whole = self.draft.piece_bytes();
        self.length += bytes.len() as u64;
        while !bytes.is_empty() {
            let (fitting, rest) = bytes.split_at(bytes.len().min(whole - self.unsent.bytes().len()));
            self.unsent.padded.extend(fitting);
            let filled = self.unsent.bytes()[self.summed..].as_chunks::<BLOCK>().0;
            self.checksums.extend(filled.iter().flat_map(|block| block_checksum(block)));
            (self.summed, bytes) = (self.summed + filled.len() * BLOCK, rest);
            if self.summed == whole {
                let Piece { padded, start } = std::mem::replace(&mut self.unsent, Piece::new(0));
                self.draft.extend(Bytes::from(padded).slice(start..));
                (self.unsent, self.summed) = (Piece::new(whole), 0);
            }
        }
    }

    /// Adds Parquet's `ending`, with `attachment` and the checksums before its footer. Gives the whole
    /// file, the body's length and the tail.
    pub fn finish(mut self, ending: &[u8], attachment: &[u8]) -> (Draft, u64, Vec<u8>) {
        // Parquet's offsets count from the start of the file, so its footer can move.
        let length = ending[ending.len() - 8..][..4].iter().rfold(0, |length, &byte| length << 8 | usize::from(byte));
        let (page_index, footer) = ending.split_at(ending.len() - length - 8);
        self.extend(page_index);
        self.extend(attachment);
        self.checksums.extend(self.unsent.bytes()[self.summed..].chunks(BLOCK).flat_map(block_checksum));
        let tail = [&self.checksums, footer].concat();
        self.draft.extend([self.unsent.bytes(), &tail].concat().into());
        (self.draft, self.length, tail)
    }
}

impl io::Write for Body {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
