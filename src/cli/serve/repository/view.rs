//! A folder of links that shows Triton a repository without its clutter.

use std::os::unix::process::parent_id;
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{fs, io, process, thread};

use rustops::Result;

use crate::cli::serve::folders::{cannot, entries, link_into};

/// What file systems, archives and tools leave, besides hidden names.
const CLUTTER: [&str; 7] = [
    "lost+found",
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "#recycle",
    "$RECYCLE.BIN",
    "System Volume Information",
];
/// Triton polls once a second at most. Network file systems send no notice of a change.
const REFRESH: Duration = Duration::from_millis(250);

/// A link to nothing counts, since Triton then refuses the whole repository.
pub fn is_clutter(entry: &Path) -> bool {
    let name = entry.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.') || CLUTTER.contains(&&*name) || !entry.exists()
}

pub struct View {
    repository: PathBuf,
    links: PathBuf,
}

impl View {
    pub fn new(repository: &Path, links: PathBuf) -> Result<Self> {
        let repository = path::absolute(repository).map_err(|error| cannot("read", repository, error))?;
        let view = Self { repository, links };
        view.refresh().map(|()| view)
    }

    /// Returns the folder of links. A process of its own refreshes it, since this one may become Triton.
    pub fn keep_fresh(self) -> Result<PathBuf> {
        let server = process::id();
        // SAFETY: no other thread runs yet.
        match unsafe { libc::fork() } {
            -1 => Err(cannot("watch", &self.repository, io::Error::last_os_error())),
            0 => {
                while parent_id() == server {
                    let _ = self.refresh();
                    thread::sleep(REFRESH);
                }
                process::exit(0)
            }
            _ => Ok(self.links),
        }
    }

    fn refresh(&self) -> Result<()> {
        // While the repository is unreachable, its models stay.
        fs::read_dir(&self.repository).map_err(|error| cannot("read", &self.repository, error))?;
        for link in entries(&self.links).filter(|link| matches!(link.try_exists(), Ok(false))) {
            fs::remove_file(&link).map_err(|error| cannot("remove", &link, error))?;
        }
        let is_new = |entry: &PathBuf| !self.links.join(entry.file_name().unwrap_or_default()).is_symlink();
        let mut new = entries(&self.repository).filter(|entry| is_new(entry) && !is_clutter(entry));
        new.try_for_each(|entry| link_into(&self.links, &entry))
    }
}
