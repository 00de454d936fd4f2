//! Names, files and lines, from a `SharedFunctionInfo` and its `Script`.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::objects::{Fields, Objects, Tagged};
use super::tables::{self, Position};
use crate::{Frame, Function, FunctionId, Functions, Language};

/// Where a `SharedFunctionInfo` has its bytecode or its baseline code.
const SHARED_DATA: u64 = 8;

/// The file of a script that has none.
const EVAL: &str = "<eval>";

/// A source file, or the text of an `eval`.
pub(super) struct Script {
    /// No other script of its heap ever has it.
    pub id: i32,
    file: String,
    /// The number of the first line.
    first_line: i64,
    /// The offset at which each line starts. It is empty without the source.
    line_starts: Vec<u32>,
}

impl Script {
    const SOURCE: u64 = 8;
    const NAME: u64 = 16;
    const LINE_OFFSET: u64 = 24;
    const ID: u64 = 64;
    /// From a comment `//# sourceURL=`.
    const SOURCE_URL: u64 = 112;

    fn read(objects: &Objects<'_>, script: Tagged, fields: &Fields) -> Option<Self> {
        const MAX_UNITS: u32 = 64 << 20;
        const MAX_LINES: usize = 4 << 20;
        let source = fields.tagged(Self::SOURCE)?;
        let (mut line_starts, mut offset, mut previous) = (vec![0], 0, 0);
        objects.for_each_unit(source, MAX_UNITS, |unit| {
            offset += 1;
            if matches!(unit, 0x0a | 0x0d | 0x2028 | 0x2029) && line_starts.len() < MAX_LINES {
                if (previous, unit) == (0x0d, 0x0a) {
                    line_starts.pop();
                }
                line_starts.push(offset);
            }
            previous = unit;
        })?;
        if offset == 0 || offset == MAX_UNITS || line_starts.len() == MAX_LINES {
            line_starts = Vec::new();
        }
        let mut file = objects.text(fields.tagged(Self::NAME)?)?;
        if file.is_empty() {
            file = objects.text(fields.tagged(Self::SOURCE_URL)?)?;
        }
        // Young strings move at every minor collection.
        let again = objects.of_type(script, fields.instance_type)?;
        let is_same = |offset| again.tagged(offset) == fields.tagged(offset);
        let has_stayed = [Self::SOURCE, Self::NAME, Self::ID]
            .into_iter()
            .all(is_same);
        has_stayed.then_some(Self {
            id: fields.tagged(Self::ID)?.signed()?,
            file: path_of(file),
            first_line: i64::from(fields.tagged(Self::LINE_OFFSET)?.signed()?) + 1,
            line_starts,
        })
    }

    fn line(&self, offset: u32) -> Option<u32> {
        let index = (self.line_starts.partition_point(|&it| it <= offset)).checked_sub(1)?;
        u32::try_from(self.first_line + index as i64)
            .ok()
            .filter(|&it| it > 0)
    }

    /// From 1, or 0 without the source.
    fn column(&self, offset: u32) -> u32 {
        let earlier = &self.line_starts[..self.line_starts.partition_point(|&it| it <= offset)];
        earlier.last().map_or(0, |start| offset - start + 1)
    }

    pub fn is_eval(&self) -> bool {
        self.file == EVAL
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.file.len() + size_of_val(&*self.line_starts)
    }
}

/// An ES module is named by its URL, and what `eval` runs is not named at all.
fn path_of(name: String) -> String {
    match name.strip_prefix("file://") {
        Some(path) => percent_encoding::percent_decode_str(path)
            .decode_utf8_lossy()
            .into(),
        None if name.is_empty() => EVAL.into(),
        None => name,
    }
}

/// A function as it was written, which all its closures and all its code share.
pub(super) struct Shared {
    pub object: Tagged,
    pub id: FunctionId,
    pub script: Arc<Script>,
    /// Its part of the script.
    range: RangeInclusive<u32>,
    pub bytecode: Option<Tagged>,
}

impl Shared {
    pub fn frame(&self, position: Option<Position>) -> Frame {
        let offset = position.and_then(Position::script_offset);
        let offset = offset.filter(|it| self.range.contains(it));
        Frame::new(self.id, offset.and_then(|it| self.script.line(it)))
    }
}

/// The scripts of one heap that have been read before.
pub(super) trait Scripts {
    fn get(&self, id: i32) -> Option<Arc<Script>>;
    fn insert(&self, script: Arc<Script>);
}

/// Reads the functions of one heap.
pub(super) struct Sources<'a> {
    pub objects: &'a Objects<'a>,
    pub scripts: &'a dyn Scripts,
    pub functions: &'a Functions,
}

impl Sources<'_> {
    /// The bytecode that a `SharedFunctionInfo` has now.
    pub fn bytecode_of(&self, shared: Tagged) -> Option<Tagged> {
        let fields = self
            .objects
            .of_type(shared, self.objects.layout.types.shared)?;
        self.bytecode_in(fields.tagged(SHARED_DATA)?)
    }

    /// `data` is bytecode, or baseline code, or the interpreter's data for a function.
    pub fn bytecode_in(&self, mut data: Tagged) -> Option<Tagged> {
        let layout = self.objects.layout;
        for _ in 0..3 {
            let fields = self.objects.any(data)?;
            data = match fields.instance_type {
                it if it == layout.types.bytecode => return Some(data),
                it if it == layout.types.code => fields.tagged(layout.version.code_data)?,
                _ => fields.tagged(8)?,
            };
        }
        None
    }

    /// The positions of a `BytecodeArray`, if V8 has collected them.
    pub fn positions(&self, bytecode: Tagged) -> Option<Vec<(u32, Position)>> {
        let version = &self.objects.layout.version;
        let table = self.objects.field(bytecode, version.bytecode_positions)?;
        // It may be `undefined`, whose NaN reads as a length beyond the limit.
        tables::positions(&self.objects.bytes(table)?, version.has_position_flags)
    }

    /// `object` is a `SharedFunctionInfo`, or a wrapper of one.
    pub fn shared(&self, mut object: Tagged) -> Option<Shared> {
        let (objects, layout) = (self.objects, self.objects.layout);
        let mut fields = objects.any(object)?;
        if fields.instance_type != layout.types.shared {
            object = fields.tagged(8)?;
            fields = objects.of_type(object, layout.types.shared)?;
        }
        let (name, range) = self.scope(fields.tagged(layout.version.shared_scope_info)?)?;
        let script = self.script(fields.tagged(layout.version.shared_script)?)?;
        let name = if name.is_empty() {
            "(anonymous)".into()
        } else {
            name
        };
        let start_line = script.line(*range.start()).unwrap_or(0);
        let mut function =
            Function::new(Language::JavaScript, name, script.file.clone(), start_line);
        function.start_column = script.column(*range.start());
        Some(Shared {
            object,
            id: self.functions.id(function),
            script,
            range,
            bytecode: self.bytecode_in(fields.tagged(SHARED_DATA)?),
        })
    }

    fn script(&self, mut object: Tagged) -> Option<Arc<Script>> {
        const DEBUG_INFO_SCRIPT: u64 = 24;
        let (objects, script_type) = (self.objects, self.objects.layout.types.script);
        let mut fields = objects.any(object)?;
        // In node 20, coverage and breakpoints put a `DebugInfo` in between.
        if fields.instance_type != script_type {
            object = fields.tagged(DEBUG_INFO_SCRIPT)?;
            fields = objects.of_type(object, script_type)?;
        }
        (self.scripts.get(fields.tagged(Script::ID)?.signed()?)).or_else(|| {
            let script = Arc::new(Script::read(objects, object, &fields)?);
            self.scripts.insert(script.clone());
            Some(script)
        })
    }

    /// The name and the source range in a `ScopeInfo`. Its flags say which of its parts exist.
    fn scope(&self, scope: Tagged) -> Option<(String, RangeInclusive<u32>)> {
        const HAS_CLASS_VARIABLE: u32 = 1 << 10;
        const HAS_FUNCTION_VARIABLE: u32 = 3 << 12;
        const HAS_INFERRED_NAME: u32 = 1 << 14;
        const MODULE_KINDS: [u32; 2] = [1, 2];
        const MEMBERS_INITIALIZER: u32 = 24;
        const STATIC_INITIALIZER: u32 = 25;
        // The names of more are kept in one hash table.
        const MAX_LISTED_LOCALS: u64 = 74;
        let (objects, layout) = (self.objects, self.objects.layout);
        let fields = objects.of_type(scope, layout.types.scope_info)?;
        let (flags, first_local) = match layout.version.has_range_before_locals {
            true => (fields.u32(8)?, 6),
            false => (fields.tagged(8)?.unsigned()?, 4),
        };
        let (has, kind) = (|flag| flags & flag != 0, flags >> 17 & 31);
        let has_count =
            layout.version.has_module_count_before_locals && MODULE_KINDS.contains(&kind);
        let first_local = first_local + u64::from(has_count);
        let slot =
            |index: u64| (fields.tagged(8 * index)).or_else(|| objects.field(scope, 8 * index));
        let locals = u64::from(slot(3)?.unsigned()?);
        let local_names = if locals > MAX_LISTED_LOCALS {
            1
        } else {
            locals
        };
        let mut next = first_local + local_names + locals + u64::from(has(HAS_CLASS_VARIABLE));
        // Newer versions give these the name of their class, which the constructor has too.
        let mut name = String::from(match kind {
            MEMBERS_INITIALIZER => "<instance_members_initializer>",
            STATIC_INITIALIZER => "<static_initializer>",
            _ => "",
        });
        for (flag, slots) in [(HAS_FUNCTION_VARIABLE, 2), (HAS_INFERRED_NAME, 1)] {
            if has(flag) {
                if name.is_empty() {
                    name = objects.text(slot(next)?)?;
                }
                next += slots;
            }
        }
        let range = if layout.version.has_range_before_locals {
            4
        } else {
            next
        };
        Some((
            name,
            slot(range)?.unsigned()?..=slot(range + 1)?.unsigned()?,
        ))
    }
}
