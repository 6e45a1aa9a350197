//! A file that is only ever given whole lines, and that can be rotated.

use std::{
    fs::File,
    io::{self, Seek as _, SeekFrom, Write as _},
    os::{fd::AsFd as _, unix::fs::FileExt as _},
    path::{Path, PathBuf},
    time::Instant,
};

use tracing::{info, warn};

use super::log::Throttle;

const STANDARD_OUTPUT: &str = "-";

#[derive(Debug)]
pub struct LineFile {
    /// The flag that names the file, for the log.
    flag: &'static str,
    path: PathBuf,
    file: File,
    /// What must be written first, to end a line that is in the file and cannot be taken back.
    rest_of_line: Vec<u8>,
    complaints: Throttle,
}

impl LineFile {
    /// Opens the file for appending. The path `-` is standard output.
    pub fn open(flag: &'static str, path: &Path) -> io::Result<Self> {
        let file = match path.as_os_str() == STANDARD_OUTPUT {
            true => io::stdout().as_fd().try_clone_to_owned()?.into(),
            false => File::options().create(true).append(true).open(path)?,
        };
        let is_mid_line =
            path.as_os_str() != STANDARD_OUTPUT && ends_mid_line(path, file.metadata()?.len());
        let rest_of_line = if is_mid_line { b"\n".into() } else { Vec::new() };
        Ok(Self { flag, path: path.into(), file, rest_of_line, complaints: Throttle::new() })
    }

    /// Opens the path anew, and tells whether it could. If not, the old file stays in use.
    pub fn reopen(&mut self) -> bool {
        let flag = self.flag;
        if self.path.as_os_str() == STANDARD_OUTPUT {
            return false;
        }
        Self::open(flag, &self.path)
            .map(|reopened| *self = reopened)
            .inspect(|()| info!("reopened {flag}"))
            .inspect_err(|error| warn!(%error, "cannot reopen {flag}; keeping the old file"))
            .is_ok()
    }

    /// The file's size, which is 0 for a pipe.
    pub fn size(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Appends lines that each end in a newline, and returns how many of them were lost.
    pub fn append(&mut self, lines: &[u8]) -> usize {
        let (ended, mut result) = write_most(&self.file, &self.rest_of_line);
        self.rest_of_line.drain(..ended);
        let mut written = 0;
        if result.is_ok() {
            (written, result) = write_most(&self.file, lines);
        }
        let Err(error) = result else { return 0 };
        if self.complaints.allows(Instant::now()) {
            warn!(%error, "cannot write to {}", self.flag);
        }
        let (done, mut left) = lines.split_at(written);
        let fragment = done.iter().rev().take_while(|&&byte| byte != b'\n').count();
        if fragment > 0 && self.take_back(fragment as u64).is_err() {
            let end = memchr::memchr(b'\n', left).map_or(left.len(), |at| at + 1);
            (self.rest_of_line, left) = (left[..end].into(), &left[end..]);
        }
        memchr::memchr_iter(b'\n', left).count()
    }

    fn take_back(&mut self, bytes: u64) -> io::Result<()> {
        let end = self.file.stream_position()?;
        // If another process has appended since, the end of the file is not ours to cut.
        let length = end.checked_sub(bytes).filter(|_| end == self.size());
        let length = length.ok_or(io::ErrorKind::Other)?;
        self.file.set_len(length)?;
        self.file.seek(SeekFrom::Start(length)).map(drop)
    }
}

/// True of a file that a process was killed in the middle of writing.
fn ends_mid_line(path: &Path, size: u64) -> bool {
    let mut last = [0];
    size > 0
        && File::open(path).and_then(|file| file.read_exact_at(&mut last, size - 1)).is_ok()
        && last != *b"\n"
}

/// Like `write_all`, but also tells how much was written before a failure.
fn write_most(mut file: &File, bytes: &[u8]) -> (usize, io::Result<()>) {
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..]) {
            Ok(0) => return (written, Err(io::ErrorKind::WriteZero.into())),
            Ok(count) => written += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return (written, Err(error)),
        }
    }
    (written, Ok(()))
}

#[cfg(test)]
mod tests {
    use std::{
        io::Read as _,
        os::{fd::OwnedFd, unix::net::UnixStream},
    };

    use super::*;

    #[test]
    fn a_line_that_cannot_be_taken_back_is_finished_later() {
        let (writer, mut reader) = UnixStream::pair().unwrap();
        [&writer, &reader].iter().for_each(|end| end.set_nonblocking(true).unwrap());
        let null = LineFile::open("--log", Path::new("/dev/null")).unwrap();
        let mut file = LineFile { file: OwnedFd::from(writer).into(), ..null };
        let line = "x".repeat(1008) + "\n";
        let lost = file.append(line.repeat(10_000).as_bytes());
        assert!((1..10_000).contains(&lost) && !file.rest_of_line.is_empty());
        assert_eq!(file.append(b"no room\n"), 1);

        let mut read = Vec::new();
        reader.read_to_end(&mut read).unwrap_err();
        assert_eq!(file.append(b"last\n"), 0);
        reader.read_to_end(&mut read).unwrap_err();
        assert!(read == (line.repeat(10_000 - lost) + "last\n").as_bytes());
    }
}
