//! The paths that the CPU chooses by size, layout and type, against the reference. The tensor crate's suite has the rest.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_cpu::{Cpu, Isa};
use tilewright_graph::DType::{self, *};
use tilewright_graph::ReduceOp::{Max, Min, Product, Sum};
use tilewright_graph::packed::{Format, Packing};
use tilewright_graph::{
    Backend, BinaryOp, Fusion, Graph, NodeId, Op, Plan, Role, RowFunction, Scoring, Slide, Tiling, Type, UnaryOp,
    Whole, reference,
};

/// A graph and its inputs' elements.
#[derive(Default)]
struct Case {
    graph: Graph,
    inputs: Vec<(DType, Vec<f64>)>,
}

impl Case {
    fn input(&mut self, ty: Type, role: Role, value: impl Fn(u32) -> f64) -> NodeId {
        let (dtype, mut state) = (ty.dtype(), self.inputs.len() as u64 + 1);
        let values = (0..ty.count()).map(|_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            dtype.value(dtype.word(value((state >> 32) as u32)))
        });
        self.inputs.push((dtype, values.collect()));
        self.op(Op::Input(ty, role), &[])
    }

    /// Floats from -0.5 to 1.5, or small integers, perhaps stored with their last two axes exchanged.
    fn numbers(&mut self, dtype: DType, shape: &[usize], is_transposed: bool, role: Role) -> NodeId {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        order[shape.len() - 2..].rotate_left(is_transposed.into());
        let ty = Type::new(dtype, Vec::from_iter(order.iter().map(|&axis| shape[axis]))).unwrap();
        let x = self.input(ty, role, |bits| f64::from(bits >> 24) / if dtype.is_float() { 127.3 } else { 2.0 } - 0.5);
        self.op(Op::Permute(order.into()), &[x])
    }

    fn words(&mut self, shape: &[usize], value: impl Fn(u32) -> u32) -> NodeId {
        self.input(Type::new(U32, shape).unwrap(), Role::Data, |bits| value(bits).into())
    }

    fn op(&mut self, op: Op, operands: &[NodeId]) -> NodeId {
        self.graph.push(op, operands.into()).unwrap()
    }

    /// Checks one more op on every instruction set.
    fn check(mut self, op: Op, operands: &[NodeId]) {
        let result = self.op(op, operands);
        self.graph.finish(vec![result]).unwrap();
        let mut values: Vec<_> = self.inputs.iter().map(|(_, values)| values.clone()).collect();
        let want = reference::evaluate(&self.graph, &mut values).unwrap().remove(0);
        let (plan, dtype) =
            (Arc::new(Plan::new(&self.graph, Fusion::On).unwrap()), self.graph.nodes()[result].ty.dtype());
        for (isa, threads) in Isa::available().into_iter().zip([2, 3, 1, 2]) {
            let cpu = Cpu::new(threads, isa).unwrap();
            let inputs =
                self.inputs.iter().map(|(dtype, values)| cpu.upload(Arc::new(stored(*dtype, values))).unwrap());
            let outputs = cpu.load(plan.clone()).unwrap().run(&Vec::from_iter(inputs), &[]).unwrap();
            let (mut bytes, mut words) = (vec![0u64; want.len()], vec![0u64; want.len()]);
            let (bytes, words) =
                (&mut cast_slice_mut(&mut bytes)[..want.len() * dtype.size()], cast_slice_mut(&mut words));
            cpu.read(&outputs[0], bytes).unwrap();
            dtype.decode(bytes, &mut words[..want.len() * dtype.words()]);
            let got = words
                .chunks(dtype.words())
                .map(|pair| pair.iter().rfold(0, |word, &half| word << 32 | u64::from(half)));
            let error: f64 = got.zip(&want).map(|(got, want)| (dtype.value(got) - want).powi(2)).sum();
            let tolerance: f64 = match dtype {
                F64 => 1e-12,
                F32 => 2e-6,
                F16 => 5e-4,
                BF16 => 4e-3,
                _ => 0.0,
            };
            let size: f64 = want.iter().map(|want| want * want).sum();
            assert!(error <= tolerance.powi(2) * size, "{isa}, error {:e}:\n{}", (error / size).sqrt(), self.graph);
        }
    }
}

fn stored(dtype: DType, values: &[f64]) -> Vec<u8> {
    let (mut bytes, mut element) = (Vec::new(), [0u64]);
    for &value in values {
        let element = &mut cast_slice_mut(&mut element)[..dtype.size()];
        dtype.encode(&cast_slice(&[dtype.word(value)])[..dtype.words()], element);
        bytes.extend_from_slice(element);
    }
    bytes
}

fn check_one(op: Op, dtype: DType, shape: &[usize], is_transposed: bool) {
    let mut case = Case::default();
    let x = case.numbers(dtype, shape, is_transposed, Role::Data);
    case.check(op, &[x]);
}

#[test]
fn rows_of_any_length_and_layout_are_folded() {
    let shapes: [&[usize]; 8] =
        [&[1, 70_001], &[3, 30_000], &[24, 4100], &[2100, 37], &[3, 50, 70], &[9001, 3], &[2, 5, 2, 300], &[17, 100]];
    let mut dtypes = [F32, I64, BF16, U8, F64, I32, F16].into_iter().cycle();
    for (shape, is_transposed) in shapes.into_iter().flat_map(|shape| [(shape, false), (shape, true)]) {
        check_one(Op::Rows(RowFunction::Softmax), F32, shape, is_transposed);
        check_one(Op::Reduce(Sum), F32, shape, is_transposed);
        for op in [Op::Reduce(Min), Op::ArgReduce(Max), Op::Cast(F64)] {
            check_one(op, dtypes.next().unwrap(), shape, is_transposed);
        }
    }
    check_one(Op::Reduce(Product), I32, &[40, 5000], true);
    check_one(Op::Reduce(Sum), I64, &[1, 100_000], false);
}

#[test]
fn scans_carry_from_tile_to_tile() {
    for shape in [[2, 40_000, 1], [3000, 5, 1], [1, 40, 2100], [3, 700, 5], [1, 300, 250]] {
        for (op, dtype) in [(Sum, F32), (Max, BF16), (Sum, I64), (Sum, I8)] {
            check_one(Op::Scan(op), dtype, &shape, false);
        }
    }
}

#[test]
fn scatters_keep_their_order() {
    for (join, dtype) in [(None, U8), (None, I64), (Some(Sum), F32), (Some(Sum), BF16), (Some(Max), F64)] {
        for ([outer, n, m, inner], shared) in [([40, 9, 1500, 1], 1), ([1, 20, 60, 1100], 1), ([2, 7, 90, 33], 33)] {
            let mut case = Case::default();
            let [base, updates] = [n, m].map(|len| case.numbers(dtype, &[outer, len, inner], false, Role::Data));
            let indices = case.words(&[outer, m, shared], |bits| bits % (n as u32 + 2));
            let indices = case.op(Op::Broadcast([outer, m, inner].into()), &[indices]);
            case.check(Op::Scatter(join), &[base, indices, updates]);
        }
    }
}

#[test]
fn sorts_and_thresholds_take_any_keys() {
    let spreads: [fn(u32) -> u32; 4] = [|bits| bits, |bits| bits % 7, |bits| bits | !0x300, |bits| bits >> (bits % 32)];
    for spread in spreads {
        for (shape, keep) in
            [([9, 100], 100), ([3, 1000], 900), ([1, 70_000], 70_000), ([2, 9000], 1), ([2, 9000], 700)]
        {
            let mut case = Case::default();
            let keys = case.words(&shape, spread);
            case.check(Op::ArgSort(keep), &[keys]);
        }
        for n in [1, 15, 3000] {
            let mut case = Case::default();
            let (keys, weights) = (case.words(&[40, n], spread), case.words(&[40, n], |bits| bits >> 30));
            let targets = case.words(&[40, 1], |bits| bits % (2 * n as u32 + 1));
            case.check(Op::Threshold, &[keys, weights, targets]);
        }
    }
}

#[test]
fn matmuls_take_every_layout_and_role() {
    let thin = [[1, 1, 9000, 19], [2, 3, 70, 4200], [1, 70, 2, 300], [300, 2, 3, 5]];
    let packed = [[1, 13, 150, 2101], [1, 200, 35, 1030], [30, 7, 9, 11], [2, 30, 290, 40]];
    for [batch, m, n, k] in thin.into_iter().chain(packed) {
        for (dtype, role) in [(F32, Role::Data), (BF16, Role::Data), (F16, Role::Weight)] {
            for is_transposed in [false, true] {
                let mut case = Case::default();
                let a = case.numbers(F32, &[batch, m, k], is_transposed == (dtype == F32), Role::Data);
                let b = case.numbers(dtype, &[batch, n, k], is_transposed, role);
                case.check(Op::Matmul(Tiling::default()), &[a, b]);
            }
        }
    }
}

#[test]
fn whole_numbers_are_multiplied_as_integers() {
    let ranges = [
        (Whole::Differences, [-255, 255], [-255, 255]),
        (Whole::Bytes, [0, 255], [-128, 127]),
        (Whole::NarrowBytes, [0, 255], [-64, 64]),
    ];
    let shapes = [([1, 40, 50_000], Role::Weight), ([29, 70, 603], Role::Weight), ([100, 9, 17], Role::Data)];
    for ((whole, left, right), ([m, n, k], role)) in
        ranges.into_iter().flat_map(|ranges| shapes.map(|shape| (ranges, shape)))
    {
        // Many values are at the ends of their range. With one row all are high, so that its sums would not fit an i32,
        // and multiples of 16, so that they fit the f32 of instruction sets that multiply floats.
        let within = |[low, high]: [i32; 2]| {
            let (low, mask) = if m == 1 { (high - 31, !15) } else { (low, !0) };
            move |bits: u32| f64::from((bits as i32 >> 22).clamp(low, high) & mask)
        };
        let mut case = Case::default();
        let a = case.input(Type::new(F32, [m, k]).unwrap(), Role::Data, within(left));
        let b = case.input(Type::new(BF16, [n, k]).unwrap(), role, within(right));
        case.check(Op::WholeMatmul(whole), &[a, b]);
    }
}

#[test]
fn short_rows_are_taken_in_rectangles() {
    for [rows, len] in [[16, 8], [50, 9], [17, 16], [40, 23], [19, 40], [33, 100], [5, 70]] {
        let mut case = Case::default();
        let wider = case.numbers(F32, &[rows, len + 3], false, Role::Data);
        let x = case.op(Op::Slice { axis: 1, start: 2, len, step: 1 }, &[wider]);
        let [row, column] = [[1, len], [rows, 1]].map(|shape| {
            let values = case.numbers(F32, &shape, false, Role::Data);
            case.op(Op::Broadcast([rows, len].into()), &[values])
        });
        let sum = case.op(Op::Binary(BinaryOp::Add), &[x, row]);
        let (is_low, bent) =
            (case.op(Op::Binary(BinaryOp::Lt), &[sum, column]), case.op(Op::Unary(UnaryOp::Gelu), &[sum]));
        let chosen = case.op(Op::Select, &[is_low, bent, column]);
        let product = case.op(Op::Binary(BinaryOp::Mul), &[chosen, sum]);
        case.check(Op::Concat(1), &[product, wider]);
    }
}

#[test]
fn floats_saturate_to_narrow_integers() {
    for (dtype, rounding) in
        [U8, I8, U16, I16].into_iter().zip([UnaryOp::Round, UnaryOp::Floor, UnaryOp::Neg, UnaryOp::Abs])
    {
        let mut case = Case::default();
        let value =
            |bits: u32| if bits.is_multiple_of(50) { f64::NAN } else { f64::from(bits as i32 >> (bits % 32)) / 2.0 };
        let x = case.input(Type::new(F32, [1000]).unwrap(), Role::Data, value);
        let rounded = case.op(Op::Unary(rounding), &[x]);
        let narrow = case.op(Op::Cast(dtype), &[rounded]);
        case.check(Op::Cast(F32), &[narrow]);
    }
}

#[test]
fn half_types_are_multiplied_and_rounded() {
    for (dtype, m) in [(BF16, 1), (BF16, 29), (F16, 29)] {
        let mut case = Case::default();
        let a = case.numbers(dtype, &[1, m, 203], false, Role::Data);
        let b = case.numbers(dtype, &[1, 70, 203], false, Role::Weight);
        case.check(Op::Matmul(Tiling::default()), &[a, b]);
    }
    check_one(Op::Cast(F16), F32, &[3, 71], false);
    check_one(Op::Cast(F32), F16, &[3, 71], false);
}

#[test]
fn convolutions_take_few_channels_and_many() {
    for (channels, n, stride) in [(3, 16, 2), (16, 24, 1), (64, 64, 1)] {
        let (mut case, side) = (Case::default(), 18);
        let image = case.numbers(F32, &[1, side, side, channels], false, Role::Data);
        let weights = case.numbers(F32, &[1, n, 9 * channels], false, Role::Weight);
        let slide = Slide { taps: 3, stride, dilation: 1, before: 1, outputs: side / stride };
        case.check(Op::Conv(vec![slide; 2]), &[image, weights]);
    }
}

#[test]
fn attention_takes_few_queries_and_many() {
    let scoring = Scoring { scale_bits: 0.2f32.to_bits(), soft_cap_bits: None, causal: true, window: None };
    for (dtype, queries) in [(F32, 70), (F16, 1), (BF16, 2)] {
        let mut case = Case::default();
        let [q, k, v] = [[1, 8, queries, 32], [1, 2, 90, 32], [1, 2, 90, 32]]
            .map(|shape| case.numbers(dtype, &shape, false, Role::Data));
        case.check(Op::Attention(scoring), &[q, k, v]);
    }
}

/// Every slab of the left operand holds whole numbers up to ±127, so rounding it to bytes loses nothing.
#[test]
fn quantised_products_are_exact_on_bytes() {
    let affine = [4, 8].map(|bits| Format::Affine { bits, group: 64, dtype: BF16 });
    for (format, m) in Format::BLOCKS.into_iter().chain(affine).flat_map(|format| [1, 2, 11, 29].map(|m| (format, m))) {
        let (mut case, packing) = (Case::default(), Packing::new(format.layout().unwrap(), 40, 512).unwrap());
        let byte = |bits: u32| f64::from((bits as i32 >> 22).clamp(-127, 127));
        let a = case.input(Type::new(F32, [m, 512]).unwrap(), Role::Data, byte);
        let mut words = vec![0u32; packing.words()];
        for (seed, panel) in (1..).zip(cast_slice_mut(&mut words).chunks_mut(packing.panel_bytes())) {
            packing.randomize(1.0, seed, panel);
        }
        case.inputs.push((U32, words.iter().map(|&word| word.into()).collect()));
        let b = case.op(Op::Input(Type::new(U32, [1, words.len()]).unwrap(), Role::Weight), &[]);
        case.check(Op::Linear(Some(packing)), &[a, b]);
    }
}
