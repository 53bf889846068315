//! The memory behind the KV cache and the recurrent states. Which sequence holds which page is the
//! engine's business.

use std::ops::Range;

use citric_checkpoint::{Config, LayerConfig, MixerKind};
use citric_kernels::Isa;
use citric_kernels::attention::{CacheType, HeadLayout};
use citric_pool::HugeBuffer;

use crate::batch::{Batch, PageId, PageWrite, Pages};
use crate::recurrent::StateLayout;
use crate::{Error, PAGE_TOKENS};

/// Pages come from slabs of about this size, which become resident as they are written.
const SLAB_BYTES: usize = 64 << 20;

/// Released pages that stay resident in each group, since they are often wanted again at once.
const SPARE_PAGES: usize = 8;
const SPARE_STATES: usize = 1;

/// The engine counts a sequence's positions by its pages, even if no layer attends.
const LEAST_PAGE_BYTES: usize = 64;

/// The layers that have one window. A page of a group holds 32 positions of all its layers.
#[derive(Clone, Copy, Debug)]
pub struct CacheGroup {
    pub window: Option<usize>,
    pub page_bytes: usize,
}

/// Where a layer's keys and values or its convolution's inputs lie in a page, or its part of a
/// recurrent state.
#[derive(Clone, Copy)]
pub struct LayerCache {
    pub group: usize,
    pub head_bytes: usize,
    offset: usize,
    heads: usize,
}

impl LayerCache {
    fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.heads * self.head_bytes
    }
}

struct Store {
    page_bytes: usize,
    slab_pages: usize,
    slabs: Vec<HugeBuffer>,
    /// Pages that were ever handed out.
    used: usize,
    spare: Vec<PageId>,
    discarded: Vec<PageId>,
}

impl Store {
    /// Copies these bytes of one page to the same place in another.
    fn copy(&mut self, from: PageId, to: PageId, bytes: Range<usize>) {
        let [(from_slab, from), (to_slab, to)] = [from, to].map(|page| {
            let (slab, page) = self.locate(page);
            (slab, page.start + bytes.start..page.start + bytes.end)
        });
        match self.slabs.get_disjoint_mut([from_slab, to_slab]) {
            Ok([source, target]) => target[to].copy_from_slice(&source[from]),
            Err(_) => self.slabs[to_slab].copy_within(from, to.start),
        }
    }

    fn locate(&self, page: PageId) -> (usize, Range<usize>) {
        let start = page.0 as usize % self.slab_pages * self.page_bytes;
        (page.0 as usize / self.slab_pages, start..start + self.page_bytes)
    }
}

pub struct Cache {
    isa: Isa,
    cache_type: CacheType,
    groups: Vec<CacheGroup>,
    /// One for each group, and then one of recurrent states if the model has them.
    stores: Vec<Store>,
    layers: Vec<LayerCache>,
}

impl Cache {
    pub fn new(config: &Config, isa: Isa, cache_type: CacheType) -> Self {
        Self::sharing(config, isa, cache_type, |_| None)
    }

    /// For sequences that pass through each layer once and whole. A layer writes over an earlier
    /// one's keys and values or state, unless another is yet to read them.
    pub fn rolling(config: &Config, isa: Isa) -> Self {
        let size = |index: usize| {
            let LayerConfig { window, kv_heads, head_dim, mixer, .. } = config.layers[index];
            let is_read = config.layers.iter().any(|layer| layer.kv_source == Some(index));
            (!is_read).then_some((window, kv_heads, head_dim, mixer))
        };
        let earlier =
            |index| (0..index).find(|&other| size(other).is_some() && size(other) == size(index));
        Self::sharing(config, isa, CacheType::F32, earlier)
    }

    /// `reuse` names the earlier layer whose place a layer may take.
    fn sharing(
        config: &Config,
        isa: Isa,
        cache_type: CacheType,
        reuse: impl Fn(usize) -> Option<usize>,
    ) -> Self {
        let mut windows = Vec::new();
        for layer in
            config.layers.iter().filter(|layer| !matches!(layer.mixer, MixerKind::DeltaNet(_)))
        {
            if layer.kv_source.is_none() && !windows.contains(&layer.window) {
                windows.push(layer.window);
            }
        }
        windows.resize(windows.len().max(1), None);

        let (mut sizes, mut layers) = (vec![0; windows.len() + 1], Vec::new());
        for (index, layer) in config.layers.iter().enumerate() {
            if let Some(source) = layer.kv_source.or_else(|| reuse(index)) {
                layers.push(layers[source]);
                continue;
            }
            let group = windows.iter().take_while(|&&window| window != layer.window).count();
            let (group, heads, head_bytes) = match layer.mixer {
                MixerKind::Attention => {
                    let layout = HeadLayout { isa, cache_type, head_dim: layer.head_dim };
                    (group, layer.kv_heads, layout.page_bytes())
                }
                MixerKind::Convolution { .. } => {
                    (group, 1, PAGE_TOKENS * config.hidden_size * size_of::<f32>())
                }
                MixerKind::DeltaNet(net) => {
                    (windows.len(), net.key_heads, StateLayout::new(isa, net).bytes())
                }
            };
            let place = LayerCache { group, head_bytes, offset: sizes[group], heads };
            sizes[group] = place.bytes().end;
            layers.push(place);
        }
        sizes[0] = sizes[0].max(LEAST_PAGE_BYTES);
        sizes.pop_if(|state_bytes| *state_bytes == 0);

        let store = |&page_bytes: &usize| Store {
            page_bytes,
            slab_pages: SLAB_BYTES.div_ceil(page_bytes),
            slabs: Vec::new(),
            used: 0,
            spare: Vec::new(),
            discarded: Vec::new(),
        };
        let groups = windows.into_iter().zip(&sizes);
        let groups =
            groups.map(|(window, &page_bytes)| CacheGroup { window, page_bytes }).collect();
        Self { isa, cache_type, groups, stores: sizes.iter().map(store).collect(), layers }
    }

    pub fn groups(&self) -> &[CacheGroup] {
        &self.groups
    }

    pub fn state_bytes(&self) -> usize {
        self.stores.get(self.groups.len()).map_or(0, |store| store.page_bytes)
    }

    pub fn cache_type(&self) -> CacheType {
        self.cache_type
    }

    pub fn head_layout(&self, head_dim: usize) -> HeadLayout {
        HeadLayout { isa: self.isa, cache_type: self.cache_type, head_dim }
    }

    pub fn layer(&self, layer: usize) -> LayerCache {
        self.layers[layer]
    }

    pub fn allocate(&mut self, group: usize) -> Result<PageId, Error> {
        let store = &mut self.stores[group];
        if let Some(page) = store.spare.pop().or_else(|| store.discarded.pop()) {
            return Ok(page);
        }
        if store.used == store.slabs.len() * store.slab_pages {
            store.slabs.push(HugeBuffer::new(store.slab_pages * store.page_bytes)?);
        }
        store.used += 1;
        Ok(PageId(store.used as u32 - 1))
    }

    /// All that a sequence needs.
    pub fn allocate_for(&mut self, tokens: usize) -> Result<Pages, Error> {
        let groups = self.groups.len();
        let state = (self.state_bytes() > 0).then(|| self.allocate(groups)).transpose()?;
        let pages = |group| {
            (0..tokens.div_ceil(PAGE_TOKENS)).map(|_| self.allocate(group).map(Some)).collect()
        };
        Ok(Pages { by_group: (0..groups).map(pages).collect::<Result<_, _>>()?, state })
    }

    pub fn copy_state(&mut self, from: PageId, to: PageId) {
        let store = &mut self.stores[self.groups.len()];
        store.copy(from, to, 0..store.page_bytes);
    }

    /// Hands `write` the batch's writes with the layer's part of their pages. Those of forks come
    /// in a second call, since their pages start as copies of what the first has written.
    pub fn write_pages(
        &mut self,
        layer: LayerCache,
        batch: &Batch,
        mut write: impl FnMut(Vec<(&mut [u8], &PageWrite)>),
    ) {
        for of_forks in [false, true] {
            let writes = batch.page_writes(layer.group, of_forks);
            for (source, page) in writes.iter().filter_map(|it| Some((it.source?, it.page))) {
                self.stores[layer.group].copy(source, page, layer.bytes());
            }
            if !writes.is_empty() {
                write(
                    self.layers_mut(layer, writes.iter().map(|it| it.page)).zip(&writes).collect(),
                );
            }
        }
    }

    pub fn release(&mut self, group: usize, page: PageId) {
        // A lone group can only reuse its own pages, so it never outgrows the budget by keeping them.
        let lone = self.stores.len() == 1;
        let most = if group < self.groups.len() { SPARE_PAGES } else { SPARE_STATES };
        let store = &mut self.stores[group];
        if lone || store.spare.len() < most {
            store.spare.push(page);
        } else {
            let (slab, bytes) = store.locate(page);
            store.slabs[slab].discard(bytes);
            store.discarded.push(page);
        }
    }

    /// Gives all memory back. No page may be in use.
    pub fn clear(&mut self) {
        for store in &mut self.stores {
            *store = Store {
                slabs: Vec::new(),
                used: 0,
                spare: Vec::new(),
                discarded: Vec::new(),
                ..*store
            };
        }
    }

    /// One KV head's part of a page.
    pub fn head(&self, layer: LayerCache, page: PageId, head: usize) -> &[u8] {
        let (store, len) = (&self.stores[layer.group], layer.head_bytes);
        let (slab, bytes) = store.locate(page);
        &store.slabs[slab][bytes][layer.offset + head * len..][..len]
    }

    /// A layer's part of each of `pages`, whose ids must rise.
    pub fn layers_mut(
        &mut self,
        layer: LayerCache,
        pages: impl Iterator<Item = PageId>,
    ) -> impl Iterator<Item = &mut [u8]> {
        let Store { page_bytes, slab_pages, ref mut slabs, .. } = self.stores[layer.group];
        let (mut slabs, mut slab) = (slabs.iter_mut(), [].chunks_exact_mut(1));
        let (mut next_slab, mut next_page) = (0, 0);
        pages.map(move |PageId(page)| {
            let (wanted_slab, wanted_page) =
                (page as usize / slab_pages, page as usize % slab_pages);
            if wanted_slab >= next_slab {
                slab = slabs
                    .nth(wanted_slab - next_slab)
                    .expect("the page exists")
                    .chunks_exact_mut(page_bytes);
                (next_slab, next_page) = (wanted_slab + 1, 0);
            }
            let skipped =
                wanted_page.checked_sub(next_page).expect("no page is written twice in a step");
            next_page = wanted_page + 1;
            &mut slab.nth(skipped).expect("the page exists")[layer.bytes()]
        })
    }
}
