use std::fmt;

use fearless_simd::{Level, Simd, SimdBase};

/// Evaluates `$body`, compiled for an [`Isa`], with `$simd` as its token.
///
/// x86 below AVX2 has one copy of each kernel, not the two of `fearless_simd::dispatch`, which saves a quarter of the build.
macro_rules! dispatch {
    ($isa:expr, $simd:pat => $body:expr) => {{
        #[cfg(target_arch = "x86_64")]
        let result = match $isa.0 {
            fearless_simd::Level::Avx512(token) => $crate::isa::dispatch!(@ token, $simd => $body),
            fearless_simd::Level::Avx2(token) => $crate::isa::dispatch!(@ token, $simd => $body),
            level => {
                let token = level.as_sse2().expect("x86-64 has SSE2");
                $crate::isa::dispatch!(@ token, $simd => $body)
            }
        };
        #[cfg(not(target_arch = "x86_64"))]
        let result = fearless_simd::dispatch!($isa.0, $simd => $body);
        result
    }};
    (@ $token:ident, $simd:pat => $body:expr) => {{
        let $simd = $token;
        fearless_simd::Simd::vectorize($token, #[inline(always)] || $body)
    }};
}
pub(crate) use dispatch;

/// An instruction set that this machine has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Level);

impl Isa {
    /// The widest one.
    pub fn best() -> Isa {
        Isa(Level::new())
    }

    /// All that have their own kernels, widest first.
    pub fn available() -> Vec<Isa> {
        let mut levels = vec![Level::new(), Level::baseline()];
        #[cfg(target_arch = "x86_64")]
        levels.insert(1, Level::new().as_avx2().map_or(Level::new(), Level::Avx2));
        levels.dedup_by_key(|level| std::mem::discriminant(level));
        levels.into_iter().map(Isa).collect()
    }

    /// The f32 lanes in a vector.
    pub(crate) fn lanes(self) -> usize {
        dispatch!(self, simd => lanes(simd))
    }
}

/// The same, as a constant.
#[inline(always)]
pub(crate) fn lanes<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match (self.lanes(), std::env::consts::ARCH) {
            (16, _) => "AVX-512",
            (8, _) => "AVX2",
            (_, "aarch64") => "NEON",
            (_, "x86_64" | "x86") => "SSE",
            _ => "scalar",
        })
    }
}
