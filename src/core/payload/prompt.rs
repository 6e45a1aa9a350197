//! A request's prompt, in the order that an engine renders it.
//!
//! Two requests that an engine would render alike give the same bytes here, however their JSON
//! is spaced, escaped or ordered at the top level.

use std::ops::Range;

use twox_hash::XxHash3_64;

use super::{
    MediaItem,
    json::{self, Cursor, Kind},
    media::{self, Media, MediaCosts, Modalities, Modality},
};

pub const BYTES_PER_TOKEN: usize = 4;

/// A piece takes more memory than the JSON that makes it. Past this many, all the rest is one piece
/// of text, in which media stand as their hashes.
const MAX_PIECES: usize = 4096;

/// Some Anthropic clients open the system prompt with a block that changes on each request.
/// Engines drop it to keep their cache, so it must not break the prefix here either.
const BILLING_BLOCK: &[u8] = b"x-anthropic-billing-header";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Section {
    Tools,
    System,
    Turns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a [u8]),
    Media { hash: u64, tokens: u32 },
}

#[derive(Debug)]
enum Stored {
    Text(Range<usize>),
    Media(Media),
}

#[derive(Debug, Default)]
pub struct Prompt {
    text: Vec<u8>,
    pieces: Vec<(Section, Stored)>,
    /// A hash of all that was read up to the end of the first user message.
    opening: Option<u64>,
    pub modalities: Modalities,
    /// The media cost settings. Replace the defaults with the policy's before counting or hashing.
    pub media_costs: MediaCosts,
}

impl Prompt {
    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        self.pieces.iter().map(|(_, stored)| match stored {
            Stored::Text(range) => Piece::Text(&self.text[range.clone()]),
            Stored::Media(media) => {
                Piece::Media { hash: media.hash, tokens: self.media_costs.tokens(*media) }
            }
        })
    }

    pub fn media_items(&self) -> Vec<MediaItem> {
        MediaItem::distinct(self.pieces.iter().filter_map(|(_, stored)| match stored {
            Stored::Media(media) => media.item(&self.media_costs),
            Stored::Text(_) => None,
        }))
    }

    pub fn has_media(&self) -> bool {
        self.pieces().any(|piece| matches!(piece, Piece::Media { .. }))
    }

    /// A hash that the turns of one conversation share; `None` for an empty prompt.
    pub fn conversation(&self) -> Option<u64> {
        self.opening.or_else(|| (!self.pieces.is_empty()).then(|| self.hash()))
    }

    fn hash(&self) -> u64 {
        let media = self.pieces.iter().fold(0u64, |all, (_, stored)| match stored {
            Stored::Media(media) => all.rotate_left(1) ^ media.hash,
            Stored::Text(_) => all,
        });
        XxHash3_64::oneshot(&self.text) ^ media
    }

    /// An estimate of the prompt's tokens, made with no tokenizer.
    pub fn tokens(&self) -> u32 {
        let text_tokens = self.text.len().div_ceil(BYTES_PER_TOKEN);
        let text_tokens = u32::try_from(text_tokens).unwrap_or(u32::MAX);
        self.pieces().fold(text_tokens, |tokens, piece| match piece {
            Piece::Media { tokens: more, .. } => tokens.saturating_add(more),
            Piece::Text(_) => tokens,
        })
    }
}

pub(super) struct PromptBuilder {
    prompt: Prompt,
    section: Section,
    /// Where the text that is not yet a piece begins.
    open_from: usize,
}

impl PromptBuilder {
    pub fn new(body_length: usize) -> Self {
        let prompt = Prompt { text: Vec::with_capacity(body_length), ..Prompt::default() };
        Self { prompt, section: Section::Turns, open_from: 0 }
    }

    /// Reads a value into `section`, and returns whether it added anything to the prompt.
    pub fn read(&mut self, section: Section, cursor: &mut Cursor) -> json::Result<bool> {
        self.section = section;
        let size = |prompt: &Prompt| prompt.pieces.len() + prompt.text.len();
        let size_before = size(&self.prompt);
        match (section, cursor.peek()?) {
            (Section::Tools, Kind::Array) => cursor.array(|cursor| self.structure(cursor))?,
            (Section::Turns, Kind::Array) => cursor.array(|cursor| self.turn(cursor))?,
            _ => self.content(cursor)?,
        }
        self.close_text();
        Ok(size(&self.prompt) > size_before)
    }

    /// Also ends a value that was cut short.
    pub fn finish(mut self) -> Prompt {
        self.close_text();
        self.prompt.pieces.sort_by_key(|(section, _)| *section);
        self.prompt
    }

    /// Reads a message. Its role becomes its first token, wherever the role is among its fields.
    fn turn(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        if cursor.peek()? != Kind::Object {
            return self.content(cursor);
        }
        let role_at = self.prompt.text.len();
        self.prompt.text.extend([0; BYTES_PER_TOKEN]);
        let mut is_users = false;
        cursor.object(|cursor, key| {
            if key != b"role" {
                return self.field(cursor, key);
            }
            let role = cursor.string()?.unwrap_or_default();
            is_users = *role == *b"user";
            let role = XxHash3_64::oneshot(&role) as u32;
            self.prompt.text[role_at..][..BYTES_PER_TOKEN].copy_from_slice(&role.to_le_bytes());
            Ok(())
        })?;
        if is_users && self.prompt.opening.is_none() {
            self.prompt.opening = Some(self.prompt.hash());
        }
        Ok(())
    }

    fn content(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        let text = &mut self.prompt.text;
        match cursor.peek()? {
            Kind::String => {
                let start = text.len();
                cursor.string_into(text)?;
                if self.section == Section::System && text[start..].starts_with(BILLING_BLOCK) {
                    text.truncate(start);
                }
            }
            Kind::Number => text.extend(cursor.count()?.unwrap_or_default().to_le_bytes()),
            Kind::Array => cursor.array(|cursor| self.content(cursor))?,
            Kind::Object => cursor.object(|cursor, key| self.field(cursor, key))?,
            Kind::Word => cursor.skip()?,
        }
        Ok(())
    }

    /// Reads a field by its name, not by its part's `type`, so that new types need no change.
    fn field(&mut self, cursor: &mut Cursor, key: &[u8]) -> json::Result<()> {
        match key {
            b"content" | b"text" | b"thinking" | b"reasoning" | b"reasoning_content"
            | b"refusal" | b"output" | b"name" | b"tool_calls" | b"function" | b"function_call" => {
                self.content(cursor)
            }
            b"input_ids" => self.content(cursor),
            b"arguments" | b"input" => self.structure(cursor),
            _ => match Modality::of_key(key) {
                Some(modality) => self.media(cursor, modality),
                None => cursor.skip(),
            },
        }
    }

    /// JSON that the engine renders as JSON: tool schemas and tool arguments.
    fn structure(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        match cursor.peek()? {
            Kind::Object => cursor.object(|cursor, key| {
                // Clients move this marker between requests, and it is never rendered.
                if key == b"cache_control" {
                    return cursor.skip();
                }
                self.prompt.text.extend_from_slice(key);
                self.prompt.text.extend_from_slice(b"\":\"");
                self.structure(cursor)
            })?,
            Kind::Array => cursor.array(|cursor| self.structure(cursor))?,
            Kind::String => cursor.string_into(&mut self.prompt.text)?,
            Kind::Number | Kind::Word => self.prompt.text.extend_from_slice(cursor.raw()?),
        }
        self.prompt.text.push(b',');
        Ok(())
    }

    fn media(&mut self, cursor: &mut Cursor, modality: Modality) -> json::Result<()> {
        let start = self.prompt.text.len();
        let is_text = media::read_content(cursor, &mut self.prompt.text)
            .inspect_err(|_| self.prompt.text.truncate(start))?;
        let content = &self.prompt.text[start..];
        if !is_text && !content.is_empty() {
            let media = Media::new(modality, content);
            self.prompt.text.truncate(start);
            self.prompt.modalities.add(modality);
            if self.prompt.pieces.len() >= MAX_PIECES {
                self.prompt.text.extend(media.hash.to_le_bytes());
                return Ok(());
            }
            self.close_text();
            self.prompt.pieces.push((self.section, Stored::Media(media)));
        }
        Ok(())
    }

    fn close_text(&mut self) {
        let range = self.open_from..self.prompt.text.len();
        self.open_from = range.end;
        let is_full = self.prompt.pieces.len() >= MAX_PIECES;
        match self.prompt.pieces.last_mut() {
            _ if range.is_empty() => {}
            Some((_, Stored::Text(last))) if is_full => last.end = range.end,
            _ => self.prompt.pieces.push((self.section, Stored::Text(range))),
        }
    }
}
