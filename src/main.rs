fn main() -> std::process::ExitCode {
    usher::run()
}
