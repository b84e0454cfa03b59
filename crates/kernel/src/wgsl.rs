//! Prints a kernel as WGSL.
//!
//! Buffer `i` is binding `i` of group 0. The binding after them is a uniform that holds the number of blocks and then
//! the arguments. Blocks may be spread over a grid's x and y, to pass the limit on one axis.

use std::fmt::Write;

use tilewright_graph::{BinaryOp, DType};

use crate::ir::{Access, Kernel, Memory, Operation, Statement, Unary, Value};

/// Constants pass through `float`, because WGSL refuses infinities and NaN in constant expressions.
const HELPERS: &str = "\
fn float(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
fn mul_high(a: u32, b: u32) -> u32 {
    let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (((a & 0xffffu) * (b >> 16u) + (middle & 0xffffu)) >> 16u);
}
";

/// Stands for what only PTX can say, and makes the shader fail to compile by that name.
const UNPORTABLE: &str = "needs_nvidia_tensor_cores()";

/// The WGSL of a kernel, with the entry point `main`.
pub fn emit(kernel: &Kernel) -> String {
    let mut e = Emitter { kernel, text: HELPERS.to_owned(), atomic: vec![false; kernel.buffers.len()] };
    find_narrow_stores(&kernel.body, &mut e.atomic);
    for (i, (_, usage)) in kernel.buffers.iter().enumerate() {
        let (mode, word) =
            (if usage.written { "read_write" } else { "read" }, if e.atomic[i] { "atomic<u32>" } else { "u32" });
        e.line(format_args!("@group(0) @binding({i}) var<storage, {mode}> buffer{i}: array<{word}>;"));
    }
    let (binding, quads) = (kernel.buffers.len(), kernel.arguments / 4 + 1);
    e.line(format_args!("@group(0) @binding({binding}) var<uniform> arguments: array<vec4<u32>, {quads}>;"));
    for (i, words) in kernel.shared.iter().enumerate() {
        e.line(format_args!("var<workgroup> shared{i}: array<u32, {words}>;"));
    }
    e.line(format_args!(
        "@compute @workgroup_size({})\nfn main(@builtin(local_invocation_index) thread: u32,",
        kernel.threads
    ));
    e.line(format_args!("@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {{"));
    e.line(format_args!("let block = id.y * grid.x + id.x;\nif block >= arguments[0][0] {{ return; }}"));
    for (i, dtype) in kernel.variables.iter().enumerate() {
        e.line(format_args!("var var{i}: {dtype};"));
    }
    e.body(&kernel.body);
    e.text + "}\n"
}

/// WGSL stores whole words, so a buffer that takes narrower stores is updated with atomics.
fn find_narrow_stores(body: &[Statement], atomic: &mut [bool]) {
    for statement in body {
        if let Statement::Store(_, Access { memory: Memory::Buffer(index), bytes: 1 | 2, .. }) = statement {
            atomic[*index] = true;
        }
        find_narrow_stores(statement.body(), atomic);
    }
}

struct Emitter<'a> {
    kernel: &'a Kernel,
    text: String,
    atomic: Vec<bool>,
}

impl Emitter<'_> {
    fn line(&mut self, line: std::fmt::Arguments) {
        _ = writeln!(self.text, "{line}");
    }

    fn body(&mut self, body: &[Statement]) {
        for statement in body {
            match statement {
                Statement::Let(value, operation) => {
                    let text = self.operation(self.kernel.types[value.0], *operation);
                    self.line(format_args!("let {value} = {text};"));
                }
                Statement::Load(words, access) => self.load(words, access),
                Statement::Store(words, access) => self.store(words, access),
                Statement::Set(variable, value) => self.line(format_args!("var{variable} = {value};")),
                Statement::If(condition, _) => self.line(format_args!("if {condition} {{")),
                Statement::Loop { counter: i, start, end, step, .. } => {
                    self.line(format_args!(
                        "for (var {i}_ = {start}; {i}_ < {end}; {i}_ += {step}) {{ let {i} = {i}_;"
                    ));
                }
                Statement::Barrier => self.line(format_args!("workgroupBarrier();")),
                Statement::Release | Statement::Wait => {}
                Statement::Fork(..) | Statement::Matrix(_) => self.line(format_args!("{UNPORTABLE};")),
            }
            if let Statement::If(_, body) | Statement::Loop { body, .. } = statement {
                self.body(body);
                self.line(format_args!("}}"));
            }
        }
    }

    /// The `word`th word of an access, the bit at which a narrow access starts in it, and whether it is atomic.
    fn locate(&self, access: &Access, word: usize) -> (String, String, bool) {
        let size = self.kernel.element_bytes(access.memory);
        let (element, per_word) = (format!("({} + {}u)", access.index, access.offset), 4 / size);
        let place = format!("{}[{element} / {per_word}u + {word}u]", access.memory);
        let atomic = matches!(access.memory, Memory::Buffer(index) if self.atomic[index]);
        (place, format!("({element} % {per_word}u * {}u)", size * 8), atomic)
    }

    fn load(&mut self, words: &[Value], access: &Access) {
        for (i, value) in words.iter().enumerate() {
            let (place, bit, atomic) = self.locate(access, i);
            let mut word = if atomic { format!("atomicLoad(&{place})") } else { place };
            if access.bytes < 4 {
                word = format!("extractBits({word}, {bit}, {}u)", access.bytes * 8);
            }
            match access.guard {
                Some(guard) => self.line(format_args!(
                    "var {value}_ = 0u; if {guard} {{ {value}_ = {word}; }} let {value} = {value}_;"
                )),
                None => self.line(format_args!("let {value} = {word};")),
            }
        }
    }

    fn store(&mut self, words: &[Value], access: &Access) {
        let guard = access.guard.map_or(String::new(), |guard| format!("if {guard} "));
        for (i, value) in words.iter().enumerate() {
            let text = match self.locate(access, i) {
                (place, bit, _) if access.bytes < 4 => {
                    let mask = (1u32 << (access.bytes * 8)) - 1;
                    format!("atomicAnd(&{place}, ~({mask}u << {bit})); atomicOr(&{place}, {value} << {bit});")
                }
                (place, _, true) => format!("atomicStore(&{place}, {value});"),
                (place, _, false) => format!("{place} = {value};"),
            };
            self.line(format_args!("{guard}{{ {text} }}"));
        }
    }

    fn operation(&self, dtype: DType, operation: Operation) -> String {
        match operation {
            Operation::Const(word) => match dtype {
                DType::Bool => (word != 0).to_string(),
                DType::U32 => format!("{word}u"),
                DType::I32 => format!("i32({})", word as i32),
                _ => format!("float({word:#x}u)"),
            },
            Operation::Argument(index) => {
                format!("bitcast<{dtype}>(arguments[{}][{}])", (index + 1) / 4, (index + 1) % 4)
            }
            Operation::Thread => "thread".into(),
            Operation::Block => "block".into(),
            Operation::Get(variable) => format!("var{variable}"),
            Operation::Unary(op, a) => match op {
                Unary::Sqrt => format!("sqrt({a})"),
                Unary::Floor => format!("floor({a})"),
                Unary::Round => format!("round({a})"),
                Unary::Exp2 => format!("exp2({a})"),
                Unary::Reciprocal => format!("1.0 / {a}"),
                Unary::Convert if dtype == DType::F32 => format!("f32({a})"),
                Unary::Convert => format!("select({dtype}({a}), {dtype}(0), is_nan({a}))"),
                Unary::Bitcast => format!("bitcast<{dtype}>({a})"),
                Unary::FromHalf => format!("unpack2x16float({a}).x"),
                Unary::ToHalf => format!("pack2x16float(vec2({a}, 0.0))"),
            },
            Operation::Binary(op, a, b) => binary(op, self.kernel.types[a.0], a, b),
            Operation::Fma(a, b, c) => format!("fma({a}, {b}, {c})"),
            Operation::Dot(a, b, c) => format!("dot(vec4<i32>(unpack4xU8({a})), unpack4xI8({b})) + {c}"),
            Operation::Bytes(a, b, c) => {
                let names = format!("(vec4({c}) >> vec4(0u, 4u, 8u, 12u))");
                format!(
                    "pack4xU8(select(vec4({a}), vec4({b}), ({names} & vec4(4u)) != vec4(0u)) >> (({names} & vec4(3u)) * 8u))"
                )
            }
            Operation::Pack(..) => UNPORTABLE.into(),
            Operation::Select(condition, a, b) => format!("select({b}, {a}, {condition})"),
            Operation::Shuffle(a, mask) => format!("subgroupShuffleXor({a}, {mask}u)"),
        }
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
