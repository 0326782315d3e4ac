//! Triton as a child that gets our signals, dies with us, and whose end becomes ours.

use std::ffi::c_int;
use std::future::poll_fn;
use std::io;
use std::os::unix::process::{ExitStatusExt, parent_id};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::task::Poll;

use libc::{SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustops::{Error, Result};
use tokio::signal::unix::{Signal, signal};

use crate::cli::serve::folders::cannot;

const FORWARDED: [c_int; 8] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGABRT, SIGALRM, SIGUSR1, SIGUSR2];

pub struct Process {
    child: tokio::process::Child,
    signals: Vec<(c_int, Signal)>,
}

impl Process {
    /// On the main thread, since the child is killed when the thread that started it ends.
    pub fn start(command: Command) -> Result<Self> {
        let (mut command, parent) = (tokio::process::Command::from(command), std::process::id());
        // SAFETY: the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                if parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
            });
        }
        let child = command.spawn();
        let child = child.map_err(|error| cannot("run", Path::new(command.as_std().get_program()), error))?;
        // Only now, so that Triton inherits what we did: under nohup, for one, an ignored SIGHUP.
        become_a_server();
        let signals = FORWARDED.map(|number| signal(number.into()).map(|signal| (number, signal)));
        Ok(Self {
            child,
            signals: signals.into_iter().collect::<Result<_, _>>().map_err(Error::unavailable)?,
        })
    }

    /// Returns a SIGTERM or SIGINT, and forwards other signals. None once Triton has ended.
    pub async fn next_stop_signal(&mut self) -> Option<c_int> {
        loop {
            let received = poll_fn(|context| {
                let mut signals = self.signals.iter_mut();
                let ready =
                    signals.find_map(|(number, own)| own.poll_recv(context).is_ready().then_some(*number));
                ready.map_or(Poll::Pending, Poll::Ready)
            });
            match tokio::select! { number = received => number, _ = self.child.wait() => return None } {
                number @ (SIGTERM | SIGINT) => return Some(number),
                number => self.signal(number),
            }
        }
    }

    pub async fn wait(&mut self) -> Result<ExitStatus> {
        while let Some(number) = self.next_stop_signal().await {
            self.signal(number);
        }
        self.child.wait().await.map_err(Error::internal)
    }

    pub fn signal(&self, number: c_int) {
        if let Some(id) = self.child.id() {
            // SAFETY: the child has not been reaped, so the id is still its own.
            unsafe { libc::kill(id as libc::pid_t, number) };
        }
    }
}

/// Outlives a client that hangs up, and has a second descriptor for each connection.
fn become_a_server() {
    let mut files = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: these change only this process's settings.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut files) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: files.rlim_max, ..files });
        }
    }
}

/// Dies of the signal that Triton died of, or gives its exit code.
pub fn end_as(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    // SAFETY: these change only this process's settings, and end it.
    unsafe {
        // Our core dump would replace Triton's.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
    }
    // A container's first process cannot be signalled so.
    ExitCode::from(128 + number as u8)
}
