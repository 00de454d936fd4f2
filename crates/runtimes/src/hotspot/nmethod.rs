//! A compiled method, and the scopes that say what was inlined into it.

use super::blob::MAX_BLOB_SIZE;
use super::emulate::Code;
use super::layout::Place;
use super::object::Object;
use super::stream::{Encoding, Stream};
use super::vm::View;

/// The compilers stop at about 15, but for method handles, which are always inlined.
const MAX_INLINE_DEPTH: usize = 256;
/// In instructions.
const MAX_LOOKAHEAD: usize = 256;

pub(super) struct Nmethod {
    /// Null once its class is unloaded.
    pub method: u64,
    /// The wrapper of a native method, which keeps a frame pointer and has no scopes.
    pub is_native: bool,
    /// Where its stubs start, after the code proper.
    pub stubs: u64,
    /// Where in its frame the return address is kept once that leads to a deoptimisation handler.
    pub original_pc_offset: i32,
    deopt_handlers: [Option<u64>; 2],
    /// Addresses, ascending, and where their innermost scope is in `scopes`.
    pc_descs: Vec<(u64, u32)>,
    scopes: Vec<u8>,
    metadata: Vec<u8>,
}

/// One method of an inlining chain.
pub(super) struct Scope {
    pub method: u64,
    /// `None` while it is being entered.
    pub bci: Option<u64>,
}

impl Nmethod {
    pub fn bytes(&self) -> usize {
        size_of_val(&self.pc_descs[..]) + self.scopes.len() + self.metadata.len()
    }

    pub fn is_deopt_handler(&self, pc: u64) -> bool {
        self.deopt_handlers.contains(&Some(pc))
    }

    /// That is so after each call of Java or of the VM, and at each safepoint poll.
    pub fn has_scope_at(&self, pc: u64) -> bool {
        self.pc_descs.binary_search_by_key(&pc, |it| it.0).is_ok()
    }

    /// The chain for an instruction that has none of its own, innermost first.
    ///
    /// The next chain by address may be that of a rare path, which the compilers put after the
    /// return. Where the method returns first, only the method itself is left.
    pub fn scopes_near(&self, pc: u64, code: &Code, encoding: Encoding) -> Option<Vec<Scope>> {
        let mut path = code.likely_path(pc);
        let ahead = path
            .by_ref()
            .take(MAX_LOOKAHEAD)
            .find(|&it| self.has_scope_at(it));
        let next = self.pc_descs.partition_point(|it| it.0 <= pc);
        let far_ahead = || path.next().and(self.pc_descs.get(next)).map(|it| it.0);
        if let Some(at) = ahead.or_else(far_ahead) {
            return self.scopes_at(at, encoding);
        }
        let behind = self.pc_descs[..next].last().map_or(pc, |it| it.0);
        Some(
            self.scopes_at(behind, encoding)?
                .pop()
                .into_iter()
                .collect(),
        )
    }

    /// The chain at `pc`, innermost first. It is empty if there is none.
    pub fn scopes_at(&self, pc: u64, encoding: Encoding) -> Option<Vec<Scope>> {
        let index = self.pc_descs.binary_search_by_key(&pc, |it| it.0);
        let (mut offset, mut chain) = (index.map_or(0, |it| self.pc_descs[it].1), Vec::new());
        while offset != 0 {
            if chain.len() == MAX_INLINE_DEPTH {
                return None;
            }
            let mut stream = Stream::new(self.scopes.get(offset as usize..)?, encoding);
            offset = stream.unsigned()?;
            let index = stream.unsigned()?.checked_sub(1)? as usize;
            chain.push(Scope {
                method: u64::from_le_bytes(*self.metadata.get(8 * index..)?.first_chunk()?),
                bci: u64::from(stream.unsigned()?).checked_sub(1),
            });
        }
        let is_own = chain.last().is_none_or(|it| it.method == self.method);
        is_own.then_some(chain)
    }
}

impl View<'_> {
    pub fn read_nmethod(self, blob: &Object, code: &Code, is_native: bool) -> Option<Nmethod> {
        let layout = &self.vm.layout.nmethod;
        let mut nmethod = Nmethod {
            method: blob.unsigned(layout.method)?,
            is_native,
            stubs: layout.stubs.locate(blob)?,
            original_pc_offset: blob.int(layout.original_pc_offset)?,
            deopt_handlers: [None; 2],
            pc_descs: Vec::new(),
            scopes: Vec::new(),
            metadata: Vec::new(),
        };
        if is_native {
            return Some(nmethod);
        }
        nmethod.deopt_handlers = layout.deopt_handlers.map(|it| it.locate(blob));
        nmethod.scopes = self.table(blob, layout.scopes)?;
        nmethod.metadata = self.table(blob, layout.metadata)?;
        let pc_descs = Object {
            address: 0,
            bytes: self.table(blob, layout.pc_descs)?,
        };
        for index in 0..pc_descs.bytes.len() / layout.pc_desc_size {
            let [pc, scope] = [layout.pc_desc_pc, layout.pc_desc_scope].map(|mut field| {
                field.offset += index * layout.pc_desc_size;
                u32::try_from(pc_descs.int(field)?).ok()
            });
            // The first and the last are sentinels.
            if let (Some(pc), Some(scope @ 1..)) = (pc, scope) {
                nmethod.pc_descs.push((code.start + u64::from(pc), scope));
            }
        }
        nmethod
            .pc_descs
            .is_sorted_by_key(|it| it.0)
            .then_some(nmethod)
    }

    fn table(self, blob: &Object, [start, end]: [Place; 2]) -> Option<Vec<u8>> {
        let start = start.locate(blob)?;
        let len =
            (end.locate(blob)?.checked_sub(start)).filter(|&it| it <= MAX_BLOB_SIZE)? as usize;
        let within = start.checked_sub(blob.address);
        match within.and_then(|at| blob.bytes.get(at as usize..)?.get(..len)) {
            Some(bytes) => Some(bytes.to_vec()),
            None => self.memory.bytes(start, len),
        }
    }
}
