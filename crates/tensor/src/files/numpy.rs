//! NumPy's files: one array in .npy, and named ones in .npz, which is a zip archive of those.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;
use std::sync::Arc;

use npyz::{Endianness, NpyHeader, Order};
use tilewright_graph::{DType, Error, Result, Type, ensure};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Outcome;
use crate::Tensor;
use crate::tensor::Source;

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limits.
const MAX_HEADER: usize = 10_000;
const MAX_RANK: usize = 64;

/// The array in a .npy file, in either byte order and either order of axes.
pub fn load_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    let attempt = || read_array(BufReader::new(File::open(&path)?))?.map_err(Into::into);
    attempt().map_err(|error: Box<dyn std::error::Error>| Error::file(&path, error))
}

/// The arrays of a .npz archive, compressed or not, by name.
///
/// An array of an element type that Tilewright lacks is an error only if it is used.
pub fn load_npz(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    let file = BufReader::new(File::open(path).map_err(|error| Error::file(path, error))?);
    let mut archive = ZipArchive::new(file)
        .map_err(|error| Error::file(path, format!("this is not a .npz archive, or it is cut off ({error})")))?;
    let mut tensors = BTreeMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index).map_err(|error| Error::file(path, error))?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let Some(name) = name.strip_suffix(".npy") else { continue };
        let blame = |cause: String| Error::file(path, format!("{name}: {cause}"));
        let array = read_array(entry).map_err(|error| blame(error.to_string()))?;
        tensors.insert(name.to_owned(), array.unwrap_or_else(|unsupported| Tensor::failed(blame(unsupported))));
    }
    Ok(tensors)
}

/// Writes a .npy file, whole or not at all. NumPy has no bf16.
///
/// ```
/// # use tilewright_tensor::{Tensor, load_npy, save_npy};
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("x.npy");
/// save_npy(&path, &Tensor::from([[1i64, 2], [3, 4]]).transpose(0, 1))?;
/// assert_eq!(load_npy(&path)?.to_vec::<i64>()?, [1, 3, 2, 4]);
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
pub fn save_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    tensor.check()?;
    super::write_whole(path.as_ref(), |file| write_array(file, tensor))
}

/// Writes named tensors, such as a map or an array of pairs, as an uncompressed .npz archive: whole or not at all.
pub fn save_npz(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<()> {
    let tensors = super::named(tensors)?;
    super::write_whole(path.as_ref(), |file| {
        let mut archive = ZipWriter::new(file);
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        for (name, tensor) in &tensors {
            let entry = format!("{name}.npy");
            ensure!(u16::try_from(entry.len()).is_ok(), "a name of {} bytes is too long for an archive", name.len());
            archive.start_file(entry, options)?;
            write_array(&mut archive, tensor).map_err(|error| format!("{name}: {error}"))?;
        }
        Ok(archive.finish().map(drop)?)
    })
}

/// NumPy's name for a type, without its byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 => return None,
        DType::Bool => 'b',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    Some(format!("{kind}{}", dtype.size()))
}

fn write_array(file: &mut impl Write, tensor: &Tensor) -> Outcome {
    let code = code(tensor.dtype()).ok_or("NumPy has no bf16; cast it to f32, or save it as safetensors")?;
    ensure!(tensor.rank() <= MAX_RANK, "NumPy takes at most {MAX_RANK} axes, not {}", tensor.rank());
    let order = if tensor.dtype().size() == 1 { '|' } else { '<' };
    let shape: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
    let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The elements start at a multiple of 64 bytes, after the magic, the version, the length and a line end.
    let length = (MAGIC.len() + 4 + text.len() + 1).next_multiple_of(64) - MAGIC.len() - 4;
    file.write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes()].concat())?;
    writeln!(file, "{text:width$}", width = length - 1)?;
    super::write_elements(file, tensor)
}

/// The inner error is a sound array of a type that is not supported.
fn read_array(mut file: impl Read) -> Outcome<std::result::Result<Tensor, String>> {
    let Some(header) = read_header(&mut file)? else {
        return Ok(Err("the array holds records, which are not supported".into()));
    };
    let unsupported = || Ok(Err(format!("the array is stored as {}, which is not supported", header.dtype().descr())));
    let npyz::DType::Plain(stored) = header.dtype() else { return unsupported() };
    let wanted = Some(format!("{}{}", stored.type_char(), stored.size_field()));
    let Some(dtype) = DType::ALL.into_iter().find(|&dtype| code(dtype) == wanted) else { return unsupported() };

    let mut axes: Vec<usize> = (0..header.shape().len()).collect();
    if header.order() == Order::Fortran {
        axes.reverse();
    }
    let ty = Type::new(dtype, Vec::from_iter(axes.iter().map(|&axis| header.shape()[axis] as usize)))?;
    // Memory grows with what is there, not with what the header says. Asking for a byte more checks an archive's sum.
    let mut bytes = Vec::new();
    file.take(ty.bytes() as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() >= ty.bytes(), "the file is cut off: {ty} takes {} bytes, not {}", ty.bytes(), bytes.len());
    bytes.truncate(ty.bytes());
    bytes.shrink_to_fit();
    if stored.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    Ok(Ok(Tensor::leaf(ty, Source::Host(Arc::new(bytes))).permute(axes)))
}

/// The header, unless it describes records. Its length, nesting and sizes are checked first, since `npyz` trusts them.
fn read_header(file: &mut impl Read) -> Outcome<Option<NpyHeader>> {
    let mut next = |count: usize| -> Outcome<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        file.take(count as u64).read_to_end(&mut bytes)?;
        ensure!(bytes.len() == count, "the file is cut off in its header");
        Ok(bytes)
    };
    let start = next(MAGIC.len() + 2)?;
    ensure!(start.starts_with(MAGIC), "this is not a .npy file");
    let field = next(if start[MAGIC.len()] == 1 { 2 } else { 4 })?;
    let length = field.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
    ensure!(length <= MAX_HEADER, "its header claims {length} bytes, and the limit is {MAX_HEADER}");
    let bytes = next(length)?;
    let text = String::from_utf8_lossy(&bytes);
    if text.contains("[(") {
        return Ok(None);
    }
    let sizes = text.split_once('(').and_then(|(_, rest)| rest.split_once(')')).map(|(sizes, _)| sizes);
    let sizes = sizes.filter(|_| text.matches(['{', '(', '[']).count() == 2).ok_or("its header is damaged")?;
    let shape = sizes.split(',').map(str::trim).filter(|size| !size.is_empty()).map(str::parse::<usize>);
    let shape = shape.collect::<Result<Vec<_>, _>>().map_err(|_| format!("its header has the bad shape ({sizes})"))?;
    Type::new(DType::U8, shape)?;
    let header = NpyHeader::from_reader(&[start, field, bytes.clone()].concat()[..]);
    Ok(Some(header.map_err(|error| format!("its header is damaged ({error})"))?))
}
