//! Reading a model file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use protobuf::Message;

use super::limits::{MOST_FILE_BYTES, check_expansion};
use super::onnx::Model;
use super::wire;
use crate::cpu::prefer_huge_pages;
use crate::memory::host;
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

/// A model that lies in no file, and so has no external data.
impl From<Model> for OnnxFile {
    fn from(model: Model) -> Self {
        Self { path: PathBuf::new(), model }
    }
}

impl OnnxFile {
    /// `path` may be a folder that holds `model.onnx`.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join("model.onnx") } else { path.to_owned() };
        let shown = path.display();
        let unreadable = |error| match engine_beside(&path).filter(|_| !path.exists()) {
            Some(engine) => {
                Error::invalid(format!("there is no {shown}, and {} is {ENGINE_ADVICE}", engine.display()))
            }
            None => Error::invalid(format!("cannot read {shown}: {error}")),
        };
        let len = regular_file_len(&path).map_err(unreadable)?;
        let start = read_part(&path, 0..len.min(4)).map_err(unreadable)?;
        ensure!(!ENGINE_TAGS.contains(&&start[..]), "{shown} is {ENGINE_ADVICE}");
        if len > MOST_FILE_BYTES {
            bail!("{shown} is over protobuf's limit of 2 GiB. Save the model with external data");
        }
        let model =
            parse(&read_part(&path, 0..len).map_err(unreadable)?).map_err(|error| error.within(shown))?;
        Ok(Self { path, model })
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Fails unless there is memory for ORT's copy of the model, and for the passes' two of convolutions' weights.
    pub fn ensure_memory_to_load(&self, rewrites: bool) -> Result<()> {
        let filters = self.model.graph.initializer.iter().filter(|tensor| rewrites && tensor.dims.len() == 4);
        let bytes = self.model.compute_size() + 2 * filters.map(Message::compute_size).sum::<u64>();
        host::ensure_free(bytes as usize).map_err(|error| error.within(self.path.display()))
    }

    /// For a model that ORT will read from its file.
    pub fn drop_weights(&mut self) {
        self.model.graph.mut_or_insert_default().initializer.clear();
    }

    pub fn fits_protobuf(&self) -> bool {
        self.model.compute_size() <= MOST_FILE_BYTES
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let len = self.model.compute_size();
        ensure!(len <= MOST_FILE_BYTES, "the model is over protobuf's limit of 2 GiB");
        let mut bytes = host::with_capacity(len as usize)?;
        self.model.write_to_vec(&mut bytes).map_err(Error::internal)?;
        Ok(bytes)
    }
}

/// A model that is within the limits, which everything that walks one relies on.
pub fn parse(bytes: &Bytes) -> Result<Model> {
    wire::check(bytes)?;
    let model = Model::parse_from_tokio_bytes(bytes).map_err(wire::malformed)?;
    ensure!(model.graph.is_some(), "it is not an ONNX model: it holds no graph");
    check_expansion(&model)?;
    Ok(model)
}

/// Reading a pipe or a device may never end.
pub(super) fn regular_file_len(path: &Path) -> io::Result<u64> {
    let metadata = path.metadata()?;
    if metadata.is_file() { Ok(metadata.len()) } else { Err(io::Error::other("it is not a regular file")) }
}

/// A copy, since touching a mapped file that has since been cut short ends the process.
pub(super) fn read_part(path: &Path, part: Range<u64>) -> io::Result<Bytes> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let len = (part.end - part.start) as usize;
    host::ensure_free(len).map_err(io::Error::other)?;
    let mut bytes = bytemuck::allocation::try_zeroed_vec(len).map_err(|()| io::ErrorKind::OutOfMemory)?;
    prefer_huge_pages(bytes.as_mut_ptr(), len);
    file.read_exact_at(&mut bytes, part.start)?;
    Ok(bytes.into())
}

fn engine_beside(path: &Path) -> Option<PathBuf> {
    let mut files = path.parent()?.read_dir().ok()?.flatten().map(|entry| entry.path());
    files.find(|file| file.extension().is_some_and(|ending| ending == "plan" || ending == "engine"))
}
