//! Settings that arrive as strings: backend flags, model parameters and accelerator parameters.

use std::collections::BTreeMap;
use std::str::FromStr;

use tracing::warn;

use crate::cpu::matmul::Precision;
use crate::{Error, Result};

/// Remembers which keys were asked for, so that the reader is the only list of them.
pub struct Settings<'a> {
    /// Such as "parameter".
    noun: &'a str,
    unread: BTreeMap<&'a str, &'a str>,
    known: Vec<String>,
    /// What stands before each key that is asked for.
    prefix: String,
}

impl<'a> Settings<'a> {
    pub fn new(noun: &'a str, entries: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        let unread = entries.into_iter().map(|(key, value)| (key.as_str(), value.trim())).collect();
        Self { noun, unread, known: Vec::new(), prefix: String::new() }
    }

    pub fn text(&mut self, key: &str) -> Option<&'a str> {
        let key = self.known.push_mut(format!("{}{key}", self.prefix));
        self.unread.remove(&**key)
    }

    /// Has `read` see the keys that begin with `section` and a dot.
    pub fn within<T>(&mut self, section: &str, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.prefix, format!("{section}."));
        let result = read(self);
        self.prefix = outer;
        result
    }

    /// `expected` completes "must be".
    pub fn parsed<T>(
        &mut self,
        key: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let (noun, prefix) = (self.noun, self.prefix.clone());
        let wrong = |text| Error::invalid(format!("{noun} '{prefix}{key}' must be {expected}, not '{text}'"));
        self.text(key).map(|text| parse(text).ok_or_else(|| wrong(text))).transpose()
    }

    pub fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.parsed(key, "true or false", |text| match text.to_ascii_lowercase().as_str() {
            "true" | "on" | "1" => Some(true),
            "false" | "off" | "0" => Some(false),
            _ => None,
        })
    }

    pub fn precision(&mut self) -> Result<Option<Precision>> {
        self.parsed("precision", Precision::CHOICES, |text| text.parse().ok())
    }

    /// A flag as ORT spells it.
    pub fn bit(&mut self, key: &str) -> Result<Option<String>> {
        Ok(self.flag(key)?.map(|enabled| u8::from(enabled).to_string()))
    }

    pub fn number<T: FromStr>(&mut self, key: &str) -> Result<Option<T>> {
        self.parsed(key, "a whole number in range", |text| text.parse().ok())
    }

    /// A pool size. Zero and below mean the default, as they do for the stock backend.
    pub fn threads(&mut self, key: &str) -> Result<Option<usize>> {
        const MOST: i64 = 4096;
        let parse = |text: &str| text.parse::<i64>().ok().filter(|&count| count <= MOST);
        let count = self.parsed(key, &format!("a whole number up to {MOST}"), parse)?;
        Ok(count.filter(|&count| count > 0).map(|count| count as usize))
    }

    /// The one of `choices` that the value gives the index of.
    pub fn numbered<T: Copy>(&mut self, key: &str, choices: &[T]) -> Result<Option<T>> {
        let expected = format!("a number from 0 to {}", choices.len() - 1);
        self.parsed(key, &expected, |text| choices.get(text.parse::<usize>().ok()?).copied())
    }

    /// The entries that nobody asked for.
    pub fn rest(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.unread.into_iter()
    }

    /// A sentence for each key that nobody asked for.
    pub fn unknown(&self) -> impl Iterator<Item = String> {
        self.unread.keys().map(|key| {
            let distance = |known: &&String| strsim::damerau_levenshtein(&key.to_lowercase(), known);
            let nearest = self.known.iter().min_by_key(distance).map_or("", |known| known);
            format!("{} '{key}' is unknown; the nearest known one is '{nearest}'", self.noun)
        })
    }

    pub fn warn_of_unknown(&self, owner: &str) {
        self.unknown().for_each(|complaint| warn!("{owner}: {complaint}"));
    }
}
