//! Tilewright's errors as Python's built-in exceptions.

use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, PyResult};
use tilewright::{Error, llm, tasks};

pub trait Raise {
    fn raise(self) -> PyErr;
}

impl Raise for Error {
    fn raise(self) -> PyErr {
        match self {
            // Python's own traceback has the line that matters.
            Error::At(_, inner) => inner.raise(),
            Error::Invalid(message) => PyValueError::new_err(message),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(self.to_string()),
            Error::File(..) => PyOSError::new_err(self.to_string()),
            _ => PyRuntimeError::new_err(self.to_string()),
        }
    }
}

impl Raise for llm::Error {
    fn raise(self) -> PyErr {
        match self {
            llm::Error::Tensor(error) => error.raise(),
            llm::Error::Hub(message) => PyOSError::new_err(message),
            llm::Error::DoesNotFit { .. } | llm::Error::CacheFull { .. } => PyMemoryError::new_err(self.to_string()),
            _ => PyValueError::new_err(self.to_string()),
        }
    }
}

impl Raise for tasks::Error {
    fn raise(self) -> PyErr {
        match self {
            tasks::Error::Tensor(error) => error.raise(),
            _ => PyOSError::new_err(self.to_string()),
        }
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Raise> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(Raise::raise)
    }
}
