//! The library and the command, from the outside. They share one binary, since each takes long to link.

#[cfg(feature = "cli")]
mod command;
mod devices;
mod library;
#[cfg(feature = "cli")]
mod shell;
#[cfg(feature = "cli")]
mod stored;
mod stream;
