use std::path::Path;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whatever can go wrong with a language model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A bad file or argument, or a device's failure.
    #[error(transparent)]
    Tensor(#[from] tilewright_tensor::Error),
    /// A model that cannot be found or fetched.
    #[error("{0}")]
    Hub(String),
    /// Text that the tokenizer or the chat template refuses.
    #[error("{0}")]
    Text(String),
    /// More tokens than the context holds.
    #[error("the prompt has {tokens} tokens, but the context holds {context}")]
    TooLong {
        /// The sequence's length.
        tokens: usize,
        /// The most that it may have.
        context: usize,
    },
    /// Too little memory, found before it is asked for. Sizes are in bytes.
    #[error("{}", no_room(device, *weights, *cache, *free))]
    DoesNotFit {
        /// The device's name.
        device: String,
        /// For weights that are not on the device yet.
        weights: usize,
        /// For the KV cache, beyond what it has.
        cache: usize,
        /// What the device has left.
        free: usize,
    },
    /// A cache whose capacity was fixed is all in use.
    #[error("the KV cache is full: it holds {tokens} tokens")]
    CacheFull {
        /// Its capacity.
        tokens: usize,
    },
}

fn no_room(device: &str, weights: usize, cache: usize, free: usize) -> String {
    let size = |bytes: usize| match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..1024.0 => format!("{mebibytes:.1} MiB"),
        mebibytes => format!("{:.2} GiB", mebibytes / 1024.0),
    };
    let (needed, free) = (size(weights.saturating_add(cache)), size(free));
    if weights == 0 {
        return format!(
            "the KV cache needs {needed} more, but {device} has {free} free; use fewer or shorter sequences"
        );
    }
    format!(
        "the model needs {needed} ({} of weights and {} of KV cache), but {device} has {free} free; quantise it, or use \
         a smaller model or another device",
        size(weights),
        size(cache)
    )
}

impl Error {
    /// Whether it might have worked with fewer sequences.
    pub(crate) fn is_lack_of_room(&self) -> bool {
        use tilewright_tensor::Error::OutOfMemory;
        matches!(self, Error::DoesNotFit { .. } | Error::CacheFull { .. } | Error::Tensor(OutOfMemory { .. }))
    }

    pub(crate) fn file(path: impl AsRef<Path>, cause: impl ToString) -> Self {
        tilewright_tensor::Error::file(path, cause).into()
    }
}

impl From<tilewright_hub::Error> for Error {
    fn from(error: tilewright_hub::Error) -> Self {
        match error {
            tilewright_hub::Error::File(error) => Error::Tensor(error),
            tilewright_hub::Error::Hub(message) => Error::Hub(message),
        }
    }
}
