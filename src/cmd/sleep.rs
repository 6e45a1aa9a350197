//! What the binary does when it is called as `sleep`, as the image's `/bin/sleep` calls it. That
//! serves preStop hooks without a shell in the image.

use std::{ffi::OsString, path::Path, process::ExitCode, thread, time::Duration};

use crate::support::text;

/// `None` if the binary was called by another name.
pub fn run_if_asked(words: &[OsString]) -> Option<ExitCode> {
    let (program, arguments) = words.split_first()?;
    Path::new(program).file_name().filter(|&name| name == "sleep")?;
    let parse = |word: &OsString| {
        let word = word.to_str()?;
        let seconds = word.parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
        seconds.or(text::parse_duration(word))
    };
    let [Some(duration)] = arguments.iter().map(parse).collect::<Vec<_>>()[..] else {
        eprintln!("usage: sleep SECONDS");
        return Some(ExitCode::FAILURE);
    };
    thread::sleep(duration);
    Some(ExitCode::SUCCESS)
}
