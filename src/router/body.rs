//! Decides how a request's body is read, and reads it in whichever form it comes.

use super::{Claim, Refusal, headers::Headers};
use crate::core::payload::{Api, Coding, Format, ModelSearch, Parsers, Request, Route};

/// What a request's headers say of how to read its body.
#[derive(Clone, Debug)]
pub struct BodyPlan {
    pub route: Route,
    format: Format,
    compression: Option<Coding>,
}

/// A body that has been understood.
pub(super) struct Contents {
    pub request: Request,
    /// The text that `request` was read from, if that is not the body itself.
    pub unpacked: Option<Vec<u8>>,
    pub was_compressed: bool,
    /// False if only its start was read.
    pub is_whole: bool,
}

impl BodyPlan {
    /// `None` for a body that passes unread.
    pub fn new(parsers: Parsers, headers: &Headers) -> Option<Self> {
        let mut route = parsers.route_of(headers.path().as_deref())?;
        let format = Format::of_content_type(&headers.get("content-type").unwrap_or_default());
        if route.api == Api::Unlisted && format == Format::Other {
            return None;
        }
        let compression = headers.request_compression();
        route.is_strict &= compression.is_none();
        Some(Self { route, format, compression: compression.and_then(|name| Coding::named(&name)) })
    }

    pub fn is_compressed(&self) -> bool {
        self.compression.is_some()
    }

    pub fn search(&self) -> ModelSearch {
        ModelSearch::new(self.format.clone(), self.is_compressed())
    }

    /// Reads all of `body`, or `only_first` bytes of it. `None` if that tells nothing.
    /// `inspect` is shown the unpacked text in either case.
    pub(super) fn read(
        &self,
        body: &[u8],
        only_first: Option<usize>,
        max_bytes: usize,
        claim: &mut Claim,
        inspect: impl FnOnce(&[u8]),
    ) -> Result<Option<Contents>, Refusal> {
        let Route { api, is_strict, .. } = self.route;
        let seen = &body[..only_first.unwrap_or(body.len())];
        let mut is_whole = only_first.is_none();
        let mut unpack = |coding: Option<Coding>, packed: &[u8]| {
            let fits = |bytes| bytes <= max_bytes && claim.resize(body.len() + bytes);
            // vLLM ignores the header, so it reads plain JSON that claims to be compressed.
            let unpacked =
                Some(coding?.unpack(packed, fits)).filter(|out| !out.bytes.is_empty())?;
            is_whole &= unpacked.is_whole;
            Some(unpacked.bytes)
        };
        let decompressed = unpack(self.compression, seen);
        let was_compressed = decompressed.is_some();
        let text = decompressed.as_deref().unwrap_or(seen);
        let unpacked = unpack(Coding::of_text(text), text).or(decompressed);
        let text = unpacked.as_deref().unwrap_or(seen);
        inspect(text);

        let may_be_form = !(is_strict && self.format == Format::UrlEncoded);
        let form = may_be_form.then(|| Request::scan_form(api, &self.format, text, is_whole));
        let request = match form.flatten() {
            Some(form) if form.takes_model() => form,
            Some(_) => return Ok(None),
            None => match is_whole.then(|| Request::scan(api, text)) {
                Some(Ok(request)) => request,
                // With no path to say otherwise, a body that is not JSON may well be audio.
                Some(Err(error)) if is_strict && api != Api::Unnamed => {
                    return Err(Refusal::BadJson(error.locate(text).to_string()));
                }
                _ => {
                    is_whole = false;
                    Request::scan_start(api, text)
                }
            },
        };
        let is_understood = !request.model.is_empty() || is_whole && api != Api::Unlisted;
        Ok(is_understood.then_some(Contents { request, unpacked, was_compressed, is_whole }))
    }
}
