//! Forms of the graph's ops that the tensor suite cannot reach directly, in the simulator.

use std::sync::Arc;

use tilewright_gpu::Gpu;
use tilewright_graph::{Backend, DType, Fusion, Graph, Op, Plan, ReduceOp, Role, Type, reference};
use tilewright_kernel::{Capabilities, Simulator};

/// A shape and its u32 elements.
type Operand = (Vec<usize>, Vec<u32>);

fn operand(shape: &[usize], element: impl Fn(u32) -> u32) -> Operand {
    let scrambled = |i: u32| (i + 1).wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b);
    (shape.into(), (0..shape.iter().product::<usize>() as u32).map(scrambled).map(element).collect())
}

fn check(op: Op, operands: &[Operand]) {
    let mut graph = Graph::default();
    let inputs = operands.iter().map(|(shape, _)| Op::Input(Type::new(DType::U32, &shape[..]).unwrap(), Role::Data));
    let inputs = inputs.map(|input| graph.push(input, [].into()).unwrap()).collect();
    let result = graph.push(op.clone(), inputs).unwrap();
    graph.finish(vec![result]).unwrap();
    let widened = |words: &[u32]| words.iter().map(|&word| f64::from(word)).collect::<Vec<_>>();
    let mut values: Vec<_> = operands.iter().map(|(_, words)| widened(words)).collect();
    let want = reference::evaluate(&graph, &mut values).unwrap().remove(0);

    let (cuda, portable) = (Capabilities::cuda(90, 132), Capabilities::PORTABLE);
    let wide = Capabilities { subgroup: 64, processors: 1, ..cuda };
    for capabilities in [cuda, wide, Capabilities { subgroup: 16, ..portable }, portable] {
        let gpu = Gpu::new(Simulator::new(capabilities));
        let buffers: Vec<_> = operands.iter().map(|(_, words)| gpu.upload(Arc::new(words.clone())).unwrap()).collect();
        let plan = gpu.load(Arc::new(Plan::new(&graph, Fusion::On).unwrap())).unwrap();
        let mut bytes = vec![0; 4 * want.len()];
        gpu.read(&plan.run(&buffers, &[]).unwrap()[0], &mut bytes).unwrap();
        let got: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        assert_eq!(widened(&got), want, "{op:?} of {:?} with {capabilities:?}", operands[0].0);
    }
}

#[test]
fn thresholds_match_the_reference() {
    for width in [1, 77, 4096, 4099, 6000] {
        // Nothing, little, about half, all that there may be, and too much.
        let targets = (vec![5, 1], vec![0, 1, 2 * width as u32, 7 * width as u32 / 2, u32::MAX]);
        let mask = if width % 2 == 0 { u32::MAX } else { 0xc003_0081 };
        let (keys, weights) = (operand(&[5, width], |word| word & mask), operand(&[5, width], |word| word >> 8 & 7));
        check(Op::Threshold, &[keys, weights, targets]);
    }
}

#[test]
fn scans_and_scatters_join_in_every_way() {
    for op in [ReduceOp::Product, ReduceOp::Max, ReduceOp::Min] {
        check(Op::Scan(op), &[operand(&[2, 300, 3], |word| word | 1)]);
        let (base, updates) = (operand(&[2, 3, 1], |word| word), operand(&[2, 700, 1], |word| word | 1));
        check(Op::Scatter(Some(op)), &[base, operand(&[2, 700, 1], |word| word >> 30), updates]);
    }
}
