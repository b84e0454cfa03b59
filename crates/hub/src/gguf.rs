//! The names of GGUF files: the parts of a split one, and the choices in a repository.

use std::path::PathBuf;

use crate::{Error, Repository, Result};

/// The name less its ending, and the number of parts, of a name such as `model-00002-of-00003.gguf`.
fn split(name: &str) -> Option<(&str, usize)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, place) = rest.rsplit_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    Some((stem, count.parse().ok().filter(|&parts| parts > 0 && is_number(place) && is_number(count))?))
}

/// The names of all parts of the model that this file belongs to, in order.
pub fn parts(name: &str) -> Vec<String> {
    match split(name) {
        Some((stem, count)) => (1..=count).map(|place| format!("{stem}-{place:05}-of-{count:05}.gguf")).collect(),
        None => vec![name.into()],
    }
}

/// The first file of each model. Image encoders and calibration data are not models.
pub(crate) fn choices(repository: &Repository) -> Vec<String> {
    let is_model = |file: &String| {
        let is_first = split(file).is_none_or(|(stem, _)| file[stem.len()..].starts_with("-00001"));
        let is_other = file.contains("mmproj") || file.ends_with("imatrix.gguf");
        file.ends_with(".gguf") && is_first && !is_other
    };
    repository.files().into_iter().filter(is_model).collect()
}

/// Whether the name has the tag as a whole word: `Q4_K` is not in `a-Q4_K_M.gguf`, nor `F16` in `a-BF16.gguf`.
fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (file.to_lowercase(), tag.to_lowercase());
    file.match_indices(&tag).any(|(at, _)| {
        (at == 0 || file[..at].ends_with(['-', '.', '_', '/'])) && file[at + tag.len()..].starts_with(['-', '.'])
    })
}

/// The one model that has the tag, or the only one.
pub(crate) fn choose(repository: &Repository, tag: Option<&str>) -> Result<String> {
    let (name, all) = (repository.name(), choices(repository));
    let mut matching = Vec::from_iter(all.iter().filter(|file| tag.is_none_or(|tag| has_tag(file, tag))));
    let why = match matching[..] {
        [only] => return Ok(only.clone()),
        _ if all.is_empty() => return Err(Error::Hub(format!("{name} has no GGUF files"))),
        [] => {
            matching.extend(&all);
            format!("has no {} file", tag.unwrap_or_default())
        }
        _ => "has several GGUF files".into(),
    };
    let listed: String = matching.iter().map(|file| format!("\n  {name}/{file}")).collect();
    Err(Error::Hub(format!("{name} {why}; add a type, as in {name}:Q4_K_M, or name one of these:{listed}")))
}

/// Fetches all parts, and returns the path of the first.
pub(crate) fn fetch(repository: &Repository, file: &str) -> Result<PathBuf> {
    let paths = parts(file).iter().map(|part| repository.fetch(part)).collect::<Result<Vec<_>>>()?;
    repository.keep().map(|()| paths[0].clone())
}
