use std::{process::ExitCode, thread, time::Duration};

use mimalloc::{MiMalloc, sys};

/// The system's allocator keeps most of what a backlog once took.
#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

/// How long freed memory is kept for reuse, before it goes back to the system.
const PURGE_DELAY: Duration = Duration::from_millis(500);
/// A larger block goes back as soon as it is freed.
const MAX_KEPT_BLOCK_KIB: u16 = 4096;

fn main() -> ExitCode {
    // Under a limit on the process's data, a whole arena mapped at once would not fit.
    mimalloc::option_set(sys::mi_option_arena_eager_commit, 0);
    mimalloc::option_set(sys::mi_option_arena_max_object_size, MAX_KEPT_BLOCK_KIB.into());
    mimalloc::option_set(sys::mi_option_purge_delay, PURGE_DELAY.as_millis() as _);
    mimalloc::option_set(sys::mi_option_arena_purge_mult, 1);
    // mimalloc purges only as it allocates, and a picker may fall idle.
    thread::spawn(|| {
        loop {
            thread::sleep(PURGE_DELAY);
            mimalloc::collect(false);
        }
    });
    usher::run()
}
