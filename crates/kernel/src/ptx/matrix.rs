use tilewright_graph::DType;

use super::Emitter;
use crate::ir::{Left, Matrix, Memory, Place, Tile, Value};

/// The upper word of a tile's descriptor: 1,024 bytes from eight lines to the next, and the 128-byte permutation.
const DESCRIPTOR: u32 = 1 << 30 | 1024 >> 4;

fn registers(values: &[Value]) -> String {
    format!("{{{}}}", values.iter().map(|value| format!("%r{}", value.0)).collect::<Vec<_>>().join(", "))
}

fn variables(variables: &[usize]) -> String {
    format!("{{{}}}", variables.iter().map(|index| format!("%rv{index}")).collect::<Vec<_>>().join(", "))
}

impl Emitter<'_> {
    /// Puts a place's address in a register, and returns the operand.
    fn place(&mut self, register: &str, Place { array, index, offset }: Place) -> String {
        self.shared_address(register, array, index);
        format!("[{register}+{}]", offset * 4)
    }

    fn describe(&mut self, register: &str, Tile { at, transposed }: Tile) {
        self.shared_address("%t", at.array, at.index);
        let fields = at.offset / 4 + (transposed.map_or(1, |words| words / 4) << 16);
        self.line(format_args!(
            "bfe.u32 %t, %t, 4, 14;\nadd.u32 %t, %t, {fields};\nmov.b64 {register}, {{%t, {DESCRIPTOR}}};"
        ));
    }

    pub(super) fn matrix(&mut self, instruction: &Matrix, label: usize) {
        let text = match instruction {
            Matrix::LoadFragment { words, at, transposed } => {
                let (at, trans) = (self.place("%t", *at), if *transposed { ".trans" } else { "" });
                format!("ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {}, {at}", registers(words))
            }
            Matrix::Multiply { dtype, sums, a, b } => {
                let multiply = |depth, a, b| {
                    let (sums, a, b) = (variables(sums), registers(a), registers(b));
                    format!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{dtype}.{dtype}.f32 {sums}, {a}, {b}, {sums}")
                };
                if self.sm < 80 && *dtype == DType::F16 {
                    format!("{};\n{}", multiply(8, &a[..2], &b[..1]), multiply(8, &a[2..], &b[1..]))
                } else {
                    multiply(16, a, b)
                }
            }
            Matrix::GroupMultiply { dtype, sums, a, b, accumulate } => {
                self.describe("%right", *b);
                let (left, flag) = match a {
                    Left::Fragment(words) => (registers(words), String::new()),
                    Left::Tile(tile) => {
                        self.describe("%left", *tile);
                        ("%left".into(), format!("{}, ", u8::from(tile.transposed.is_some())))
                    }
                };
                let (n, sums, transposed) = (2 * sums.len(), variables(sums), u8::from(b.transposed.is_some()));
                let instruction = format!("wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{dtype}.{dtype}");
                format!("{instruction} {sums}, {left}, %right, %p{}, 1, 1, {flag}{transposed}", accumulate.0)
            }
            Matrix::GroupFence => "wgmma.fence.sync.aligned".into(),
            Matrix::GroupCommit => "wgmma.commit_group.sync.aligned".into(),
            Matrix::GroupWait(batches) => format!("wgmma.wait_group.sync.aligned {batches}"),
            Matrix::InitSignal { signal, count } => {
                format!(
                    "mbarrier.init.shared::cta.b64 {}, {count};\nfence.proxy.async.shared::cta",
                    self.place("%t", *signal)
                )
            }
            Matrix::Arrive { signal, bytes: 0 } => {
                format!("mbarrier.arrive.shared::cta.b64 _, {}", self.place("%t", *signal))
            }
            Matrix::Arrive { signal, bytes } => {
                format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, {}, {bytes}", self.place("%t", *signal))
            }
            Matrix::Await { signal, parity } => {
                let signal = self.place("%t", *signal);
                format!(
                    "await{label}:\nmbarrier.try_wait.parity.shared::cta.b64 %q, {signal}, %r{};\n@!%q bra await{label}",
                    parity.0
                )
            }
            Matrix::Copy { map, coordinates, to, signal } => {
                let (to, signal) = (self.place("%t", *to), self.place("%u", *signal));
                let instruction = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes";
                format!("{instruction} {to}, [%map{map}, {}], {signal}", registers(coordinates))
            }
            Matrix::Fetch { buffer, index, bytes, to, is_kept } => {
                let (size, to) = (self.kernel.element_bytes(Memory::Buffer(*buffer)), self.place("%t", *to));
                self.line(format_args!("mad.wide.u32 %address, %r{}, {size}, %buffer{buffer};", index.0));
                let cache = if *is_kept { "ca" } else { "cg" };
                format!("cp.async.{cache}.shared.global {to}, [%address], 16, %r{}", bytes.0)
            }
            Matrix::FetchCommit => "cp.async.commit_group".into(),
            Matrix::FetchWait(batches) => {
                // A warpgroup's products see shared memory through another proxy.
                let fence = if self.needs_hopper { ";\nfence.proxy.async.shared::cta" } else { "" };
                format!("cp.async.wait_group {batches}{fence}")
            }
            Matrix::Registers(count) => {
                format!("setmaxnreg.{}.sync.aligned.u32 {count}", if *count <= 64 { "dec" } else { "inc" })
            }
        };
        self.line(format_args!("{text};"));
    }
}
