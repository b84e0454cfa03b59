use std::fmt;
use std::str::FromStr;

use fearless_simd::{Level, Simd, SimdBase};
use tilewright_graph::{Error, Result};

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

/// An instruction set that this machine has: a level, and whether its one optional extension is used.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Level, pub(crate) bool);

impl Isa {
    /// The fastest one.
    pub fn best() -> Isa {
        Isa::available()[0]
    }

    /// The one that `TILEWRIGHT_ISA` names, or else the fastest.
    pub fn chosen() -> Result<Isa> {
        match std::env::var_os("TILEWRIGHT_ISA").filter(|name| !name.is_empty()) {
            Some(name) => name.to_string_lossy().parse(),
            None => Ok(Isa::best()),
        }
    }

    /// All that have their own kernels, fastest first.
    pub fn available() -> Vec<Isa> {
        let levels = cfg_select! {
            target_arch = "x86_64" => [Level::new(), Level::new().as_avx2().map_or(Level::new(), Level::Avx2), Level::baseline()],
            _ => [Level::new(), Level::baseline()],
        };
        let mut all = Vec::from_iter(levels.into_iter().map(|level| Isa(level, false)));
        all.dedup_by_key(|isa| isa.lanes());
        #[cfg(target_arch = "x86_64")]
        if all[0].lanes() == 16 && is_x86_feature_detected!("avx512bf16") {
            // Only AMD's cores, which alone have SSE4a, run that instruction as often as a multiply-add.
            all.insert(usize::from(!is_x86_feature_detected!("sse4a")), Isa(all[0].0, true));
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("dotprod") {
            all.insert(0, Isa(all[0].0, true));
        }
        all
    }

    /// Whether AVX-512's products of bf16 are used.
    pub(crate) fn has_bf16(self) -> bool {
        cfg!(target_arch = "x86_64") && self.1
    }

    /// Whether NEON's products of bytes are used.
    pub(crate) fn has_dot(self) -> bool {
        cfg!(target_arch = "aarch64") && self.1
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
            _ if self.has_bf16() => "AVX-512-BF16",
            _ if self.has_dot() => "NEON-dot",
            (16, _) => "AVX-512",
            (8, _) => "AVX2",
            (_, "aarch64") => "NEON",
            (_, "x86_64" | "x86") => "SSE",
            _ => "scalar",
        })
    }
}

/// Takes the name of one that this machine has, in any case and with or without its hyphens.
impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Isa> {
        let (all, plain) = (Isa::available(), |name: &str| name.replace('-', "").to_lowercase());
        all.iter().copied().find(|isa| plain(&isa.to_string()) == plain(name)).ok_or_else(|| {
            let names = Vec::from_iter(all.iter().map(Isa::to_string)).join(", ");
            Error::Invalid(format!("this CPU has no instruction set `{name}`; it has {names}"))
        })
    }
}
