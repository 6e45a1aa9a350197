//! Text files as people save them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use bytesize::ByteSize;

/// Reads UTF-8, or UTF-16 with a byte order mark, and refuses more than `limit` bytes.
pub fn read(source: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {}", ByteSize(limit))));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn read_file(path: &Path, limit: u64) -> io::Result<String> {
    read(File::open(path)?, limit)
}
