//! Files that tensors use where they lie.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use tilewright_graph::{DType, Error, HostBytes, Result, Type, ensure};

use crate::Tensor;
use crate::tensor::Source;

/// A file in memory, read as it is used. It must not change while this or a tensor from it lives. Clones are cheap.
#[derive(Clone)]
pub struct MappedFile(Arc<Mmap>);

impl MappedFile {
    /// Maps a file.
    pub fn open(path: impl AsRef<Path>) -> Result<MappedFile> {
        // SAFETY: the mapping is only read, and the caller keeps the file from changing.
        let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        map.map(|map| MappedFile(Arc::new(map))).map_err(|error| Error::file(path, error))
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Some of its bytes, whose pages are let go once a device has copied them.
    pub fn part(&self, range: Range<usize>) -> Result<Arc<dyn HostBytes>> {
        ensure!(self.0.get(range.clone()).is_some(), "a file of {} bytes has no bytes {range:?}", self.0.len());
        Ok(Arc::new(Part { file: self.0.clone(), range }))
    }

    /// The tensor whose little-endian elements these bytes are.
    pub fn tensor(&self, dtype: DType, shape: impl Into<Vec<usize>>, range: Range<usize>) -> Result<Tensor> {
        Tensor::over(Type::new(dtype, shape.into())?, self.part(range)?)
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

struct Part {
    file: Arc<Mmap>,
    range: Range<usize>,
}

impl HostBytes for Part {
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

impl Tensor {
    /// A tensor of these little-endian elements, in row-major order.
    #[track_caller]
    pub fn from_bytes(dtype: DType, shape: impl Into<Vec<usize>>, bytes: Vec<u8>) -> Tensor {
        Tensor::from_shared(dtype, shape, Arc::new(bytes))
    }

    /// The same over bytes that others hold too, such as an `Arc<Vec<f32>>`. The CPU reads them where they are.
    #[track_caller]
    pub fn from_shared(dtype: DType, shape: impl Into<Vec<usize>>, bytes: Arc<dyn HostBytes>) -> Tensor {
        Tensor::attempt(|| Tensor::over(Type::new(dtype, shape.into())?, bytes))
    }

    fn over(ty: Type, host: Arc<dyn HostBytes>) -> Result<Tensor> {
        ensure!(host.bytes().len() == ty.bytes(), "{ty} takes {} bytes, not {}", ty.bytes(), host.bytes().len());
        Ok(Tensor::leaf(ty, Source::Host(host)))
    }
}
