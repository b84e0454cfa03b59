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
}

impl Error {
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
