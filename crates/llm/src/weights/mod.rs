//! Finds each part of a decoder among the tensors of a file, whatever its layout.

mod affine;
mod names;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use tilewright_tensor::{DType, Tensor};

use self::names::Naming;
pub use self::names::Part;
use crate::config::Family;
use crate::files::{self, Files};
use crate::keys::Outcome;
use crate::{Config, Error, Result};

/// What may come before the names of a model's body, and of its output matrix.
const BODY_PREFIXES: [&str; 5] = ["model.", "language_model.model.", "model.language_model.", "transformer.", ""];
const OUTPUT_PREFIXES: [&str; 2] = ["language_model.", ""];

/// A tensor that a decoder needs. Matrices are `[.., outputs, inputs]`.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub part: Part,
    pub layer: usize,
    pub is_bias: bool,
    pub shape: &'a [usize],
}

/// A model's tensors, and which of them have been asked for.
pub struct Stored<'a> {
    config: &'a Config,
    path: PathBuf,
    naming: Naming,
    tensors: BTreeMap<String, Tensor>,
    prefix: &'static str,
    used: BTreeSet<String>,
}

impl<'a> Stored<'a> {
    pub fn open(files: &Files, config: &'a Config) -> Result<Stored<'a>> {
        let (path, naming, tensors) = match files {
            Files::Gguf(file) => (&file.path, Naming::Gguf, file.tensors.clone()),
            Files::Folder(folder) => {
                let (mut tensors, json) = (files::weights(folder)?, files::read_config(folder)?);
                if !json["quantization"].is_null() {
                    affine::join(&mut tensors, &json["quantization"]).map_err(|cause| Error::file(folder, cause))?;
                }
                let naming = match config.family {
                    Family::Gpt2 => Naming::Gpt2,
                    family if family.is_gemma() => Naming::Gemma,
                    _ => Naming::Usual,
                };
                (folder, naming, tensors)
            }
        };
        let has_body =
            |prefix: &&str| tensors.contains_key(&format!("{prefix}{}.weight", naming.name(Part::Embedding, 0)));
        let prefix = BODY_PREFIXES.into_iter().find(has_body).unwrap_or(BODY_PREFIXES[0]);
        Ok(Stored { config, path: path.clone(), naming, tensors, prefix, used: BTreeSet::new() })
    }

    pub fn is_packed(&self) -> bool {
        self.tensors.values().any(|tensor| tensor.format().is_some())
    }

    /// The name of the output matrix, less its last word, if there is one.
    pub fn output(&self) -> Option<String> {
        let names = OUTPUT_PREFIXES.map(|prefix| format!("{prefix}{}", self.naming.name(Part::Output, 0)));
        names.into_iter().find(|name| self.tensors.contains_key(&format!("{name}.weight")))
    }

    pub fn find(&mut self, wanted: Wanted) -> Result<Tensor> {
        let tensor = self.search(wanted).map_err(|cause| Error::file(&self.path, cause))?;
        // Gemma stores what its norms' weights differ from 1 by.
        Ok(if self.naming == Naming::Gemma && wanted.part.is_norm() { tensor.cast(DType::F32) + 1.0 } else { tensor })
    }

    /// Only a GGUF file's tensors say what its model has, so one that nothing asked for would have changed the result.
    pub fn check_all_used(&self) -> Result<()> {
        let is_unused = |name: &&String| !self.used.contains(*name) && !name.starts_with("rope_");
        match self.tensors.keys().find(is_unused).filter(|_| self.naming == Naming::Gguf) {
            Some(name) => Err(Error::file(&self.path, format!("a model with the tensor `{name}` is not supported"))),
            None => Ok(()),
        }
    }

    fn search(&mut self, wanted: Wanted) -> Outcome<Tensor> {
        let (Wanted { part, layer, is_bias, shape }, naming, prefix) = (wanted, self.naming, self.prefix);
        let word = if is_bias { "bias" } else { "weight" };
        if part == Part::Output {
            return self.take(&format!("{}.{word}", self.output().unwrap_or(naming.name(part, 0))), shape, false);
        }
        let full = |name: String| format!("{prefix}{name}.{word}");
        let (own, is_transposed) = (full(naming.name(part, layer)), naming == Naming::Gpt2 && part.is_projection());
        let axis = shape.len().saturating_sub(2);
        if let Some((name, (start, rows))) = naming.fused_name(part, layer).zip(self.place(part, shape[axis])) {
            let mut whole = shape.to_vec();
            whole[axis] = rows;
            // The experts of `transformers` 5 are bare parameters, whose names have no last word.
            for name in [format!("{prefix}{name}"), full(name)] {
                if self
                    .tensors
                    .get(&name)
                    .is_some_and(|tensor| name != own || tensor.count() != shape.iter().product::<usize>())
                {
                    return Ok(self
                        .take(&name, &whole, is_transposed)?
                        .slice(axis as isize, start..start + shape[axis]));
                }
            }
        }
        if shape.len() == 3 && naming != Naming::Gguf && !self.tensors.contains_key(&own) {
            let each =
                (0..shape[0]).map(|at| self.take(&full(naming.expert_name(part, layer, at)), &shape[1..], false));
            return Ok(Tensor::stack(&each.collect::<Outcome<Vec<_>>>()?, 0));
        }
        self.take(&own, shape, is_transposed)
    }

    /// Where a part of this many rows starts in its fused matrix, and how many rows that has.
    fn place(&self, part: Part, rows: usize) -> Option<(usize, usize)> {
        let [q, kv] = [self.config.heads, self.config.kv_heads].map(|heads| heads * self.config.head_dim);
        match part {
            Part::Q => Some((0, q + 2 * kv)),
            Part::K => Some((q, q + 2 * kv)),
            Part::V => Some((q + kv, q + 2 * kv)),
            Part::Gate | Part::Up if self.config.family != Family::Phi3 => None,
            Part::Gate | Part::Gates => Some((0, 2 * rows)),
            Part::Up | Part::Ups => Some((rows, 2 * rows)),
            _ => Some((0, rows)),
        }
    }

    fn take(&mut self, name: &str, shape: &[usize], is_transposed: bool) -> Outcome<Tensor> {
        let tensor = self.tensors.get(name).ok_or_else(|| format!("the weights lack `{name}`"))?;
        tensor.check().map_err(|error| error.to_string())?;
        let shape: Vec<usize> = if is_transposed { shape.iter().rev().copied().collect() } else { shape.into() };
        if tensor.shape() != shape || tensor.dtype().computed() != DType::F32 {
            let asker = if self.naming == Naming::Gguf { "its metadata" } else { files::CONFIG };
            return Err(format!(
                "`{name}` is {}{:?}, but {asker} calls for floats {shape:?}",
                tensor.dtype(),
                tensor.shape()
            ));
        }
        self.used.insert(name.into());
        Ok(if is_transposed && shape.len() == 2 { tensor.transpose(0, 1) } else { tensor.clone() })
    }
}
