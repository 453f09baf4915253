//! Parquet's two bit-packed encodings, a whole page at a time.

/// Values that are packed together: whatever their width, they fill whole words.
const GROUP: usize = 64;
const BLOCK_GROUPS: usize = 4;

fn varint(mut value: u64, page: &mut Vec<u8>) {
    while value >= 0x80 {
        page.push(value as u8 | 0x80);
        value >>= 7;
    }
    page.push(value as u8);
}

fn zigzag(value: i64, page: &mut Vec<u8>) {
    varint((value << 1 ^ value >> 63).cast_unsigned(), page);
}

pub fn width_of(greatest: u64) -> u32 {
    u64::BITS - greatest.leading_zeros()
}

/// The loop has no branch, since the widths of real data cannot be predicted.
fn pack(values: &[u64; GROUP], width: u32, page: &mut Vec<u8>) {
    if width == 0 {
        return;
    }
    let (mut words, mut word, mut bits) = ([[0; 8]; GROUP], 0, 0);
    for &value in values {
        let used = bits % 64;
        word |= value << used;
        words[(bits / 64) as usize % GROUP] = word.to_le_bytes();
        word = std::hint::select_unpredictable(used + width >= 64, value >> 1 >> (63 - used), word);
        bits += width;
    }
    page.extend(words[..width as usize].as_flattened());
}

/// `DELTA_BINARY_PACKED`. The differences of `narrow` integers wrap at 32 bits.
pub fn deltas(values: &[i64], narrow: bool, page: &mut Vec<u8>) {
    const BLOCK: usize = GROUP * BLOCK_GROUPS;
    [BLOCK, BLOCK_GROUPS, values.len()].into_iter().for_each(|count| varint(count as u64, page));
    zigzag(values.first().copied().unwrap_or(0), page);
    let mut block = [0; BLOCK];
    for (before, after) in values.chunks(BLOCK).zip(values.get(1..).unwrap_or_default().chunks(BLOCK)) {
        let (steps, padding) = block.split_at_mut(after.len());
        for ((step, before), after) in steps.iter_mut().zip(before).zip(after) {
            let wide = after.wrapping_sub(*before);
            *step = if narrow { i64::from(wide as i32) } else { wide }.cast_unsigned();
        }
        // Constants and counters are common, and this test of them takes vector instructions.
        if steps.iter().fold(0, |differences, step| differences | step ^ steps[0]) == 0 {
            zigzag(steps[0].cast_signed(), page);
            page.extend([0; BLOCK_GROUPS]);
            continue;
        }
        let least = steps.iter().fold(i64::MAX, |least, step| least.min(step.cast_signed()));
        steps.iter_mut().for_each(|step| *step = step.wrapping_sub(least.cast_unsigned()));
        padding.fill(0);

        let groups = block.as_chunks::<GROUP>().0;
        let widths: [_; BLOCK_GROUPS] =
            std::array::from_fn(|group| width_of(groups[group].iter().fold(0, |all, step| all | step)));
        zigzag(least, page);
        page.extend(widths.map(|width| width as u8));
        groups.iter().zip(widths).for_each(|(group, width)| pack(group, width, page));
    }
}

/// The run-length and bit-packing hybrid, as one run of either kind.
pub fn hybrid(values: &[u32], width: u32, page: &mut Vec<u8>) {
    let Some(first) = values.first() else { return };
    if values.iter().fold(0, |differences, value| differences | value ^ first) == 0 {
        varint((values.len() as u64) << 1, page);
        page.extend(&first.to_le_bytes()[..width.div_ceil(8) as usize]);
        return;
    }
    let octets = values.len().div_ceil(8);
    varint((octets as u64) << 1 | 1, page);
    let end = page.len() + octets * width as usize;
    for values in values.chunks(GROUP) {
        let mut group = [0; GROUP];
        group.iter_mut().zip(values).for_each(|(wide, value)| *wide = u64::from(*value));
        pack(&group, width, page);
    }
    page.truncate(end);
}
