//! Memory on huge pages. Streaming through 4 KiB pages can lose a third of the read rate.

use std::io;
use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;

use crate::{PerWorker, Team, platform};

pub const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes that start on a huge page and become resident as they are written.
pub struct HugeBuffer {
    map: MmapMut,
    used: Range<usize>,
}

impl HugeBuffer {
    pub fn new(len: usize) -> io::Result<Self> {
        let map = MmapMut::map_anon(len.saturating_add(HUGE_PAGE))?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        platform::ask_for_huge_pages(&map);
        Ok(Self { map, used: start..start + len })
    }

    /// A buffer whose pages the team has touched, each once. Two workers that fault on the same
    /// huge page would both clear it.
    ///
    /// A page comes from the memory node of whoever touches it first: the worker `reader(offset)`,
    /// for an offset within the page.
    pub fn resident(len: usize, team: &Team, reader: impl Fn(usize) -> usize) -> io::Result<Self> {
        let (mut buffer, pages) = (Self::new(len)?, PerWorker::new(team.threads(), Vec::new));
        for (index, page) in buffer.chunks_mut(HUGE_PAGE).enumerate() {
            pages.get(reader(index * HUGE_PAGE + page.len() / 2)).push(page);
        }
        team.on_each_worker(|worker| pages.get(worker).iter_mut().for_each(|page| page[0] = 0));
        drop(pages);
        Ok(buffer)
    }

    /// Gives the memory under `range` back to the system. Its contents become arbitrary.
    pub fn discard(&mut self, range: Range<usize>) {
        platform::discard(&mut self[range]);
    }
}

impl Deref for HugeBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }
}

impl DerefMut for HugeBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.used.clone()]
    }
}
