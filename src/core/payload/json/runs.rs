//! Copies the text of a JSON string many bytes at a time.

use wide::u8x32;

/// What each byte stands for after a backslash, or else 0. A table mispredicts no branch.
pub const UNESCAPED: [u8; 256] = {
    let (escaped, meant) = (b"ntrbf\"\\/", b"\n\t\r\x08\x0C\"\\/");
    let (mut table, mut at) = ([0; 256], 0);
    while at < escaped.len() {
        table[escaped[at] as usize] = meant[at];
        at += 1;
    }
    table
};

/// Appends what comes before the first quote, backslash or control character, and returns the rest.
#[inline(always)]
pub fn take_plain<'a>(mut bytes: &'a [u8], mut out: Option<&mut Vec<u8>>) -> &'a [u8] {
    while let Some(window) = bytes.first_chunk::<32>() {
        let stops = stops_in(window);
        // A copy of a fixed size and a cut are faster than a copy of the right size.
        out.iter_mut().for_each(|out| out.extend_from_slice(window));
        if stops != 0 {
            let plain = stops.trailing_zeros() as usize;
            out.iter_mut().for_each(|out| out.truncate(out.len() - (window.len() - plain)));
            return &bytes[plain..];
        }
        bytes = &bytes[window.len()..];
    }
    let is_plain = |byte: &&u8| !matches!(byte, b'"' | b'\\' | ..0x20);
    let (plain, rest) = bytes.split_at(bytes.iter().take_while(is_plain).count());
    out.iter_mut().for_each(|out| out.extend_from_slice(plain));
    rest
}

/// Like `take_plain`, but also decodes escapes of one letter, and may stop early. Code and quoted
/// JSON have several in each block, and one search then finds them all.
pub fn take_simply_escaped<'a>(mut bytes: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
    const BLOCK: usize = 64;
    while let Some(window) = bytes.first_chunk::<{ 2 * BLOCK }>() {
        let (halves, _) = window.as_chunks();
        let mut stops = u64::from(stops_in(&halves[0])) | u64::from(stops_in(&halves[1])) << 32;
        let (start, mut escapes, mut used) = (out.len(), 0, BLOCK);
        out.extend_from_slice(window);
        let decoded = &mut out[start..][..2 * BLOCK];
        while stops != 0 {
            let at = stops.trailing_zeros() as usize;
            let (b'\\', unescaped @ 1..) = (window[at], UNESCAPED[usize::from(window[at + 1])])
            else {
                out.truncate(start + at - escapes);
                return &bytes[at..];
            };
            // What follows moves up, over the backslash.
            decoded[at - escapes..][..BLOCK].copy_from_slice(&window[at + 1..][..BLOCK]);
            decoded[at - escapes] = unescaped;
            (escapes, used) = (escapes + 1, used.max(at + 2));
            stops &= !(0b11 << at);
        }
        out.truncate(start + used - escapes);
        bytes = &bytes[used..];
    }
    bytes
}

/// A bit for each quote, backslash or control character.
#[inline(always)]
fn stops_in(window: &[u8; 32]) -> u32 {
    let lanes = u8x32::from(*window);
    let stops = lanes.simd_eq(u8x32::splat(b'"'))
        | lanes.simd_eq(u8x32::splat(b'\\'))
        | lanes.min(u8x32::splat(0x1F)).simd_eq(lanes);
    stops.to_bitmask()
}
