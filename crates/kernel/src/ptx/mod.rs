//! Prints a kernel as PTX.

mod matrix;

use std::fmt::Write;

use tilewright_graph::{BinaryOp, DType};

use crate::ir::{Access, Kernel, Memory, Operation, Statement, Unary, Value};

/// PTX for a GPU of compute capability `sm` (75 or more), at the lowest version that has the instructions used.
pub fn emit(kernel: &Kernel, sm: u32) -> String {
    let needs_hopper = kernel.needs_hopper();
    let (version, target) = match sm {
        90.. if needs_hopper => ("8.0", "90a"),
        90.. => ("7.8", "90"),
        80.. => ("7.4", "80"),
        _ => ("7.4", "75"),
    };
    let mut e = Emitter { kernel, sm, needs_hopper, shared: kernel.shared_offsets(), text: String::new(), labels: 0 };
    let maps = (0..kernel.maps.len()).map(|i| format!(".param .align 64 .b8 map{i}[128]"));
    let buffers = (0..kernel.buffers.len()).map(|i| format!(".param .u64 buffer{i}"));
    let parameters: Vec<_> =
        maps.chain(buffers).chain((0..kernel.arguments).map(|i| format!(".param .b32 argument{i}"))).collect();
    e.line(format_args!(
        ".version {version}\n.target sm_{target}\n.address_size 64\n.extern .shared .align 1024 .b8 shared[];"
    ));
    e.line(format_args!(".visible .entry {}({})\n.reqntid {}", kernel.name, parameters.join(", "), kernel.threads));
    // Registers can move between warpgroups only if their number at the start is known.
    e.line(format_args!("{}{{", if kernel.maps.is_empty() { "" } else { ".minnctapersm 1\n" }));
    // Every value and variable has a name in both register files, and uses the one that suits its type.
    let (values, variables) = (kernel.types.len() + 1, kernel.variables.len() + 1);
    e.line(format_args!(
        ".reg .b32 %r<{values}>, %rv<{variables}>, %t;\n.reg .pred %p<{values}>, %pv<{variables}>, %q;"
    ));
    e.line(format_args!(".reg .b64 %buffer<{}>, %address, %once;\n.reg .b16 %half;", kernel.buffers.len() + 1));
    e.line(format_args!(".reg .b64 %map<{}>, %left, %right;\n.reg .b32 %u;\n.reg .b16 %high;", kernel.maps.len() + 1));
    for i in 0..kernel.maps.len() {
        e.line(format_args!("mov.b64 %map{i}, map{i};\ncvta.param.u64 %map{i}, %map{i};"));
    }
    for i in 0..kernel.buffers.len() {
        e.line(format_args!("ld.param.u64 %buffer{i}, [buffer{i}];\ncvta.to.global.u64 %buffer{i}, %buffer{i};"));
    }
    if sm >= 80 {
        e.line(format_args!("createpolicy.fractional.L2::evict_first.b64 %once;"));
    }
    e.body(&kernel.body);
    e.text + "ret;\n}\n"
}

struct Emitter<'a> {
    kernel: &'a Kernel,
    sm: u32,
    needs_hopper: bool,
    /// Where each shared array starts.
    shared: Vec<u32>,
    text: String,
    labels: usize,
}

/// The type suffix for arithmetic.
fn suffix(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "pred",
        DType::I32 => "s32",
        DType::U32 => "u32",
        _ => "f32",
    }
}

/// The register file and the type suffix for moves and logic.
fn file(dtype: DType) -> (&'static str, &'static str) {
    if dtype == DType::Bool { ("%p", "pred") } else { ("%r", "b32") }
}

impl Emitter<'_> {
    fn line(&mut self, line: std::fmt::Arguments) {
        _ = writeln!(self.text, "{line}");
    }

    fn name(&self, value: Value) -> String {
        format!("{}{}", file(self.kernel.types[value.0]).0, value.0)
    }

    fn body(&mut self, body: &[Statement]) {
        for statement in body {
            self.labels += 1;
            let label = self.labels;
            match statement {
                Statement::Let(value, operation) => {
                    let text = self.operation(*value, *operation);
                    self.line(format_args!("{text};"));
                }
                Statement::Load(words, access) => {
                    for word in words.iter().filter(|_| access.guard.is_some()) {
                        self.line(format_args!("mov.b32 %r{}, 0;", word.0));
                    }
                    self.access(words, access, true);
                }
                Statement::Store(words, access) => self.access(words, access, false),
                Statement::Set(variable, value) => {
                    let (file, bits) = file(self.kernel.types[value.0]);
                    self.line(format_args!("mov.{bits} {file}v{variable}, {file}{};", value.0));
                }
                Statement::Matrix(instruction) => self.matrix(instruction, label),
                Statement::If(condition, body) | Statement::Fork(condition, body) => {
                    self.line(format_args!("@!%p{} bra end{label};", condition.0));
                    self.body(body);
                    let exit = if let Statement::Fork(..) = statement { "ret;\n" } else { "" };
                    self.line(format_args!("{exit}end{label}:"));
                }
                Statement::Loop { counter, start, end, step, body } => {
                    let [i, start, end, step] = [counter, start, end, step].map(|value| self.name(*value));
                    self.line(format_args!("mov.b32 {i}, {start};\nloop{label}:\n.pragma \"nounroll\";"));
                    self.line(format_args!("setp.ge.u32 %q, {i}, {end};\n@%q bra end{label};"));
                    self.body(body);
                    self.line(format_args!("add.u32 {i}, {i}, {step};\nbra loop{label};\nend{label}:"));
                }
                Statement::Cooperative(_) => self.line(format_args!("needs_cooperative_matrices;")),
                Statement::Barrier => self.line(format_args!("bar.sync 0;")),
                Statement::Release => self.line(format_args!("griddepcontrol.launch_dependents;")),
                Statement::Wait => self.line(format_args!("griddepcontrol.wait;")),
            }
        }
    }

    /// Puts the address of a shared array's word in a register.
    fn shared_address(&mut self, register: &str, array: usize, index: Value) {
        let start = self.shared[array];
        self.line(format_args!(
            "mov.u32 {register}, shared+{start};\nmad.lo.u32 {register}, %r{}, 4, {register};",
            index.0
        ));
    }

    fn access(&mut self, words: &[Value], access: &Access, is_load: bool) {
        let (size, index) = (self.kernel.element_bytes(access.memory), self.name(access.index));
        // Loads are never `.nc`: ptxas would move them below the wait.
        let (space, base, policy) = match access.memory {
            Memory::Buffer(i) => {
                self.line(format_args!("mad.wide.u32 %address, {index}, {size}, %buffer{i};"));
                if is_load && self.kernel.buffers[i].1.streamed && self.sm >= 80 {
                    ("global.L1::no_allocate.L2::cache_hint", "%address", ", %once")
                } else {
                    ("global", "%address", "")
                }
            }
            Memory::Shared(i) => {
                self.shared_address("%t", i, access.index);
                ("shared", "%t", "")
            }
        };
        let names = words.iter().map(|word| self.name(*word)).collect::<Vec<_>>().join(", ");
        let (ty, data) = match access.bytes {
            8 | 16 => (format!("v{}.b32", words.len()), format!("{{{names}}}")),
            bytes => (format!("u{}", bytes * 8), names),
        };
        let guard = access.guard.map_or(String::new(), |guard| format!("@%p{} ", guard.0));
        let address = format!("[{base}+{}]", access.offset * size);
        if is_load {
            self.line(format_args!("{guard}ld.{space}.{ty} {data}, {address}{policy};"));
        } else {
            self.line(format_args!("{guard}st.{space}.{ty} {address}, {data};"));
        }
    }

    fn operation(&self, value: Value, operation: Operation) -> String {
        let (d, dtype) = (self.name(value), self.kernel.types[value.0]);
        let ((file, bits), ty) = (file(dtype), suffix(dtype));
        let n = |value| self.name(value);
        match operation {
            Operation::Const(word) if dtype == DType::Bool => format!("setp.ne.u32 {d}, {word}, 0"),
            Operation::Const(word) => format!("mov.b32 {d}, {word:#x}"),
            Operation::Argument(index) => format!("ld.param.b32 {d}, [argument{index}]"),
            Operation::Thread => format!("mov.u32 {d}, %tid.x"),
            Operation::Block => format!("mov.u32 {d}, %ctaid.x"),
            Operation::Get(variable) => format!("mov.{bits} {d}, {file}v{variable}"),
            Operation::Unary(op, a) => match op {
                Unary::Sqrt => format!("sqrt.rn.f32 {d}, {}", n(a)),
                Unary::Floor => format!("cvt.rmi.f32.f32 {d}, {}", n(a)),
                Unary::Round => format!("cvt.rni.f32.f32 {d}, {}", n(a)),
                Unary::Exp2 => format!("ex2.approx.ftz.f32 {d}, {}", n(a)),
                Unary::Reciprocal => format!("rcp.approx.ftz.f32 {d}, {}", n(a)),
                Unary::Convert if dtype == DType::F32 => {
                    format!("cvt.rn.f32.{} {d}, {}", suffix(self.kernel.types[a.0]), n(a))
                }
                Unary::Convert => format!("cvt.rzi.{ty}.f32 {d}, {}", n(a)),
                Unary::Bitcast => format!("mov.b32 {d}, {}", n(a)),
                Unary::FromHalf => format!("cvt.u16.u32 %half, {};\ncvt.f32.f16 {d}, %half", n(a)),
                Unary::ToHalf => format!("cvt.rn.f16.f32 %half, {};\ncvt.u32.u16 {d}, %half", n(a)),
            },
            Operation::Binary(op, a, b) => self.binary(op, self.kernel.types[a.0], &d, &n(a), &n(b)),
            Operation::Fma(a, b, c) => format!("fma.rn.f32 {d}, {}, {}, {}", n(a), n(b), n(c)),
            Operation::Dot(a, b, c) => format!("dp4a.u32.s32 {d}, {}, {}, {}", n(a), n(b), n(c)),
            Operation::Bytes(a, b, c) => format!("prmt.b32 {d}, {}, {}, {}", n(a), n(b), n(c)),
            Operation::Pack(_, a, b) if self.sm < 80 => {
                format!(
                    "cvt.rn.f16.f32 %half, {};\ncvt.rn.f16.f32 %high, {};\nmov.b32 {d}, {{%half, %high}}",
                    n(a),
                    n(b)
                )
            }
            Operation::Pack(to, a, b) => format!("cvt.rn.{to}x2.f32 {d}, {}, {}", n(b), n(a)),
            Operation::Select(c, a, b) if dtype == DType::Bool => {
                format!("@{c} mov.pred {d}, {};\n@!{c} mov.pred {d}, {}", n(a), n(b), c = n(c))
            }
            Operation::Select(c, a, b) => format!("selp.b32 {d}, {}, {}, {}", n(a), n(b), n(c)),
            Operation::Shuffle(a, mask) => format!("shfl.sync.bfly.b32 {d}, {}, {mask}, 31, -1", n(a)),
        }
    }

    fn binary(&self, op: BinaryOp, dtype: DType, d: &str, a: &str, b: &str) -> String {
        use BinaryOp::*;
        let (name, ty) = (format!("{op:?}").to_lowercase(), suffix(dtype));
        let plain = |instruction: String| format!("{instruction} {d}, {a}, {b}");
        match (op, dtype.is_float()) {
            // An explicit rounding mode stops ptxas from contracting these into an FMA.
            (Add | Sub | Mul | Div, true) => plain(format!("{name}.rn.f32")),
            (Max | Min, true) if self.sm >= 80 => plain(format!("{name}.NaN.f32")),
            (Max | Min, true) => {
                format!("setp.nan.f32 %q, {a}, {b};\n{name}.f32 {d}, {a}, {b};\nselp.b32 {d}, 0x7fffffff, {d}, %q")
            }
            (Mul, false) => plain(format!("mul.lo.{ty}")),
            (Add | Sub | Div | Max | Min, false) => plain(format!("{name}.{ty}")),
            (And | Or | Xor, _) => plain(format!("{name}.{}", file(dtype).1)),
            (MulHigh, _) => plain("mul.hi.u32".into()),
            (Shl | Shr, _) => {
                format!("and.b32 %t, {b}, 31;\n{name}.{} {d}, {a}, %t", if op == Shl { "b32" } else { ty })
            }
            (Lt | Eq, _) => plain(format!("setp.{name}.{ty}")),
        }
    }
}
