//! What a target does in a second.

use serde::{Deserialize, Serialize};

/// The memory that counts as cached.
pub(super) const CACHE_BYTES: f64 = (4 << 20) as f64;

/// The simple operations that an elementary function counts as, where it is not measured.
const FUNCTION: f64 = 16.0;

/// How fast a target is. Times are in seconds, and rates per second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// Simple elementwise operations.
    pub elementwise: f64,
    /// Elementary functions, such as `exp`.
    pub functions: f64,
    /// FLOPs of f32 matmuls and convolutions.
    pub matmul: f64,
    /// The same with f16, bf16 or quantised operands.
    pub narrow_matmul: f64,
    /// Bytes read or written in memory.
    pub memory: f64,
    /// Bytes read, within the first 4 MiB that a plan uses.
    pub cache_read: f64,
    /// Bytes written there.
    pub cache_write: f64,
    /// The time to launch a plan of one step and wait for it.
    pub launch: f64,
    /// What each further step adds.
    pub step: f64,
    /// The time to start the driver.
    pub start: f64,
    /// The time to compile one kernel.
    pub compile: f64,
    /// The way to and from the host; `None` if the target works on the host's data where it lies.
    pub link: Option<Link>,
}

/// How fast data moves between the host and a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// Bytes a second, to the GPU.
    pub upload: f64,
    /// Bytes a second, from it.
    pub download: f64,
    /// The seconds that the smallest transfer takes.
    pub latency: f64,
}

impl Rates {
    /// A target that does this many operations of any kind and moves this many bytes a second, with no overheads.
    pub fn new(arithmetic: f64, memory: f64) -> Rates {
        Rates {
            elementwise: arithmetic,
            functions: arithmetic / FUNCTION,
            matmul: arithmetic,
            narrow_matmul: arithmetic,
            memory,
            cache_read: memory,
            cache_write: memory,
            launch: 0.0,
            step: 0.0,
            start: 0.0,
            compile: 0.0,
            link: None,
        }
    }

    pub(super) fn are_valid(&self) -> bool {
        let Link { upload, download, latency } = self.link.unwrap_or(Link::new(1.0));
        let rates = [self.elementwise, self.functions, self.matmul, self.narrow_matmul, self.memory];
        let rates = rates.into_iter().chain([self.cache_read, self.cache_write, upload, download]);
        let times = [self.launch, self.step, self.start, self.compile, latency];
        times.iter().all(|time| (0.0..f64::INFINITY).contains(time)) && rates.into_iter().all(|rate| rate > 0.0)
    }
}

impl Link {
    /// This many bytes a second each way, with no latency.
    pub fn new(bytes_per_second: f64) -> Link {
        Link { upload: bytes_per_second, download: bytes_per_second, latency: 0.0 }
    }
}
