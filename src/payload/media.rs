//! A media part, reduced to one hash and an estimated token cost.

use base64::Engine as _;
use twox_hash::XxHash3_64;

use super::json::{self, Cursor, Kind};

/// Enough base64 to reach a JPEG's dimensions behind its EXIF data.
const HEADER_CHARS: usize = 128 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modality {
    Image,
    Video,
    /// Audio and documents, whose length cannot be told without decoding them.
    Other,
}

impl Modality {
    /// The modality of the content-part field `key`, if it holds media.
    pub fn of_key(key: &[u8]) -> Option<Self> {
        match key {
            b"image_url" | b"image" | b"image_embeds" | b"source" => Some(Self::Image),
            b"video_url" | b"video" => Some(Self::Video),
            b"input_audio" | b"audio_url" | b"file" | b"file_data" | b"file_id" | b"file_url" => {
                Some(Self::Other)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Media {
    pub hash: u64,
    pub tokens: u32,
}

/// What each kind of media is taken to cost.
#[derive(Clone, Debug)]
pub struct MediaCosts {
    pixels_per_token: u64,
    unknown_image_pixels: u64,
    video_tokens: u32,
    other_tokens: u32,
}

impl Default for MediaCosts {
    fn default() -> Self {
        Self {
            pixels_per_token: 1024,
            unknown_image_pixels: 640 * 360,
            video_tokens: 4500,
            other_tokens: 750,
        }
    }
}

impl MediaCosts {
    pub(super) fn measure(&self, modality: Modality, content: &[u8]) -> Media {
        let tokens = match modality {
            Modality::Image => {
                let pixels = pixels_of(content).unwrap_or(self.unknown_image_pixels);
                (pixels / self.pixels_per_token).clamp(1, 1 << 20) as u32
            }
            Modality::Video => self.video_tokens,
            Modality::Other => self.other_tokens,
        };
        Media { hash: XxHash3_64::oneshot(content), tokens }
    }
}

/// Appends a media field's URL or data to `out`, and tells whether that is plain text.
pub(super) fn read_content(cursor: &mut Cursor, out: &mut Vec<u8>) -> json::Result<bool> {
    if cursor.peek()? == Kind::String {
        return cursor.string_into(out).map(|()| false);
    }
    let mut is_text = false;
    cursor.object(|cursor, key| match key {
        b"url" | b"data" | b"file_data" | b"file_id" => cursor.string_into(out),
        b"media_type" => {
            is_text = cursor.string()?.is_some_and(|kind| kind.starts_with(b"text/"));
            Ok(())
        }
        _ => cursor.skip(),
    })?;
    Ok(is_text)
}

/// Reads the size from the header of an inline image.
fn pixels_of(content: &[u8]) -> Option<u64> {
    let encoded = match content.strip_prefix(b"data:") {
        Some(url) => &url[memchr::memchr(b',', url)? + 1..],
        None => content,
    };
    let head = &encoded[..encoded.len().min(HEADER_CHARS) & !3];
    let header = base64::engine::general_purpose::STANDARD.decode(head).ok()?;
    let size = imagesize::blob_size(&header).ok()?;
    (size.width as u64).checked_mul(size.height as u64).filter(|&pixels| pixels > 0)
}
