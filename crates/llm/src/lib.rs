//! Language models, written as plain tensor code.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use tilewright_llm::{Hub, Message, Model, Settings};
//! use tilewright_tensor::{Device, DeviceName};
//!
//! let folder = Hub::from_env().resolve("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let model = Model::load(&folder, &Device::open(DeviceName::Auto, None)?, None)?;
//! let prompt = model.tokenizer().encode_chat(&[Message::user("Why is the sky blue?")])?;
//! model.generate(&prompt, &Settings::default(), |text| {
//!     print!("{text}");
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), tilewright_llm::Error>(())
//! ```

mod config;
mod decoder;
mod engine;
mod error;
mod files;
mod model;
mod text;

pub use tilewright_hub::{Hub, Progress};
pub use tilewright_tensor::{Sampling, Stage};

pub use self::config::Config;
pub use self::decoder::Decoder;
pub use self::engine::{Engine, Request};
pub use self::error::{Error, Result};
pub use self::model::{Completion, Finish, Model, Settings};
pub use self::text::{Message, Prompt, Tokenizer};
