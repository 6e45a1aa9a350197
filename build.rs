//! Compiles `proto/`, with no need for protoc, and has a release build's code put in order.

use std::env;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    if takes_code_layout() {
        let script = env::current_dir()?.join("code-layout.ld");
        println!("cargo::rerun-if-changed={}", script.display());
        println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    }
    let files = protox::compile(["usher/replica/v1/events.proto"], ["proto"])?;
    Ok(prost_build::compile_fds(files)?)
}

/// The script needs the names that `.cargo/config.toml` asks for, and the LLD that rustup's
/// toolchains link with on this target. GNU ld would take many minutes over its patterns.
fn takes_code_layout() -> bool {
    let is = |name, value| env::var(name).is_ok_and(|own| own == value);
    is("PROFILE", "release")
        && is("TARGET", "x86_64-unknown-linux-gnu")
        && is("CARGO_ENCODED_RUSTFLAGS", "-Csymbol-mangling-version=v0")
        && env::var_os("RUSTUP_TOOLCHAIN").is_some()
}
