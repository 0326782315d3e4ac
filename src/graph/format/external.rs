//! Tensors that a model keeps in other files.
//!
//! ORT never gets to open those. It would keep them mapped, so that copying new weights over them would change a
//! loaded model or end the process.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;

use super::OnnxFile;
use super::file::{read_part, regular_file_len};
use super::limits::check_weight_bytes;
use super::nodes::for_each_tensor;
use super::onnx::tensor::Entry;
use super::onnx::{Model, Tensor};
use super::values::byte_len;
use crate::{Error, Result, ensure};

const EXTERNAL: i32 = 1;

/// Smaller tensors may be shapes, which ORT must read while it is still resolving the graph.
const LARGEST_INLINED: usize = 1024;

/// A file in memory.
pub struct ExternalFile {
    /// As the model spells it.
    pub location: String,
    pub contents: Bytes,
}

impl OnnxFile {
    /// The files that hold the model's tensors, from its folder. Each has been found to be long enough.
    pub fn external_files(&mut self) -> Result<BTreeSet<PathBuf>> {
        let mut files = BTreeSet::new();
        self.for_each_external(|_, location, _| {
            files.insert(location.components().filter(|part| *part != Component::CurDir).collect());
            Ok(())
        })?;
        Ok(files)
    }

    /// Reads every external tensor into the model. Returns whether there was one.
    pub fn read_external_data(&mut self) -> Result<bool> {
        let mut total = None;
        self.for_each_external(|_, _, part| {
            total = Some((part.end - part.start).saturating_add(total.unwrap_or(0)));
            Ok(())
        })?;
        let Some(total) = total else { return Ok(false) };
        check_weight_bytes(total)?;
        self.read_external(|_| true).map(|()| true)
    }

    /// The model with those of its external tensors that may be shapes.
    pub fn with_small_tensors(&self) -> Result<Model> {
        let mut copy = self.clone();
        copy.read_external(|part| part.end - part.start <= LARGEST_INLINED as u64)?;
        Ok(copy.model)
    }

    fn read_external(&mut self, is_wanted: impl Fn(&Range<u64>) -> bool) -> Result<()> {
        let folder = self.folder().to_owned();
        self.for_each_external(|tensor, location, part| {
            if is_wanted(&part) {
                let path = folder.join(location);
                tensor.set_raw_data(read_part(&path, part).map_err(|error| unreadable(&path, error))?);
                tensor.external_data.clear();
                tensor.clear_data_location();
            }
            Ok(())
        })
    }

    /// Moves each large initializer to a file in memory, since a serialised model ends at 2 GiB.
    pub fn move_out_initializers(&mut self) -> Vec<ExternalFile> {
        let initializers = self.model.graph.mut_or_insert_default().initializer.iter_mut().enumerate();
        let large = initializers.filter(|(_, tensor)| tensor.raw_data().len() > LARGEST_INLINED);
        let move_out = |(index, tensor): (usize, &mut Tensor)| {
            let location = format!("rustops_initializer_{index}");
            let (key, value) = (Some("location".to_owned()), Some(location.clone()));
            tensor.external_data = vec![Entry { key, value, ..Entry::default() }];
            tensor.set_data_location(EXTERNAL);
            ExternalFile { location, contents: tensor.take_raw_data() }
        };
        large.map(move_out).collect()
    }

    /// `visit` also gets the tensor's file, and its bytes' place in that.
    fn for_each_external(
        &mut self,
        mut visit: impl FnMut(&mut Tensor, &Path, Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let folder = self.folder().to_owned();
        for_each_tensor(&mut self.model, &mut |tensor| {
            if tensor.data_location() != EXTERNAL {
                return Ok(());
            }
            let visited = locate(tensor, &folder).and_then(|(location, part)| visit(tensor, &location, part));
            visited.map_err(|error| error.within(format!("external data of tensor '{}'", tensor.name())))
        })
    }
}

fn locate(tensor: &Tensor, folder: &Path) -> Result<(PathBuf, Range<u64>)> {
    let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key() == key).map(|e| e.value());
    let number = |key: &str| {
        let parse = |text: &str| {
            text.parse::<u64>().map_err(|_| Error::invalid(format!("'{text}' is not a valid {key}")))
        };
        entry(key).map(parse).transpose()
    };
    let location = entry("location").unwrap_or_default();
    let stays_inside =
        Path::new(location).components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir));
    ensure!(stays_inside, "'{location}' lies outside the model's folder");
    let path = folder.join(location);
    let file_len = regular_file_len(&path).map_err(|error| unreadable(&path, error))?;
    let start = number("offset")?.unwrap_or(0);
    let len = number("length")?.filter(|&len| len > 0).or(byte_len(tensor).map(|len| len as u64));
    let end = len.map_or(file_len, |len| start.saturating_add(len));
    ensure!(start <= end && end <= file_len, "'{location}' is cut short at {file_len} bytes");
    Ok((location.into(), start..end))
}

fn unreadable(path: &Path, error: std::io::Error) -> Error {
    Error::invalid(format!("cannot read {}: {error}", path.display()))
}
