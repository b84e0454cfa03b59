//! ONNX models with all that comes before and after them: text to vectors, and photos to classes or boxes.
//!
//! ```no_run
//! use tilewright_tasks::{EmbedOptions, Embedder, Hub};
//! use tilewright_tensor::{Device, DeviceName};
//!
//! let (hub, device) = (Hub::from_env(), Device::open(DeviceName::Auto, None)?);
//! let embedder = Embedder::load(&hub, "Xenova/all-MiniLM-L6-v2", &device, EmbedOptions::default())?;
//! let embeddings = embedder.embed(&["A cat sat.", "A kitten rested."])?;
//! assert_eq!(embeddings[0].vector.len(), 384);
//! # Ok::<(), tilewright_tasks::Error>(())
//! ```

mod embed;
mod files;
mod overlap;
mod vision;

pub use tilewright_hub::Hub;

pub use self::embed::{EmbedOptions, Embedder, Embedding, Pooling};
pub use self::overlap::overlap;
pub use self::vision::{Class, Classifier, DetectOptions, Detection, Detector, Frame, Photo};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whatever can go wrong in a task.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A bad model, photo or argument, or a device's failure.
    #[error(transparent)]
    Tensor(#[from] tilewright_tensor::Error),
    /// A model's file that cannot be found, fetched or read.
    #[error(transparent)]
    Hub(#[from] tilewright_hub::Error),
}

impl Error {
    fn invalid(message: impl ToString) -> Error {
        tilewright_tensor::Error::Invalid(message.to_string()).into()
    }

    fn file(path: impl AsRef<std::path::Path>, cause: impl ToString) -> Error {
        tilewright_tensor::Error::file(path, cause).into()
    }
}
