//! .npy and .npz files.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::rc::Rc;

use npyz::{Endianness, NpyHeader, Order, WriteOptions, WriterBuilder};
use rustops::Result;
use rustops::tensor::{DType, HostTensor, element_count};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Saved, Sink, from_values, widened};
use crate::cli::output::{unreadable, unwritable};

/// NumPy's name for a type, without the byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::F16 | DType::F32 | DType::F64 => 'f',
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 'i',
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 'u',
        DType::Bool => 'b',
        DType::BF16 | DType::String => return None,
    };
    Some(format!("{kind}{}", dtype.size()))
}

pub fn read(mut reader: impl Read) -> io::Result<HostTensor> {
    let header = NpyHeader::from_reader(&mut reader)?;
    let unsupported = || io::Error::other(format!("type {} is not a plain number", header.dtype().descr()));
    let npyz::DType::Plain(stored) = header.dtype() else { return Err(unsupported()) };
    let stored_code = Some(format!("{}{}", stored.type_char(), stored.size_field()));
    let dtype = DType::ALL.into_iter().find(|&dtype| code(dtype) == stored_code).ok_or_else(unsupported)?;
    let shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    let len = element_count(&shape).map_err(io::Error::other)? * dtype.size();

    // Memory grows with the data that is there, whatever the header claims.
    let mut bytes = Vec::new();
    if reader.take(len as u64).read_to_end(&mut bytes)? < len {
        return Err(io::Error::other(format!("it is cut short: {dtype} {shape:?} takes {len} bytes")));
    }
    if stored.endianness() == Endianness::Big {
        bytes.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let mut tensor = HostTensor::from_bytes(dtype, &shape, &bytes);
    if header.order() == Order::Fortran {
        for (index, element) in tensor.bytes_mut().chunks_mut(dtype.size()).enumerate() {
            let step = |(rest, source), &size| (rest / size, source * size + rest % size);
            let (_, source) = shape.iter().rev().fold((index, 0), step);
            element.copy_from_slice(&bytes[source * dtype.size()..][..dtype.size()]);
        }
    }
    Ok(tensor)
}

pub fn write(writer: &mut dyn Write, tensor: &HostTensor) -> io::Result<()> {
    let Some(code) = code(tensor.dtype()) else {
        // NumPy has no bf16.
        return write(writer, &from_values(DType::F32, tensor.shape(), widened(tensor).flatten()));
    };
    let dtype = npyz::DType::Plain(format!("<{code}").parse().map_err(io::Error::other)?);
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as u64).collect();
    WriteOptions::new_header_only().dtype(dtype).shape(&shape).writer(&mut *writer).write_header_only()?;
    writer.write_all(tensor.bytes())
}

pub fn open_archive(path: &Path) -> Result<Saved> {
    let file = BufReader::new(File::open(path).map_err(unreadable(path))?);
    let archive = ZipArchive::new(file).map_err(unreadable(path))?;
    let members: Vec<_> = archive.file_names().map(str::to_owned).collect();
    let archive = Rc::new(RefCell::new(archive));
    let entry = |member: String| {
        let (name, archive, path) =
            (member.strip_suffix(".npy")?.to_owned(), archive.clone(), path.to_owned());
        let load = move || {
            let tensor =
                archive.borrow_mut().by_name(&member).map_err(io::Error::from).and_then(|mut file| {
                    // The checksum is checked at the member's end.
                    read(&mut file).and_then(|tensor| file.read(&mut [0]).map(|_| tensor))
                });
            tensor.map_err(|error| unreadable(&path)(format!("{member}: {error}")))
        };
        Some((name, Box::new(load) as _))
    };
    Ok(members.into_iter().filter_map(entry).collect())
}

pub fn write_archive(
    path: &Path,
    file: &mut File,
    produce: impl FnOnce(&mut Sink) -> Result<()>,
) -> Result<()> {
    let mut archive = ZipWriter::new(BufWriter::new(file));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    produce(&mut |_, name, tensor| {
        archive.start_file(format!("{name}.npy"), options).map_err(unwritable(path))?;
        write(&mut archive, tensor).map_err(unwritable(path))
    })?;
    archive.finish().map_err(unwritable(path))?.flush().map_err(unwritable(path))
}
