//! Tensors that a model keeps in other files.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Component, Path};

use bytes::Bytes;

use super::OnnxFile;
use super::nodes::for_each_body;
use super::onnx::Tensor;
use super::onnx::tensor::Entry;
use crate::{Error, Result, ensure};

const EXTERNAL: i32 = 1;

/// Larger tensors of the main graph stay outside, since a serialised model ends at 2 GB.
/// Smaller ones may be shapes, which ORT must read while it is still resolving the graph.
const LARGEST_INLINED: usize = 1024;

pub struct ExternalFile {
    /// As the model spells it.
    pub location: String,
    pub contents: Bytes,
}

impl OnnxFile {
    /// Lets passes read external tensors like any others, without a copy. Returns whether there was one.
    pub fn lend_external_data(&mut self) -> Result<bool> {
        Ok(!self.for_each_external(|tensor, data, _| tensor.set_raw_data(data))?.is_empty())
    }

    /// Prepares the model for loading from memory, where ORT has no folder to look in.
    ///
    /// Returns the files that its large initializers lie in. Every other tensor moves into the model.
    pub fn map_external_data(&mut self) -> Result<Vec<ExternalFile>> {
        self.for_each_external(|tensor, data, is_main_initializer| {
            if is_main_initializer && data.len() > LARGEST_INLINED {
                tensor.clear_raw_data();
            } else {
                tensor.external_data.clear();
                tensor.clear_data_location();
                tensor.set_raw_data(data);
            }
        })
    }

    /// Moves each large initializer to a file in memory. What passes make of external weights may not fit the model.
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

    /// `visit` also gets the tensor's data, and whether it is an initializer of the main graph.
    fn for_each_external(&mut self, visit: impl Fn(&mut Tensor, Bytes, bool)) -> Result<Vec<ExternalFile>> {
        let folder = self.folder().to_owned();
        let mut files = BTreeMap::new();
        let mut resolve = |tensor: &mut Tensor, is_main_initializer| {
            if let Some(data) = external_bytes(tensor, &folder, &mut files)? {
                visit(tensor, data, is_main_initializer);
            }
            Ok(())
        };
        for_each_body(&mut self.model, &mut |body| {
            body.graph.initializer.iter_mut().try_for_each(|tensor| resolve(tensor, body.is_main))?;
            let attributes = body.graph.node.iter_mut().flat_map(|node| &mut node.attribute);
            attributes.filter_map(|attribute| attribute.t.as_mut()).try_for_each(|t| resolve(t, false))
        })?;
        Ok(files.into_iter().map(|(location, contents)| ExternalFile { location, contents }).collect())
    }
}

fn external_bytes(
    tensor: &Tensor,
    folder: &Path,
    files: &mut BTreeMap<String, Bytes>,
) -> Result<Option<Bytes>> {
    if tensor.data_location() != EXTERNAL {
        return Ok(None);
    }
    let fault =
        |cause: String| Error::invalid(format!("external data of tensor '{}': {cause}", tensor.name()));
    let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key() == key).map(|e| e.value());
    let number = |key: &str| {
        let parse =
            |text: &str| text.parse::<usize>().map_err(|_| fault(format!("'{text}' is not a valid {key}")));
        entry(key).map(parse).transpose()
    };
    let location = entry("location").unwrap_or_default();
    if !files.contains_key(location) {
        files.insert(location.to_owned(), map(folder, location).map_err(|error| fault(error.message))?);
    }
    let (file, start) = (&files[location], number("offset")?.unwrap_or(0));
    let end = number("length")?.map_or(Some(file.len()), |len| start.checked_add(len));
    match end.filter(|&end| start <= end && end <= file.len()) {
        Some(end) => Ok(Some(file.slice(start..end))),
        None => Err(fault(format!("'{location}' is cut short at {} bytes", file.len()))),
    }
}

fn map(folder: &Path, location: &str) -> Result<Bytes> {
    let stays_inside =
        Path::new(location).components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir));
    ensure!(stays_inside, "'{location}' lies outside the model's folder");
    let path = folder.join(location);
    // SAFETY: the map lives only while the model loads, and its files must not change meanwhile.
    let mapped = File::open(&path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
    mapped
        .map(Bytes::from_owner)
        .map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))
}
