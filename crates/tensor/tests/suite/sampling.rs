//! The sampler, and evaluation.
