//! `cache`: shows or empties the kernel cache.

use std::io::Write;

use clap::Subcommand;
use indicatif::{HumanBytes, HumanDuration};
use serde_json::json;
use tilewright::{CacheEntry, DiskCache};

use crate::{Options, Result, write_json};

#[derive(Subcommand)]
pub enum Action {
    /// List the kernels and tuning choices, the most recently used first
    List,
    /// Remove them all; downloaded models stay
    Clear,
}

/// The disk cache, for commands that are pointless without one.
pub fn required() -> Result<DiskCache> {
    Ok(DiskCache::from_env()
        .ok_or("there is no kernel cache: set TILEWRIGHT_CACHE_DIR, and TILEWRIGHT_CACHE_MIB not to 0")?)
}

pub fn run(action: &Action, options: &Options, out: &mut impl Write) -> Result<()> {
    let disk = required()?;
    let entries = match action {
        Action::List => disk.list()?,
        Action::Clear => disk.clear()?,
    };
    let (count, folder) = (entries.len(), disk.folder().to_string_lossy());
    let bytes = entries.iter().map(|entry| entry.bytes).sum();
    match (action, options.json) {
        (Action::Clear, true) => write_json(out, &json!({ "folder": folder, "removed": count, "bytes": bytes })),
        (Action::Clear, false) => Ok(writeln!(out, "removed {count} entries, {}, from {folder}", HumanBytes(bytes))?),
        (Action::List, true) => {
            let entries: Vec<_> = entries.iter().map(describe).collect();
            write_json(out, &json!({ "folder": folder, "bytes": bytes, "limit": disk.limit(), "entries": entries }))
        }
        (Action::List, false) => {
            let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
            for entry @ CacheEntry { kind, name, bytes, used, .. } in &entries {
                let (size, age) = (HumanBytes(*bytes).to_string(), HumanDuration(used.elapsed().unwrap_or_default()));
                let device = entry.device().unwrap_or("damaged".into());
                writeln!(out, "{kind} {name:width$} {size:>11} {:>10} ago  {device}", age.to_string())?;
            }
            Ok(writeln!(out, "{count} entries, {} of {}, in {folder}", HumanBytes(bytes), HumanBytes(disk.limit()))?)
        }
    }
}

fn describe(entry: &CacheEntry) -> serde_json::Value {
    let used = entry.used.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs();
    json!({ "kind": entry.kind.to_string(), "name": entry.name, "bytes": entry.bytes, "used": used, "device": entry.device() })
}
