//! Go's tables that give a number for each instruction of a function.

/// The value at `offset` bytes into the function. Offsets are stored in units of `quantum` bytes.
pub(super) fn value_at(table: &[u8], quantum: u8, offset: u64) -> Option<i32> {
    let mut bytes = table.iter();
    let mut varint = || {
        let mut value = 0u32;
        for shift in (0..32).step_by(7) {
            let byte = bytes.next()?;
            value |= u32::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Some(value);
            }
        }
        None
    };
    // Pairs of a zigzag change of value and the distance for which it then holds.
    let (mut value, mut end) = (-1i32, 0u64);
    while end <= offset {
        let change = varint().filter(|&change| change != 0 || end == 0)?;
        let change = (change >> 1).cast_signed() ^ -(change & 1).cast_signed();
        value = value.checked_add(change)?;
        let distance = varint().filter(|&distance| distance != 0)?;
        end = end.checked_add(u64::from(distance) * u64::from(quantum))?;
    }
    Some(value)
}
