//! Tensors in files: NumPy's, ONNX's test data, and Polygraphy's JSON.

mod numpy;
mod polygraphy;
mod test_data;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::rc::Rc;

use half::{bf16, f16};
use rustops::graph::Signature;
use rustops::tensor::{DType, HostTensor};
use rustops::{Result, bail, ensure};

use super::output::{unreadable, unwritable, write_file};

pub type Tensors = BTreeMap<String, Rc<HostTensor>>;

/// Named tensors, each read when it is called for, since all of a model's layers may not fit in memory.
pub type Saved = BTreeMap<String, Box<dyn Fn() -> Result<HostTensor>>>;

/// Which of a model's tensors to look for, where a format tells them apart or gives no names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Input,
    Output,
}

impl Role {
    fn word(self) -> &'static str {
        if self == Self::Input { "input" } else { "output" }
    }

    fn names(self, signature: &Signature) -> Vec<&str> {
        match self {
            Self::Input => signature.required_inputs().map(|value| &*value.name).collect(),
            Self::Output => signature.outputs.iter().map(|value| &*value.name).collect(),
        }
    }
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

pub fn open(path: &Path, role: Role, signature: &Signature) -> Result<Saved> {
    path.metadata().map_err(unreadable(path))?;
    let names = role.names(signature);
    if path.is_dir() {
        test_data::open(path, role, &names)
    } else if has_extension(path, "npz") {
        numpy::open_archive(path)
    } else if has_extension(path, "json") {
        polygraphy::open(path)
    } else if has_extension(path, "npy") {
        let [name] = names[..] else {
            let (shown, role) = (path.display(), role.word());
            bail!("{shown} holds one tensor with no name, but the model's {role}s are {}", names.join(", "));
        };
        let path = path.to_owned();
        Ok([(name.to_owned(), Box::new(move || read_npy(&path)) as _)].into())
    } else {
        bail!("{} is not a .npz, .npy or .json file, or a test-data folder", path.display())
    }
}

pub fn read_npy(path: &Path) -> Result<HostTensor> {
    File::open(path).and_then(numpy::read).map_err(unreadable(path))
}

/// Takes one tensor to save.
pub type Sink<'a> = dyn FnMut(Role, &str, &HostTensor) -> Result<()> + 'a;

/// Saves what `produce` gives, as it comes. The path's ending picks the format.
pub fn save(path: &Path, produce: impl FnOnce(&mut Sink) -> Result<()>) -> Result<()> {
    if has_extension(path, "npz") {
        write_file(path, |file| numpy::write_archive(path, file, produce))
    } else if has_extension(path, "npy") {
        write_file(path, |file| {
            let mut is_first = true;
            produce(&mut |_, _, tensor| {
                ensure!(std::mem::take(&mut is_first), "{} can hold one tensor. Use .npz", path.display());
                numpy::write(file as &mut dyn Write, tensor).map_err(unwritable(path))
            })
        })
    } else {
        ensure!(is_folder(path), "{} must end in .npz or .npy, or name a folder", path.display());
        test_data::write(path, produce)
    }
}

/// Whether [`save`] would write a test-data folder.
pub fn is_folder(path: &Path) -> bool {
    path.is_dir() || path.extension().is_none()
}

pub fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

/// The values, a few at a time, so that no wide copy of the whole tensor is made.
pub fn widened(tensor: &HostTensor) -> impl Iterator<Item = Vec<f64>> {
    const CHUNK: usize = 2048;
    let dtype = tensor.dtype();
    let widen =
        move |bytes: &[u8]| HostTensor::from_bytes(dtype, &[bytes.len() / dtype.size()], bytes).to_f64();
    tensor.bytes().chunks(CHUNK * dtype.size()).map(widen)
}

/// Takes as many of `values` as the shape holds.
pub fn from_values(dtype: DType, shape: &[usize], values: impl Iterator<Item = f64>) -> HostTensor {
    let mut tensor = HostTensor::filled(dtype, shape, 0);
    for (element, value) in tensor.bytes_mut().chunks_exact_mut(dtype.size()).zip(values) {
        match dtype {
            DType::F64 => element.copy_from_slice(&value.to_le_bytes()),
            DType::F32 => element.copy_from_slice(&(value as f32).to_le_bytes()),
            DType::F16 => element.copy_from_slice(&f16::from_f32(value as f32).to_le_bytes()),
            DType::BF16 => element.copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes()),
            DType::Bool => element[0] = u8::from(value != 0.0),
            _ => element.copy_from_slice(&(value as i64).to_le_bytes()[..dtype.size()]),
        }
    }
    tensor
}

pub fn cast(tensor: &Rc<HostTensor>, dtype: DType) -> Rc<HostTensor> {
    if tensor.dtype() == dtype {
        return tensor.clone();
    }
    from_values(dtype, tensor.shape(), widened(tensor).flatten()).into()
}
