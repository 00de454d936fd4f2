//! The functions, files and lines at an address of Go code, as Go's own tracebacks give them.

use super::module_data::ModuleData;
use super::table::{Function, Table, Version, number};
use crate::elf::Layout;

/// Inlining in real programs is a few dozen levels deep.
const MAX_DEPTH: usize = 256;
/// The most code whose tables are decoded for one address, over all levels of inlining.
const MAX_DECODED: u64 = 16 << 20;
/// So many inlined calls must make sense for an address to be taken as `gofunc`.
const CHECKED_CALLS: usize = 64;

/// The names in a Go program's own tables, which stripping leaves in. Go 1.18 or later.
pub struct GoSymbols<'a> {
    image: &'a [u8],
    table: Table,
    /// From `gofunc` on, where the trees of inlined calls are.
    function_data: Option<&'a [u8]>,
    wrapper_id: Option<u8>,
}

/// A Go function that is active at an address.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GoFrame<'a> {
    /// Its name, as the compiler spells it.
    pub name: &'a [u8],
    /// The source file of the address, or of the call to the next inlined function.
    pub file: Option<&'a [u8]>,
    /// The line in that file.
    pub line: Option<u32>,
    /// The line of its `func` keyword, from Go 1.20.
    pub start_line: Option<u32>,
    /// It only passes a call on, and Go's own profiles leave it out.
    pub is_wrapper: bool,
}

/// The answer of [`GoSymbols::frames`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GoFrames<'a> {
    /// The function that holds the address, then those inlined there. Never empty.
    pub frames: Vec<GoFrame<'a>>,
    /// A file or a line could not be read. If the inlined calls could not, there is one frame.
    pub is_damaged: bool,
}

/// An entry of a function's tree of inlined calls.
struct InlinedCall<'a> {
    name: &'a [u8],
    id: u8,
    start_line: Option<u32>,
    /// The offset in the function of an instruction that has the position of the call.
    call_site: u64,
}

impl<'a> GoSymbols<'a> {
    /// Finds the tables in an ELF image, which need not be trusted.
    pub fn new(image: &'a [u8]) -> Option<Self> {
        let layout = Layout::parse(image).ok()?;
        let table = Table::find(image, &layout)?;
        // The number differs between versions, but this function has always had it.
        let mut functions = table.all(image);
        let wrapper = functions.find(|function| function.name == b"runtime.deferreturn");
        drop(functions);
        let module = ModuleData::find(image, &layout, table.address, table.text_size(image)?);
        let mut symbols = Self {
            image,
            table,
            function_data: None,
            wrapper_id: wrapper.and_then(|it| it.id()).filter(|&id| id != 0),
        };
        symbols.function_data = (module.iter().flat_map(ModuleData::gofunc_candidates))
            .filter_map(|address| image.get(layout.range_from(address)?))
            .find(|data| symbols.is_function_data(data));
        Some(symbols)
    }

    /// Whether an ELF image has Go code, so that [`new`](Self::new) fails only for tables that are
    /// damaged or of an unknown version.
    pub fn are_expected_in(image: &[u8]) -> bool {
        Table::is_expected(image)
    }

    /// What is at the ELF address `address`, if that is Go code.
    pub fn frames(&self, address: u64) -> Option<GoFrames<'a>> {
        let function = self.table.around(self.image, address)?;
        let offset = address.checked_sub(function.range.start)?;
        if function.line(offset).is_none() && function.is_foreign(offset) {
            return None;
        }
        let own = GoFrame {
            name: function.full_name().filter(|name| !name.is_empty())?,
            file: None,
            line: None,
            start_line: function.start_line(),
            is_wrapper: self.wrapper_id.is_some() && function.id() == self.wrapper_id,
        };
        let frames = self.with_inlined(&function, offset, own);
        let frames = frames.unwrap_or_else(|| vec![own]);
        Some(GoFrames {
            is_damaged: (frames.iter()).any(|it| it.file.is_none() || it.line.is_none()),
            frames,
        })
    }

    /// Whether damage may be why `address` has no [frames](Self::frames).
    pub fn has_lost(&self, address: u64) -> bool {
        let function_at = |address| self.table.around(self.image, address);
        let is_in_text = |address| self.table.spans(self.image, address);
        match function_at(address) {
            _ if !is_in_text(address) => false,
            // If the next function's start is wrong, its code looks like this one's padding.
            Some(it) if it.is_foreign(address.wrapping_sub(it.range.start)) => {
                is_in_text(it.range.end) && function_at(it.range.end).is_none()
            }
            _ => true,
        }
    }

    fn with_inlined(
        &self,
        function: &Function<'a>,
        mut offset: u64,
        own: GoFrame<'a>,
    ) -> Option<Vec<GoFrame<'a>>> {
        let (mut frames, mut budget) = (Vec::new(), MAX_DECODED);
        while frames.len() < MAX_DEPTH {
            budget = budget.checked_sub(offset)?;
            let (file, line) = (function.file(offset), function.line(offset));
            let Ok(index) = usize::try_from(function.inlined_call(offset)?) else {
                frames.push(GoFrame { file, line, ..own });
                frames.reverse();
                return Some(frames);
            };
            let call = self.inlined_call(self.function_data?, function, index)?;
            frames.push(GoFrame {
                name: call.name,
                file,
                line,
                start_line: call.start_line,
                is_wrapper: Some(call.id) == self.wrapper_id,
            });
            offset = call.call_site;
        }
        None
    }

    fn inlined_call(
        &self,
        data: &[u8],
        function: &Function<'a>,
        index: usize,
    ) -> Option<InlinedCall<'a>> {
        let (size, id, name, call_site, start_line) = match self.table.version {
            Version::Go118 => (20, 2, 12, 16, None),
            Version::Go120 => (16, 0, 4, 8, Some(12)),
        };
        let tree = data.get(function.inline_tree()?..)?;
        let entry = tree.get(index.checked_mul(size)?..)?.get(..size)?;
        let call = InlinedCall {
            name: (self.table).name(self.image, number(entry, name, 4)? as usize)?,
            id: entry[id],
            start_line: start_line
                .and_then(|at| number(entry, at, 4)?.try_into().ok())
                .filter(|&line| line != 0),
            call_site: number(entry, call_site, 4)?,
        };
        // A caller is in the tree before its callees.
        let caller = function.inlined_call(call.call_site)?;
        (!call.name.is_empty() && i64::from(caller) < index as i64).then_some(call)
    }

    /// No version number says which field of `moduledata` is `gofunc`, so each is tried. In other
    /// data, entries do not lead to the starts of names and to calls outside all inlined code.
    fn is_function_data(&self, data: &[u8]) -> bool {
        let functions = self.table.all(self.image);
        let with_tree = functions.filter(|function| function.inline_tree().is_some());
        let calls: Option<Vec<_>> = with_tree
            .take(CHECKED_CALLS)
            .map(|function| self.inlined_call(data, &function, 0))
            .collect();
        // Zeros would pass as calls of the first function.
        calls.is_some_and(|calls| calls.iter().any(|call| call.call_site != 0))
    }
}
