//! Parses durations, and reads and watches text files.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;

/// Keeps sums of instants and durations far from overflow.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const WATCH_INTERVAL: Duration = Duration::from_millis(300);

/// Takes Go's forms, such as `1m30s`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|duration| *duration <= LONGEST)
}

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

/// Follows a file by reading it again, which also sees renames and a ConfigMap's symlink swap.
pub struct Watch {
    path: PathBuf,
    limit: u64,
    current: Result<String, String>,
    last_read: Option<Result<String, String>>,
}

impl Watch {
    /// `None` for a pipe or a device, which cannot be read twice.
    pub fn new(path: &Path, limit: u64, current: String) -> Option<Self> {
        let current = Ok(current);
        path.is_file().then(|| Self { path: path.to_owned(), limit, current, last_read: None })
    }

    pub fn from_now(path: &Path, limit: u64) -> Self {
        let current = read_file(path, limit).map_err(|error| error.to_string());
        Self { path: path.to_owned(), limit, current, last_read: None }
    }

    /// The next content, or the reason that there is none. It must be seen twice in a row, so that
    /// a file is not taken while it is being written.
    pub async fn changed(&mut self) -> Result<String, String> {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let (path, limit) = (self.path.clone(), self.limit);
            let read = tokio::task::spawn_blocking(move || read_file(&path, limit)).await;
            let content = read.unwrap_or_else(|panic| Err(panic.into())).map_err(|e| e.to_string());
            if content != self.current && self.last_read.as_ref() == Some(&content) {
                self.current.clone_from(&content);
                return content;
            }
            self.last_read = Some(content);
        }
    }
}
