//! Compiled kernels and tuning choices on disk, one file each.
//!
//! A file is `NAME-KEY-SCOPE.KIND`, where the key and the scope are hashed. It holds a SHA-256 of its name and of all
//! that follows, then the scope as a line of text, then the value. It gets its name only once it is whole. Its time of
//! modification is that of its last use.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};
use std::{env, fmt};

use sha2::{Digest, Sha256};
use tilewright_graph::{Error, Result};

const DEFAULT_LIMIT: u64 = 1 << 30;
/// A file counts as whole blocks of this size.
const BLOCK: u64 = 4096;
/// Far more than any kernel's code.
const MAX_ENTRY: u64 = 256 << 20;
/// Grows by a byte for each block written, so that any process knows without a search when the cache is full.
const USAGE: &str = "blocks.count";
/// Ends the name of a file that is being written. One that is older than [`ABANDONED`] has lost its writer.
const PARTIAL: &str = ".tw-partial";
const ABANDONED: Duration = Duration::from_secs(3600);
/// The hex digits of a key's hash and of a scope's.
const DIGITS: [usize; 2] = [40, 16];

/// A folder that keeps compiled kernels and tuning choices between processes, any number of which may share it.
#[derive(Clone, Debug)]
pub struct DiskCache {
    folder: PathBuf,
    limit: u64,
}

/// What an entry holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// A kernel's machine code.
    Kernel,
    /// A tuning choice.
    Choice,
}

/// One file of a [`DiskCache`].
#[derive(Clone, Debug)]
pub struct CacheEntry {
    /// What it holds.
    pub kind: EntryKind,
    /// The kernel's name, or the start of the choice's key.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// When it was last used.
    pub used: SystemTime,
    /// The file.
    pub path: PathBuf,
}

/// The name of an entry's file, and the device and driver that it is for.
pub(crate) struct Key<'a> {
    file: String,
    scope: &'a str,
}

/// Why the disk had no value.
pub(crate) enum Miss {
    Absent,
    Damaged,
    NotPrivate,
    Unreadable(io::Error),
}

impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Miss::Absent => f.write_str("it is not on disk"),
            Miss::Damaged => f.write_str("its file is damaged"),
            Miss::NotPrivate => f.write_str("another user owns its file or may write it"),
            Miss::Unreadable(error) => write!(f, "its file cannot be read: {error}"),
        }
    }
}

impl fmt::Display for EntryKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(if *self == EntryKind::Kernel { "kernel" } else { "choice" })
    }
}

impl<'a> Key<'a> {
    pub fn new(kind: EntryKind, name: &str, key: &str, scope: &'a str) -> Self {
        let name: String = name.chars().take(48).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
        let hash =
            |text: &str, digits: usize| base16ct::lower::encode_string(&Sha256::digest(text))[..digits].to_owned();
        Key { file: format!("{name}-{}-{}.{kind}", hash(key, DIGITS[0]), hash(scope, DIGITS[1])), scope }
    }

    fn checksum(&self, value: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(&self.file).chain_update(self.scope).chain_update(value).finalize().into()
    }
}

impl CacheEntry {
    /// The entry, if this is the name of one. No other file is ever removed.
    fn at(path: PathBuf) -> Option<CacheEntry> {
        let (stem, end) = path.file_name()?.to_str()?.rsplit_once('.')?;
        let kind = [EntryKind::Kernel, EntryKind::Choice].into_iter().find(|kind| kind.to_string() == end)?;
        let [name, key, scope] = stem.split('-').collect::<Vec<_>>()[..] else { return None };
        let metadata = fs::symlink_metadata(&path).ok().filter(|_| [key.len(), scope.len()] == DIGITS)?;
        Some(CacheEntry { kind, name: name.into(), bytes: metadata.len(), used: metadata.modified().ok()?, path })
    }

    /// The device and driver that it is for, unless its file cannot be read.
    pub fn device(&self) -> Option<String> {
        let mut start = Vec::new();
        File::open(&self.path).and_then(|file| file.take(1024).read_to_end(&mut start)).ok()?;
        let line = start.get(32..)?.split_inclusive(|&byte| byte == b'\n').next()?.strip_suffix(b"\n")?;
        String::from_utf8(line.into()).ok()
    }
}

impl DiskCache {
    /// A cache of up to 1 GiB in this folder's subfolder `kernels`. Both are made when the first entry is written.
    pub fn new(folder: impl AsRef<Path>) -> DiskCache {
        let folder = folder.as_ref().join("kernels");
        DiskCache { folder: std::path::absolute(&folder).unwrap_or(folder), limit: DEFAULT_LIMIT }
    }

    /// The same, with another limit in bytes.
    pub fn with_limit(self, limit: u64) -> DiskCache {
        DiskCache { limit, ..self }
    }

    /// The cache in `TILEWRIGHT_CACHE_DIR`, or else in the user's cache folder, with up to `TILEWRIGHT_CACHE_MIB`.
    /// There is none if that is 0, or if the user has no home.
    pub fn from_env() -> Option<DiskCache> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let home = || {
            env::home_dir().map(|home| home.join(if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" }))
        };
        let user =
            || variable(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" }).map(PathBuf::from).or_else(home);
        let folder =
            variable("TILEWRIGHT_CACHE_DIR").map(PathBuf::from).or_else(|| Some(user()?.join("tilewright")))?;
        let limit = variable("TILEWRIGHT_CACHE_MIB").and_then(|text| {
            let mib = text.to_string_lossy().trim().parse::<u64>();
            mib.inspect_err(|_| tracing::warn!("TILEWRIGHT_CACHE_MIB={text:?} is ignored: it is not a whole number"))
                .ok()
        });
        let limit = limit.map_or(DEFAULT_LIMIT, |mib| mib.saturating_mul(1 << 20));
        (limit > 0).then(|| DiskCache::new(folder).with_limit(limit))
    }

    /// The folder that holds the entries.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The most bytes that they take.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The entries, the most recently used first.
    pub fn list(&self) -> Result<Vec<CacheEntry>> {
        self.entries().map_err(|error| Error::file(&self.folder, error))
    }

    /// Removes every entry, and nothing else, and returns them.
    pub fn clear(&self) -> Result<Vec<CacheEntry>> {
        self.shrink(0).map_err(|error| Error::file(&self.folder, error))
    }

    /// Makes the folder, or says why entries cannot be kept in it.
    pub fn check(&self) -> Result<()> {
        self.stage()
            .map(drop)
            .map_err(|error| Error::file(&self.folder, format!("kernels cannot be kept here: {error}")))
    }

    pub(crate) fn get(&self, key: &Key) -> Result<Vec<u8>, Miss> {
        let path = self.folder.join(&key.file);
        let failed =
            |error: io::Error| if error.kind() == ErrorKind::NotFound { Miss::Absent } else { Miss::Unreadable(error) };
        let (file, mut bytes) = (File::open(&path).map_err(failed)?, Vec::new());
        if !is_private(&file.metadata().map_err(failed)?) {
            return Err(Miss::NotPrivate);
        }
        file.take(MAX_ENTRY).read_to_end(&mut bytes).map_err(failed)?;
        let value = bytes.split_off((32 + key.scope.len() + 1).min(bytes.len()));
        if bytes != [&key.checksum(&value), key.scope.as_bytes(), b"\n"].concat() {
            return Err(Miss::Damaged);
        }
        _ = File::options().append(true).open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        Ok(value)
    }

    /// Whether the same key has an entry in another scope. This searches the folder.
    pub(crate) fn has_in_other_scope(&self, key: &Key) -> bool {
        let start = key.file.rsplit_once('-').map_or("", |(start, _)| start);
        let mut names = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|file| file.file_name());
        names.any(|name| name.to_str().is_some_and(|name| name != key.file && name.starts_with(start)))
    }

    /// Keeps a value if it can. A process's first failure is logged as a warning.
    pub(crate) fn put(&self, key: &Key, value: &[u8]) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let Err(error) = self.write(key, value) else { return };
        let message = format!("kernels cannot be kept in {}: {error}", self.folder.display());
        if HAS_WARNED.swap(true, Ordering::Relaxed) {
            tracing::debug!("{message}")
        } else {
            tracing::warn!("{message}")
        }
    }

    fn write(&self, key: &Key, value: &[u8]) -> io::Result<()> {
        let bytes = [&key.checksum(value), key.scope.as_bytes(), b"\n", value].concat();
        let mut staged = self.stage()?;
        staged.write_all(&bytes)?;
        // The file system's own clock is too coarse to order uses.
        _ = staged.as_file().set_modified(SystemTime::now());
        staged.persist(self.folder.join(&key.file))?;
        let counted = File::options().append(true).open(self.folder.join(USAGE)).and_then(|mut usage| {
            usage.write_all(&vec![0; (bytes.len() as u64).div_ceil(BLOCK) as usize])?;
            usage.metadata()
        });
        if !counted.is_ok_and(|usage| usage.len() * BLOCK <= self.limit) {
            self.shrink(self.limit - self.limit / 8)?;
        }
        Ok(())
    }

    /// A new file that only this user can read.
    fn stage(&self) -> io::Result<tempfile::NamedTempFile> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)?;
        if !is_private(&fs::metadata(&self.folder)?) {
            return Err(io::Error::other("another user owns the folder or may write to it"));
        }
        tempfile::Builder::new().suffix(PARTIAL).tempfile_in(&self.folder)
    }

    fn paths(&self) -> io::Result<Vec<PathBuf>> {
        match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            files => files?.map(|file| Ok(file?.path())).collect(),
        }
    }

    fn entries(&self) -> io::Result<Vec<CacheEntry>> {
        let mut entries: Vec<_> = self.paths()?.into_iter().filter_map(CacheEntry::at).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        Ok(entries)
    }

    /// Removes the least recently used entries until the rest take at most `bytes`, and returns them.
    fn shrink(&self, bytes: u64) -> io::Result<Vec<CacheEntry>> {
        let remove = |path: &Path| match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        };
        for path in self.paths()?.iter().filter(|path| path.to_string_lossy().ends_with(PARTIAL)) {
            let age = path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age > ABANDONED) {
                remove(path)?;
            }
        }
        let (mut entries, mut blocks) = (self.entries()?, 0);
        let fits = |entry: &&CacheEntry| {
            let more = blocks + entry.bytes.div_ceil(BLOCK).max(1);
            (more * BLOCK <= bytes).then(|| blocks = more).is_some()
        };
        let removed = entries.split_off(entries.iter().take_while(fits).count());
        removed.iter().try_for_each(|entry| remove(&entry.path))?;
        if entries.is_empty() {
            remove(&self.folder.join(USAGE))?;
        } else {
            let staged = self.stage()?;
            staged.as_file().set_len(blocks)?;
            staged.persist(self.folder.join(USAGE))?;
        }
        Ok(removed)
    }
}

/// Whether this user owns it, and no other may write it. On Windows the folder's own rights decide.
fn is_private(metadata: &Metadata) -> bool {
    #[cfg(unix)]
    let is_private = {
        use std::os::unix::fs::MetadataExt;
        metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o022 == 0
    };
    #[cfg(not(unix))]
    let is_private = metadata.is_file() || metadata.is_dir();
    is_private
}
