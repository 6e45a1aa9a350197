//! The `token-producer`, whose estimates say what an image, a video or a clip of audio costs.

use crate::core::payload::{AudioCost, FrameCost, MediaCosts, Sampling, VideoCost};
use crate::support::yaml::Fields;

pub fn read(parameters: &mut Fields) -> MediaCosts {
    let usual = MediaCosts::default();
    parameters.section("estimate", |estimate| MediaCosts {
        image: estimate.section("image", |image| {
            let default_pixels = read_pixels(image).unwrap_or(usual.image.default_pixels);
            read_frame_cost(image, "staticToken", FrameCost { default_pixels, ..usual.image })
        }),
        video: estimate.section("video", |video| read_video(video, usual.video)),
        audio: estimate.has("audio").then(|| estimate.section("audio", read_audio)),
        ..usual
    })
}

/// A number for which zero asks for the default.
fn rate(fields: &mut Fields, key: &'static str) -> Option<f64> {
    fields.number(key, 0.0..=f64::MAX).filter(|&rate| rate > 0.0)
}

fn read_audio(audio: &mut Fields) -> AudioCost {
    let usual = AudioCost::default();
    AudioCost {
        tokens_per_second: rate(audio, "tokensPerSecond").unwrap_or(usual.tokens_per_second),
        overhead_tokens: audio.positive("overheadTokens").unwrap_or(usual.overhead_tokens),
        default_bytes_per_second: rate(audio, "defaultBytesPerSecond")
            .unwrap_or(usual.default_bytes_per_second),
        default_seconds: rate(audio, "defaultDuration").unwrap_or(usual.default_seconds),
        max_tokens: audio.positive("maxAudioTokens").unwrap_or(usual.max_tokens),
    }
}

fn read_pixels(fields: &mut Fields) -> Option<u64> {
    fields.section("defaultResolution", |size| {
        let (width, height) = (size.positive("width"), size.positive("height"));
        width.or(height).map(|_| width.unwrap_or(640).saturating_mul(height.unwrap_or(360)))
    })
}

fn read_frame_cost(fields: &mut Fields, static_key: &'static str, usual: FrameCost) -> FrameCost {
    let is_static = fields.choice("mode", &[("dynamic", false), ("static", true)]) == Some(true);
    let fixed = fields.section("static", |fixed| fixed.positive(static_key));
    let factor = fields.section("dynamic", |dynamic| dynamic.positive("factor"));
    fields.no_effect(if is_static { "dynamic" } else { "static" }, "the mode is the other one");
    FrameCost {
        fixed_tokens: is_static.then(|| fixed.unwrap_or(1)),
        pixels_per_token: factor.unwrap_or(usual.pixels_per_token),
        ..usual
    }
}

fn read_video(video: &mut Fields, usual: VideoCost) -> VideoCost {
    let default_pixels = read_pixels(video).unwrap_or(usual.frame.default_pixels);
    let read_frame = |frame: &mut Fields| {
        read_frame_cost(frame, "numTokensPerFrame", FrameCost { default_pixels, ..usual.frame })
    };
    let (sampling, min_frames, max_frames) = video.section("frames", |frames| {
        let sampled = frames.section("sampled", |sampled| Sampling::Sampled {
            fps: rate(sampled, "sampleFPS").unwrap_or(Sampling::USUAL_FPS),
            frames_per_patch: sampled.positive("temporalPatchSize").unwrap_or(1),
        });
        let strided = frames.section("strided", |strided| Sampling::Strided {
            default_source_fps: rate(strided, "defaultSourceFPS").unwrap_or(24.0),
            stride: strided.positive("frameStride").unwrap_or(1),
        });
        let sampling = frames.choice("mode", &[("sampled", sampled), ("strided", strided)]);
        let is_strided = matches!(sampling, Some(Sampling::Strided { .. }));
        frames
            .no_effect(if is_strided { "sampled" } else { "strided" }, "the mode is the other one");
        (sampling.unwrap_or(sampled), frames.positive("minFrames"), frames.positive("maxFrames"))
    });
    VideoCost {
        frame: video.section("tokensPerFrame", read_frame),
        sampling,
        min_frames: min_frames.unwrap_or(usual.min_frames),
        max_frames: max_frames.unwrap_or(usual.max_frames),
        default_seconds: rate(video, "defaultDuration").unwrap_or(usual.default_seconds),
        max_tokens: video.positive("maxVideoTokens").unwrap_or(usual.max_tokens),
    }
}
