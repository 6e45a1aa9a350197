//! Follows the outermost level of a JSON text that arrives in pieces.

use std::mem;

#[derive(Debug, Default)]
pub(super) struct Separators {
    depth: u64,
    in_string: bool,
    after_backslash: bool,
}

impl Separators {
    /// Finds the next bracket, colon or comma that belongs to the outermost value.
    pub fn find(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < bytes.len() {
            if mem::take(&mut self.after_backslash) {
                // The escaped byte means nothing here.
            } else if self.in_string {
                at += memchr::memchr2(b'"', b'\\', &bytes[at..])?;
                self.after_backslash = bytes[at] == b'\\';
                self.in_string = self.after_backslash;
            } else {
                let was_outermost = self.depth <= 1;
                match bytes[at] {
                    b'"' => self.in_string = true,
                    b':' | b',' if was_outermost => return Some(at),
                    b'{' | b'[' => {
                        self.depth += 1;
                        if self.depth == 1 {
                            return Some(at);
                        }
                    }
                    b'}' | b']' => {
                        self.depth = self.depth.saturating_sub(1);
                        if was_outermost {
                            return Some(at);
                        }
                    }
                    _ => {}
                }
            }
            at += 1;
        }
        None
    }
}
