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
    known: Vec<&'a str>,
}

impl<'a> Settings<'a> {
    pub fn new(noun: &'a str, entries: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        let unread = entries.into_iter().map(|(key, value)| (key.as_str(), value.trim())).collect();
        Self { noun, unread, known: Vec::new() }
    }

    pub fn text(&mut self, key: &'a str) -> Option<&'a str> {
        self.known.push(key);
        self.unread.remove(key)
    }

    /// `expected` completes "must be".
    pub fn parsed<T>(
        &mut self,
        key: &'a str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let noun = self.noun;
        let wrong = |text| Error::invalid(format!("{noun} '{key}' must be {expected}, not '{text}'"));
        self.text(key).map(|text| parse(text).ok_or_else(|| wrong(text))).transpose()
    }

    pub fn flag(&mut self, key: &'a str) -> Result<Option<bool>> {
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
    pub fn bit(&mut self, key: &'a str) -> Result<Option<String>> {
        Ok(self.flag(key)?.map(|enabled| u8::from(enabled).to_string()))
    }

    pub fn number<T: FromStr>(&mut self, key: &'a str) -> Result<Option<T>> {
        self.parsed(key, "a whole number in range", |text| text.parse().ok())
    }

    /// A pool size. Zero and below mean the default, as they do for the stock backend.
    pub fn threads(&mut self, key: &'a str) -> Result<Option<usize>> {
        const MOST: i64 = 4096;
        let parse = |text: &str| text.parse::<i64>().ok().filter(|&count| count <= MOST);
        let count = self.parsed(key, &format!("a whole number up to {MOST}"), parse)?;
        Ok(count.filter(|&count| count > 0).map(|count| count as usize))
    }

    /// The one of `choices` that the value gives the index of.
    pub fn numbered<T: Copy>(&mut self, key: &'a str, choices: &[T]) -> Result<Option<T>> {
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
            let distance = |known: &&&str| strsim::damerau_levenshtein(&key.to_lowercase(), known);
            let nearest = self.known.iter().min_by_key(distance).unwrap_or(&"");
            format!("{} '{key}' is unknown; the nearest known one is '{nearest}'", self.noun)
        })
    }

    pub fn warn_of_unknown(&self, owner: &str) {
        self.unknown().for_each(|complaint| warn!("{owner}: {complaint}"));
    }
}
