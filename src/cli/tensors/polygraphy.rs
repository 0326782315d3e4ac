//! What Polygraphy's --save-inputs and --save-outputs write: JSON around .npy files in base64.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use base64::engine::general_purpose::STANDARD;
use base64::read::DecoderReader;
use bytes::Bytes;
use rustops::Result;
use serde::Deserialize;

use super::{Saved, numpy};
use crate::cli::output::{one_line, unreadable};

#[derive(Deserialize)]
struct Array<'a> {
    #[serde(borrow)]
    array: Cow<'a, str>,
}

#[derive(Deserialize)]
struct Output<'a> {
    #[serde(borrow)]
    values: Array<'a>,
}

#[derive(Deserialize)]
struct Iteration<'a> {
    #[serde(borrow)]
    outputs: BTreeMap<String, Output<'a>>,
}

#[derive(Deserialize)]
struct Results<'a> {
    /// Each runner's name and iterations.
    #[serde(borrow)]
    lst: Vec<(String, Vec<Iteration<'a>>)>,
}

type Arrays<'a> = BTreeMap<String, Array<'a>>;

/// The first iteration of saved inputs or of saved outputs.
pub fn open(path: &Path) -> Result<Saved> {
    // SAFETY: the file must not change while the command runs.
    let map = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
    let json = Bytes::from_owner(map.map_err(unreadable(path))?);
    let arrays = if json.trim_ascii_start().starts_with(b"[") {
        serde_json::from_slice::<Vec<Arrays>>(&json).map(|iterations| iterations.into_iter().next())
    } else {
        serde_json::from_slice(&json).map(outputs)
    };
    let arrays = arrays.map_err(|error| unreadable(path)(format!("it is not Polygraphy's JSON: {error}")))?;
    let entry = |(name, Array { array }): (String, Array)| {
        let encoded = match array {
            Cow::Borrowed(text) => json.slice_ref(text.as_bytes()),
            Cow::Owned(text) => text.into(),
        };
        let (path, label) = (path.to_owned(), name.clone());
        let load = move || {
            numpy::read(DecoderReader::new(&encoded[..], &STANDARD))
                .map_err(|error| unreadable(&path)(format!("{label}: {error}")))
        };
        (name, Box::new(load) as _)
    };
    Ok(arrays.ok_or_else(|| unreadable(path)("it holds no iteration"))?.into_iter().map(entry).collect())
}

/// Those of the first runner that is not ours, if there is one: ours would only agree with itself.
fn outputs(Results { lst: runners }: Results) -> Option<Arrays> {
    let had_choice = runners.len() > 1;
    let (runner, iterations) = runners.into_iter().min_by_key(|(name, _)| name.starts_with("rustops"))?;
    if had_choice {
        eprintln!("note: of the runners in the file, reading {}", one_line(runner));
    }
    Some(
        iterations
            .into_iter()
            .next()?
            .outputs
            .into_iter()
            .map(|(name, output)| (name, output.values))
            .collect(),
    )
}
