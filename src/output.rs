//! Output files that are replaced only by complete ones.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::NamedTempFile;

use crate::error::{Error, Result, ensure};

/// The drafts that are being written.
static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A path that is known to be writable, so that long work does not end in a mistyped folder.
pub struct Destination(PathBuf);

impl Destination {
    /// Refuses a path that cannot be written, or that is one of the command's `inputs`.
    pub fn new(path: &Path, inputs: &[&Path]) -> Result<Self> {
        // Writing through a link replaces the file that it names and keeps the link.
        let target = resolved(path);
        let shown = path.display();
        ensure!(!target.exists() || target.is_file(), Input, "{shown} is not a regular file; name a file to write");
        // A rename asks only the folder's leave, and the superuser may open any file.
        let is_denied = |cause: io::Error| cause.kind() == io::ErrorKind::PermissionDenied;
        let is_read_only = fs::metadata(&target).is_ok_and(|earlier| earlier.permissions().readonly())
            || File::options().write(true).open(&target).is_err_and(is_denied);
        let is_input = inputs.iter().any(|input| resolved(input) == target);
        ensure!(
            !is_input,
            Input,
            "{shown} is also an input or another output, which would be lost; write to another file"
        );
        ensure!(!is_read_only, Input, "{shown} is read-only; make it writable, or write to another file");
        let destination = Self(target);
        ensure!(destination.folder().is_dir(), Input, "cannot write {shown}: its folder does not exist");
        destination.draft().map_err(Error::io(path))?;
        Ok(destination)
    }

    /// Lets `fill` write a neighbouring file, then renames that into place.
    pub fn write(&self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        self.write_draft(|draft| fill(draft.as_file_mut()))
    }

    /// The same, for a writer that needs the neighbouring file's path.
    pub fn write_draft(&self, fill: impl FnOnce(&mut NamedTempFile) -> io::Result<()>) -> Result<()> {
        let attempt = || {
            let mut draft = self.draft()?;
            fill(&mut draft)?;
            if let Ok(earlier) = fs::metadata(&self.0) {
                draft.as_file().set_permissions(earlier.permissions())?;
            }
            draft.as_file().sync_all()?;
            let _not_abandoned = drafts();
            draft.persist(&self.0).map(drop).map_err(|failure| failure.error)
        };
        attempt().map_err(Error::io(&self.0))
    }

    /// A nameless file on the same disk, which goes when it is closed.
    pub fn scratch(&self) -> Result<File> {
        tempfile::tempfile_in(self.folder()).map_err(Error::io(&self.0))
    }

    /// Removes every draft, and lets `stop` end the process before another can be made.
    #[cfg(unix)]
    pub fn abandon_all(stop: impl FnOnce()) {
        let drafts = drafts();
        drafts.iter().for_each(|draft| drop(fs::remove_file(draft)));
        stop();
    }

    fn folder(&self) -> &Path {
        self.0.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        // `File::create_new` follows the umask, where a plain temporary file would be private.
        let mut drafts = drafts();
        let draft = tempfile::Builder::new().prefix(".atca-").make_in(self.folder(), |path| File::create_new(path))?;
        drafts.retain(|earlier| earlier.exists());
        drafts.push(draft.path().to_owned());
        Ok(draft)
    }
}

/// Follows links, as far as the path exists.
fn resolved(path: &Path) -> PathBuf {
    let in_folder = || Some(fs::canonicalize(std::path::absolute(path).ok()?.parent()?).ok()?.join(path.file_name()?));
    fs::canonicalize(path).ok().or_else(in_folder).unwrap_or_else(|| path.to_owned())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_failed_write_leaves_the_earlier_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.npz");
        fs::write(&path, "earlier").unwrap();
        let destination = Destination::new(&path, &[]).unwrap();

        let failure = destination.write(|file| file.write_all(b"half").and(Err(io::Error::other("disk full"))));
        assert!(failure.unwrap_err().to_string().ends_with("out.npz: disk full"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "earlier");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

        destination.write(|file| file.write_all(b"whole")).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "whole");
    }
}
