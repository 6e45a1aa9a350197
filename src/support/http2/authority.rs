//! Replaces the value of `:authority` in HPACK header blocks (RFC 7541), without decoding them.
//!
//! Every field keeps its representation, so h2's dynamic table gains the same entries as the
//! client's. The new value is one byte, so no entry grows and h2 evicts none that the client still
//! has. Only an empty value would grow, and encoders send that as the static table's first entry.

/// The static table has `:authority`, with an empty value, at this index.
const STATIC_INDEX: usize = 1;
const FIRST_DYNAMIC_INDEX: usize = 62;
const NAME: &[u8] = b":authority";
const HUFFMAN_NAME: &[u8] = b"\xb8\x3b\x53\x39\xec\x32\x7d\x7f";
/// The string "x", after its length.
const NEW_VALUE: &[u8] = b"\x01x";

#[derive(Debug, Default)]
pub struct AuthorityFilter {
    /// A bit for each entry of the dynamic table, newest first, which is set if it is an
    /// `:authority`. A table of 4,096 bytes, the most that we allow, has at most 128 entries.
    dynamic_entries: u128,
}

impl AuthorityFilter {
    /// Appends the filtered `block` to `out`. `None` if the block is malformed.
    pub fn filter(&mut self, mut block: &[u8], out: &mut Vec<u8>) -> Option<()> {
        while let Some(&first) = block.first() {
            let field = block;
            let read_so_far = |rest: &[u8]| &field[..field.len() - rest.len()];
            match first {
                // A whole field from a table.
                0x80.. => {
                    if take_integer(&mut block, 7)? != STATIC_INDEX {
                        out.extend(read_so_far(block));
                    }
                }
                // A new size for the dynamic table.
                0x20..0x40 => {
                    take_integer(&mut block, 5)?;
                    out.extend(read_so_far(block));
                }
                // A literal value, after a name or a name's index.
                _ => {
                    let joins_table = first >= 0x40;
                    let is_authority =
                        self.take_name(&mut block, if joins_table { 6 } else { 4 })?;
                    let name = read_so_far(block);
                    take_string(&mut block)?;
                    match is_authority {
                        true => out.extend(name.iter().chain(NEW_VALUE)),
                        false => out.extend(read_so_far(block)),
                    }
                    if joins_table {
                        self.dynamic_entries = self.dynamic_entries << 1 | u128::from(is_authority);
                    }
                }
            }
        }
        Some(())
    }

    /// Tells whether the name is `:authority`.
    fn take_name(&self, block: &mut &[u8], prefix_bits: u8) -> Option<bool> {
        Some(match take_integer(block, prefix_bits)? {
            0 => matches!(take_string(block)?, (false, NAME) | (true, HUFFMAN_NAME)),
            index @ ..FIRST_DYNAMIC_INDEX => index == STATIC_INDEX,
            index => {
                self.dynamic_entries.unbounded_shr((index - FIRST_DYNAMIC_INDEX) as u32) & 1 == 1
            }
        })
    }
}

/// Like h2, it refuses an integer of more than five bytes.
fn take_integer(block: &mut &[u8], prefix_bits: u8) -> Option<usize> {
    let full = (1 << prefix_bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Returns whether the string is Huffman-coded, and its bytes as they are.
fn take_string<'a>(block: &mut &'a [u8]) -> Option<(bool, &'a [u8])> {
    let is_huffman = *block.first()? >= 0x80;
    let length = take_integer(block, 7)?;
    Some((is_huffman, block.split_off(..length)?))
}
