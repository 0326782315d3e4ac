//! Opening shared libraries, with errors that say what to do.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::{Error, Result, bail};

/// Opens a library for good: neither ORT nor an op library survives being unloaded.
pub fn open(path: &Path, flags: i32) -> Result<ManuallyDrop<Library>> {
    // The loader maps a file that was cut short, and then dies of SIGBUS.
    if let Ok(file) = File::open(path)
        && let Err(cause) = object::File::parse(&object::ReadCache::new(file))
    {
        bail!("{} is not a shared library, or is cut short ({cause})", path.display());
    }
    // SAFETY: the operator chose this library, and so trusts its initialisers.
    match unsafe { Library::open(Some(path), RTLD_NOW | flags) } {
        Ok(library) => Ok(ManuallyDrop::new(library)),
        Err(error) => {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Err(Error::unavailable(format!("cannot load {}: {}", path.display(), explain(path, &cause))))
        }
    }
}

fn explain(path: &Path, cause: &str) -> String {
    if let Some((_, symbol)) = cause.split_once("undefined symbol: ") {
        let symbol = symbol.split(',').next().unwrap_or(symbol);
        return format!("it uses {}, which neither it nor its dependencies define", demangle(symbol));
    }
    match cause.split_once(": cannot open shared object file") {
        Some((missing, _)) if Path::new(missing) == path => "there is no such file".to_owned(),
        Some((missing, _)) => format!("its dependency {missing} is missing"),
        None => cause.to_owned(),
    }
}

/// A C++ symbol as its source spells it. Any other is returned as it is.
pub fn demangle(symbol: &str) -> String {
    let parsed = cpp_demangle::Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
    parsed.and_then(|parsed| parsed.demangle().ok()).unwrap_or_else(|| symbol.to_owned())
}
