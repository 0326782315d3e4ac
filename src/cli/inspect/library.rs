//! What the dynamic loader would make of a shared library, worked out from the files alone.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use object::read::elf::{Dyn, ElfFile64, Sym};
use object::{Endianness, Object, ReadCache, elf};
use rustops::Result;
use rustops::runtime::shared_object::demangle;
use serde::Serialize;

use crate::cli::output::{Report, one_line, table, unreadable};

const ENTRY: &str = "RegisterCustomOps";
const DEFAULT_FOLDERS: [&str; 4] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"];

#[derive(Default, Serialize)]
pub struct Findings {
    is_op_library: bool,
    /// A C++ function that was meant to be the entry point.
    mangled_entry: Option<String>,
    dependencies: Vec<Dependency>,
    missing_dependencies: Vec<String>,
    undefined_symbols: BTreeSet<String>,
}

#[derive(Serialize)]
struct Dependency {
    name: String,
    path: Option<String>,
}

/// A name, and its version, such as GLIBC_2.34.
type Symbol = (String, Option<String>);

#[derive(Default)]
struct Library {
    architecture: Option<object::Architecture>,
    needed: Vec<String>,
    /// Searched before LD_LIBRARY_PATH, and for the dependencies' own needs too.
    rpath: Vec<PathBuf>,
    /// Searched after it. It turns `rpath` off.
    runpath: Vec<PathBuf>,
    defined: Vec<Symbol>,
    undefined: Vec<Symbol>,
}

pub fn inspect(path: &Path) -> Result<Findings> {
    let mut library = Library::read(path)?;
    let defined_names = || library.defined.iter().map(|(name, _)| name);
    let mut findings =
        Findings { is_op_library: defined_names().any(|name| name == ENTRY), ..Findings::default() };
    let is_mangled_entry = |name: &&String| demangle(name).starts_with(&format!("{ENTRY}("));
    findings.mangled_entry =
        defined_names().find(is_mangled_entry).filter(|_| !findings.is_op_library).cloned();

    let (undefined, search) = (std::mem::take(&mut library.undefined), Search::new());
    let (mut seen, mut defined) = (HashSet::new(), HashMap::<_, Vec<_>>::new());
    let mut queue = VecDeque::from([library]);
    while let Some(library) = queue.pop_front() {
        for name in library.needed.iter().filter(|&name| seen.insert(name.clone())) {
            let (path, found) = search.find(name, &library).unzip();
            findings.missing_dependencies.extend(found.is_none().then(|| name.clone()));
            let path = path.map(|path| path.display().to_string());
            findings.dependencies.push(Dependency { name: name.clone(), path });
            queue.extend(found);
        }
        library
            .defined
            .into_iter()
            .for_each(|(name, version)| defined.entry(name).or_default().push(version));
    }
    for (name, version) in undefined {
        let fits = |offered: &Option<String>| version.is_none() || offered.is_none() || *offered == version;
        if !defined.get(&name).is_some_and(|versions| versions.iter().any(fits)) && !is_tritons(&name) {
            let version = version.map(|version| format!(" [{version}]")).unwrap_or_default();
            findings.undefined_symbols.insert(demangle(&name) + &version);
        }
    }
    Ok(findings)
}

/// The server defines these for its backends.
fn is_tritons(symbol: &str) -> bool {
    symbol.starts_with("TRITONSERVER_") || symbol.starts_with("TRITONBACKEND_")
}

impl Library {
    fn read(path: &Path) -> Result<Self> {
        let data = ReadCache::new(File::open(path).map_err(unreadable(path))?);
        let origin = std::path::absolute(path).map_err(unreadable(path))?.with_file_name("");
        Self::parse(&data, &origin.to_string_lossy()).map_err(|cause| {
            unreadable(path)(format!("it is not a 64-bit library, or is cut short ({cause})"))
        })
    }

    fn parse(data: &ReadCache<File>, origin: &str) -> object::Result<Self> {
        let file = ElfFile64::<Endianness, _>::parse(data)?;
        let (endian, sections) = (file.endian(), file.elf_section_table());
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut library = Self { architecture: Some(file.architecture()), ..Self::default() };

        if let Some((entries, strings)) = sections.dynamic(endian, data)? {
            let strings = sections.strings(endian, data, strings)?;
            let folders = |list: String| {
                std::env::split_paths(&list.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)).collect()
            };
            for entry in entries {
                let value = || strings.get(entry.d_val(endian) as u32).map(text).unwrap_or_default();
                match entry.tag32(endian) {
                    Some(elf::DT_NEEDED) => library.needed.push(value()),
                    Some(elf::DT_RPATH) => library.rpath = folders(value()),
                    Some(elf::DT_RUNPATH) => library.runpath = folders(value()),
                    _ => {}
                }
            }
        }
        let symbols = file.elf_dynamic_symbol_table();
        let versions = sections.versions(endian, data)?.unwrap_or_default();
        for (index, symbol) in symbols.enumerate().filter(|(_, symbol)| !symbol.is_local()) {
            let version = versions.version(versions.version_index(endian, index))?;
            let named =
                (text(symbols.symbol_name(endian, symbol)?), version.map(|version| text(version.name())));
            if !symbol.is_undefined(endian) {
                library.defined.push(named);
            } else if !symbol.is_weak() {
                library.undefined.push(named);
            }
        }
        Ok(library)
    }
}

/// The places where the loader looks, apart from those that a library names.
struct Search {
    variable: Vec<PathBuf>,
    /// What `ldconfig -p` prints.
    cache: String,
}

impl Search {
    fn new() -> Self {
        let variable = std::env::var_os("LD_LIBRARY_PATH").map(|list| std::env::split_paths(&list).collect());
        let listing =
            Command::new("/sbin/ldconfig").arg("-p").output().map(|run| run.stdout).unwrap_or_default();
        Self { variable: variable.unwrap_or_default(), cache: String::from_utf8_lossy(&listing).into_owned() }
    }

    fn find(&self, name: &str, user: &Library) -> Option<(PathBuf, Library)> {
        let rpath = user.rpath.iter().filter(|_| user.runpath.is_empty());
        let named = rpath.chain(&self.variable).chain(&user.runpath).map(|folder| folder.join(name));
        let cached = self.cache.lines().filter(|line| line.split_whitespace().next() == Some(name));
        let cached = cached.filter_map(|line| Some(PathBuf::from(line.split_once(" => ")?.1)));
        let candidates =
            name.contains('/').then(|| PathBuf::from(name)).into_iter().chain(named).chain(cached);
        candidates.chain(DEFAULT_FOLDERS.map(|folder| Path::new(folder).join(name))).find_map(|path| {
            let found = path.is_file().then(|| Library::read(&path))?;
            let mut library = found.ok().filter(|library| library.architecture == user.architecture)?;
            library.rpath.extend(user.rpath.iter().cloned());
            Some((path, library))
        })
    }
}

impl Report for Findings {
    fn print(&self) {
        let row = |Dependency { name, path }: &Dependency| {
            [name.clone(), path.clone().unwrap_or("missing".to_owned())]
        };
        table("Dependencies", self.dependencies.iter().map(row));
        table("Undefined symbols", self.undefined_symbols.iter().map(|symbol| [symbol.clone()]));
        if !self.missing_dependencies.is_empty() {
            let missing = one_line(self.missing_dependencies.join(", "));
            println!("Missing: {missing}. Install each, or add its folder to LD_LIBRARY_PATH.");
        }
        if self.undefined_symbols.iter().any(|symbol| symbol.starts_with("OrtGetApiBase")) {
            println!(
                "rustops supplies OrtGetApiBase, but other hosts do not. Define ORT_API_MANUAL_INIT, \
                 and use the table that {ENTRY} is given."
            );
        }
        if self.undefined_symbols.iter().any(|symbol| symbol.contains('<')) {
            println!("A template is declared but not instantiated. Is its source file part of the build?");
        }
        match &self.mangled_entry {
            Some(mangled) => {
                println!("{ENTRY} is exported as {}. Declare it extern \"C\".", one_line(mangled))
            }
            None if self.is_op_library => println!("It exports {ENTRY}."),
            None => println!("It does not export {ENTRY}, so it is not an op library."),
        }
    }

    fn found_problem(&self) -> bool {
        self.mangled_entry.is_some()
            || !(self.missing_dependencies.is_empty() && self.undefined_symbols.is_empty())
    }
}
