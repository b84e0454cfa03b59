use std::panic::Location;
use std::path::{Path, PathBuf};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whatever can go wrong in building or running a tensor program.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shape, type or value that the operation does not accept.
    #[error("{0}")]
    Invalid(String),
    /// An error recorded when a tensor was built, with the line that built it.
    #[error("{1} (at {0})")]
    At(&'static Location<'static>, Box<Error>),
    /// An allocation that the device could not serve.
    #[error("{device} is out of memory: {requested} bytes were asked for{}", free.map_or(String::new(), |free| format!(" and {free} are free")))]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The size of the allocation, in bytes.
        requested: usize,
        /// Free bytes, where the device can tell.
        free: Option<usize>,
    },
    /// A device that is missing or has failed.
    #[error("{0}")]
    Device(String),
    /// A file that cannot be read or does not hold what it should.
    #[error("{path}: {1}", path = .0.display())]
    File(PathBuf, String),
}

impl Error {
    /// An [`Error::File`] from any printable cause.
    pub fn file(path: impl AsRef<Path>, cause: impl ToString) -> Self {
        Error::File(path.as_ref().to_owned(), cause.to_string())
    }
}

/// Returns [`Error::Invalid`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)).into());
        }
    };
}
