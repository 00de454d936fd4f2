//! Names every site that the profile's stacks hold, and says what could not be named.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::SystemTime;

use prec_format::{FileId, KERNEL_NAME};
use prec_pipeline::mapped::{WallClock, listed_name, wanted};
use prec_symbols::names::{
    self, Detail, Gap, KernelMissing, KernelModule, KernelNames, Place, RecordedKernel,
    escape_control_chars,
};
use prec_symbols::{BuildId, Finder, Inode, Missing};
use prec_util::human::{counted, percent};
use rustc_hash::FxHashMap;

use super::kernel::module_name;
use super::named;
use super::programs::Program;
use super::sites::{Sites, Source};
use crate::intern::{Interner, Paths};
use crate::profile::{Binary, BinaryKind, Code, Entry, Frame, Function, GoFrame, Location};

const MAX_LISTED: usize = 5;

/// What is known about the binaries of a recording.
pub(super) struct Namer<'a> {
    pub(super) finder: &'a Finder,
    pub(super) sites: &'a Sites,
    pub(super) kernel: RecordedKernel,
    /// By recorded path.
    pub(super) build_ids: FxHashMap<Vec<u8>, BuildId>,
    pub(super) detail: Detail,
    pub(super) wall_clock: Option<WallClock>,
    /// The recording has its own note on why generated code lacks names.
    pub(super) is_jit_explained: bool,
}

/// The sites of one source.
#[derive(Default)]
struct Batch {
    source: u32,
    sites: Vec<u32>,
    offsets: Vec<u64>,
    /// Empty if nothing could be named.
    places: Vec<Place>,
    /// Why some have no name, and what to do about it.
    advice: Option<String>,
    bad_dwarf: bool,
    gaps: Vec<Gap>,
    /// Why the names may be those of a later file.
    doubt: Option<&'static str>,
    modified: Option<SystemTime>,
}

/// The named code, with notes on what may be wrong in it.
pub(super) struct Named {
    pub code: Code,
    pub kernel_doubt: Option<String>,
    pub missing: MissingNames,
    pub notes: Vec<String>,
}

/// The sites without a name.
#[derive(Default)]
pub(super) struct MissingNames {
    /// A binary, and what to do about it.
    problems: Interner<(u32, String)>,
    problem_at: FxHashMap<u32, usize>,
}

impl Namer<'_> {
    /// Names the code that `entries` refer to.
    pub(super) fn name(
        &self,
        stacks: &Paths,
        entries: &[&[Entry]],
        program: Option<&Program>,
    ) -> Result<Named, KernelMissing> {
        let mut batches = self.batches(stacks, entries);
        let kernel_doubt = self.look_up(&mut batches)?;
        self.tell_apart(&mut batches);

        let mut code = Code::default();
        code.locations
            .resize_with(self.sites.len(), Location::default);
        let mut binaries = Interner::default();
        let mut notes = Vec::new();
        let mut doubted = BTreeMap::<_, BTreeSet<_>>::new();
        for batch in &batches {
            let source = self.sites.source(batch.source);
            if let &Source::Runtime(language) = source {
                let (functions, addresses) = (&self.sites.functions, (language, &*batch.offsets));
                let frames =
                    named::frames(functions, addresses, self.detail, &mut code, &mut binaries);
                for (&site, frame) in batch.sites.iter().zip(frames) {
                    code.locations[site as usize].frames = vec![frame];
                }
                continue;
            }
            let binary = binaries.intern(self.binary(source));
            for (index, (&site, &offset)) in batch.sites.iter().zip(&batch.offsets).enumerate() {
                let unnamed = |into| self.unnamed(source, &binaries[binary], offset, into);
                let frames = frames(&mut code, binary, batch.places.get(index), unnamed);
                code.locations[site as usize] = Location { offset, frames };
            }
            code.built
                .extend(batch.modified.map(|it| (binaries[binary].clone(), it)));
            if let Some(why) = batch.doubt {
                let path = binaries[binary].path.clone();
                doubted.entry(why).or_default().insert(path);
            }
            if batch.bad_dwarf {
                let path = &binaries[binary].path;
                notes.push(format!(
                    "Some DWARF of {path} is malformed, so inlined frames are missing there."
                ));
            }
            for gap in &batch.gaps {
                let note = gap_note(&binaries[binary].path, gap);
                if !notes.contains(&note) {
                    notes.push(note);
                }
            }
        }
        notes.extend(doubted.into_iter().map(|(why, paths)| {
            format!(
                "Names in {} are wrong if the file was overwritten after it ran: no build id was recorded, and {why}.",
                listed(paths.into_iter().collect())
            )
        }));
        code.program = program.map(|(path, id)| binaries.intern(self.file(path, *id)));
        code.binaries = binaries.to_vec();
        Ok(Named {
            missing: MissingNames::new(&code, &batches),
            code,
            kernel_doubt,
            notes,
        })
    }

    fn batches(&self, stacks: &Paths, entries: &[&[Entry]]) -> Vec<Batch> {
        let mut used = vec![false; self.sites.len()];
        for entry in entries.iter().copied().flatten() {
            stacks
                .backwards(entry.stack)
                .for_each(|site| used[site as usize] = true);
        }
        let mut batches = BTreeMap::<u32, Batch>::new();
        for (number, _) in (0..).zip(used).filter(|&(_, is_used)| is_used) {
            let site = self.sites.get(number);
            let batch = batches.entry(site.source).or_default();
            batch.source = site.source;
            batch.sites.push(number);
            batch.offsets.push(site.offset);
        }
        batches.into_values().collect()
    }

    /// Binaries are independent and their DWARF is slow, so each core takes the next one. Returns
    /// any doubt about the kernel's symbols.
    fn look_up(&self, batches: &mut [Batch]) -> Result<Option<String>, KernelMissing> {
        const MAX_WORKERS: usize = 8;
        let is_file =
            |batch: &&mut Batch| matches!(self.sites.source(batch.source), Source::File { .. });
        let (mut files, others): (Vec<_>, Vec<_>) = batches.iter_mut().partition(is_file);
        files.sort_by_key(|batch| batch.offsets.len());
        let workers = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = workers.min(MAX_WORKERS).min(files.len());
        let queue = Mutex::new(files);
        let work = || {
            let next = || queue.lock().ok()?.pop();
            std::iter::from_fn(next).for_each(|batch| self.name_file(batch));
        };
        std::thread::scope(|scope| {
            let spawn = |_: &usize| {
                std::thread::Builder::new()
                    .spawn_scoped(scope, work)
                    .is_ok()
            };
            let started = (0..workers).filter(spawn).count();
            let result = self.name_others(others);
            if started == 0 {
                work();
            }
            result
        })
    }

    /// A binary has a batch for each way in which it was mapped, and all need the same names.
    fn tell_apart(&self, batches: &mut [Batch]) {
        let mut by_binary = FxHashMap::<_, Vec<_>>::default();
        for batch in batches {
            let binary = self.binary(self.sites.source(batch.source));
            by_binary.entry(binary).or_default().push(&mut batch.places);
        }
        for places in by_binary.into_values() {
            names::tell_apart(places.into_iter().flatten());
        }
    }

    fn build_id(&self, path: &[u8], in_record: Option<BuildId>) -> Option<BuildId> {
        in_record.or_else(|| self.build_ids.get(path).copied())
    }

    fn name_file(&self, batch: &mut Batch) {
        let Source::File {
            path,
            id,
            mapped,
            is_low,
        } = self.sites.source(batch.source)
        else {
            return;
        };
        let (mut wanted, address) = (wanted(path, *id), if *is_low { 0 } else { u64::MAX });
        wanted.build_id = self.build_id(listed_name(path, address), wanted.build_id);
        wanted.range = Some(address..address);
        let time = self.wall_clock.zip(self.sites.first_mapped(id));
        wanted.mapped_at = time.map(|(clock, time)| clock.at(time));
        let is_lost = wanted
            .inode
            .is_some_and(|it| it.generation == Inode::OVERWRITTEN);
        match self
            .finder
            .name_offsets(&wanted, mapped.clone(), &batch.offsets, self.detail)
        {
            Ok(mut found) => {
                let lacks_names =
                    (found.places.iter()).any(|it| matches!(it, Place::Unnamed { .. }));
                // One note is enough for one cause.
                let blames_go = lacks_names && found.gaps.contains(&Gap::GoTables);
                found.gaps.retain(|gap| !blames_go || *gap != Gap::GoTables);
                batch.advice = Some(match found.source {
                    _ if blames_go => format!("{}.", Gap::GoTables),
                    _ if path == b"[vdso]" => "the kernel exports only its entry points.".into(),
                    names::Source::Exports => {
                        "the symbols were stripped. Install debug packages, or set DEBUGINFOD_URLS."
                            .into()
                    }
                    _ => "no symbol covers the code.".into(),
                });
                (batch.doubt, batch.gaps, batch.modified) =
                    (found.doubt, found.gaps, found.modified);
                (batch.places, batch.bad_dwarf) = (found.places, found.bad_dwarf);
            }
            Err(why) => {
                let fix = match (&why, wanted.build_id) {
                    (Missing::Replaced, _) => "If it is a copy of that file, pass --symfs /".into(),
                    (Missing::Changed, _) if is_lost => {
                        "Record again, with a pause between its run and the change".into()
                    }
                    (Missing::Changed, _) => "If its contents are the same, pass --symfs /".into(),
                    (Missing::NotFound, Some(id)) => {
                        format!("Put build {id} under --symfs DIR, or set DEBUGINFOD_URLS")
                    }
                    (_, Some(_)) => {
                        "Put the recorded build under --symfs DIR, or set DEBUGINFOD_URLS".into()
                    }
                    (_, None) => "Put the recorded file under --symfs DIR".into(),
                };
                batch.advice = Some(format!(
                    "{}. {fix}.",
                    escape_control_chars(why.to_string().as_bytes())
                ));
            }
        }
    }

    fn name_others(&self, batches: Vec<&mut Batch>) -> Result<Option<String>, KernelMissing> {
        let mut kernel = None;
        for batch in batches {
            let source = self.sites.source(batch.source);
            if kernel.is_none() && matches!(source, Source::Kernel | Source::Module { .. }) {
                kernel = Some(KernelNames::new(self.finder, &self.kernel)?);
            }
            let named = |name: &str| Place::function(name.to_owned());
            let places = match (source, &mut kernel) {
                (Source::Kernel, Some(kernel)) => kernel.name_kernel(&batch.offsets, self.detail),
                (
                    Source::Module {
                        path,
                        build_id,
                        range,
                    },
                    Some(kernel),
                ) => {
                    let build_id = self.build_id(path, *build_id);
                    let module = KernelModule::new(module_name(path), build_id, range.clone());
                    kernel.name_module(&module, &batch.offsets)
                }
                (Source::KernelMade(name), _) => Ok(vec![named(name); batch.offsets.len()]),
                (Source::Jit, _) => Ok(batch
                    .offsets
                    .iter()
                    .map(|&n| named(self.sites.jit_name(n)))
                    .collect()),
                (
                    Source::UnnamedJit {
                        has_file: false, ..
                    },
                    _,
                ) if self.is_jit_explained => continue,
                (
                    &Source::UnnamedJit {
                        has_file,
                        malformed_lines,
                    },
                    _,
                ) => {
                    batch.advice = Some(match has_file {
                        true if malformed_lines > 0 => format!(
                            "the runtime's map file does not cover the code, and has {} other than START SIZE NAME in ASCII or UTF-8.",
                            counted(malformed_lines, "line")
                        ),
                        true => "the runtime's map file does not cover the code.".into(),
                        false => "there is no /tmp/perf-PID.map or jitdump. prec record names Python, Java and JavaScript \
                            itself, if it unwinds while recording. Otherwise run node with --perf-basic-prof, \
                            java with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit, or Python with -X perf.".into(),
                    });
                    continue;
                }
                _ => continue,
            };
            match places {
                Ok(places) => batch.places = places,
                Err(why) => {
                    let fix = match why {
                        KernelMissing::Hidden => "Run prec report as root",
                        _ => "Pass --kallsyms with the /proc/kallsyms of that boot",
                    };
                    batch.advice = Some(format!(
                        "{}. {fix}.",
                        escape_control_chars(why.to_string().as_bytes())
                    ));
                }
            }
        }
        Ok(kernel.and_then(|kernel| Some(escape_control_chars(kernel.doubt()?.as_bytes()))))
    }

    fn file(&self, path: &[u8], id: FileId) -> Binary {
        Binary {
            path: escape_control_chars(path),
            build_id: self.build_id(path, wanted(path, id).build_id),
            kind: BinaryKind::User,
        }
    }

    fn binary(&self, source: &Source) -> Binary {
        let (path, build_id, kind) = match source {
            Source::File { path, id, .. } => return self.file(path, *id),
            Source::Kernel => (KERNEL_NAME.into(), self.kernel.build_id, BinaryKind::Kernel),
            Source::Module { path, build_id, .. } => (
                format!("[{}]", module_name(path)),
                self.build_id(path, *build_id),
                BinaryKind::Kernel,
            ),
            Source::KernelMade(_) => ("[bpf]".into(), None, BinaryKind::Kernel),
            Source::Jit
            | Source::UnnamedJit { .. }
            | Source::PendingJit(_)
            | Source::Runtime(_) => ("[jit]".into(), None, BinaryKind::Jit),
            Source::Nowhere(name) => ((*name).into(), None, BinaryKind::User),
        };
        Binary {
            path,
            build_id,
            kind,
        }
    }

    /// The placeholder for a missing name: the binary, and an offset that can be looked up in the right
    /// build.
    fn unnamed(&self, source: &Source, binary: &Binary, offset: u64, into_function: u64) -> String {
        let anchor = self
            .kernel
            .anchor
            .as_ref()
            .map_or(0, |(_, address)| *address);
        let base = match source {
            // These addresses differ in each process, and would only scatter the profile.
            Source::UnnamedJit { .. } | Source::Nowhere(_) => return binary.name().to_owned(),
            Source::Kernel if offset >= anchor => anchor,
            Source::Module { range, .. } => range.start,
            _ if self.detail.lines => 0,
            _ => into_function,
        };
        format!("{}+{:#x}", binary.name(), offset.saturating_sub(base))
    }
}

impl MissingNames {
    fn new(code: &Code, batches: &[Batch]) -> Self {
        let mut problems = Interner::default();
        let mut problem_at = FxHashMap::default();
        for batch in batches {
            for (site, advice) in batch.sites.iter().zip(batch.advice.iter().cycle()) {
                let function = &code.functions[code.locations[*site as usize].frames[0].function];
                if !function.is_named {
                    problem_at.insert(
                        *site,
                        problems.intern((function.binary, advice.clone())) as usize,
                    );
                }
            }
        }
        Self {
            problems,
            problem_at,
        }
    }

    /// Notes on the binaries whose missing names matter most, each with the share of stacks affected.
    pub(super) fn notes(&self, code: &Code, stacks: &Paths, entries: &[Entry]) -> Vec<String> {
        let Self {
            problems,
            problem_at,
        } = self;
        // Each problem's weight, and the last entry that it was counted for.
        let mut costs = vec![(0u64, usize::MAX); problems.values().len()];
        for (index, entry) in entries.iter().enumerate() {
            for &problem in stacks
                .backwards(entry.stack)
                .filter_map(|site| problem_at.get(&site))
            {
                if costs[problem].1 != index {
                    costs[problem] = (costs[problem].0.saturating_add(entry.weight), index);
                }
            }
        }
        let total = entries
            .iter()
            .fold(0u64, |sum, entry| sum.saturating_add(entry.weight));
        let mut ranked: Vec<_> = problems.values().iter().zip(costs).collect();
        ranked.retain(|(_, (_, last_entry))| *last_entry != usize::MAX);
        ranked.sort_by_key(|(_, (weight, _))| Reverse(*weight));
        let mut by_advice: Vec<(&String, Vec<String>)> = Vec::new();
        for (&(binary, ref advice), (weight, _)) in ranked {
            let place = format!(
                "{} ({})",
                code.binaries[binary as usize].path,
                percent(weight, total)
            );
            match by_advice
                .iter_mut()
                .take(MAX_LISTED)
                .find(|(known, _)| *known == advice)
            {
                Some((_, places)) => places.push(place),
                None => by_advice.push((advice, vec![place])),
            }
        }
        let rest = by_advice.split_off(by_advice.len().min(MAX_LISTED));
        let note = |(advice, places)| format!("Names are missing in {}: {advice}", listed(places));
        let mut notes: Vec<String> = by_advice.into_iter().map(note).collect();
        if !rest.is_empty() {
            notes.push(format!(
                "Names are missing in {} more, each in fewer stacks.",
                rest.len()
            ));
        }
        notes
    }
}

fn gap_note(path: &str, gap: &Gap) -> String {
    match gap {
        Gap::GoTables => format!("Inlined frames or lines are missing in {path}: {gap}."),
        _ => format!(
            "Inlined frames are missing in {path}: {gap}. Put that build's .dwo or .dwp files beside the binary, or under --symfs DIR."
        ),
    }
}

fn listed(mut places: Vec<String>) -> String {
    match places.split_off(places.len().min(MAX_LISTED)).len() {
        0 => places.join(", "),
        more => format!("{} and {more} more", places.join(", ")),
    }
}

fn frames(
    code: &mut Code,
    binary: u32,
    place: Option<&Place>,
    unnamed: impl Fn(u64) -> String,
) -> Vec<Frame> {
    let into_function = match place {
        Some(Place::Named(frames)) => {
            let frame = |(depth, frame): (usize, &names::Frame)| Frame {
                function: code.functions.intern(Function {
                    name: frame.name.clone(),
                    is_named: true,
                    binary,
                }),
                inlined: depth > 0,
                start_line: frame.start_line.unwrap_or(0),
                go: frame.is_go.then_some(match frame.is_go_wrapper {
                    true => GoFrame::Wrapper,
                    false => GoFrame::Function,
                }),
                source: frame
                    .file
                    .clone()
                    .zip(frame.line)
                    .map(|(file, line)| (code.files.intern(file), line)),
            };
            return frames.iter().enumerate().map(frame).collect();
        }
        Some(Place::Unnamed { into_function }) => *into_function,
        None => 0,
    };
    let function = code.functions.intern(Function {
        name: unnamed(into_function),
        is_named: false,
        binary,
    });
    vec![Frame::of(function)]
}
