//! The regions that recent walks went through, so that most need no search of the address space.

use std::sync::Arc;

use crate::arch::Arch;
use crate::elf::{ElfAddress, FileOffset};
use crate::module::Module;
use crate::space::{AddressSpace, Code};

/// Samples of different processes alternate, so the regions of several are kept.
const SPACES: usize = 32;
/// The search is linear, and few programs are busy in more libraries than this.
const REGIONS_PER_SPACE: usize = 16;

/// The addresses of a region that have cache keys, and how to get them.
#[derive(Clone, Copy, Default)]
pub(super) struct Keys {
    start: u64,
    size: u64,
    bias: u64,
}

impl Keys {
    #[inline(always)]
    pub(super) fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.size
    }

    /// Never 0. An interrupted instruction and a return address get different keys.
    #[inline(always)]
    pub(super) fn key(&self, address: u64, exact: bool) -> u64 {
        address.wrapping_add(self.bias) << 1 | u64::from(exact)
    }
}

#[derive(Clone)]
pub(super) enum Content {
    Elf(Arc<Module>),
    Jit,
    Missing,
}

#[derive(Clone)]
pub(super) struct CachedRegion {
    pub(super) start: u64,
    size: u64,
    pub(super) keys: Keys,
    pub(super) content: Content,
}

impl CachedRegion {
    /// The module that backs `address`, and the address within it.
    pub(super) fn locate(&self, address: u64) -> Option<(&Arc<Module>, ElfAddress)> {
        let Content::Elf(module) = &self.content else {
            return None;
        };
        let key = address.wrapping_add(self.keys.bias);
        let offset = FileOffset(key.wrapping_sub(module.first_key));
        let located = module.layout.address_of(offset);
        Some((module, located.filter(|_| self.keys.contains(address))?))
    }
}

#[derive(Default)]
struct Recent {
    owner: Option<(u64, Arch)>,
    regions: Vec<CachedRegion>,
    next_victim: usize,
}

#[derive(Default)]
pub(super) struct RegionCache([Recent; SPACES]);

impl RegionCache {
    pub(super) fn of<'a>(&'a mut self, space: &'a mut dyn AddressSpace, arch: Arch) -> Regions<'a> {
        let generation = space.generation();
        let slot = generation.wrapping_mul(super::steps::HASH_MULTIPLIER) >> (64 - SPACES.ilog2());
        let recent = &mut self.0[slot as usize];
        if recent.owner != Some((generation, arch)) {
            recent.owner = Some((generation, arch));
            recent.regions.clear();
        }
        Regions {
            recent,
            space,
            arch,
        }
    }
}

/// One address space, with its recent regions in front.
pub(super) struct Regions<'a> {
    recent: &'a mut Recent,
    pub(super) space: &'a mut dyn AddressSpace,
    arch: Arch,
}

impl Regions<'_> {
    /// The module at `address`, and the address within it.
    pub(super) fn locate(&mut self, address: u64) -> Option<(&Arc<Module>, ElfAddress)> {
        self.find(address)?.locate(address)
    }

    #[inline]
    pub(super) fn find(&mut self, address: u64) -> Option<&CachedRegion> {
        let mut regions = self.recent.regions.iter();
        let known = regions.position(|region| address.wrapping_sub(region.start) < region.size);
        let index = known.or_else(|| self.fetch(address))?;
        self.recent.regions.get(index)
    }

    #[cold]
    fn fetch(&mut self, address: u64) -> Option<usize> {
        let region = self.space.region(address)?;
        let start = region.start;
        if !(start..region.end).contains(&address) {
            return None;
        }
        let size = region.end - start;
        let (keys, content) = match region.code {
            Code::Elf { module, offset } if module.arch() == self.arch => {
                let keys = Keys {
                    start,
                    size: size.min(module.size.saturating_sub(offset.0)),
                    bias: module.first_key.wrapping_add(offset.0).wrapping_sub(start),
                };
                (keys, Content::Elf(module))
            }
            Code::Jit => (Keys::default(), Content::Jit),
            Code::Elf { .. } | Code::Missing => (Keys::default(), Content::Missing),
        };
        let mapped = CachedRegion {
            start,
            size,
            keys,
            content,
        };
        let recent = &mut *self.recent;
        if recent.regions.len() < REGIONS_PER_SPACE {
            recent.regions.push(mapped);
            return Some(recent.regions.len() - 1);
        }
        recent.next_victim = (recent.next_victim + 1) % REGIONS_PER_SPACE;
        recent.regions[recent.next_victim] = mapped;
        Some(recent.next_victim)
    }
}
