//! A media part, reduced to one hash and an estimated token cost.

use base64::Engine as _;
use twox_hash::XxHash3_64;

use super::{
    MediaItem,
    audio::{AudioCost, AudioHints, Clip},
    json::{self, Cursor, Kind},
};

/// Enough base64 to reach a JPEG's dimensions behind its EXIF data.
const HEADER_CHARS: usize = 128 * 1024;
/// Engines scale larger media down, and a header can claim any size.
const MAX_IMAGE_TOKENS: u64 = 1 << 15;
const MAX_CLIP_TOKENS: u64 = 1 << 18;
/// The cost of a document, and of audio that nothing says how to estimate: 30 s of audio.
const OTHER_TOKENS: u64 = 750;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modality {
    Audio,
    Image,
    Video,
    Document,
}

/// The kinds of media in a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Modalities(u8);

impl Modalities {
    pub fn add(&mut self, modality: Modality) {
        self.0 |= 1 << modality as u8;
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The metric label, as the Go picker writes it. Documents are left out.
    pub fn label(self) -> &'static str {
        [
            "none",
            "audio",
            "image",
            "audio,image",
            "video",
            "audio,video",
            "image,video",
            "audio,image,video",
        ][usize::from(self.0 & 0b111)]
    }
}

impl Modality {
    /// The modality of the content-part field `key`, if it holds media.
    pub fn of_key(key: &[u8]) -> Option<Self> {
        match key {
            b"image_url" | b"image" | b"image_embeds" | b"source" => Some(Self::Image),
            b"video_url" | b"video" => Some(Self::Video),
            b"input_audio" | b"audio_url" => Some(Self::Audio),
            b"file" | b"file_data" | b"file_id" | b"file_url" => Some(Self::Document),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Media {
    pub hash: u64,
    modality: Modality,
    pixels: Option<u64>,
    clip: Option<Clip>,
}

impl Media {
    pub(super) fn new(modality: Modality, content: &[u8]) -> Self {
        let pixels = if modality == Modality::Image { pixels_of(content) } else { None };
        let clip = (modality == Modality::Audio).then(|| Clip::of(base64_of(content)?)).flatten();
        Self { hash: XxHash3_64::oneshot(content), modality, pixels, clip }
    }

    /// `None` for a document, which no encoder reads.
    pub(super) fn item(self, costs: &MediaCosts) -> Option<MediaItem> {
        let Self { hash, modality, .. } = self;
        let item = MediaItem { hash, modality, tokens: costs.tokens(self) };
        (modality != Modality::Document).then_some(item)
    }
}

/// What an image, or one frame of a video, costs.
#[derive(Clone, Copy, Debug)]
pub struct FrameCost {
    pub fixed_tokens: Option<u64>,
    pub pixels_per_token: u64,
    pub default_pixels: u64,
}

impl FrameCost {
    fn tokens(&self, pixels: Option<u64>) -> u64 {
        let by_size = pixels.unwrap_or(self.default_pixels) / self.pixels_per_token;
        self.fixed_tokens.unwrap_or(by_size).max(1)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Sampling {
    Sampled { fps: f64, frames_per_patch: u64 },
    Strided { default_source_fps: f64, stride: u64 },
}

impl Sampling {
    pub const USUAL_FPS: f64 = 2.0;
}

#[derive(Clone, Copy, Debug)]
pub struct VideoCost {
    pub frame: FrameCost,
    pub sampling: Sampling,
    pub min_frames: u64,
    pub max_frames: u64,
    pub default_seconds: f64,
    pub max_tokens: u64,
}

/// The properties that a client declares for the videos in its request.
#[derive(Clone, Copy, Debug, Default)]
pub struct VideoHints {
    pub seconds: Option<f64>,
    pub fps: Option<f64>,
    pub pixels: Option<u64>,
}

impl VideoCost {
    fn tokens(&self, hints: VideoHints) -> u64 {
        let seconds = hints.seconds.unwrap_or(self.default_seconds);
        let bounded = |frames: u64| frames.max(self.min_frames).min(self.max_frames);
        let frames = match self.sampling {
            Sampling::Sampled { fps, frames_per_patch } => {
                bounded((seconds * fps) as u64) / frames_per_patch
            }
            Sampling::Strided { default_source_fps, stride } => {
                bounded((seconds * hints.fps.unwrap_or(default_source_fps)) as u64 / stride)
            }
        };
        frames.saturating_mul(self.frame.tokens(hints.pixels)).min(self.max_tokens)
    }
}

/// The settings for estimating the tokens of each kind of media.
#[derive(Clone, Copy, Debug)]
pub struct MediaCosts {
    pub image: FrameCost,
    pub video: VideoCost,
    /// `None` unless the config sets it.
    pub audio: Option<AudioCost>,
    pub hints: VideoHints,
    pub audio_hints: AudioHints,
}

impl Default for MediaCosts {
    fn default() -> Self {
        let frame =
            FrameCost { fixed_tokens: None, pixels_per_token: 1024, default_pixels: 640 * 360 };
        let video = VideoCost {
            frame,
            sampling: Sampling::Sampled { fps: Sampling::USUAL_FPS, frames_per_patch: 1 },
            min_frames: 0,
            max_frames: u64::MAX,
            default_seconds: 10.0,
            max_tokens: u64::MAX,
        };
        let (hints, audio_hints) = Default::default();
        Self { image: frame, video, audio: None, hints, audio_hints }
    }
}

impl MediaCosts {
    /// The estimated tokens of an image and of a video whose sizes are unknown.
    pub fn usual_tokens(&self) -> (u32, u32) {
        [Modality::Image, Modality::Video].map(|kind| self.tokens(Media::new(kind, b""))).into()
    }

    pub(super) fn tokens(&self, media: Media) -> u32 {
        (match media.modality {
            Modality::Image => self.image.tokens(media.pixels).min(MAX_IMAGE_TOKENS),
            Modality::Video => self.video.tokens(self.hints).clamp(1, MAX_CLIP_TOKENS),
            Modality::Audio if self.audio.is_some() || self.audio_hints != Default::default() => {
                let tokens = self.audio.unwrap_or_default().tokens(media.clip, self.audio_hints);
                tokens.clamp(1, MAX_CLIP_TOKENS)
            }
            Modality::Audio | Modality::Document => OTHER_TOKENS,
        }) as u32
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

/// The data of a `data:` URL, or else all of `content`.
fn base64_of(content: &[u8]) -> Option<&[u8]> {
    match content.strip_prefix(b"data:") {
        Some(url) => Some(&url[memchr::memchr(b',', url)? + 1..]),
        None => Some(content),
    }
}

/// Reads the size from the header of an inline image.
fn pixels_of(content: &[u8]) -> Option<u64> {
    let encoded = base64_of(content)?;
    let head = &encoded[..encoded.len().min(HEADER_CHARS) & !3];
    let header = base64::engine::general_purpose::STANDARD.decode(head).ok()?;
    let size = imagesize::blob_size(&header).ok()?;
    (size.width as u64).checked_mul(size.height as u64).filter(|&pixels| pixels > 0)
}
