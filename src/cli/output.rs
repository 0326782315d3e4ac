//! What the commands print and write.

use std::fmt::Display;
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustops::{Error, Result};
use serde::Serialize;

/// What a command found, for a person or for `--json`.
pub trait Report: Serialize {
    fn print(&self);

    fn found_problem(&self) -> bool {
        false
    }
}

#[derive(clap::Args)]
pub struct Format {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl Format {
    pub fn show(&self, report: &impl Report) -> Result<ExitCode> {
        if self.json {
            println!("{}", serde_json::to_string_pretty(report).map_err(Error::internal)?);
        } else {
            report.print();
        }
        Ok(ExitCode::from(u8::from(report.found_problem())))
    }
}

/// Names come from files, and may hold line breaks or terminal escapes.
pub fn one_line(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

/// Such as `3 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Prints aligned columns under a title, or nothing if there are no rows.
pub fn table<const N: usize>(title: &str, rows: impl IntoIterator<Item = [String; N]>) {
    /// A longer cell pushes its own row along, not every row.
    const WIDEST: usize = 60;
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(one_line)).collect();
    if rows.is_empty() {
        return;
    }
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count().min(WIDEST)).max();
    let widths: [_; N] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    println!("{}", one_line(title));
    for row in &rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
        println!("{}", line.trim_end());
    }
    println!();
}

/// A bar on standard error, if that is a terminal.
pub fn progress(steps: usize, message: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} {wide_bar} {pos}/{len} {elapsed}");
    let bar = ProgressBar::new(steps as u64).with_style(style.expect("a valid template"));
    bar.enable_steady_tick(Duration::from_millis(100));
    bar.with_message(message).with_finish(ProgressFinish::AndClear)
}

pub fn unreadable<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |error| Error::invalid(format!("cannot read {}: {error}", path.display()))
}

pub fn unwritable<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |error| Error::invalid(format!("cannot write {}: {error}", path.display()))
}

/// Replaces `path` only once `write` has succeeded.
pub fn write_file<T>(path: &Path, write: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
    // A link, a device or a pipe, such as /dev/stdout, must not be replaced.
    if path.symlink_metadata().is_ok_and(|own| !own.is_file()) {
        return write(&mut File::create(path).map_err(unwritable(path))?);
    }
    let folder = path.parent().unwrap_or(Path::new(""));
    let draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    let mut draft = draft.map_err(|error| unwritable(path)(error.kind()))?;
    let result = write(draft.as_file_mut())?;
    draft.persist(path).map_err(unwritable(path))?;
    Ok(result)
}
