//! Reading a model file.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use protobuf::Message;

use super::onnx::Model;
use crate::{Error, Result, bail, ensure};

/// How serialised TensorRT engines begin, before and since TensorRT 8.6.
const ENGINE_TAGS: [&[u8]; 2] = [b"ptrt", b"ftrt"];
const ENGINE_ADVICE: &str = "a serialised TensorRT engine. Serve the ONNX file that it was built from instead: \
     the \"tensorrt\" accelerator builds engines for the TensorRT at hand";

#[derive(Clone)]
pub struct OnnxFile {
    pub path: PathBuf,
    pub model: Model,
}

impl OnnxFile {
    /// `path` may be a folder that holds `model.onnx`.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join("model.onnx") } else { path.to_owned() };
        let shown = path.display();
        let bytes = match std::fs::read(&path) {
            Ok(bytes) => Bytes::from(bytes),
            Err(error) => match engine_beside(&path) {
                Some(engine) => bail!("there is no {shown}, and {} is {ENGINE_ADVICE}", engine.display()),
                None => bail!("cannot read {shown}: {error}"),
            },
        };
        ensure!(!ENGINE_TAGS.iter().any(|tag| bytes.starts_with(tag)), "{shown} is {ENGINE_ADVICE}");
        let model = Model::parse_from_tokio_bytes(&bytes).map_err(|error| {
            Error::invalid(format!(
                "{shown} is not an ONNX model, is cut short, or nests too deeply: {error}"
            ))
        })?;
        ensure!(model.graph.is_some(), "{shown} is not an ONNX model: it holds no graph");
        Ok(Self { path, model })
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.model.write_to_bytes().map_err(Error::internal)
    }
}

fn engine_beside(path: &Path) -> Option<PathBuf> {
    let mut files = path.parent()?.read_dir().ok()?.flatten().map(|entry| entry.path());
    files.find(|file| file.extension().is_some_and(|ending| ending == "plan" || ending == "engine"))
}
