//! Making the samples of wake-ups.

use prec_format::{
    Regs, Sample, StackEnd, StackNote, TaskName, WakerContext, WakeupNote, context, misc,
};

use super::Emitter;

impl Emitter<'_> {
    /// Gives out the wake-up that a tracepoint's `sample` tells of, as a sample of `event`. Only a
    /// recorded task that may be the waker keeps its user stack, or its dump.
    pub fn wakeup(
        &mut self,
        event: usize,
        sample: &Sample<'_>,
        mut note: WakeupNote,
        name_of_outsider: impl FnOnce() -> TaskName,
    ) {
        if self.is_paused {
            return;
        }
        let is_interrupt = note.context == WakerContext::HardInterrupt
            || note.context == WakerContext::SoftInterrupt && sample.tid <= 0;
        if !is_interrupt && (sample.tid <= 0 || self.resolver.pid_of(sample.tid).is_none()) {
            note.outsider = Some(name_of_outsider());
        }
        let raw = note.to_raw();
        let mut made = Sample {
            event,
            id: 0,
            period: 1,
            raw: &raw,
            ..*sample
        };
        let is_unwound = StackNote::from_misc(sample.misc).is_some();
        let has_dumps = crate::events::has_dump(&self.resolver.codec().events()[event]);
        let has_stack = is_unwound || has_dumps && !sample.stack_user.is_empty();
        let mut chain = Vec::new();
        if is_interrupt || note.outsider.is_some() || !has_stack {
            let is_user = |&it: &u64| it == context::USER || it == context::USER_DEFERRED;
            chain.extend(sample.callchain.iter().take_while(|it| !is_user(it)));
            let mut mode = misc::KERNEL;
            // perf names address 0 "[unknown]", but shows no frame at all for an empty chain.
            if chain.is_empty() {
                (chain, mode) = (vec![context::USER, 0], misc::USER);
            }
            let mut end = StackEnd::NotTaken;
            if is_interrupt {
                (made.pid, made.tid, end) = (0, 0, StackEnd::NoUserStack);
            }
            made.misc = StackNote::new(end).into_misc(mode);
            (made.callchain, made.regs_user, made.stack_user) =
                (chain[..].into(), Regs::default(), &[]);
        }
        match self.resolver.sample(&made, None, self.sink) {
            Ok(()) => self.summary.saw_sample_at(made.time),
            Err(_) => self.summary.malformed += 1,
        }
    }
}
