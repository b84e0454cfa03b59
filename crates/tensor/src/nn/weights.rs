//! Finding a model's weights by name.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use tilewright_graph::{DType, Error, Result, ensure};

use crate::{INFER, Tensor, load_npz, load_safetensors};

/// Tensors with dotted names, such as `layers.0.mlp.weight`, seen from one point in those names. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Weights {
    tensors: Arc<BTreeMap<String, Tensor>>,
    /// Empty, or with a dot at its end.
    prefix: String,
}

impl Weights {
    /// From named tensors, such as the chained maps of several files.
    pub fn new(tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Weights {
        let tensors = tensors.into_iter().map(|(name, tensor)| (name.into(), tensor.into_weight()));
        Weights { tensors: Arc::new(tensors.collect()), prefix: String::new() }
    }

    /// From a .npz archive, or with any other ending a safetensors file.
    pub fn load(path: impl AsRef<Path>) -> Result<Weights> {
        let is_archive = path.as_ref().extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npz"));
        Ok(Weights::new(if is_archive { load_npz(path) } else { load_safetensors(path) }?))
    }

    /// The same, with every float that is not quantised converted to `dtype` when it is first used.
    pub fn cast(&self, dtype: DType) -> Weights {
        let converted = |tensor: &Tensor| {
            if tensor.dtype().is_float() && tensor.format().is_none() { tensor.cast(dtype) } else { tensor.clone() }
        };
        let all = Weights::new(self.tensors.iter().map(|(name, tensor)| (name, converted(tensor))));
        Weights { prefix: self.prefix.clone(), ..all }
    }

    /// Those under a name or number: `weights.at("layers").at(0)`.
    pub fn at(&self, name: impl Display) -> Weights {
        Weights { tensors: self.tensors.clone(), prefix: format!("{}{name}.", self.prefix) }
    }

    /// The names under this point, without it, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.range(self.prefix.clone()..).map_while(|(name, _)| name.strip_prefix(&self.prefix))
    }

    /// The tensor of this name, which must have this shape. [`INFER`] matches any size.
    pub fn get(&self, name: &str, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        self.optional(name, shape)?.ok_or_else(|| {
            let wanted = format!("{}{name}", self.prefix);
            let shared = |other: &str| {
                let (a, b) = (other.bytes(), wanted.bytes());
                let from_start = a.clone().zip(b.clone()).take_while(|(a, b)| a == b).count();
                from_start + a.rev().zip(b.rev()).take_while(|(a, b)| a == b).count()
            };
            let closest = self.tensors.keys().max_by_key(|other| shared(other));
            let hint = closest.map_or(String::new(), |other| format!("; the closest name is `{other}`"));
            Error::Invalid(format!("the weights lack `{wanted}`{hint}"))
        })
    }

    /// The same, for a tensor that need not be there.
    pub fn optional(&self, name: &str, shape: impl AsRef<[usize]>) -> Result<Option<Tensor>> {
        let (name, shape) = (format!("{}{name}", self.prefix), shape.as_ref());
        let Some(tensor) = self.tensors.get(&name) else { return Ok(None) };
        tensor.check()?;
        let fits = tensor.rank() == shape.len() && shape.iter().zip(tensor.shape()).all(|(a, b)| a == b || *a == INFER);
        let wanted = || format!("{shape:?}").replace(&INFER.to_string(), "_");
        ensure!(fits, "`{name}` has the shape {:?}, not {}", tensor.shape(), wanted());
        Ok(Some(tensor.clone()))
    }
}
