//! The loop that most frames go through: one cache probe and two loads each.

use super::regions::Keys;
use super::steps::{Base, Step};
use super::{FrameDetail, FrameState, Stop, Walker};
use crate::arch::Arch;
use crate::cfi::Detail;
use crate::plan::{self, Plan};

impl Walker<'_> {
    /// Takes as many compact steps as it can, and leaves whatever is unusual to the general path.
    pub(super) fn run_fast(&mut self) -> Result<(), Stop> {
        match self.registers.arch() {
            Arch::X86_64 => self.run_fast_on(Arch::X86_64),
            Arch::X86 => self.run_fast_on(Arch::X86),
            Arch::Aarch64 => self.run_fast_on(Arch::Aarch64),
        }
    }

    /// Inlined so that `arch` is a constant.
    #[inline(always)]
    fn run_fast_on(&mut self, arch: Arch) -> Result<(), Stop> {
        let (Some(mut sp), mut fp) = (self.registers.sp(), self.registers.fp()) else {
            return Ok(());
        };
        let mut address = self.address;
        let mut keys = self.keys_at(address);
        if !keys.contains(address) {
            return Ok(());
        }
        let mut key = keys.key(address, self.exact);
        let mut window = self.memory.stack.dump;
        let mut live = false;
        let mut frames = std::mem::take(self.frames);
        let (first, limit) = (frames.len(), self.limit);
        let mut result = Ok(());
        let keeps_states = self.states.detail != FrameDetail::Nothing;

        loop {
            let step = match self.caches.steps.get(key) {
                Some(step) => step,
                None => self.compute_step(key, address),
            };
            let base = match (step.base, fp) {
                (Base::Sp, _) => sp,
                (Base::Fp, Some(fp)) if fp >= sp => fp,
                (Base::Link, _) if frames.len() == first => sp,
                (Base::Root, _) => {
                    result = Err(Stop::Root);
                    break;
                }
                _ => break,
            };
            let at = |offset: u16| base.wrapping_add(offset.into());
            let loaded = match arch.link() {
                Some(link) if step.base == Base::Link => self.registers.get(link).zip(Some(0)),
                _ => (window.read(at(step.return_address), arch.word()))
                    .zip(window.read(at(step.fp), arch.word())),
            };
            let Some((return_address, saved_fp)) = loaded else {
                // Once the dump is used up, a deep stack goes on from window to window.
                let stack = self.memory.stack;
                match stack.live_window_after_dump(at(step.return_address)) {
                    Some(next) if next.start != window.start => {
                        (window, live) = (next, stack.is_late)
                    }
                    _ => break,
                }
                continue;
            };
            let caller = arch.strip_signature(return_address).wrapping_sub(1);
            if !keys.contains(caller) {
                keys = self.keys_at(caller);
                if !keys.contains(caller) {
                    break;
                }
            }
            if frames.len() >= limit {
                break;
            }
            frames.push(caller);
            self.inferred |= live;
            (address, key) = (caller, keys.key(caller, false));
            self.large_frames.note(sp..at(step.cfa));
            sp = at(step.cfa);
            fp = std::hint::select_unpredictable(step.restores_fp, Some(saved_fp), fp);
            if keeps_states {
                self.states.frames.push(FrameState {
                    address,
                    is_exact: false,
                    sp: Some(sp),
                    fp,
                });
            }
        }

        if frames.len() > first {
            self.registers.forget_all();
            self.registers.set_pc(address.wrapping_add(1));
            self.registers.set_sp(sp);
            self.registers.assign(arch.fp(), fp);
            (self.address, self.exact, self.dropped_registers) = (address, false, true);
        }
        *self.frames = frames;
        result
    }

    #[inline(always)]
    fn keys_at(&mut self, address: u64) -> Keys {
        let region = self.regions.find(address);
        region.map(|region| region.keys).unwrap_or_default()
    }

    #[cold]
    #[inline(never)]
    fn compute_step(&mut self, key: u64, address: u64) -> Step {
        let Some((module, address)) = self.regions.locate(address) else {
            return Step::default();
        };
        let plan = plan::make(module, address, key & 1 != 0, Detail::Brief);
        let step = Step::of(&plan, module.arch());
        self.caches.steps.insert(key, step);
        // Tracing is costly, and gives the same plan at any detail.
        if matches!(plan, Plan::Guesses(_)) {
            self.caches.plans.get(key, || plan);
        }
        step
    }
}
