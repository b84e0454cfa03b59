//! Tensors in safetensors files, mapped and not copied.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use tilewright_graph::{DType, Error, HostBytes, Result, Type};

use crate::Tensor;
use crate::tensor::Source;

struct Mapped {
    file: Arc<Mmap>,
    range: Range<usize>,
}

impl HostBytes for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) -> bool {
        let (advice, start) = (memmap2::UncheckedAdvice::DontNeed, self.range.start + range.start);
        // SAFETY: the mapping is read-only and backed by its file, so a released page reads the same when it returns.
        unsafe { self.file.unchecked_advise_range(advice, start, range.len()) }.is_ok()
    }
}

/// The tensors of a safetensors file, by name. The file must not change while they live.
///
/// A tensor of an element type that Tilewright lacks is an error only if it is used.
pub fn load_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    // SAFETY: the mapping is only read, and the caller keeps the file from changing.
    let file =
        File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(|error| Error::file(path, error))?;
    let (header, metadata) =
        SafeTensors::read_metadata(&file).map_err(|error| Error::file(path, diagnose(&file, &error)))?;
    let (file, data) = (Arc::new(file), size_of::<u64>() + header);
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::BOOL => DType::Bool,
            Dtype::I32 => DType::I32,
            Dtype::U32 => DType::U32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F32 => DType::F32,
            other => {
                let error = Error::file(path, format!("{name} is stored as {other}, which is not supported"));
                return Ok((name, Tensor::failed(error)));
            }
        };
        let bytes = Mapped { file: file.clone(), range: data + info.data_offsets.0..data + info.data_offsets.1 };
        Ok((name, Tensor::leaf(Type::new(dtype, &info.shape[..])?, Source::Host(Arc::new(bytes)))))
    });
    tensors.collect()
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
