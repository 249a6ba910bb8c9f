//! Errors and panics, as a status and a message for each thread.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use atca::{Error, Result};

/// The call has succeeded.
pub const ATCA_OK: i32 = 0;
/// An argument, the input or a setting does not suit the model.
pub const ATCA_ERROR_INPUT: i32 = 1;
/// The model is missing or damaged.
pub const ATCA_ERROR_MODEL: i32 = 2;
/// The device is missing, or has reported a fault.
pub const ATCA_ERROR_DEVICE: i32 = 3;
/// The work does not fit in the device's memory.
pub const ATCA_ERROR_MEMORY: i32 = 4;
/// A prediction is not finite.
pub const ATCA_ERROR_NUMERICAL: i32 = 5;
/// The library has a fault of its own. Close the engine.
pub const ATCA_ERROR_INTERNAL: i32 = 6;

thread_local! {
    static ERROR: RefCell<CString> = RefCell::default();
    static WARNINGS: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last call, which is empty after a success. It lasts until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn atca_last_error() -> *const c_char {
    ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The warnings of that call, one on each line, such as a parameter outside the range of training.
#[unsafe(no_mangle)]
pub extern "C" fn atca_last_warnings() -> *const c_char {
    WARNINGS.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs `work`, which returns its warnings, and lets no panic out.
pub fn guarded(work: impl FnOnce() -> Result<Vec<String>>) -> i32 {
    let (status, error, warnings) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(warnings)) => (ATCA_OK, String::new(), warnings.join("\n")),
        Ok(Err(error)) => (status_of(&error), error.to_string(), String::new()),
        Err(_) => (ATCA_ERROR_INTERNAL, "atca has a fault of its own; its message is on stderr".into(), String::new()),
    };
    for (slot, text) in [(&ERROR, error), (&WARNINGS, warnings)] {
        // A thread that is ending has no messages any more.
        let _ = slot.try_with(|slot| slot.replace(CString::new(text.replace('\0', " ")).unwrap_or_default()));
    }
    status
}

fn status_of(error: &Error) -> i32 {
    match error {
        Error::Input(_) => ATCA_ERROR_INPUT,
        Error::Model(_) | Error::Io { .. } => ATCA_ERROR_MODEL,
        Error::Device(_) => ATCA_ERROR_DEVICE,
        Error::Memory(_) => ATCA_ERROR_MEMORY,
        Error::Numerical(_) => ATCA_ERROR_NUMERICAL,
        _ => ATCA_ERROR_INTERNAL,
    }
}

/// An argument that must be given.
pub fn given<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| Error::Input(format!("`{name}` is a null pointer")))
}

/// # Safety
/// The pointer is null, or points to a string that lasts for `'a`.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller vouches for a pointer that is not null.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| Error::Input(format!("`{name}` is not UTF-8")))
}
