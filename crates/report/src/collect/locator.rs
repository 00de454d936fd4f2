//! Turns the addresses of a sample into sites, while the mappings of its time are known.

use prec_format::{AttrFlags, Ksymbol, Mmap, NamedFrame, StackEnd, StackNote, context, misc};
use prec_pipeline::ResolvedSample;
use prec_pipeline::mapped::{is_anonymous, is_jitdump, is_memfd};
use rustc_hash::FxHashMap;

use super::jit::{Jit, JitFrame};
use super::kernel::KernelSpace;
use super::programs::Programs;
use super::sites::{Sites, Source};

const CLOCK_MONOTONIC: i32 = 1;

/// Sites by address, until the next change of mappings.
type SiteCache = FxHashMap<u64, u32>;

pub(super) struct Locator {
    pub sites: Sites,
    pub kernel: KernelSpace,
    pub programs: Programs,
    pub jit: Jit,
    in_kernel: SiteCache,
    /// By pid, for addresses in files.
    in_process: FxHashMap<i32, SiteCache>,
}

impl Locator {
    pub fn new(jit: Jit) -> Self {
        Self {
            sites: Sites::default(),
            kernel: KernelSpace::default(),
            programs: Programs::default(),
            jit,
            in_kernel: SiteCache::default(),
            in_process: FxHashMap::default(),
        }
    }

    pub fn kernel_symbol(&mut self, symbol: &Ksymbol<'_>) {
        self.in_kernel.clear();
        self.kernel.symbol(symbol);
    }

    pub fn map(&mut self, mmap: &Mmap<'_>) {
        match mmap.misc & misc::MODE_MASK {
            misc::KERNEL => {
                self.in_kernel.clear();
                return self.kernel.map(mmap);
            }
            misc::GUEST_KERNEL | misc::GUEST_USER => return,
            _ => {}
        }
        if NamedFrame::at(mmap.start).is_some() {
            return;
        }
        self.programs.map(mmap);
        self.sites.saw_mapping(mmap.file, mmap.trailer.time);
        self.in_process.entry(mmap.pid).or_default().clear();
        if is_jitdump(mmap.path) {
            self.jit.saw_dump(mmap.pid, mmap.path);
        }
    }

    /// Frees what can be worked out again, since other threads may outlive the first.
    pub fn exited(&mut self, pid: i32) {
        self.in_process.remove(&pid);
        self.jit.exited(pid);
    }

    /// The process has a new address space.
    pub fn forget(&mut self, pid: i32) {
        self.in_process.remove(&pid);
        self.jit.forget(pid);
        self.programs.forget(pid);
    }

    /// Appends the sites of a sample's frames, the innermost first.
    pub fn locate(&mut self, resolved: &ResolvedSample<'_>, sites: &mut Vec<u32>) {
        let (sample, mut space, first) = (resolved.sample, context::USER, sites.len());
        for entry in sample.callchain.iter() {
            match context::is_marker(entry) {
                true => space = entry,
                // What follows a deferred marker is a cookie, and zero ends a frame-pointer walk.
                false if space == context::USER_DEFERRED || entry == 0 => {}
                false => sites.push(self.site(resolved, space, entry)),
            }
        }
        let note = StackNote::from_misc(sample.misc);
        let not_taken = note.is_some_and(|note| note.end == StackEnd::NotTaken);
        if sites.len() == first && sample.ip != 0 && !not_taken {
            let space = match sample.misc & misc::MODE_MASK {
                misc::KERNEL => context::KERNEL,
                misc::HYPERVISOR => context::HYPERVISOR,
                misc::GUEST_KERNEL | misc::GUEST_USER => context::GUEST,
                _ => context::USER,
            };
            sites.push(self.site(resolved, space, sample.ip));
        }
    }

    fn site(&mut self, resolved: &ResolvedSample<'_>, space: u64, address: u64) -> u32 {
        match space {
            context::KERNEL => *(self.in_kernel.entry(address))
                .or_insert_with(|| self.sites.add(self.kernel.source(address).clone(), address)),
            context::USER => self.user_site(resolved, address),
            context::HYPERVISOR => self.sites.add(Source::Nowhere("[hypervisor]"), 0),
            _ => self.sites.add(Source::Nowhere("[guest]"), 0),
        }
    }

    fn user_site(&mut self, resolved: &ResolvedSample<'_>, address: u64) -> u32 {
        let task = resolved.task;
        let cache = self.in_process.entry(task.pid).or_default();
        if let Some(&site) = cache.get(&address) {
            return site;
        }
        let Some(mapping) = task.space().and_then(|space| space.find(address)) else {
            return self.sites.add(Source::Nowhere("[unknown]"), 0);
        };
        if let Some(frame) = NamedFrame::at(address) {
            let site = self.sites.add(Source::Runtime(frame.language), address);
            return *cache.entry(address).or_insert(site);
        }
        let (file, offset) = (&mapping.backing, mapping.offset);
        let in_file = |sites: &mut Sites| {
            let source = Source::File {
                path: file.path.to_vec(),
                id: file.id,
                mapped: offset..offset.saturating_add(mapping.end - mapping.start),
                is_low: mapping.start <= u32::MAX.into(),
            };
            sites.add(source, (address - mapping.start).wrapping_add(offset))
        };
        if !is_anonymous(&file.path) && !is_memfd(&file.path) {
            return *cache.entry(address).or_insert(in_file(&mut self.sites));
        }
        let attr = &resolved.event.attr;
        let frame = JitFrame {
            pid: task.pid,
            address,
            time: resolved.sample.time,
            is_monotonic: attr.flags.contains(AttrFlags::USE_CLOCKID)
                && attr.clockid == CLOCK_MONOTONIC,
            is_memfd: is_memfd(&file.path),
        };
        let is_final = !self.jit.is_live();
        self.jit.site(&mut self.sites, frame, |sites| {
            let site = in_file(sites);
            cache.extend(is_final.then_some((address, site)));
            site
        })
    }
}
