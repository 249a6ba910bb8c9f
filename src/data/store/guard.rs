//! The formats' parsers may panic on a damaged file, which must be an ordinary error.

use std::cell::Cell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static PARSING: Cell<bool> = const { Cell::new(false) };
}

/// Turns a panic in `parse` into an error, and keeps it off stderr. Other panics are reported as ever.
pub fn without_panic<T>(parse: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |details| {
            if !PARSING.get() {
                report(details);
            }
        }));
    });
    PARSING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(parse));
    PARSING.set(false);
    outcome.unwrap_or_else(|_| Err(io::Error::other("its sizes or offsets are impossible")))
}
