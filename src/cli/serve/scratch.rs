//! A temporary folder, made on first use, that lasts as long as this process and Triton do.

use std::fs::{self, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, io};

use rustops::Result;

use super::folders::cannot;

#[derive(Default)]
pub struct Scratch(Option<PathBuf>);

impl Scratch {
    /// Only this user can reach it.
    pub fn folder(&mut self, name: &str) -> Result<PathBuf> {
        let root = self.0.take().map_or_else(Self::create, Ok);
        let root = root.map_err(|error| cannot("make a folder in", &env::temp_dir(), error))?;
        let folder = self.0.insert(root).join(name);
        fs::create_dir_all(&folder).map_err(|error| cannot("create", &folder, error))?;
        Ok(folder)
    }

    /// A shell waits on a pipe that closes when this process ends, however it ends, and then removes the folder.
    fn create() -> io::Result<PathBuf> {
        let mut builder = tempfile::Builder::new();
        builder.permissions(Permissions::from_mode(0o700));
        // A container with a read-only root can still write to /dev/shm.
        let root = builder.tempdir().or_else(|error| builder.tempdir_in("/dev/shm").or(Err(error)))?;
        let (reader, writer) = io::pipe()?;
        let mut sweeper = Command::new("/bin/sh");
        sweeper.args(["-c", r#"read -r _; command -p rm -rf -- "$0""#]).arg(root.path());
        // In a group of its own, it is spared the terminal's Ctrl-C.
        sweeper.stdin(reader).stdout(Stdio::null()).process_group(0).spawn()?;
        // SAFETY: the descriptor is open. Its copy, which `exec` does not close, is leaked on purpose.
        if unsafe { libc::dup(writer.as_raw_fd()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(root.keep())
    }
}
