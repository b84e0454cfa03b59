//! The Hugging Face cache's layout: blobs named by their hash, a snapshot of links for each commit, and a ref.
//!
//! A blob gets its name only once it is whole and on disk, and the ref moves only once a snapshot is.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::Progress;
use super::client::Client;
use crate::{Error, Result};

/// One repository's part of the cache.
pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::file(path, error)
}

/// Opens a file for update, creating it and its folder if need be.
fn open(path: &Path) -> Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path)).map_err(at(path))?;
    File::options().read(true).append(true).create(true).open(path).map_err(at(path))
}

impl Cache {
    pub fn new(cache: &Path, name: &str) -> Self {
        let name = format!("models--{}", name.replace('/', "--"));
        Cache { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join("main")
    }

    /// The snapshot that was last completed.
    pub fn current(&self) -> Option<PathBuf> {
        Some(self.snapshot(fs::read_to_string(self.reference()).ok()?.trim())).filter(|snapshot| snapshot.is_dir())
    }

    pub fn set_current(&self, commit: &str) -> Result<()> {
        if self.current() == Some(self.snapshot(commit)) {
            return Ok(());
        }
        let (_lock, staged) = (self.lock("main")?, self.folder.join("refs").join("main.incomplete"));
        let mut file = open(&staged)?;
        file.set_len(0)
            .and_then(|()| file.write_all(commit.as_bytes()))
            .and_then(|()| file.sync_all())
            .map_err(at(&staged))?;
        fs::rename(&staged, self.reference()).map_err(at(&staged))
    }

    /// Keeps other processes from writing `name` until the file is dropped.
    fn lock(&self, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        let file = open(&path)?;
        file.lock().map_err(at(&path)).map(|()| file)
    }

    /// Makes sure that a commit's snapshot has the file.
    pub fn fetch(&self, client: &Client, commit: &str, file: &str, on_progress: &dyn Fn(Progress)) -> Result<()> {
        let link = self.snapshot(commit).join(file);
        if link.exists() {
            return Ok(());
        }
        let name = client.blob_name(commit, file)?;
        let (_lock, blob) = (self.lock(&name)?, self.folder.join("blobs").join(&name));
        if link.exists() {
            return Ok(());
        }
        if !blob.exists() {
            let partial = blob.with_extension("incomplete");
            let digest = resume(client, commit, file, &partial, on_progress)?;
            if name.len() == digest.len() && name != digest {
                fs::remove_file(&partial).map_err(at(&partial))?;
                return Err(client.failure(format!("{file} came damaged; run again to fetch it anew")));
            }
            fs::rename(&partial, &blob).map_err(at(&blob))?;
        }
        fs::create_dir_all(link.parent().unwrap_or(&link)).map_err(at(&link))?;
        // A link whose blob was deleted.
        _ = fs::remove_file(&link);
        #[cfg(unix)]
        let linked =
            std::os::unix::fs::symlink(format!("{}blobs/{name}", "../".repeat(file.split('/').count() + 1)), &link);
        #[cfg(not(unix))]
        let linked = fs::hard_link(&blob, &link);
        linked.or_else(|_| fs::rename(&blob, &link)).map_err(at(&link))
    }
}

/// Completes a partial file and returns its SHA-256 in hex.
fn resume(client: &Client, commit: &str, file: &str, path: &Path, on_progress: &dyn Fn(Progress)) -> Result<String> {
    let mut partial = open(path)?;
    let mut download = client.download(commit, file, partial.metadata().map_err(at(path))?.len())?;
    partial.set_len(download.start).and_then(|()| partial.rewind()).map_err(at(path))?;
    let (mut hash, mut buffer, mut done) = (Sha256::new(), vec![0; 1 << 20], 0);
    while done < download.total {
        on_progress(Progress { file, done, total: download.total });
        let is_new = done >= download.start;
        let len = if is_new { download.body.read(&mut buffer) } else { partial.read(&mut buffer) };
        let stopped =
            || client.failure(format!("{file} stopped at {done} of {} bytes; run again to resume", download.total));
        let bytes = &buffer[..len.ok().filter(|&len| len > 0).ok_or_else(stopped)?];
        if is_new {
            partial.write_all(bytes).map_err(at(path))?;
        }
        hash.update(bytes);
        done += bytes.len() as u64;
    }
    on_progress(Progress { file, done, total: download.total });
    partial.sync_all().map_err(at(path))?;
    Ok(base16ct::lower::encode_string(&hash.finalize()))
}
