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
    /// A process of its own keeps it fresh, since this one may become Triton.
    pub fn start(repository: &Path, links: PathBuf) -> Result<Self> {
        let repository = path::absolute(repository).map_err(|error| cannot("read", repository, error))?;
        let (view, server) = (Self { repository, links }, process::id());
        view.refresh();
        // SAFETY: no other thread runs yet.
        match unsafe { libc::fork() } {
            -1 => Err(cannot("watch", &view.repository, io::Error::last_os_error())),
            0 => {
                while parent_id() == server {
                    view.refresh();
                    thread::sleep(REFRESH);
                }
                process::exit(0)
            }
            _ => Ok(view),
        }
    }

    /// A step that fails is one that the other process has just made, or that the next call repeats.
    pub fn refresh(&self) {
        for link in entries(&self.links).filter(|link| matches!(link.try_exists(), Ok(false))) {
            // While the whole repository is away, its models stay.
            if self.repository.is_dir() {
                let _ = fs::remove_file(link);
            }
        }
        let is_new = |entry: &PathBuf| !self.links.join(entry.file_name().unwrap_or_default()).is_symlink();
        for entry in entries(&self.repository).filter(|entry| is_new(entry) && !is_clutter(entry)) {
            let _ = link_into(&self.links, &entry);
        }
    }
}
