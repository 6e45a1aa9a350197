"""The checks that guard the source and the other tests do fail when they should."""

import pytest

from layers import problems
from processes import Process


@pytest.mark.parametrize(
    ("file", "code", "problem"),
    [
        ("router.rs", "use crate::{core::pool, app::{App as A, flags}};", "imports app::App"),
        ("router/parse.rs", "fn f() { crate::config::load(); }", "imports config::load"),
        ("router/parse.rs", "use super::super::extproc::Modes;", "imports extproc::Modes"),
        ("core/index.rs", "use super::scheduler::Policy;", "imports core::scheduler::Policy"),
        ("core/pool.rs", "use crate::support::{text, yaml};", "support::text, which does I/O"),
        ("core/pool.rs", "use tokio::sync::Notify;", "uses tokio"),
        ("core/pool.rs", "fn f() { Instant::now(); }", "uses Instant::now"),
        ("core/pool.rs", "fn f() { fastrand::u64(..); }", "uses fastrand::u64"),
        ("thirteenth.rs", "", "has no place"),
        ("core/pool.rs", "use fastrand::Rng; // Not tokio, nor crate::app.", None),
        ("core/pool.rs", "#[cfg(test)]\nmod tests {\n    use crate::config::Config;\n}", None),
        ("cmd.rs", "use crate::app::flags;", None),
    ],
)
def test_the_layers_are_checked(tmp_path, file, code, problem):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(code)
    found = problems(tmp_path)
    assert problem in found[0] if problem else not found


def test_a_panic_in_a_log_fails_its_test():
    printer = Process("echo", "thread 'usher-0' panicked at src/lib.rs:1:1")
    with pytest.raises(ChildProcessError, match="panicked"), printer:
        printer.popen.wait()
