//! Compiles `proto/`, with no need for protoc, and has a release build's code put in order.

use std::env;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    // Linux maps code in runs of 64 KiB or more, so code that is scattered makes all of it resident.
    // The script's patterns need the names that `.cargo/config.toml` asks for.
    if env::var("PROFILE")? == "release"
        && env::var("CARGO_CFG_TARGET_OS")? == "linux"
        && env::var("CARGO_ENCODED_RUSTFLAGS")? == "-Csymbol-mangling-version=v0"
    {
        let script = env::current_dir()?.join("code-layout.ld");
        println!("cargo::rerun-if-changed={}", script.display());
        println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    }
    let files = protox::compile(["usher/replica/v1/events.proto"], ["proto"])?;
    Ok(prost_build::compile_fds(files)?)
}
