//! The one row that a stack counts for, where running and waiting share a table.

use crate::Style;
use crate::label::Label;
use crate::profile::{Profile, State};
use crate::query::Stack;
use crate::wait_kind::WaitKind;
use crate::wait_stack::split_frames;

/// A function that runs, or a function of the program's that waits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Hotspot {
    /// A function, or why there is none.
    pub function: Result<u32, String>,
    pub wait: Option<WaitKind>,
}

impl Hotspot {
    pub fn of(stack: Stack<'_>) -> Self {
        let (function, wait) = match stack.state() {
            // Where a thread stood when it lost its CPU is not the cause.
            State::Waiting(WaitKind::Preempted | WaitKind::Runnable) => {
                let function = Err("[waiting for a CPU]".into());
                return Self {
                    function,
                    wait: Some(WaitKind::Runnable),
                };
            }
            State::Waiting(kind) => {
                let frames: Vec<_> = stack.raw_frames().collect();
                let (kernel, runtime, program) = split_frames(&stack.profile.code, &frames);
                // A kernel thread's frames all end in the scheduler.
                let fallback = runtime
                    .first()
                    .or(kernel.iter().rev().nth(3))
                    .or(kernel.first());
                (
                    program.first().or(fallback).map(|it| it.function),
                    Some(kind),
                )
            }
            _ => (
                stack
                    .raw_frames()
                    .find(|it| !it.inlined)
                    .map(|it| it.function),
                None,
            ),
        };
        let function = function.ok_or_else(|| Label::reason(stack, &Style::default()).text);
        Self { function, wait }
    }

    pub fn name<'a>(&'a self, profile: &'a Profile) -> &'a str {
        match &self.function {
            Ok(function) => &profile.code.functions[*function].name,
            Err(why) => why,
        }
    }

    pub fn binary<'a>(&self, profile: &'a Profile) -> &'a str {
        (self.function.as_ref()).map_or("", |&it| profile.code.binary_of(it).name())
    }

    pub fn state(&self) -> &'static str {
        self.wait.map_or("running", WaitKind::name)
    }
}
