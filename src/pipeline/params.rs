//! The keys of one step of pipeline.json, and the parameters that override them.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::picture::Size;
use crate::settings::Settings;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Params<'a>(pub &'a Json);

impl Params<'_> {
    /// A null counts as absent.
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let json = &self.0[key];
        Option::deserialize(json).map_err(|_| Error::invalid(format!("'{key}' cannot be {json}")))
    }

    pub fn or<T: DeserializeOwned>(self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn need<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::invalid(format!("'{key}' is missing")))
    }

    /// As [`or`](Self::or), unless the parameter of that name is set.
    pub fn or_set<T: DeserializeOwned>(self, settings: &mut Settings, key: &str, default: T) -> Result<T> {
        setting(settings, key)?.map_or_else(|| self.or(key, default), Ok)
    }

    /// A side's length, or a divisor of one.
    pub fn length(self, key: &str) -> Result<Option<usize>> {
        Ok(self.get::<NonZeroU16>(key)?.map(|length| length.get().into()))
    }

    pub fn needed_length(self, key: &str) -> Result<usize> {
        Ok(self.need::<NonZeroU16>(key)?.get().into())
    }

    /// One number stands for a square.
    pub fn size(self, key: &str) -> Result<Size> {
        Ok(self.need::<Repeated<NonZeroU16, 2>>(key)?.0.map(|side| side.get().into()))
    }
}

/// A parameter, written as it would be in JSON, but for a text's quotes.
pub fn setting<T: DeserializeOwned>(settings: &mut Settings, key: &str) -> Result<Option<T>> {
    let expected = match std::any::type_name::<T>() {
        "f32" | "f64" => "a number",
        "usize" => "a whole number",
        _ => "one of the values in docs/pipelines.md",
    };
    settings.parsed(key, expected, |text| {
        serde_json::from_str(text).or_else(|_| T::deserialize(Json::from(text))).ok()
    })
}

/// `N` values, or one that stands for them all.
#[derive(Clone, Copy)]
pub struct Repeated<T, const N: usize>(pub [T; N]);

impl<'de, T: Copy + Deserialize<'de>, const N: usize> Deserialize<'de> for Repeated<T, N> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written<T> {
            One(T),
            List(Vec<T>),
        }
        match Written::deserialize(deserializer)? {
            Written::One(value) => Ok(Self([value; N])),
            Written::List(list) if list.len() == 1 => Ok(Self([list[0]; N])),
            Written::List(list) => {
                list.try_into().map(Self).map_err(|_| serde::de::Error::custom("wrong length"))
            }
        }
    }
}
