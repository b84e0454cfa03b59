//! Operations, spelled so that they mean the same on every adapter.
//!
//! Shader compilers may regroup and fuse arithmetic, assume that no float is infinite or NaN, and divide or narrow roughly. So NaN is
//! found by its bits, values that must survive are `hidden` behind a zero that only the launch knows, and quotients
//! and roots get a correcting step.

use tilewright_graph::{BinaryOp, DType};

use super::{Emitter, HEADER, UNPORTABLE};
use crate::ir::{Operation, Unary, Value};

/// Each function by its name, before those that it calls. Constants pass through `float`, because WGSL refuses
/// overflow in constant expressions.
const HELPERS: &[(&str, &str)] = &[
    (
        "divide",
        "(a: f32, b: f32) -> f32 {
    let scale = select(1.0, 0.25, abs(b) > 1e37);
    let x = hidden(a * scale);
    let y = hidden(b * scale);
    let rough = hidden(x / y);
    let fine = fused(fused(-y, rough, x), 1.0 / y, rough);
    return select(rough, fine, is_normal(rough) & is_normal(fine) & (abs(x) > 1e-30));
}",
    ),
    (
        "root",
        "(x: f32) -> f32 {
    let rough = hidden(sqrt(x));
    let fine = fused(fused(-rough, rough, x), 0.5 / rough, rough);
    return select(rough, fine, is_normal(fine) & (x > 1e-30));
}",
    ),
    (
        "to_half",
        "(x: f32) -> u32 {
    let size = bitcast<u32>(x) & 0x7fffffffu;
    let normal = min((size - 0x37fff001u + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let small = bitcast<u32>(bitcast<f32>(size) + 0.5) & 0xffffu;
    let bits = select(select(normal, small, size < 0x38800000u), 0x7e00u, size > 0x7f800000u);
    return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}",
    ),
    (
        "mul_high",
        "(a: u32, b: u32) -> u32 {
    let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (((a & 0xffffu) * (b >> 16u) + (middle & 0xffffu)) >> 16u);
}",
    ),
    (
        "pick_bytes",
        "(low: u32, high: u32, names: u32) -> u32 {
    let each = vec4(names) >> vec4(0u, 4u, 8u, 12u);
    let words = select(vec4(low), vec4(high), (each & vec4(4u)) != vec4(0u));
    let bytes = ((words >> ((each & vec4(3u)) * 8u)) & vec4(255u)) << vec4(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}",
    ),
    ("is_normal", "(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) - 0x800000u < 0x7f000000u; }"),
    ("is_nan", "(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }"),
    ("hidden", "(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ arguments[0][1]); }"),
    ("float", "(bits: u32) -> f32 { return bitcast<f32>(bits); }"),
];

/// The functions that a shader calls.
pub fn helpers(shader: &str, widens_fma: bool) -> String {
    let fused = match widens_fma {
        true => "(a: f32, b: f32, c: f32) -> f32 { return f32(f64(a) * f64(b) + f64(c)); }",
        false => "(a: f32, b: f32, c: f32) -> f32 { return fma(a, b, c); }",
    };
    let mut text = String::new();
    for (name, rest) in HELPERS.iter().chain([&("fused", fused)]) {
        if [shader, &text].iter().any(|caller| caller.contains(&format!("{name}("))) {
            text += &format!("fn {name}{rest}\n");
        }
    }
    text
}

impl Emitter<'_> {
    pub fn operation(&self, dtype: DType, operation: Operation) -> String {
        let text = match operation {
            Operation::Const(word) => match dtype {
                DType::Bool => (word != 0).to_string(),
                DType::U32 => format!("{word}u"),
                DType::I32 => format!("i32({})", word as i32),
                _ if word == 0 || f32::from_bits(word).is_normal() => format!("float({word:#x}u)"),
                _ => format!("bitcast<f32>({word:#x}u ^ arguments[0][1])"),
            },
            Operation::Argument(index) => {
                format!("bitcast<{dtype}>(arguments[{}][{}])", (HEADER + index) / 4, (HEADER + index) % 4)
            }
            Operation::Thread => "thread".into(),
            Operation::Block => "block".into(),
            Operation::Get(variable) => format!("var{variable}"),
            Operation::Unary(op, a) => unary(op, dtype, a),
            // Or a choice by it would become a minimum, which drops NaN.
            Operation::Binary(BinaryOp::Lt, a, b) if self.kernel.types[a.0].is_float() => match self.origins[a.0] {
                Some(Operation::Const(_)) => format!("(hidden({a}) < {b})"),
                _ => format!("({a} < hidden({b}))"),
            },
            Operation::Binary(op, a, b) => binary(op, self.kernel.types[a.0], a, b),
            Operation::Fma(a, b, c) => {
                format!("{}({a}, {b}, {c})", if self.dialect.widens_fma { "fused" } else { "fma" })
            }
            // WGSL multiplies bytes of one signedness only.
            Operation::Dot(a, b, c) if self.possible_bits(a, 6) & 0x8080_8080 == 0 => {
                format!("dot4I8Packed({a}, {b}) + {c}")
            }
            Operation::Dot(a, b, c) => {
                format!("dot4I8Packed({a} ^ 0x80808080u, {b}) + ({c} - dot4I8Packed(0x80808080u, {b}))")
            }
            Operation::Bytes(a, b, c) => format!("pick_bytes({a}, {b}, {c})"),
            Operation::Pack(DType::F16, a, b) => format!("pack2x16float(vec2({a}, {b}))"),
            Operation::Pack(..) => UNPORTABLE.into(),
            Operation::Select(condition, a, b) => format!("select({b}, {a}, {condition})"),
            Operation::Shuffle(a, mask) => format!("subgroupShuffleXor({a}, {mask}u)"),
        };
        if dtype == DType::F32 && self.must_round(operation) { format!("hidden({text})") } else { text }
    }

    /// Whether it must not be merged with what follows it. A large constant rounds floats to whole numbers.
    fn must_round(&self, operation: Operation) -> bool {
        match operation {
            Operation::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul, ..) => true,
            Operation::Fma(.., c) => {
                matches!(self.origins[c.0], Some(Operation::Const(word)) if f32::from_bits(word).abs() >= 1e6)
            }
            _ => false,
        }
    }

    /// The bits of a word that may be set, looking `depth` operations back.
    fn possible_bits(&self, value: Value, depth: u32) -> u32 {
        match self.origins[value.0].filter(|_| depth > 0) {
            Some(Operation::Const(word)) => word,
            Some(Operation::Binary(BinaryOp::And, a, b)) => {
                self.possible_bits(a, depth - 1) & self.possible_bits(b, depth - 1)
            }
            Some(Operation::Binary(BinaryOp::Or, a, b)) => {
                self.possible_bits(a, depth - 1) | self.possible_bits(b, depth - 1)
            }
            _ => u32::MAX,
        }
    }
}

fn unary(op: Unary, dtype: DType, a: Value) -> String {
    match op {
        Unary::Sqrt => format!("root({a})"),
        Unary::Floor => format!("floor({a})"),
        Unary::Round => format!("round({a})"),
        Unary::Exp2 => format!("exp2({a})"),
        Unary::Reciprocal => format!("1.0 / {a}"),
        Unary::Convert if dtype == DType::F32 => format!("f32({a})"),
        Unary::Convert => {
            // WGSL stops at the largest float that fits, and not at the largest integer.
            let most = if dtype == DType::I32 { i32::MAX as u64 } else { u32::MAX.into() };
            let saturated = format!("select({dtype}({a}), {dtype}({most}), {a} >= {}.0)", most + 1);
            format!("select({saturated}, {dtype}(0), is_nan({a}))")
        }
        Unary::Bitcast => format!("bitcast<{dtype}>({a})"),
        Unary::FromHalf => format!("unpack2x16float({a}).x"),
        Unary::ToHalf => format!("to_half({a})"),
    }
}

fn binary(op: BinaryOp, dtype: DType, a: Value, b: Value) -> String {
    let symbol = match op {
        BinaryOp::Max | BinaryOp::Min => {
            let plain = format!("{}({a}, {b})", if op == BinaryOp::Max { "max" } else { "min" });
            return if dtype.is_float() {
                format!("select({plain}, {a} + {b}, is_nan({a}) | is_nan({b}))")
            } else {
                plain
            };
        }
        BinaryOp::Eq if a == b && dtype.is_float() => return format!("!is_nan({a})"),
        BinaryOp::Div if dtype.is_float() => return format!("divide({a}, {b})"),
        BinaryOp::Shl => return format!("{a} << (u32({b}) & 31u)"),
        BinaryOp::Shr => return format!("{a} >> (u32({b}) & 31u)"),
        BinaryOp::MulHigh => return format!("mul_high({a}, {b})"),
        BinaryOp::Add => "+",
        BinaryOp::Sub => "-",
        BinaryOp::Mul => "*",
        BinaryOp::Div => "/",
        BinaryOp::And => "&",
        BinaryOp::Or => "|",
        BinaryOp::Xor if dtype == DType::Bool => "!=",
        BinaryOp::Xor => "^",
        BinaryOp::Lt => "<",
        BinaryOp::Eq => "==",
    };
    format!("({a} {symbol} {b})")
}
