//! The cases with the option `kernel=`: the guide's own kernels, in place of the built-in ops.

use tilewright::Tensor;
use tilewright::tile::{Const, Kernel, Partition, examples};

use super::spec::{Parsed, Spec};

/// From an op's operands to its result.
pub type Op = Box<dyn Fn(&[Tensor]) -> Tensor + Send + Sync>;

/// The kernel for the case of this name, with these tile sizes.
pub fn of(name: &str, tile: &[usize]) -> Parsed<Op> {
    let mut spec = Spec::new(name)?;
    let is_served = match (spec.op, &spec.sizes.clone()[..]) {
        ("attention", &[_, heads, kv_heads, queries, keys, _]) => {
            spec.flag("causal") && (heads, queries) == (kv_heads, keys)
        }
        ("matmul", sizes) => sizes.len() == 3,
        _ => spec.text("axis").or(spec.text("with")).is_none(),
    };
    Ok(match (spec.op, tile) {
        _ if !is_served => return Err("the guide's kernels take no batch of products, no broadcast, only rows, and only causal self-attention".into()),
        ("add", &[len]) => Box::new(move |x| Kernel::new(examples::add).call(Partition::like(&x[0], [len]), (&x[0], &x[1]))),
        ("softmax", []) => Box::new(|x| Kernel::new(examples::softmax).call(Partition::rows(&x[0]), (&x[0],))),
        ("matmul", &[rows, columns, depth]) => Box::new(move |x| {
            let product = Partition::new(x[0].dtype(), [x[0].shape()[0], x[1].shape()[1]], [rows, columns]);
            Kernel::new(examples::matmul).call(product, (&x[0], &x[1], Const(depth)))
        }),
        ("attention", &[queries, keys]) => Box::new(move |x| {
            let ([q, k, v], dim) = ([0, 1, 2].map(|i| x[i].flatten(0, 1)), x[0].shape()[3]);
            let (out, scale) = (Partition::like(&q, [queries, dim.next_power_of_two()]), (dim as f32).sqrt().recip());
            Kernel::new(examples::attention).call(out, (&q, &k, &v, scale, Const(keys)))
        }),
        _ => return Err("the kernels are add:kernel=LEN, softmax:kernel, matmul:kernel=ROWSxCOLUMNSxDEPTH and attention:kernel=QUERIESxKEYS".into()),
    })
}
