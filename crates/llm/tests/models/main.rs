//! Small models, written to disk and run as users would.

mod engine;
mod families;
mod fixture;
mod gguf;
mod hub;
mod loading;
mod session;
mod templates;
mod text;
