//! How a pick's time and memory grow. Run with `cargo bench --features internals`.

fn main() {
    usher::internals::scaling::report();
}
