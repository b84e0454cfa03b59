//! The GGUF container, in one file or split over several, mapped.

mod reader;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tilewright_hub::gguf::parts;
use tilewright_tensor::{DType, Format, MappedFile, Tensor};

use self::reader::Listed;
use crate::keys::{Keys, Outcome};
use crate::{Error, Result};

/// The types of tensors, by their numbers.
const TYPES: [&str; 44] = [
    "F32",
    "F16",
    "Q4_0",
    "Q4_1",
    "Q4_2",
    "Q4_3",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q8_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "Q8_K",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ3_XXS",
    "IQ1_S",
    "IQ4_NL",
    "IQ3_S",
    "IQ2_S",
    "IQ4_XS",
    "I8",
    "I16",
    "I32",
    "I64",
    "F64",
    "IQ1_M",
    "BF16",
    "Q4_0_4_4",
    "Q4_0_4_8",
    "Q4_0_8_8",
    "TQ1_0",
    "TQ2_0",
    "IQ4_NL_4_4",
    "IQ4_NL_4_8",
    "IQ4_NL_8_8",
    "MXFP4",
    "NVFP4",
    "Q1_0",
    "Q2_0",
    "F8_E4M3",
];

pub struct Gguf {
    /// The first part's.
    pub path: PathBuf,
    pub metadata: Value,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Gguf {
    /// Opens a file, or all parts of a split one, given any of them.
    pub fn open(path: &Path) -> Result<Gguf> {
        let names = parts(&path.file_name().unwrap_or_default().to_string_lossy());
        let paths = match names.len() {
            1 => vec![path.to_owned()],
            _ => names.iter().map(|name| path.with_file_name(name)).collect(),
        };
        let mut gguf = Gguf { path: paths[0].clone(), metadata: Value::Null, tensors: BTreeMap::new() };
        for (index, path) in paths.iter().enumerate() {
            if paths.len() > 1 && !path.exists() {
                return Err(Error::file(path, format!("part {} of {} is missing", index + 1, paths.len())));
            }
            gguf.add(&MappedFile::open(path)?, index, paths.len()).map_err(|cause| Error::file(path, cause))?;
        }
        Ok(gguf)
    }

    fn add(&mut self, file: &MappedFile, index: usize, parts: usize) -> Outcome<()> {
        let header = reader::read(file.bytes())?;
        let number = |key| Ok::<usize, String>(header.metadata.optional(key)?.unwrap_or(0));
        let (place, count) = (number("split.no")?, number("split.count")?.max(1));
        if (place, count) != (index, parts) {
            return Err(format!(
                "this is part {} of {count}, so its name must end in -{:05}-of-{count:05}.gguf, beside the other parts",
                place.saturating_add(1),
                place.saturating_add(1)
            ));
        }
        for listed in header.tensors {
            let tensor = tensor(file, &listed)?;
            if self.tensors.insert(listed.name.clone(), tensor).is_some() {
                return Err(format!("two tensors are named `{}`", listed.name));
            }
        }
        if index == 0 {
            self.metadata = header.metadata;
        }
        Ok(())
    }

    pub fn error(&self, cause: String) -> Error {
        Error::file(&self.path, cause)
    }
}

fn tensor(file: &MappedFile, Listed { name, shape, type_id, offset }: &Listed) -> Outcome<Tensor> {
    // For elements in blocks of this many values and bytes.
    let range = |[values, bytes]: [usize; 2]| {
        if !shape[shape.len() - 1].is_multiple_of(values) {
            return Err(format!("the rows of `{name}`, {shape:?}, are not whole blocks of {values}"));
        }
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        let end = count.and_then(|count| (count / values).checked_mul(bytes)?.checked_add(*offset));
        Ok(*offset..end.filter(|&end| end <= file.bytes().len()).ok_or_else(reader::cut_off)?)
    };
    let dense = |dtype: DType| Ok::<_, String>(file.tensor(dtype, &shape[..], range([1, dtype.size()])?));
    let kind = TYPES.get(*type_id as usize).map_or_else(|| format!("type {type_id}"), |kind| kind.to_string());
    let tensor = match (&*kind, kind.parse::<Format>()) {
        ("F32", _) => dense(DType::F32)?,
        ("F16", _) => dense(DType::F16)?,
        ("BF16", _) => dense(DType::BF16)?,
        (_, Ok(format)) => {
            file.part(range(format.block())?).map(|bytes| Tensor::from_blocks(bytes, format, &shape[..]))
        }
        _ => {
            let known = Format::BLOCKS.map(|format| format.to_string().to_uppercase()).join(", ");
            return Err(format!(
                "`{name}` is stored as {kind}, which is not supported; these are: F32, F16, BF16, {known}"
            ));
        }
    };
    tensor.and_then(|tensor| tensor.check().map(|()| tensor)).map_err(|error| format!("`{name}`: {error}"))
}
