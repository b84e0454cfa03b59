//! Work that the graph does not look into: a user's own kernel.

use std::any::Any;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::{Result, Type, View};

/// What the graph asks of such work. Whoever makes the node has checked its operands.
pub trait Routine: Any + fmt::Display + Send + Sync {
    /// The types of its results, which are all empty if one is.
    fn results(&self) -> &[Type];
    /// The results' elements, as [`crate::reference`] would compute them.
    fn evaluate(&self, operands: &[Vec<f64>], types: &[&Type]) -> Result<Vec<Vec<f64>>>;
}

/// A routine of any type, which back ends ask for by [`Custom::get`].
#[derive(Clone)]
pub struct Custom {
    routine: Arc<dyn Routine>,
    fingerprint: u64,
    equals: fn(&Custom, &Custom) -> bool,
}

impl Custom {
    /// Equal routines share plans.
    pub fn new<R: Routine + Eq + Hash>(routine: R) -> Custom {
        let fingerprint = FxBuildHasher.hash_one(&routine);
        Custom { routine: Arc::new(routine), fingerprint, equals: |a, b| a.get::<R>() == b.get::<R>() }
    }

    /// The routine, if it has this type.
    pub fn get<R: Routine>(&self) -> Option<&R> {
        (&*self.routine as &dyn Any).downcast_ref()
    }

    /// The routine, whatever its type.
    pub fn routine(&self) -> &dyn Routine {
        &*self.routine
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Custom) -> bool {
        self.fingerprint == other.fingerprint && (self.equals)(self, other)
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint.hash(state);
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.routine.fmt(f)
    }
}

/// See [`crate::Op::Custom`]. The step's outputs are the routine's results.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct CustomStep {
    pub custom: Custom,
    pub operands: Vec<Strided>,
}

/// An operand that is read where it lies, in one of the step's inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Strided {
    pub input: usize,
    pub ty: Type,
    pub view: View,
}
