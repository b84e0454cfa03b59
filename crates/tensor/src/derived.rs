//! Other forms of a weight, which are computed once and live as long as it does.

use std::sync::Arc;

use parking_lot::Mutex;
use tilewright_graph::Role;

use crate::Tensor;
use crate::tensor::{Node, Source};

/// A node's forms, each with its maker's place in the source and its parameters.
#[derive(Default)]
pub(crate) struct Derived(Mutex<Option<Box<Forms>>>);

#[derive(Default)]
struct Forms(Vec<(&'static std::panic::Location<'static>, Vec<usize>, Tensor)>);

impl Tensor {
    /// `make(self)`, which may depend on nothing else but `key`. If this is a weight, so is the result, and every call
    /// from the same line with that key gives the same one.
    #[track_caller]
    pub(crate) fn derived(&self, key: &[usize], make: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        let (Ok(node), Role::Weight) = (&self.node, self.role) else { return make(self) };
        let source = match &*node.source.lock() {
            Source::Pending(operands) => Some(Source::Pending(operands.clone())),
            Source::Host(bytes) => Some(Source::Host(bytes.clone())),
            Source::Placed(copies) => Some(Source::Placed(copies.clone())),
            _ => None,
        };
        let Some(source) = source else { return make(self) };
        let (maker, mut forms) = (std::panic::Location::caller(), node.derived.0.lock());
        let Forms(forms) = &mut **forms.get_or_insert_default();
        if let Some((.., form)) = forms.iter().find(|form| (form.0, &form.1[..]) == (maker, key)) {
            return form.clone();
        }
        // The form is made from a twin: if it held the node that holds it, neither would ever be freed.
        let twin = Node::new(node.ty.clone(), node.recipe.clone(), source);
        let form = make(&Tensor { node: Ok(Arc::new(twin)), role: Role::Data }).into_weight();
        forms.push((maker, key.to_vec(), form.clone()));
        form
    }
}
