//! Adding up the profiles of different recordings, once their frames have names.

use crate::intern::{Interner, PathId};
use crate::profile::{Frame, Function, Location, Profile};
use crate::{Error, Options, View};

impl Options {
    /// Fails unless profiles that are read with these options can be [added](Profile::add).
    #[doc(hidden)]
    pub fn check_addable(&self) -> Result<(), Error> {
        let is_sum = matches!(
            self.view,
            None | Some(View::Cpu | View::OffCpu | View::Wall)
        );
        (is_sum && !self.timeline && !self.page)
            .then_some(())
            .ok_or(Error::SeveralRecordings)
    }
}

impl Profile {
    /// Adds the stacks of another recording. What was known about the causes of waits is dropped.
    #[doc(hidden)]
    pub fn add(&mut self, mut other: Self) -> Result<(), Error> {
        let describe = |it: &Self| match it.view {
            View::Cpu => it.metadata.event.clone(),
            _ => format!("{} with waits", it.metadata.event),
        };
        // cpu-clock and task-clock both measure time.
        let event =
            |it: &Self| (!it.metadata.event_is_clock).then(|| it.metadata.base_event.clone());
        if (self.view, self.unit, event(self)) != (other.view, other.unit, event(&other)) {
            return Err(Error::DifferentEvents(describe(self), describe(&other)));
        }
        if self.unit == crate::query::Unit::Samples
            && self.metadata.interval != other.metadata.interval
        {
            return Err(Error::DifferentRates);
        }
        let first_location = self.code.locations.len() as u32;
        self.add_code(&other);
        let mut paths = vec![PathId::EMPTY];
        for (callers, at) in other.stacks.all().filter_map(|it| other.stacks.split(it)) {
            paths.push(
                self.stacks
                    .push(paths[callers.index()], first_location + at),
            );
        }
        let first_thread = self.threads.len() as u32;
        self.threads.extend(other.threads);
        let rows = other.tracks.iter_mut().flat_map(|it| &mut it.rows);
        for entry in rows.map(|it| &mut it.entry).chain(&mut other.entries) {
            (entry.thread, entry.stack) = (first_thread + entry.thread, paths[entry.stack.index()]);
        }
        self.entries.extend(other.entries);
        self.tracks.extend(other.tracks);
        self.code.built.extend(other.code.built);
        let (ours, theirs) = (&mut self.metadata, other.metadata);
        ours.duration = ours.duration.saturating_add(theirs.duration);
        ours.has_stacks |= theirs.has_stacks;
        ours.wall_clock = ours.wall_clock.min(theirs.wall_clock);
        ours.command
            .take_if(|it| Some(&*it) != theirs.command.as_ref());
        ours.machine
            .take_if(|it| Some(&*it) != theirs.machine.as_ref());
        // Each loss counts, even if another recording has had the same.
        let is_new = |it: &String| it.contains(" lost ") || !self.notes.contains(it);
        let notes: Vec<_> = other.notes.into_iter().filter(is_new).collect();
        self.notes.extend(notes);
        self.causes = Default::default();
        Ok(())
    }

    /// Puts a note ahead of the others.
    #[doc(hidden)]
    pub fn add_note(&mut self, note: String) {
        self.notes.insert(0, note);
    }

    fn add_code(&mut self, other: &Self) {
        let (code, theirs) = (&mut self.code, &other.code);
        let mut binaries = Interner::default();
        for binary in code.binaries.drain(..) {
            binaries.intern(binary);
        }
        let mut frame = |frame: &Frame| {
            let function = &theirs.functions[frame.function];
            let binary = binaries.intern(theirs.binary_of(frame.function).clone());
            let file =
                |(file, line): (u32, u32)| (code.files.intern(theirs.files[file].clone()), line);
            Frame {
                source: frame.source.map(file),
                function: code.functions.intern(Function {
                    binary,
                    ..function.clone()
                }),
                ..*frame
            }
        };
        code.locations
            .extend(theirs.locations.iter().map(|it| Location {
                offset: it.offset,
                frames: it.frames.iter().map(&mut frame).collect(),
            }));
        code.binaries = binaries.to_vec();
    }
}
