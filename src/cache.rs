//! The folder in which results that take long to find are kept between runs.

use std::path::PathBuf;

/// It holds tuned block shapes and large test sets.
pub fn folder() -> Option<PathBuf> {
    std::env::var_os("ATCA_CACHE").map(Into::into).or_else(|| Some(dirs::cache_dir()?.join("atca")))
}
