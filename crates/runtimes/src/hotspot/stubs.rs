//! Generated code that is neither a method nor the interpreter.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{FileHeader64, SHT_SYMTAB};
use object::read::elf::{FileHeader, Sym};

use super::object::{Field, Object, c_string, pointer_at};
use super::structs::Pages;
use super::vm::View;
use crate::FunctionId;

/// A JVM has a few hundred.
const MAX_ROUTINES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StubKind {
    /// It leaves the stack alone, and jumps on or returns. More is added to such blobs over time.
    Frameless,
    /// It moves arguments between the interpreter's convention and compiled code's, and jumps on.
    Adapter,
    /// It replaces its caller's frame by interpreted ones.
    Deoptimizer,
    /// It calls into the VM, with a frame of the blob's size.
    Runtime,
    /// Many routines in one blob, such as those for copying arrays.
    Routines,
    Other,
}

pub(super) struct Stub {
    pub kind: StubKind,
    name: FunctionId,
    routines: Vec<(Range<u64>, FunctionId)>,
}

impl Stub {
    pub fn name_at(&self, address: u64) -> FunctionId {
        let routine = self.routines.iter().find(|it| it.0.contains(&address));
        routine.map_or(self.name, |it| it.1)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.routines[..])
    }
}

/// The address of the list of routines. It is not exported, but JDKs keep their symbol table.
pub(super) fn find_list(image: &[u8]) -> Option<u64> {
    let sections = FileHeader64::<LE>::parse(image).ok()?.sections(LE, image);
    let symbols = sections.ok()?.symbols(LE, image, SHT_SYMTAB).ok()?;
    let mut pointers = symbols.iter().filter(|it| it.st_size(LE) == 8);
    let list = pointers.find(|it| {
        (symbols.symbol_name(LE, it)).is_ok_and(|name| name == b"_ZN12StubCodeDesc5_listE")
    });
    Some(list?.st_value(LE))
}

impl View<'_> {
    pub fn read_stub(self, name: &str, blob: &Object, range: &Range<u64>) -> Stub {
        let kind = match name {
            "vtable chunks" | "InlineCacheBuffer" | "native signature handlers" => {
                StubKind::Frameless
            }
            "I2C/C2I adapters" | "MethodHandles adapters" => StubKind::Adapter,
            "DeoptimizationBlob" | "UncommonTrapBlob" => StubKind::Deoptimizer,
            _ if name.starts_with("StubRoutines") => StubKind::Routines,
            _ if blob.pointer(self.vm.layout.blob.oop_maps).is_some() => StubKind::Runtime,
            _ => StubKind::Other,
        };
        let mut routines = Vec::new();
        if kind == StubKind::Routines {
            self.read_routines(range, &mut routines);
        }
        Stub {
            kind,
            name: self.vm.stub(name),
            routines,
        }
    }

    /// The JVM does not describe `StubCodeDesc`. It has a link, a group and a name, in JDK 8 an
    /// index, and then the bounds.
    fn read_routines(
        self,
        blob: &Range<u64>,
        all: &mut Vec<(Range<u64>, FunctionId)>,
    ) -> Option<()> {
        let memory = &Pages::new(self.memory);
        let mut next = pointer_at(memory, self.vm.stub_list?)?;
        for _ in 0..MAX_ROUTINES {
            let routine = Object::read(memory, next, 48)?;
            let word = |index: usize| routine.pointer(Field::word(8 * index));
            let bounds = [3, 4]
                .into_iter()
                .filter_map(|at| Some(word(at)?..word(at + 1)?));
            let mut own = bounds.filter(|it| blob.contains(&it.start) && it.end <= blob.end);
            if let Some(range) = own.next() {
                all.push((range, self.vm.stub(&c_string(memory, word(2)?)?)));
            }
            next = word(0)?;
        }
        None
    }
}
