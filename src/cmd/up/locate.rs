//! Finds the Envoy that usher's wheel brings, which pipx and uv do not put on `PATH`.

use std::{
    env,
    path::{Path, PathBuf},
};

/// The `envoy` beside this program, if `named` is that bare name and `PATH` has none. Else `named`.
pub fn locate_envoy(named: PathBuf) -> PathBuf {
    let is_on_path = |path| env::split_paths(&path).any(|folder| folder.join(&named).is_file());
    if named != Path::new("envoy") || env::var_os("PATH").is_some_and(is_on_path) {
        return named;
    }
    // What is on `PATH` is a link into the environment.
    let program = env::current_exe().and_then(|program| program.canonicalize()).ok();
    let beside = program.map(|program| program.with_file_name(&named));
    beside.filter(|envoy| envoy.is_file()).unwrap_or(named)
}
