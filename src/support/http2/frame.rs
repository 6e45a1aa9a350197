//! The head of an HTTP/2 frame (RFC 9113, section 4.1).

pub const HEAD_BYTES: usize = 9;

pub const HEADERS: u8 = 0x1;
pub const RST_STREAM: u8 = 0x3;
pub const CONTINUATION: u8 = 0x9;

pub const END_HEADERS: u8 = 0x4;
pub const PADDED: u8 = 0x8;
pub const PRIORITY: u8 = 0x20;

#[derive(Clone, Copy, Debug)]
pub struct Head {
    /// The payload's length in bytes.
    pub length: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

impl Head {
    /// `None` if `bytes` is too short.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let &[high, middle, low, kind, flags, ref stream @ ..] =
            bytes.first_chunk::<HEAD_BYTES>()?;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        Some(Self { length, kind, flags, stream: u32::from_be_bytes(*stream) & u32::MAX >> 1 })
    }

    pub fn write(self, out: &mut Vec<u8>) {
        out.extend(&(self.length as u32).to_be_bytes()[1..]);
        out.extend([self.kind, self.flags]);
        out.extend(self.stream.to_be_bytes());
    }
}

/// Moves bytes from the front of `input` until `buffer` has `length`. True once it has.
pub fn fill(buffer: &mut Vec<u8>, length: usize, input: &mut &[u8]) -> bool {
    let (taken, rest) = input.split_at(length.saturating_sub(buffer.len()).min(input.len()));
    buffer.extend_from_slice(taken);
    *input = rest;
    buffer.len() >= length
}
