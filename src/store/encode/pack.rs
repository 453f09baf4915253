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

/// With the width a constant, and loops short enough to unroll, the compiler knows where every value goes.
fn pack_at<const WIDTH: usize>(values: &[u64; GROUP], page: &mut Vec<u8>) {
    let mut words = [0u64; WIDTH];
    macro_rules! put_eights {
        ($($first:literal)*) => { $(for at in $first..$first + 8 {
            let (word, used) = (at * WIDTH / 64, at * WIDTH % 64);
            words[word] |= values[at] << used;
            if used + WIDTH > 64 {
                words[word + 1] |= values[at] >> (64 - used);
            }
        })* };
    }
    put_eights!(0 8 16 24 32 40 48 56);
    page.extend(words.map(u64::to_le_bytes).as_flattened());
}

fn pack(values: &[u64; GROUP], width: u32, page: &mut Vec<u8>) {
    macro_rules! at_widths {
        ($($width:literal)*) => { match width { $($width => pack_at::<$width>(values, page),)* _ => {} } };
    }
    at_widths!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37
        38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63 64);
}

const BLOCK: usize = GROUP * BLOCK_GROUPS;

fn deltas_header(count: usize, first: i64, page: &mut Vec<u8>) {
    [BLOCK, BLOCK_GROUPS, count].into_iter().for_each(|count| varint(count as u64, page));
    zigzag(first, page);
}

/// As [`deltas`], for `count` times one `value`.
pub fn constant(value: i64, count: usize, page: &mut Vec<u8>) {
    deltas_header(count, value, page);
    page.resize(page.len() + count.saturating_sub(1).div_ceil(BLOCK) * (1 + BLOCK_GROUPS), 0);
}

/// `DELTA_BINARY_PACKED`. The differences of `narrow` integers wrap at 32 bits.
pub fn deltas(values: &[i64], narrow: bool, page: &mut Vec<u8>) {
    deltas_header(values.len(), values.first().copied().unwrap_or(0), page);
    let mut block = [0; BLOCK];
    for (before, after) in values.chunks(BLOCK).zip(values.get(1..).unwrap_or_default().chunks(BLOCK)) {
        let (steps, padding) = block.split_at_mut(after.len());
        for ((step, before), after) in steps.iter_mut().zip(before).zip(after) {
            let wide = after.wrapping_sub(*before);
            *step = if narrow { i64::from(wide as i32) } else { wide }.cast_unsigned();
        }
        // Counters are common, and this test of them takes vector instructions.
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
