//! Who uses each page, what it holds, and which one goes first when memory is short.

use std::collections::{BTreeMap, HashMap};

use super::Budget;
use crate::Error;
use crate::backend::{Backend, PageId};

/// Names a full page of tokens together with all the tokens before it.
pub(super) type PageKey = u128;

/// How likely a page without a user is to be wanted again. The lower worth is evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Worth {
    /// It slid out of a window, far from where another prompt is likely to branch off.
    Spare,
    Prefix,
}

/// Spare pages may take this many bytes, or an eighth of the idle pages' share if that is more.
const SPARE_BYTES: usize = 32 << 20;

/// A place in the queue for eviction.
type Rank = (Worth, u64);

struct Page {
    users: usize,
    /// Set once the page is full and other sequences may find it.
    key: Option<PageKey>,
    /// Set while it has no user.
    rank: Option<Rank>,
}

pub(super) struct Store {
    pub budget: Budget,
    pages: HashMap<(usize, PageId), Page>,
    by_key: HashMap<(usize, PageKey), PageId>,
    idle: BTreeMap<Rank, (usize, PageId)>,
    clock: u64,
    bytes: usize,
    /// By `Worth`.
    idle_bytes: [usize; 2],
    peak_bytes: usize,
}

impl Store {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            pages: HashMap::new(),
            by_key: HashMap::new(),
            idle: BTreeMap::new(),
            clock: 0,
            bytes: 0,
            idle_bytes: [0; 2],
            peak_bytes: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn idle_bytes(&self) -> usize {
        self.idle_bytes.iter().sum()
    }

    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes
    }

    /// Bytes that are free, or can be freed without harm to a running sequence.
    pub fn available_bytes(&self) -> usize {
        self.budget.bytes - self.bytes + self.idle_bytes()
    }

    /// A new page with one user. The caller has checked that its bytes are available.
    pub fn allocate(&mut self, backend: &mut dyn Backend, group: usize) -> Result<PageId, Error> {
        while self.bytes + self.page_bytes(group) > self.budget.bytes {
            self.evict(backend);
        }
        let id = backend.allocate_page(group)?;
        let page = Page { users: 1, key: None, rank: None };
        self.pages.insert((group, id), page);
        self.bytes += self.page_bytes(group);
        self.peak_bytes = self.peak_bytes.max(self.bytes);
        Ok(id)
    }

    pub fn contains(&self, group: usize, key: PageKey) -> bool {
        self.by_key.contains_key(&(group, key))
    }

    pub fn is_in_use(&self, group: usize, key: PageKey) -> bool {
        let id = self.by_key.get(&(group, key));
        id.is_some_and(|&id| self.pages[&(group, id)].users > 0)
    }

    /// Joins the users of the page that holds `key`, if there is one.
    pub fn share(&mut self, group: usize, key: PageKey) -> Option<PageId> {
        let id = *self.by_key.get(&(group, key))?;
        let page = self.page(group, id);
        page.users += 1;
        if let Some(rank) = page.rank.take() {
            self.dequeue(rank);
        }
        Some(id)
    }

    /// Lets others find a full page. If its twin is there already, the caller gets that instead:
    /// the two have the same bits.
    pub fn publish(
        &mut self,
        backend: &mut dyn Backend,
        group: usize,
        id: PageId,
        key: PageKey,
    ) -> PageId {
        if let Some(twin) = self.share(group, key) {
            self.free(backend, group, id);
            return twin;
        }
        self.page(group, id).key = Some(key);
        self.by_key.insert((group, key), id);
        id
    }

    /// Hides a page from others, so that its only user may write to it.
    pub fn withdraw(&mut self, group: usize, id: PageId) {
        if let Some(key) = self.page(group, id).key.take() {
            self.by_key.remove(&(group, key));
        }
    }

    /// Leaves the users of a page. A published page outlives its last user.
    pub fn release(&mut self, backend: &mut dyn Backend, group: usize, id: PageId, worth: Worth) {
        self.clock += 1;
        let rank = (worth, self.clock);
        let page = self.page(group, id);
        page.users -= 1;
        if page.users > 0 {
            return;
        }
        if page.key.is_none() {
            return self.free(backend, group, id);
        }
        page.rank = Some(rank);
        self.idle.insert(rank, (group, id));
        self.idle_bytes[worth as usize] += self.page_bytes(group);
    }

    /// Evicts spare pages beyond their share.
    pub fn trim_spare(&mut self, backend: &mut dyn Backend) {
        let limit = SPARE_BYTES.max(self.budget.idle_bytes / 8);
        while self.idle_bytes[Worth::Spare as usize] > limit {
            self.evict(backend);
        }
    }

    /// Evicts idle pages until `limit` bytes of them are left.
    pub fn trim(&mut self, backend: &mut dyn Backend, limit: usize) {
        while self.idle_bytes() > limit {
            self.evict(backend);
        }
    }

    /// Frees every page, whoever uses it.
    pub fn reset(&mut self, backend: &mut dyn Backend) {
        let old = std::mem::replace(self, Self::new(self.budget.clone()));
        for (group, id) in old.pages.into_keys() {
            backend.release_page(group, id);
        }
    }

    fn evict(&mut self, backend: &mut dyn Backend) {
        let &rank = self.idle.keys().next().expect("idle bytes belong to idle pages");
        let (group, id) = self.dequeue(rank);
        self.free(backend, group, id);
    }

    fn dequeue(&mut self, rank: Rank) -> (usize, PageId) {
        let (group, id) = self.idle.remove(&rank).expect("a ranked page is queued");
        self.idle_bytes[rank.0 as usize] -= self.page_bytes(group);
        (group, id)
    }

    fn free(&mut self, backend: &mut dyn Backend, group: usize, id: PageId) {
        self.withdraw(group, id);
        self.pages.remove(&(group, id));
        self.bytes -= self.page_bytes(group);
        backend.release_page(group, id);
    }

    fn page(&mut self, group: usize, id: PageId) -> &mut Page {
        self.pages.get_mut(&(group, id)).expect("a page in use is in the store")
    }

    fn page_bytes(&self, group: usize) -> usize {
        self.budget.page_bytes(group)
    }
}
