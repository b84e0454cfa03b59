//! Tensors in safetensors files, mapped and not copied.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use tilewright_graph::{DType, Error, Result, ensure};

use crate::{MappedFile, Tensor};

/// The tensors of a safetensors file, by name. The file must not change while they live.
///
/// A tensor of an element type that Tilewright lacks is an error only if it is used.
pub fn load_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    let file = MappedFile::open(path)?;
    let (header, metadata) =
        SafeTensors::read_metadata(file.bytes()).map_err(|error| Error::file(path, diagnose(file.bytes(), &error)))?;
    let data = size_of::<u64>() + header;
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let Some(dtype) = DType::ALL.into_iter().find(|&dtype| stored_as(dtype) == info.dtype) else {
            let error = Error::file(path, format!("{name} is stored as {}, which is not supported", info.dtype));
            return Ok((name, Tensor::failed(error)));
        };
        let tensor = file.tensor(dtype, &info.shape[..], data + info.data_offsets.0..data + info.data_offsets.1);
        let tensor = tensor.map_err(|error| Error::file(path, format!("{name}: {error}")))?;
        Ok((name, tensor))
    });
    tensors.collect()
}

/// Writes named tensors, such as a map or an array of pairs, as a safetensors file: whole or not at all.
///
/// ```
/// # use tilewright_tensor::{Tensor, load_safetensors, save_safetensors};
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("model.safetensors");
/// save_safetensors(&path, [("steps", Tensor::arange(3))])?;
/// assert_eq!(load_safetensors(&path)?["steps"].to_vec::<u32>()?, [0, 1, 2]);
/// # Ok::<(), tilewright_tensor::Error>(())
/// ```
pub fn save_safetensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<()> {
    let (path, mut tensors) = (path.as_ref(), Vec::from_iter(super::named(tensors)?));
    // Wide types go first, so that every tensor is aligned when the file is mapped.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let (mut infos, mut end) = (Vec::new(), 0usize);
    for (name, tensor) in &tensors {
        ensure!(name != "__metadata__", "safetensors reserves the name {name}");
        let data_offsets = (end, end.saturating_add(tensor.count() * tensor.dtype().size()));
        let info = TensorInfo { dtype: stored_as(tensor.dtype()), shape: tensor.shape().into(), data_offsets };
        infos.push((name.clone(), info));
        end = data_offsets.1;
    }
    super::write_whole(path, |file| {
        let mut header = serde_json::to_vec(&Metadata::new(None, infos)?)?;
        header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
        file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
        tensors.iter().try_for_each(|(_, tensor)| super::write_elements(file, tensor))
    })
}

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I8 => Dtype::I8,
        DType::U16 => Dtype::U16,
        DType::I16 => Dtype::I16,
        DType::U32 => Dtype::U32,
        DType::I32 => Dtype::I32,
        DType::U64 => Dtype::U64,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

fn diagnose(file: &[u8], error: &SafeTensorError) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        _ if file.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the data; run `git lfs pull`".into()
        }
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            format!(
                "the file is cut off or damaged: its {} bytes are not what its header describes; get it again",
                file.len()
            )
        }
        _ => format!("this is not a safetensors file ({error})"),
    }
}
