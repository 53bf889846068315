//! Files that can be made again: packed weights, and whatever else is slow to compute.
//!
//! Each is a safetensors file whose header opens with a checksum of all the rest. It is built
//! under a lock and another name, then renamed, so a reader sees a whole file or none. One that is
//! stale, damaged or of another version is simply built again. A large one is read through
//! only when it has changed: see [`Stamp`].

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use citric_checkpoint::Checkpoint;
use citric_checkpoint::raw::{Bytes, Declaration, Entries, read_safetensors};
use citric_pool::{Team, platform};
use serde_json::json;
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::progress::{Progress, report};
use crate::stamp::Stamp;

/// Raise this when the layout, or the values that packing gives, change.
const VERSION: &str = "5";

const OPENING: &str = r#"{"__metadata__":{"checksum":""#;
const CHECKSUM_AT: usize = size_of::<u64>() + OPENING.len();
const CHECKSUM_END: usize = CHECKSUM_AT + 16;
const CHECKSUM_PIECE_BYTES: usize = 1 << 20;

/// Header bytes for each tensor, besides its name, and for the metadata.
const DECLARATION_BYTES: usize = 192;
const PAGE_BYTES: usize = 4096;

/// A smaller file is checked at every load, in a fraction of a second.
const LEAST_STAMPED_BYTES: usize = if cfg!(test) { 1 << 20 } else { 1 << 30 };

/// What the cache holds, or else the means to make it.
pub enum Lookup<T, M = Claim> {
    Found(T),
    Missing(M),
}

/// One file's place in the cache.
pub struct CacheFile {
    folder: PathBuf,
    name: String,
    /// What the contents must have been made from.
    source: String,
    /// Whether a folder that cannot be written is no error: the file then serves one load.
    is_optional: bool,
}

impl CacheFile {
    pub(crate) fn new(folder: &Path, name: String, source: String) -> Self {
        Self { folder: folder.into(), name, source, is_optional: false }
    }

    /// Files are named by the model's place, so that a new state of the model replaces the old.
    pub(crate) fn of_weights(checkpoint: &Checkpoint, folder: &Path, contents: &str) -> Self {
        let name = format!("{}-{contents}", checkpoint.place_name());
        // Other engines open a GGUF file without writing anything, so it must load without a cache.
        let is_optional = checkpoint.metadata().is_some();
        Self { is_optional, ..Self::new(folder, name, checkpoint.fingerprint()) }
    }

    /// For something else that is made from a model, and kept if `folder` can be written. Files of
    /// other `contents` lie beside it; one of another `recipe` is replaced.
    pub fn of_blob(checkpoint: &Checkpoint, folder: &Path, contents: &str, recipe: &str) -> Self {
        let file = Self::of_weights(checkpoint, folder, contents);
        Self { source: format!("{}-{recipe}", file.source), is_optional: true, ..file }
    }

    /// Whether there is a file of its name, sound or not.
    pub fn exists(&self) -> bool {
        self.path("safetensors").exists()
    }

    /// Makes it an error if the folder cannot be written.
    pub fn required(self) -> Self {
        Self { is_optional: false, ..self }
    }

    /// What `read` makes of a sound file. Waits if another process is building it.
    pub(crate) fn find<T>(
        mut self,
        team: &Team,
        progress: &Progress,
        read: impl Fn(Entries) -> Option<T>,
    ) -> Result<Lookup<T>> {
        if let Some(found) = self.load(team).and_then(&read) {
            return Ok(Lookup::Found(found));
        }
        let (lock, temporary) = match self.lock(progress) {
            Err(Error::Cache { cause, .. }) if self.is_optional => {
                let folder = tempfile::tempdir().map_err(|_| self.error(cause))?;
                self.folder = folder.path().into();
                (self.lock(progress)?, Some(folder))
            }
            lock => (lock?, None),
        };
        // Whoever held the lock has probably built it.
        Ok(match self.load(team).and_then(&read) {
            Some(found) => Lookup::Found(found),
            None => Lookup::Missing(Claim { file: self, _lock: lock, _temporary: temporary }),
        })
    }

    fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.name))
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::Cache { folder: self.folder.clone(), cause }
    }

    fn load(&self, team: &Team) -> Option<Entries> {
        let file = Bytes::map(&self.path("safetensors")).ok()?;
        let entries = self.entries(&file)?;
        file.ask_for_huge_pages();
        let stamp = self.stamp(&file);
        if !stamp.as_ref().is_some_and(Stamp::is_kept) {
            if file.get(CHECKSUM_AT..CHECKSUM_END)? != checksum(&file, team).as_bytes() {
                return None;
            }
            // Without it the next load only takes longer.
            let _ = stamp.map(|stamp| stamp.keep(file.file()));
        }
        Some(entries)
    }

    fn stamp(&self, file: &Bytes) -> Option<Stamp> {
        let is_large = file.len() >= LEAST_STAMPED_BYTES;
        is_large.then(|| Stamp::of(file.file(), self.path("stamp")).ok())?
    }

    fn entries(&self, file: &Bytes) -> Option<Entries> {
        let header = read_safetensors(file).ok()?;
        let is_current =
            header.metadata["version"] == VERSION && header.metadata["source"] == *self.source;
        is_current.then(|| header.tensors.into_iter().collect())
    }

    fn lock(&self, progress: &Progress) -> Result<Lock> {
        let open = || {
            fs::create_dir_all(&self.folder)?;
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

/// The sole right to build a cache file.
pub struct Claim {
    file: CacheFile,
    _lock: Lock,
    /// Stands in for a cache folder that cannot be written. The file's mapping outlives it.
    _temporary: Option<TempDir>,
}

/// The XXH3 of the XXH3s of each piece. The first piece is what comes before the checksum.
fn checksum(file: &[u8], team: &Team) -> String {
    let mut pieces = vec![&file[..CHECKSUM_AT]];
    pieces.extend(file[CHECKSUM_END..].chunks(CHECKSUM_PIECE_BYTES));
    let hashes = team.map(pieces.len(), |piece| xxh3_64(pieces[piece]).to_le_bytes());
    format!("{:016x}", xxh3_64(hashes.as_flattened()))
}

/// A cache file under construction. The header comes last, into the space left for it.
pub(crate) struct Writer {
    partial: File,
    claim: Claim,
    declarations: BTreeMap<String, Declaration>,
    data_start: usize,
    data_bytes: usize,
}

impl Writer {
    /// The header gets enough space for tensors of these `names`.
    pub fn new(claim: Claim, names: impl IntoIterator<Item = String>) -> Result<Self> {
        let file = &claim.file;
        let texts = names.into_iter().chain([file.source.clone()]);
        let header_bytes: usize = texts.map(|text| text.len() + DECLARATION_BYTES).sum();
        Ok(Self {
            partial: File::create(file.path("partial")).map_err(|cause| file.error(cause))?,
            claim,
            declarations: BTreeMap::new(),
            data_start: header_bytes.next_multiple_of(PAGE_BYTES),
            data_bytes: 0,
        })
    }

    /// Makes room for a tensor of `U8` or `F32`, and returns where it starts.
    pub fn declare(&mut self, name: &str, dtype: &str, shape: &[usize]) -> usize {
        let start = self.data_bytes;
        self.data_bytes += shape.iter().product::<usize>() * if dtype == "F32" { 4 } else { 1 };
        let declaration = Declaration {
            dtype: dtype.into(),
            shape: shape.into(),
            data_offsets: [start, self.data_bytes],
        };
        self.declarations.insert(name.into(), declaration);
        start
    }

    /// Where the first tensor lies in the file.
    pub fn data_start(&self) -> usize {
        self.data_start
    }

    pub fn write(&self, at: usize, bytes: &[u8]) -> Result<()> {
        platform::write_at(&self.partial, (self.data_start + at) as u64, bytes)
            .map_err(|cause| self.claim.file.error(cause))
    }

    /// What `read` makes of the tensors, which must all be written. Drop it before writing again.
    pub fn read_back<T>(&self, read: impl FnOnce(Entries) -> Option<T>) -> Result<T> {
        self.read(self.write_header().and_then(|()| self.map()), read)
    }

    /// Gives the file its checksum and its name, and returns what `read` makes of it.
    pub fn finish<T>(self, team: &Team, read: impl FnOnce(Entries) -> Option<T>) -> Result<T> {
        let seal = || {
            self.write_header()?;
            let checksum = checksum(&self.map()?, team);
            platform::write_at(&self.partial, CHECKSUM_AT as u64, checksum.as_bytes())?;
            let (bytes, file) = (self.map()?, &self.claim.file);
            fs::rename(file.path("partial"), file.path("safetensors"))?;
            bytes.ask_for_huge_pages();
            file.stamp(&bytes).map_or(Ok(()), |stamp| stamp.keep(&self.partial))?;
            Ok(bytes)
        };
        self.read(seal(), read)
    }

    fn map(&self) -> io::Result<Bytes> {
        Bytes::map(&self.claim.file.path("partial"))
    }

    fn read<T>(
        &self,
        bytes: io::Result<Bytes>,
        read: impl FnOnce(Entries) -> Option<T>,
    ) -> Result<T> {
        let file = &self.claim.file;
        let found = file.entries(&bytes.map_err(|cause| file.error(cause))?).and_then(read);
        found.ok_or_else(|| file.error(io::Error::other("a new file did not read back")))
    }

    /// With zeros for the checksum.
    fn write_header(&self) -> io::Result<()> {
        let tensors = serde_json::to_string(&self.declarations)?;
        let (zeros, source) =
            ("0".repeat(CHECKSUM_END - CHECKSUM_AT), json!(self.claim.file.source));
        let json = format!(
            r#"{OPENING}{zeros}","version":"{VERSION}","source":{source}}},{}"#,
            &tensors[1..]
        );
        let mut header = ((self.data_start - size_of::<u64>()) as u64).to_le_bytes().to_vec();
        header.extend(json.bytes());
        assert!(header.len() <= self.data_start, "only the names given may be declared");
        header.resize(self.data_start, b' ');
        platform::write_at(&self.partial, 0, &header)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // After `finish` there is nothing left under this name.
        let _ = fs::remove_file(self.claim.file.path("partial"));
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use citric_checkpoint::testing::on_team;

    use super::*;
    use crate::testing::{cache_file, claim, go_on};

    /// Asks for a blob, builds it in `time` if it is missing, and says whether it was.
    fn was_built(folder: &Path, time: Duration, team: &Team) -> bool {
        let (blob, built) = match cache_file(folder).find_blob(team, &go_on).unwrap() {
            Lookup::Found(blob) => (blob, false),
            Lookup::Missing(claim) => {
                thread::sleep(time);
                (claim.store_blob(&[7; 100], team).unwrap(), true)
            }
        };
        assert_eq!(*blob, [7; 100]);
        built
    }

    #[test]
    fn a_change_to_any_part_of_the_file_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        on_team(|team| {
            let was_built = || was_built(folder.path(), Duration::ZERO, team);
            assert!(was_built());
            assert!(!was_built());
            let path = folder.path().join("test.safetensors");
            let sound = fs::read(&path).unwrap();
            for at in (0..200).chain([PAGE_BYTES - 1, PAGE_BYTES, sound.len() - 1]) {
                let mut damaged = sound.clone();
                damaged[at] ^= 1;
                for bytes in [&damaged, &sound[..at]] {
                    fs::write(&path, bytes).unwrap();
                    assert!(was_built(), "at byte {at}");
                }
            }
        });
    }

    #[test]
    fn a_large_file_is_checked_when_it_has_changed_however_slyly() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("test.safetensors");
        on_team(|team| {
            let is_found = || {
                matches!(cache_file(folder.path()).find_blob(team, &go_on), Ok(Lookup::Found(_)))
            };
            claim(folder.path(), team).store_blob(&vec![7; LEAST_STAMPED_BYTES], team).unwrap();
            thread::sleep(Duration::from_millis(30));
            assert!(is_found());
            let file = File::options().write(true).open(&path).unwrap();
            assert!(Stamp::of(&file, path.with_extension("stamp")).unwrap().is_kept());

            let modified = file.metadata().unwrap().modified().unwrap();
            platform::write_at(&file, LEAST_STAMPED_BYTES as u64, &[8]).unwrap();
            file.set_modified(modified).unwrap();
            assert!(!is_found());
        });
    }

    #[test]
    fn rivals_build_once() {
        let folder = tempfile::tempdir().unwrap();
        let rival = || on_team(|team| was_built(folder.path(), Duration::from_millis(50), team));
        let built = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(rival)).map(|thread| thread.join().unwrap())
        });
        assert_eq!(built.into_iter().filter(|&built| built).count(), 1);
    }

    #[test]
    fn a_build_that_is_given_up_leaves_only_the_lock() {
        let folder = tempfile::tempdir().unwrap();
        on_team(|team| {
            drop(Writer::new(claim(folder.path(), team), []).unwrap());
            let names: Vec<_> =
                fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
            assert_eq!(names, ["test.lock"]);
            assert!(was_built(folder.path(), Duration::ZERO, team));
        });
    }

    #[test]
    fn waiting_for_the_lock_can_be_interrupted() {
        let folder = tempfile::tempdir().unwrap();
        on_team(|team| {
            let _held = claim(folder.path(), team);
            let found =
                cache_file(folder.path()).find_blob(team, &|_, _, _| ControlFlow::Break(()));
            assert!(matches!(found, Err(Error::Interrupted)));
        });
    }
}
