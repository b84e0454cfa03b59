//! Tensors in files.

mod mapped;
mod numpy;
mod safetensors;

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use tilewright_graph::{Error, Result, ensure};

pub use self::mapped::MappedFile;
pub use self::numpy::{load_npy, load_npz, save_npy, save_npz};
pub use self::safetensors::{load_safetensors, save_safetensors};
use crate::Tensor;

/// What reading or writing gives, before an error is tied to its file.
type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The tensors by name, unless one holds an error or a name stands twice.
fn named(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<BTreeMap<String, Tensor>> {
    let mut map = BTreeMap::new();
    for (name, tensor) in tensors {
        let (name, tensor) = (name.as_ref(), tensor.borrow());
        tensor.check()?;
        ensure!(map.insert(name.to_owned(), tensor.clone()).is_none(), "two tensors are named {name}");
    }
    Ok(map)
}

/// Fills a new file beside `path` and then renames it, so readers, and maps of the old file, never see a part.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Outcome) -> Result<()> {
    let attempt = || -> Outcome {
        let folder = path.parent().ok_or("this is not the name of a file")?;
        // Made as any other file is, since temporary files are otherwise private to their owner.
        let temporary = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        let mut writer = BufWriter::new(temporary.as_file());
        write(&mut writer)?;
        writer.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        temporary.persist(path).map_err(|error| error.error)?;
        Ok(())
    };
    attempt().map_err(|error| Error::file(path, error))
}

fn write_elements(file: &mut impl Write, tensor: &Tensor) -> Outcome {
    Ok(file.write_all(&tensor.to_bytes()?)?)
}
