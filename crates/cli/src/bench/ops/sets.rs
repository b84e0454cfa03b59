//! Named lists of cases.

use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Set {
    /// 29 common ops in f32
    Table,
    /// Matmuls and attention that are large enough to fill a GPU
    Large,
    /// The kernels of the guide to writing your own
    Kernels,
}

impl Set {
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Set::Table => &[
                "matmul:f32:nn:128x128x128:uniform",
                "matmul:f32:nn:512x512x512:uniform",
                "matmul:f32:nn:1024x1024x1024:uniform",
                "matmul:f32:nn:2048x2048x2048:uniform",
                "matmul:f32:nn:4096x4096x4096:uniform",
                "matmul:f32:nn:1x32000x2048:uniform",
                "softmax:f32:1x1024:uniform",
                "softmax:f32:32x32000:uniform",
                "softmax:f32:1x128000:uniform",
                "add:f32:1000000:uniform",
                "mul:f32:1000000:uniform",
                "silu:f32:1000000:uniform",
                "sum:f32:1000000:uniform",
                "rmsnorm:f32:1x2048:uniform",
                "rmsnorm:f32:32x2048:uniform",
                "layernorm:f32:32x2048:uniform",
                "rope:f32:1x1x32x128:uniform",
                "rope:f32:1x32x512x128:uniform",
                "attention:f32:1x1x1x32x32x128:causal:uniform",
                "attention:f32:1x32x32x128x128x128:causal:uniform",
                "attention:f32:1x32x32x512x512x128:causal:uniform",
                "linear:f32:1x2048x2048:uniform",
                "linear:f32:32x8192x2048:uniform",
                "embedding:f32:32x32000x2048:uniform",
                "argmax:f32:1x32000:uniform",
                "sample:f32:1x32000:uniform",
                "sample:f32:1x32000:temperature=1:top-k=50:uniform",
                "sample:f32:1x32000:temperature=1:top-p=0.9:uniform",
                "sample:f32:1x32000:temperature=0.8:top-k=50:top-p=0.9:min-p=0.1:uniform",
            ],
            Set::Large => &[
                "matmul:f32:nn:4096x4096x4096",
                "matmul:bf16:nt:4096x4096x4096",
                "mixed:1x1x512x4096x4096",
                "mixed:32x8x512x2048x128",
                "attention:bf16:1x32x32x8192x8192x128:causal",
            ],
            Set::Kernels => &[
                "add:f32:1000000:kernel=4096",
                "softmax:f32:32x32000:kernel",
                "softmax:f32:4096x1000:kernel",
                "matmul:bf16:nn:4096x4096x4096:kernel=128x256x64",
                "attention:bf16:1x32x32x8192x8192x128:causal:kernel=128x128",
            ],
        }
    }
}
