//! A model's stored tensors: in its file, or in others beside it.

use std::path::{Component, Path, PathBuf};

use bytemuck::cast_slice;
use prost::Message;
use prost::bytes::Bytes;
use rustc_hash::FxHashMap;
use tilewright_tensor::{DType, Error, MappedFile, Result, Tensor, ensure};

use super::proto;
use crate::array::{MAX_RANK, sizes};
use crate::invalid;

/// ONNX's element types, by their numbers, with ours where there is one.
#[rustfmt::skip]
const TYPES: [(&str, Option<DType>); 29] = {
    use DType::*;
    [
        ("undefined", None), ("f32", Some(F32)), ("u8", Some(U8)), ("i8", Some(I8)), ("u16", Some(U16)),
        ("i16", Some(I16)), ("i32", Some(I32)), ("i64", Some(I64)), ("string", None), ("bool", Some(Bool)),
        ("f16", Some(F16)), ("f64", Some(F64)), ("u32", Some(U32)), ("u64", Some(U64)), ("complex64", None),
        ("complex128", None), ("bf16", Some(BF16)), ("float8e4m3fn", None), ("float8e4m3fnuz", None),
        ("float8e5m2", None), ("float8e5m2fnuz", None), ("uint4", None), ("int4", None), ("float4e2m1", None),
        ("float8e8m0", None), ("uint2", None), ("int2", None), ("float6e2m3", None), ("float6e3m2", None),
    ]
};
const UINT4: i32 = 21;
const INT4: i32 = 22;
const EXTERNAL: i32 = 1;
/// Smaller tensors are copied, which is quicker than looking after their pages.
const MIN_MAPPED: usize = 4096;

/// The element type with this number; the error names one that is not supported.
pub fn dtype(number: i64) -> Result<DType> {
    match usize::try_from(number).ok().and_then(|number| TYPES.get(number)) {
        Some((name, dtype)) => dtype.ok_or_else(|| invalid!("the type {name}")),
        None => Err(invalid!("the type numbered {number}")),
    }
}

/// The type to which a tensor of 4-bit integers is widened, if it is one.
pub fn widened_nibbles(number: i32) -> Option<DType> {
    [(UINT4, DType::U8), (INT4, DType::I8)].into_iter().find(|&(packed, _)| packed == number).map(|(_, dtype)| dtype)
}

pub struct Files {
    path: PathBuf,
    model: MappedFile,
    external: FxHashMap<String, MappedFile>,
}

impl Files {
    pub fn open(path: &Path) -> Result<(Files, proto::Model)> {
        let metadata = path.metadata().map_err(|error| Error::file(path, error))?;
        ensure!(metadata.is_file(), "this is not a file; name the .onnx file itself");
        let model = MappedFile::open(path)?;
        let is_pointer = model.bytes().starts_with(b"version https://git-lfs");
        ensure!(!is_pointer, "this is a Git LFS pointer and not the model; fetch it with `git lfs pull`");
        let message = proto::Model::decode(Bytes::from_owner(model.clone())).map_err(|error| {
            let text = error.to_string();
            match text.rsplit(": ").next().unwrap_or_default() {
                "recursion limit reached" => invalid!("its graphs are nested more than 32 deep"),
                cause => invalid!("this is not an ONNX model, or it is cut off or damaged ({cause})"),
            }
        })?;
        Ok((Files { path: path.to_owned(), model, external: FxHashMap::default() }, message))
    }

    pub fn tensor(&mut self, stored: &proto::Tensor) -> Result<Tensor> {
        self.read(stored).map_err(|error| invalid!("tensor `{}`: {}", stored.name, crate::walk::cause(error)))
    }

    fn read(&mut self, stored: &proto::Tensor) -> Result<Tensor> {
        ensure!(stored.dims.len() <= MAX_RANK, "it has {} axes, and the limit is {MAX_RANK}", stored.dims.len());
        let shape = sizes(&stored.dims)?;
        let Some(wide) = widened_nibbles(stored.data_type) else {
            return self.elements(stored, dtype(stored.data_type.into())?, shape);
        };
        let count = Tensor::zeros(wide, &shape).count();
        let pairs = self.elements(stored, DType::U8, vec![count.div_ceil(2)])?.to_bytes()?;
        let widen = |high: u8| if wide == DType::I8 { (high as i8 >> 4) as u8 } else { high >> 4 };
        let bytes = pairs.into_iter().flat_map(|pair| [widen(pair << 4), widen(pair)]).take(count).collect();
        let tensor = Tensor::from_bytes(wide, shape, bytes);
        tensor.check().map(|()| tensor)
    }

    fn elements(&mut self, stored: &proto::Tensor, dtype: DType, shape: Vec<usize>) -> Result<Tensor> {
        if stored.location == EXTERNAL {
            return self.external(stored, dtype, shape);
        } else if stored.raw.len() >= MIN_MAPPED {
            let start = stored.raw.as_ptr().addr().wrapping_sub(self.model.bytes().as_ptr().addr());
            return self.model.tensor(dtype, shape, start..start.saturating_add(stored.raw.len()));
        }
        let low_bytes = |words: &[u8], width| words.chunks(width).flat_map(|w| &w[..dtype.size()]).copied().collect();
        let bytes = match dtype {
            _ if !stored.raw.is_empty() => stored.raw.to_vec(),
            DType::F32 => cast_slice(&stored.floats).to_vec(),
            DType::F64 => cast_slice(&stored.doubles).to_vec(),
            DType::I64 => cast_slice(&stored.int64s).to_vec(),
            DType::U32 | DType::U64 => low_bytes(cast_slice(&stored.uint64s), 8),
            _ => low_bytes(cast_slice(&stored.int32s), 4),
        };
        let tensor = Tensor::from_bytes(dtype, shape, bytes);
        tensor.check().map(|()| tensor)
    }

    fn external(&mut self, stored: &proto::Tensor, dtype: DType, shape: Vec<usize>) -> Result<Tensor> {
        let entry = |key| stored.external.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number =
            |key| entry(key).map(|text| text.parse().map_err(|_| invalid!("its {key} is `{text}`"))).transpose();
        let name = entry("location").ok_or_else(|| invalid!("its external data has no location"))?;
        if !self.external.contains_key(name) {
            self.external.insert(name.to_owned(), MappedFile::open(self.locate(name)?)?);
        }
        let start: usize = number("offset")?.unwrap_or(0);
        let length = number("length")?.unwrap_or(Tensor::zeros(dtype, &shape).count() * dtype.size());
        let tensor = self.external[name].tensor(dtype, shape, start..start.saturating_add(length));
        tensor.map_err(|error| invalid!("{name} is cut off, or belongs to another model: {error}"))
    }

    /// The real path of a data file. Links may lead within the model's folder, or to the folder that really holds the
    /// model, as those in the hub's cache do.
    fn locate(&self, name: &str) -> Result<PathBuf> {
        let is_plain =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_plain, "its data is said to be in `{name}`, which is outside the model's folder");
        let real = |path: &Path| path.canonicalize().map_err(|error| Error::file(path, error));
        let folder = real(&self.path.with_file_name("."))?;
        let file = real(&folder.join(name)).map_err(|error| invalid!("its data file cannot be read: {error}"))?;
        let is_inside = file.starts_with(&folder) || file.parent() == real(&self.path)?.parent();
        ensure!(is_inside, "its data file `{name}` is a link that leads outside the model's folder");
        ensure!(file.is_file(), "its data is said to be in `{name}`, which is not a file");
        Ok(file)
    }

    /// The dense form, as a formula.
    pub fn sparse(&mut self, stored: &proto::SparseTensor) -> Result<Tensor> {
        let (Some(values), Some(indices)) = (&stored.values, &stored.indices) else {
            return Err(invalid!("a sparse tensor lacks its values or indices"));
        };
        let (values, indices, shape) = (self.tensor(values)?, self.tensor(indices)?, sizes(&stored.dims)?);
        let zeros = Tensor::zeros(values.dtype(), &shape);
        let flat = if indices.rank() == 2 { crate::ops::flat_index(&indices, &shape)? } else { indices };
        let dense = zeros.reshape([zeros.count()]).scatter(0, &flat, values).reshape(shape);
        dense.check().map(|()| dense)
    }
}
