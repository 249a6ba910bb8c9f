//! Ctrl-C, and a scheduler's request to stop.

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::print;
use crate::output::Destination;

/// Removes any half-written output, and then ends the process by the signal itself, so that a shell's loop stops too.
pub fn watch() -> std::io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let stop = move || {
        for signal in &mut signals {
            Destination::abandon_all(|| {
                print::aside("error", "interrupted; no file is left half written");
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            });
        }
    };
    std::thread::Builder::new().spawn(stop).map(drop)
}
