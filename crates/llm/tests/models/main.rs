//! Small models, written to disk and run as users would.

mod engine;
mod families;
mod fixture;
mod hub;
mod loading;
mod text;
