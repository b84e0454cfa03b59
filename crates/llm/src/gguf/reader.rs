//! The header of one GGUF file: its keys and values, and where its tensors lie.

use serde_json::{Map, Value};

use crate::keys::Outcome;

/// The most values in a file's metadata, an array's elements included. The largest vocabularies take about 1.5 million.
const MAX_VALUES: usize = 1 << 22;
/// The most tensors in a file, and axes in a tensor.
const MAX_TENSORS: usize = 1 << 16;
const MAX_RANK: usize = 4;

const ARRAY: u32 = 9;

pub struct Header {
    pub metadata: Value,
    pub tensors: Vec<Listed>,
}

pub struct Listed {
    pub name: String,
    /// The outermost axis first.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// From the start of the file.
    pub offset: usize,
}

struct Reader<'a> {
    rest: &'a [u8],
    values: usize,
}

pub fn cut_off() -> String {
    "the file is cut off or damaged: it is shorter than its header describes; get it again".into()
}

pub fn read(file: &[u8]) -> Outcome<Header> {
    let mut reader = Reader { rest: file, values: 0 };
    match &reader.bytes()? {
        b"GGUF" => {}
        _ if file.starts_with(b"version https://git-lfs") => {
            return Err("this is a Git LFS pointer, not the data; run `git lfs pull`".into());
        }
        _ => return Err("this is not a GGUF file; give one, or a folder that has config.json".into()),
    }
    match reader.word()? {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 => return Err("a big-endian GGUF file is not supported".into()),
        version => return Err(format!("GGUF version {version} is not supported; 2 and 3 are")),
    }
    let (tensors, keys) = (reader.size()?, reader.size()?);
    if tensors > MAX_TENSORS {
        return Err(format!("it lists {tensors} tensors, and the limit is {MAX_TENSORS}"));
    }
    reader.count(keys)?;
    let mut metadata = Map::new();
    for _ in 0..keys {
        let (key, kind) = (reader.text()?, reader.word()?);
        let value = if kind == ARRAY { reader.array() } else { reader.scalar(kind) };
        metadata.insert(key.clone(), value.map_err(|cause| format!("{cause} (in `{key:.80}`)"))?);
    }
    let mut tensors = (0..tensors).map(|_| reader.tensor()).collect::<Outcome<Vec<_>>>()?;
    let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
    let alignment = alignment.filter(|&bytes| bytes.is_power_of_two() && bytes < 1 << 31);
    let alignment = alignment.ok_or("`general.alignment` is not a power of two")? as usize;
    let data = (file.len() - reader.rest.len()).next_multiple_of(alignment);
    tensors.iter_mut().for_each(|tensor| tensor.offset = tensor.offset.saturating_add(data));
    Ok(Header { metadata: metadata.into(), tensors })
}

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Outcome<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(cut_off)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn word(&mut self) -> Outcome<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Outcome<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.bytes()?)).unwrap_or(usize::MAX))
    }

    fn text(&mut self) -> Outcome<String> {
        let len = self.size()?;
        Ok(String::from_utf8_lossy(self.rest.split_off(..len).ok_or_else(cut_off)?).into_owned())
    }

    fn count(&mut self, values: usize) -> Outcome<()> {
        self.values = self.values.saturating_add(values);
        if self.values <= MAX_VALUES { Ok(()) } else { Err(format!("its metadata has over {MAX_VALUES} values")) }
    }

    fn scalar(&mut self, kind: u32) -> Outcome<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            ARRAY => return Err("an array of arrays is not supported".into()),
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(format!("a value has the unknown type {kind}")),
        })
    }

    fn array(&mut self) -> Outcome<Value> {
        let (kind, len) = (self.word()?, self.size()?);
        self.count(len)?;
        (0..len).map(|_| self.scalar(kind)).collect()
    }

    fn tensor(&mut self) -> Outcome<Listed> {
        let (name, rank) = (self.text()?, self.word()? as usize);
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(format!("`{name:.80}` has {rank} axes; a tensor has 1 to {MAX_RANK}"));
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Outcome<Vec<_>>>()?;
        shape.reverse();
        Ok(Listed { name, shape, type_id: self.word()?, offset: self.size()? })
    }
}
