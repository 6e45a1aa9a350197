//! Text for a prompt's parts: four bytes and about one token a word, with quotes and line ends.

use fastrand::Rng;

use crate::cmd::lab::workload::Part;

const WORDS: [&str; 32] = [
    "the", "and", "for", "are", "but", "not", "you", "all", "can", "her", "was", "one", "our",
    "out", "day", "get", "has", "him", "how", "man", "new", "now", "old", "see", "two", "way",
    "who", "boy", "did", "its", "let", "put",
];
/// These many words spell a part's id, so that different parts differ at once.
const ID_WORDS: usize = 10;
const STOCK_WORDS: usize = 1 << 16;

/// A stock of words, escaped for JSON already, from which long prompts are copied.
pub struct Words {
    text: String,
    /// Where each word starts, and where the last ends.
    starts: Vec<usize>,
}

impl Words {
    pub fn new() -> Self {
        let (mut random, mut text, mut starts) = (Rng::with_seed(1), String::new(), vec![0]);
        for _ in 0..STOCK_WORDS {
            text += match random.u8(..12) {
                0 => "\\n",
                1 => "\\\"",
                _ => " ",
            };
            text += WORDS[random.usize(..WORDS.len())];
            starts.push(text.len());
        }
        Self { text, starts }
    }

    /// Appends the inside of a JSON string. A shorter part with the same id is a prefix of it.
    pub fn write(&self, part: Part, out: &mut String) {
        let (mut random, words) = (Rng::with_seed(part.id), part.tokens as usize);
        let mut from = random.usize(..STOCK_WORDS);
        for _ in 0..words.min(ID_WORDS) {
            out.extend([" ", WORDS[random.usize(..WORDS.len())]]);
        }
        let mut left = words.saturating_sub(ID_WORDS);
        while left > 0 {
            let to = STOCK_WORDS.min(from + left);
            *out += &self.text[self.starts[from]..self.starts[to]];
            (left, from) = (left - (to - from), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_decodes_to_four_bytes_a_token_and_its_id_decides_them() {
        let words = Words::new();
        let decoded = |id, tokens| {
            let mut text = String::new();
            words.write(Part { id, tokens }, &mut text);
            serde_json::from_str::<String>(&format!("\"{text}\"")).unwrap()
        };
        assert_eq!([3, 200_000].map(|tokens| decoded(1, tokens).len()), [12, 800_000]);
        assert!(decoded(1, 500).starts_with(&decoded(1, 50)));
        assert_ne!(decoded(1, 10), decoded(2, 10));
    }
}
