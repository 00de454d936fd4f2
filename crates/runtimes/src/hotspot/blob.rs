//! A piece of generated code, copied whole so that it outlasts its process.

use std::ops::Range;

use super::emulate::Code;
use super::interpreter::Interpreter;
use super::nmethod::Nmethod;
use super::object::{Object, c_string};
use super::stubs::{Stub, StubKind};
use super::vm::View;

/// The largest is the interpreter, at a few hundred kilobytes.
pub(super) const MAX_BLOB_SIZE: u64 = 8 << 20;

pub(super) struct Blob {
    /// From its header on.
    pub range: Range<u64>,
    pub code: Code,
    /// In bytes, with the return address.
    pub frame_size: u64,
    pub kind: Kind,
    identity: Identity,
}

pub(super) enum Kind {
    Interpreter(Interpreter),
    Method(Nmethod),
    Stub(Stub),
}

/// What tells a blob from a later one in its place.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    name: u64,
    size: u64,
    compile_id: Option<u64>,
}

impl Blob {
    pub fn is_same(&self, other: &Self) -> bool {
        self.range == other.range && self.identity == other.identity
    }

    /// Roughly, in prec's memory.
    pub fn bytes(&self) -> usize {
        let tables = match &self.kind {
            Kind::Method(it) => it.bytes(),
            Kind::Stub(it) => it.bytes(),
            Kind::Interpreter(_) => self.code.bytes.len(),
        };
        size_of::<Self>() + self.code.bytes.len() + tables
    }

    /// Whether a call, or the JVM in its stead, can have left `pc` on the stack.
    pub fn is_return_address(&self, pc: u64) -> bool {
        match &self.kind {
            // It pushes the addresses that methods return to by hand.
            Kind::Interpreter(_) => true,
            Kind::Method(it) if it.has_scope_at(pc) || it.is_deopt_handler(pc) => true,
            Kind::Stub(it) if it.kind == StubKind::Routines => true,
            _ => self.code.follows_call(pc),
        }
    }
}

impl View<'_> {
    /// `block` is the start of its block in the heap.
    pub fn read_blob(self, block: u64) -> Option<Blob> {
        let layout = &self.vm.layout.blob;
        let header = self.read_header(block, layout.header_size)??;
        let name = c_string(self.memory, header.pointer(layout.name)?)?;
        let size = (header.unsigned(layout.size)).filter(|&it| it <= MAX_BLOB_SIZE)?;
        let whole = Object::read(self.memory, header.address, size as usize)?;
        let range = whole.address..whole.address + size;
        let [start, end] = layout.code.map(|it| it.locate(&whole));
        let within = |at: Option<u64>| Some(at?.checked_sub(range.start)? as usize);
        let code = Code {
            start: start?,
            bytes: whole.bytes.get(within(start)?..within(end)?)?.into(),
        };
        let kind = match &*name {
            "nmethod" => Kind::Method(self.read_nmethod(&whole, &code, false)?),
            "native nmethod" => Kind::Method(self.read_nmethod(&whole, &code, true)?),
            "Interpreter" => Kind::Interpreter(self.read_interpreter(&whole, &code)?),
            "" => return None,
            _ => Kind::Stub(self.read_stub(&name, &whole, &range)),
        };
        let blob = Blob {
            identity: self.identity(&whole, &kind)?,
            frame_size: 8 * u64::try_from(whole.int(layout.frame_size)?).unwrap_or(0),
            range,
            code,
            kind,
        };
        // Its tables took further reads, during which it may have been freed.
        (self.has_changed(&blob) != Some(true)).then_some(blob)
    }

    /// `None` if the process is gone.
    pub fn has_changed(self, blob: &Blob) -> Option<bool> {
        let layout = &self.vm.layout;
        let size = match blob.kind {
            Kind::Method(_) => layout.nmethod.header_size,
            _ => layout.blob.header_size,
        };
        let header = self.read_header(blob.range.start - layout.heap.block_size as u64, size);
        header.map(|it| it.and_then(|it| self.identity(&it, &blob.kind)) != Some(blob.identity))
    }

    /// The inner `None` is for a block that is free.
    fn read_header(self, block: u64, size: usize) -> Option<Option<Object>> {
        let layout = &self.vm.layout.heap;
        let mut block = Object::read(self.memory, block, layout.block_size + size)?;
        let is_used = block.unsigned(layout.block_is_used) == Some(1);
        Some(is_used.then(|| Object {
            address: block.address + layout.block_size as u64,
            bytes: block.bytes.split_off(layout.block_size),
        }))
    }

    fn identity(self, header: &Object, kind: &Kind) -> Option<Identity> {
        let layout = &self.vm.layout;
        let compile_id = header.unsigned(layout.nmethod.compile_id);
        Some(Identity {
            name: header.unsigned(layout.blob.name)?,
            size: header.unsigned(layout.blob.size)?,
            compile_id: compile_id.filter(|_| matches!(kind, Kind::Method(_))),
        })
    }
}
