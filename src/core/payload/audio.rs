//! What a clip of audio costs, by its length.

use base64::Engine as _;

/// Enough base64 for 1 KiB, which holds the chunks that come before a WAV file's samples.
const HEADER_CHARS: usize = 1368;

#[derive(Clone, Copy, Debug)]
pub struct AudioCost {
    pub tokens_per_second: f64,
    pub overhead_tokens: u64,
    pub default_bytes_per_second: f64,
    pub default_seconds: f64,
    /// The limit before the overhead is added.
    pub max_tokens: u64,
}

impl Default for AudioCost {
    fn default() -> Self {
        Self {
            tokens_per_second: 13.0,
            overhead_tokens: 14,
            default_bytes_per_second: 16_000.0,
            default_seconds: 10.0,
            max_tokens: u64::MAX,
        }
    }
}

/// The properties that a client declares for the clips in its request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AudioHints {
    pub seconds: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

/// The size of a clip that is in the request itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Clip {
    bytes: u32,
    /// Known for WAV alone.
    bytes_per_second: Option<u32>,
}

impl AudioCost {
    pub(super) fn tokens(&self, clip: Option<Clip>, hints: AudioHints) -> u64 {
        let by_size = clip.map(|Clip { bytes, bytes_per_second }| {
            let rate = bytes_per_second.map(f64::from).or(hints.bytes_per_second);
            f64::from(bytes) / rate.unwrap_or(self.default_bytes_per_second)
        });
        let seconds = hints.seconds.or(by_size).unwrap_or(self.default_seconds);
        let tokens = (seconds * self.tokens_per_second) as u64;
        tokens.min(self.max_tokens).saturating_add(self.overhead_tokens)
    }
}

impl Clip {
    /// `None` unless the text is base64, as a URL is not.
    pub fn of(encoded: &[u8]) -> Option<Self> {
        let head = &encoded[..encoded.len().min(HEADER_CHARS) & !3];
        let header = base64::engine::general_purpose::STANDARD.decode(head).ok()?;
        let padding = encoded.iter().rev().take(2).take_while(|&&byte| byte == b'=').count();
        let bytes = u32::try_from((encoded.len() - padding) * 3 / 4).ok()?;
        let compressed = Self { bytes, bytes_per_second: None };
        (!header.is_empty()).then(|| Self::of_wav(&header, bytes).unwrap_or(compressed))
    }

    fn of_wav(header: &[u8], file_bytes: u32) -> Option<Self> {
        if !header.starts_with(b"RIFF") || header.get(8..12)? != b"WAVE" {
            return None;
        }
        let number = |at: usize| Some(u32::from_le_bytes(*header.get(at..)?.first_chunk()?));
        let (mut at, mut rate) = (12, None);
        loop {
            let (size, content) = (number(at + 4)?, at + 8);
            match &header[at..at + 4] {
                b"fmt " => rate = number(content + 8).filter(|&rate| rate > 0),
                b"data" => {
                    // A file that was written as a stream states 0, or far too much.
                    let present = file_bytes.checked_sub(content as u32)?;
                    let bytes = if size == 0 { present } else { size.min(present) };
                    return Some(Self { bytes, bytes_per_second: Some(rate?) });
                }
                _ => {}
            }
            at = content + (size as usize).min(header.len()).next_multiple_of(2);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::core::payload::{Api, MediaCosts, Request};
    use crate::testing::policy;

    /// Three seconds at 32,000 bytes each, behind a chunk of odd size.
    fn wav(stated_bytes: u32) -> Vec<u8> {
        let format = [&b"fmt \x10\0\0\0"[..], &[1; 8], &32_000u32.to_le_bytes(), &[1; 4]].concat();
        let start = [&b"RIFF\0\0\0\0WAVE"[..], &format, b"LIST\x01\0\0\0a\0data"].concat();
        [start, stated_bytes.to_le_bytes().into(), vec![0; 96_000]].concat()
    }

    fn inline(bytes: &[u8]) -> Value {
        json!({"input_audio": {"data": base64::engine::general_purpose::STANDARD.encode(bytes)}})
    }

    #[test]
    fn a_clip_costs_by_its_length_once_the_config_or_a_header_asks() {
        let url = json!({"audio_url": {"url": "https://example.com/a.mp3"}});
        let (none, mp3) = (AudioHints::default(), inline(&[7; 64_000]));
        let lasts = |seconds| AudioHints { seconds: Some(seconds), ..none };
        let dense = AudioHints { bytes_per_second: Some(32_000.0), ..none };
        let gemma = "audio: {tokensPerSecond: 25, overheadTokens: 2, maxAudioTokens: 750}";
        for (estimate, part, audio_hints, tokens) in [
            ("", &mp3, none, 750),
            ("", &url, lasts(2.5), 32 + 14),
            ("", &url, lasts(f64::INFINITY), 1 << 18),
            ("", &mp3, dense, 2 * 13 + 14),
            ("audio: {}", &url, none, 10 * 13 + 14),
            ("audio: {defaultDuration: 1}", &url, dense, 13 + 14),
            ("audio: {}", &mp3, none, 4 * 13 + 14),
            ("audio: {defaultBytesPerSecond: 8000}", &mp3, none, 8 * 13 + 14),
            (gemma, &inline(&wav(64_000)), none, 2 * 25 + 2),
            (gemma, &inline(&wav(0)), none, 3 * 25 + 2),
            (gemma, &inline(&wav(u32::MAX)), none, 3 * 25 + 2),
            (gemma, &inline(&wav(0)[..40]), none, 2),
            (gemma, &inline(&wav(0)), lasts(60.0), 750 + 2),
        ] {
            let plugin = format!("type: token-producer, parameters: {{estimate: {{{estimate}}}}}");
            let media = policy(&format!("plugins: [{{{plugin}}}]")).media;
            let body = json!({"messages": [{"content": [part]}]});
            let mut request = Request::scan(Api::Chat, body.to_string().as_bytes()).unwrap();
            request.prompt.media_costs = MediaCosts { audio_hints, ..media };
            assert_eq!(request.prompt.tokens(), 1 + tokens, "{estimate} {audio_hints:?}");
        }
    }
}
