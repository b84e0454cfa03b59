//! Language models, written as plain tensor code.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use tilewright_llm::{Hub, Message, Model};
//! use tilewright_tensor::{Device, DeviceName};
//!
//! let path = Hub::from_env().resolve("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let model = Model::load(&path, &Device::open(DeviceName::Auto, None)?, None)?;
//! let prompt = model.tokenizer().encode_chat(&[Message::user("Why is the sky blue?")])?;
//! model.generate(&prompt, &model.settings(), |text| {
//!     print!("{text}");
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), tilewright_llm::Error>(())
//! ```

mod chat;
mod config;
mod decoder;
mod engine;
mod error;
mod files;
mod gguf;
mod keys;
mod model;
mod session;
mod text;
mod weights;

pub use tilewright_hub::{Hub, Progress};
pub use tilewright_tensor::{Sampling, Stage};

pub use self::chat::{Chat, Reply};
pub use self::config::{Activation, Config, Experts, LongRope};
pub use self::decoder::{Decoder, Storage};
pub use self::engine::{Engine, Request};
pub use self::error::{Error, Result};
pub use self::model::{Completion, Finish, Model, Settings};
pub use self::session::{Canceller, Constraint, Event, Extras, Session, Ticket};
pub use self::text::{Message, Prompt, Tokenizer};
