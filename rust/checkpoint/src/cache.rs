//! Files that can be made again: packed weights, and whatever else is slow to compute.
//!
//! Each is a safetensors file whose header opens with a checksum of all the rest. It is built
//! under a lock and another name, then renamed, so a reader sees a whole file or none. One that is
//! stale, damaged or of another version is simply built again, which is why nothing is synced.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use citric_pool::{Team, platform};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::read::safetensors::{self, Declaration};
use crate::read::source::{Entries, Entry};
use crate::tensor::mapping::Bytes;
use crate::{Error, Progress, Result, report};

/// Raise this when the layout, or the values that packing gives, change.
const VERSION: &str = "3";

const OPENING: &str = r#"{"__metadata__":{"checksum":""#;
const CHECKSUM_AT: usize = size_of::<u64>() + OPENING.len();
const CHECKSUM_END: usize = CHECKSUM_AT + 16;
const CHECKSUM_PIECE_BYTES: usize = 1 << 20;

/// Header room for each tensor, besides its name, and for the metadata.
const DECLARATION_BYTES: usize = 192;
const PAGE_BYTES: usize = 4096;

/// Cached bytes, mapped from their file.
#[derive(Clone, Debug)]
pub struct Blob(Bytes);

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// One file's place in the cache.
pub(crate) struct Slot<'a> {
    folder: &'a Path,
    name: &'a str,
    /// What the contents must have been made from.
    source: String,
    /// Whether a folder that cannot be written is no error: the file then serves one load.
    is_optional: bool,
}

impl<'a> Slot<'a> {
    pub fn new(folder: &'a Path, name: &'a str, source: String, is_optional: bool) -> Self {
        Self { folder, name, source, is_optional }
    }

    /// The bytes that `build` gives, computed only if there is no sound copy. They are aligned to
    /// a page.
    pub fn blob<E: From<Error>>(
        &self,
        team: Option<&Team>,
        progress: &Progress,
        build: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Blob, E> {
        const DATA: &str = "data";
        let write = |writer: &mut Writer| -> Result<(), E> {
            let data = build()?;
            let at = writer.declare(DATA, "U8", [data.len(), 1]);
            Ok(writer.write(at, &data)?)
        };
        let read = |mut entries: Entries| Some(Blob(entries.remove(DATA)?.bytes));
        self.get_or_build(&[DATA.into()], team, progress, read, write)
    }

    /// What `read` makes of the file, after `write` has made it if need be. `names` has every name
    /// that `write` may declare.
    pub fn get_or_build<T, E: From<Error>>(
        &self,
        names: &[String],
        team: Option<&Team>,
        progress: &Progress,
        read: impl Fn(Entries) -> Option<T>,
        write: impl FnOnce(&mut Writer) -> Result<(), E>,
    ) -> Result<T, E> {
        let path = self.path("safetensors");
        let load = || self.load(&path, team).and_then(&read);
        if let Some(found) = load() {
            return Ok(found);
        }
        let _lock = match self.lock(progress) {
            Err(Error::Cache { cause, .. }) if self.is_optional => {
                // The mapping outlives the folder.
                let folder = tempfile::tempdir().map_err(|_| self.error(cause))?;
                let slot = Slot::new(folder.path(), self.name, self.source.clone(), false);
                return slot.get_or_build(names, team, progress, read, write);
            }
            lock => lock?,
        };
        // Whoever held the lock has probably built it.
        if let Some(found) = load() {
            return Ok(found);
        }
        let mut writer = Writer::create(self, names).map_err(|cause| self.error(cause))?;
        write(&mut writer)?;
        let file = writer.finish(&path, team).map_err(|cause| self.error(cause))?;
        let built = self.entries(&file).and_then(read);
        Ok(built.ok_or_else(|| self.unreadable())?)
    }

    fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.name))
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::Cache { folder: self.folder.into(), cause }
    }

    fn unreadable(&self) -> Error {
        self.error(io::Error::other("a new file did not read back"))
    }

    fn load(&self, path: &Path, team: Option<&Team>) -> Option<Entries> {
        let file = Bytes::map(path).ok()?;
        let entries = self.entries(&file)?;
        (file.get(CHECKSUM_AT..CHECKSUM_END)? == checksum(&file, team).as_bytes())
            .then_some(entries)
    }

    fn entries(&self, file: &Bytes) -> Option<Entries> {
        let header = safetensors::read(file).ok()?;
        let is_current =
            header.metadata["version"] == VERSION && header.metadata["source"] == *self.source;
        is_current.then(|| header.tensors.into_iter().collect())
    }

    fn lock(&self, progress: &Progress) -> Result<Lock> {
        let open = || {
            fs::create_dir_all(self.folder)?;
            File::options().create(true).read(true).append(true).open(self.path("lock"))
        };
        let file = open().map_err(|cause| self.error(cause))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock(file)),
                Err(TryLockError::Error(cause)) => return Err(self.error(cause)),
                Err(TryLockError::WouldBlock) => {
                    report(progress, "waiting for another process to pack", 0, 1)?;
                    thread::sleep(Duration::from_millis(20));
                }
            }
        }
    }
}

struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough if a forked child has the descriptor too.
        let _ = self.0.unlock();
    }
}

/// The XXH3 of the XXH3s of each piece. The first piece is what comes before the checksum.
fn checksum(file: &[u8], team: Option<&Team>) -> String {
    let mut pieces = vec![&file[..CHECKSUM_AT]];
    pieces.extend(file[CHECKSUM_END..].chunks(CHECKSUM_PIECE_BYTES));
    let hash = |piece: usize| xxh3_64(pieces[piece]).to_le_bytes();
    let hashes = match team {
        Some(team) => team.map(pieces.len(), hash),
        None => (0..pieces.len()).map(hash).collect(),
    };
    format!("{:016x}", xxh3_64(hashes.as_flattened()))
}

/// A cache file under construction. The header comes last, into room left for it.
pub(crate) struct Writer<'a> {
    slot: &'a Slot<'a>,
    file: File,
    declarations: BTreeMap<String, Declaration>,
    data_start: usize,
    data_bytes: usize,
}

impl<'a> Writer<'a> {
    fn create(slot: &'a Slot<'a>, names: &[String]) -> io::Result<Self> {
        let room: usize =
            names.iter().chain([&slot.source]).map(|name| name.len() + DECLARATION_BYTES).sum();
        Ok(Self {
            slot,
            file: File::create(slot.path("partial"))?,
            declarations: BTreeMap::new(),
            data_start: room.next_multiple_of(PAGE_BYTES),
            data_bytes: 0,
        })
    }

    /// Makes room for a tensor of `U8` or `F32`, and returns where it starts.
    pub fn declare(&mut self, name: &str, dtype: &str, shape: [usize; 2]) -> usize {
        let start = self.data_bytes;
        self.data_bytes += shape[0] * shape[1] * if dtype == "F32" { 4 } else { 1 };
        let declaration = Declaration {
            dtype: dtype.into(),
            shape: shape.into(),
            data_offsets: [start, self.data_bytes],
        };
        self.declarations.insert(name.into(), declaration);
        start
    }

    pub fn write(&self, at: usize, bytes: &[u8]) -> Result<()> {
        platform::write_at(&self.file, (self.data_start + at) as u64, bytes)
            .map_err(|cause| self.slot.error(cause))
    }

    /// The tensors as they have been written so far. Drop them before writing over them.
    pub fn written(&self) -> Result<Entries> {
        let file =
            Bytes::map(&self.slot.path("partial")).map_err(|cause| self.slot.error(cause))?;
        let entry = |(name, declared): (&String, &Declaration)| {
            let Declaration { dtype, shape, data_offsets: [start, end] } = declared;
            let bytes = file.slice(self.data_start + start, end - start)?;
            let encoding = Err(dtype.clone());
            Some((name.clone(), Entry { encoding, shape: shape.clone(), bytes, scale: None }))
        };
        Ok(self.declarations.iter().filter_map(entry).collect())
    }

    pub fn unreadable(&self) -> Error {
        self.slot.unreadable()
    }

    fn finish(self, path: &Path, team: Option<&Team>) -> io::Result<Bytes> {
        let tensors = serde_json::to_string(&self.declarations)?;
        let (placeholder, source) =
            ("0".repeat(CHECKSUM_END - CHECKSUM_AT), json!(self.slot.source));
        let json = format!(
            r#"{OPENING}{placeholder}","version":"{VERSION}","source":{source}}},{}"#,
            &tensors[1..]
        );
        let mut header = ((self.data_start - size_of::<u64>()) as u64).to_le_bytes().to_vec();
        header.extend(json.bytes());
        assert!(header.len() <= self.data_start, "only the names given may be declared");
        header.resize(self.data_start, b' ');
        platform::write_at(&self.file, 0, &header)?;

        let partial = self.slot.path("partial");
        let checksum = checksum(&Bytes::map(&partial)?, team);
        platform::write_at(&self.file, CHECKSUM_AT as u64, checksum.as_bytes())?;
        let file = Bytes::map(&partial)?;
        fs::rename(partial, path)?;
        Ok(file)
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        // After `finish` there is nothing left under this name.
        let _ = fs::remove_file(self.slot.path("partial"));
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    fn blob(folder: &Path, name: &str, build: impl FnOnce() -> Result<Vec<u8>>) -> Result<Blob> {
        let quiet = |_: &str, _, _| ControlFlow::Continue(());
        Slot::new(folder, name, name.into(), false).blob(None, &quiet, build)
    }

    /// Asks for a blob, and says whether it had to be built.
    fn was_built(folder: &Path) -> bool {
        let mut built = false;
        let found = blob(folder, "blob", || {
            built = true;
            Ok::<_, Error>(vec![7; 100])
        });
        assert_eq!(*found.unwrap(), [7; 100]);
        built
    }

    #[test]
    fn a_change_to_any_part_of_the_file_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        assert!(was_built(folder.path()));
        assert!(!was_built(folder.path()));
        let path = folder.path().join("blob.safetensors");
        let sound = fs::read(&path).unwrap();
        for at in (0..200).chain([PAGE_BYTES - 1, PAGE_BYTES, sound.len() - 1]) {
            let mut damaged = sound.clone();
            damaged[at] ^= 1;
            for bytes in [&damaged, &sound[..at]] {
                fs::write(&path, bytes).unwrap();
                assert!(was_built(folder.path()), "at byte {at}");
            }
        }
    }

    #[test]
    fn rivals_build_once() {
        let (folder, builds) = (tempfile::tempdir().unwrap(), AtomicUsize::new(0));
        let build = || {
            builds.fetch_add(1, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(50));
            Ok::<_, Error>(vec![1, 2])
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(*blob(folder.path(), "blob", build).unwrap(), [1, 2]));
            }
        });
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn a_failed_build_leaves_only_the_lock() {
        let folder = tempfile::tempdir().unwrap();
        assert!(matches!(
            blob(folder.path(), "blob", || Err(Error::Interrupted)),
            Err(Error::Interrupted)
        ));
        let names: Vec<_> =
            fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["blob.lock"]);
        assert!(was_built(folder.path()));
    }

    #[test]
    fn waiting_for_the_lock_can_be_interrupted() {
        let folder = tempfile::tempdir().unwrap();
        let slot = Slot::new(folder.path(), "blob", String::new(), false);
        let stop = |_: &str, _, _| ControlFlow::Break(());
        let _held = slot.lock(&stop).unwrap();
        assert!(matches!(slot.lock(&stop), Err(Error::Interrupted)));
    }
}
