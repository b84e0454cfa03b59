//! The graph that every front end builds, and the device-independent half of the compiler.
//!
//! A [`Graph`] is lowered to one [`Step`] per computing node, steps are fused, and their intermediate values get
//! places in one arena. The result is a [`Plan`], which a [`Backend`] turns into something it can run.

mod backend;
mod custom;
mod dtype;
mod error;
mod expr;
mod fuse;
mod graph;
mod infer;
mod limits;
mod linear;
mod lower;
pub mod math;
mod memory;
mod op;
pub mod packed;
mod plan;
pub mod reference;
mod scalar;
mod step;
mod terms;
mod view;
mod window;

pub use backend::{Backend, Buffer, Counters, Executable, HostBytes, Lent, Replay, Timed};
pub use custom::{Custom, CustomStep, Routine, Strided};
pub use dtype::{DType, Type};
pub use error::{Error, Result};
pub use expr::{Expr, Term, TermId, TermOp};
pub use graph::{Graph, Node, NodeId};
pub use limits::Limits;
pub use linear::Choice;
pub use memory::ALIGNMENT;
pub use op::{Engine, Op, PoolShape, Role, RowFunction, Scoring, Tiling, Whole};
pub use plan::{Fusion, Place, Plan, Value};
pub use scalar::{BinaryOp, ReduceOp, UnaryOp, cast};
pub use step::{
    Attention, Branch, Map, Matmul, PagedAttention, Part, Pick, Scan, Scatter, Sort, Step, Threshold, Work,
};
pub use view::{Sizes, View};
pub use window::{Fold, Slide, Sliding};
