//! The user's flags for Triton, read as Triton reads them. Refusing a bad one is left to Triton.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

const WITHOUT_VALUE: [&str; 2] = ["help", "disable-auto-complete-config"];
/// Flags that also begin the name of another, and so are not short for it.
const WHOLE_NAMES: [&str; 3] = ["grpc-use-ssl", "grpc-keepalive-time", "grpc-max-connection-age"];

pub struct Flags(Vec<Flag>);

struct Flag {
    /// Empty for a word that is no flag.
    name: String,
    value: Option<OsString>,
    words: Vec<OsString>,
}

impl Flag {
    /// Triton accepts the beginning of a name.
    fn is(&self, name: &str) -> bool {
        let may_be_short = !self.name.is_empty() && !WHOLE_NAMES.contains(&self.name.as_str());
        self.name == name || may_be_short && name.starts_with(&self.name)
    }
}

impl Flags {
    pub fn parse(words: &[OsString]) -> Self {
        // After a bare `--`, Triton would ignore the flags that the shield adds.
        let (mut words, mut flags) = (words.iter().take_while(|word| *word != "--"), Vec::new());
        while let Some(word) = words.next() {
            let text = word.as_bytes().strip_prefix(b"--").unwrap_or_default();
            let mut parts = text.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().unwrap_or_default().to_string_lossy().into_owned();
            let mut flag = Flag { name, value: parts.next().map(OsStr::to_owned), words: vec![word.clone()] };
            let takes_value = !text.is_empty() && !WITHOUT_VALUE.iter().any(|name| flag.is(name));
            if takes_value && flag.value.is_none() {
                flag.value = words.next().cloned();
                flag.words.extend(flag.value.clone());
            }
            flags.push(flag);
        }
        Self(flags)
    }

    pub fn words(&self) -> impl Iterator<Item = &OsString> {
        self.0.iter().flat_map(|flag| &flag.words)
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a OsStr> {
        self.0.iter().filter(move |flag| flag.is(name)).filter_map(|flag| flag.value.as_deref())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.all(name).last().map(|value| value.to_string_lossy().into_owned())
    }

    pub fn switch(&self, name: &str) -> Option<bool> {
        self.text(name).map(|value| ["true", "on", "1"].contains(&value.to_lowercase().as_str()))
    }

    /// Triton ignores what follows the digits.
    pub fn number(&self, name: &str) -> Option<u64> {
        let text = self.text(name)?;
        text.trim_start().trim_start_matches('+').split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    /// Of its last mention.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.0.iter().rposition(|flag| flag.is(name))
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|flag| !flag.is(name));
    }
}
