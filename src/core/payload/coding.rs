//! Undoes the compression and the wide encodings in which engines accept a body.

use std::io::{self, Read, Write};

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use ruzstd::decoding::StreamingDecoder;

/// The size of the buffers through which a body is unpacked.
const BUFFER_BYTES: usize = 32 << 10;
/// A zstd decoder holds a window of the size that the frame names. Level 19 names 8 MiB.
const MAX_ZSTD_WINDOW_BYTES: u64 = 32 << 20;
const BYTE_ORDER_MARK: u32 = 0xFEFF;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Gzip,
    Deflate,
    Zstd,
    Brotli,
    /// UTF-16 or UTF-32, which Python's JSON reader tells by the first bytes.
    Wide {
        unit_bytes: usize,
        is_big_endian: bool,
    },
}

#[derive(Debug, Default)]
pub struct Unpacked {
    pub bytes: Vec<u8>,
    /// False if the input broke off, or the output had no more room.
    pub is_whole: bool,
}

impl Coding {
    pub fn named(name: &str) -> Option<Self> {
        match &*name.trim().to_ascii_lowercase() {
            "gzip" | "x-gzip" => Some(Self::Gzip),
            "deflate" => Some(Self::Deflate),
            "zstd" => Some(Self::Zstd),
            "br" => Some(Self::Brotli),
            _ => None,
        }
    }

    /// The encoding of text that opens a JSON object, unless it is UTF-8.
    pub fn of_text(text: &[u8]) -> Option<Self> {
        let opens = |byte: &u8| *byte == b'{' || byte.is_ascii_whitespace();
        let (unit_bytes, is_big_endian) = match text {
            [0xFF, 0xFE, 0, 0, ..] => (4, false),
            [0, 0, 0xFE, 0xFF, ..] => (4, true),
            [0xFF, 0xFE, ..] => (2, false),
            [0xFE, 0xFF, ..] => (2, true),
            [first, 0, 0, 0, ..] if opens(first) => (4, false),
            [0, 0, 0, first, ..] if opens(first) => (4, true),
            [first, 0, ..] if opens(first) => (2, false),
            [0, first, ..] if opens(first) => (2, true),
            _ => return None,
        };
        Some(Self::Wide { unit_bytes, is_big_endian })
    }

    /// Unpacks for as long as `fits` allows the size so far.
    pub fn unpack(self, packed: &[u8], fits: impl FnMut(usize) -> bool) -> Unpacked {
        let mut out = Bounded { bytes: Vec::new(), fits };
        let is_whole = self.unpack_into(packed, &mut out).is_ok();
        Unpacked { bytes: out.bytes, is_whole }
    }

    fn unpack_into(self, mut packed: &[u8], out: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Gzip => copy(MultiGzDecoder::new(packed), out),
            Self::Deflate => copy(ZlibDecoder::new(packed), out),
            // This opening asks for a window of up to 1 GiB, which HTTP's `br` does not have.
            Self::Brotli if packed.first().is_some_and(|first| first & 0x7F == 0x11) => {
                Err(io::ErrorKind::InvalidData.into())
            }
            Self::Brotli => copy(brotli_decompressor::Decompressor::new(packed, BUFFER_BYTES), out),
            Self::Zstd => {
                while !packed.is_empty() {
                    let frame = StreamingDecoder::new_with_max_window_size(
                        &mut packed,
                        MAX_ZSTD_WINDOW_BYTES,
                    );
                    copy(frame.map_err(io::Error::other)?, out)?;
                }
                Ok(())
            }
            Self::Wide { unit_bytes, is_big_endian } => {
                let units = packed.chunks_exact(unit_bytes).map(|unit| {
                    let push = |code, &byte| code << 8 | u32::from(byte);
                    if is_big_endian {
                        unit.iter().fold(0, push)
                    } else {
                        unit.iter().rfold(0, push)
                    }
                });
                let units = units.skip_while(|&unit| unit == BYTE_ORDER_MARK);
                let mut out = io::BufWriter::with_capacity(BUFFER_BYTES, out);
                let mut write = |character: Option<char>| {
                    let character = character.unwrap_or(char::REPLACEMENT_CHARACTER);
                    out.write_all(character.encode_utf8(&mut [0; 4]).as_bytes())
                };
                match unit_bytes {
                    2 => char::decode_utf16(units.map(|unit| unit as u16))
                        .try_for_each(|character| write(character.ok()))?,
                    _ => units.map(char::from_u32).try_for_each(write)?,
                }
                out.flush()
            }
        }
    }
}

fn copy(mut decoder: impl Read, out: &mut impl Write) -> io::Result<()> {
    io::copy(&mut decoder, out).map(drop)
}

struct Bounded<F> {
    bytes: Vec<u8>,
    fits: F,
}

impl<F: FnMut(usize) -> bool> Write for Bounded<F> {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        if !(self.fits)(self.bytes.len() + more.len()) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
