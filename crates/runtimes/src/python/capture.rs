//! What is read of a thread at the moment of its sample. `python.bpf.c` has the same structures.

use super::code::CodeId;
use super::layout::Layout;
use crate::Memory;

const FRAMES: u64 = 1;
const CODE: u64 = 2;
const MORE: u64 = 0;
const WHOLE: u64 = 1;
const BROKEN: u64 = 2;
/// Up to 3.10, in the anchor of a frame that is not executing bytecode.
pub(super) const PAUSED: u64 = 1;
const FRAMES_PER_CAPTURE: usize = 1024;
/// The room for a code object, its name, its file's name and its line table.
const BLOCK_SIZES: [usize; 4] = [256, 512, 512, 24 << 10];

/// One frame of the chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RawFrame {
    /// Its address is 0 for a shim.
    pub code: CodeId,
    pub instruction: u64,
    /// Up to 3.10 the frame's own address. Later 0, or an address in the native frame that evaluates
    /// this frame and those before it.
    pub anchor: u64,
}

impl RawFrame {
    /// It is starting, returning or being traced, or it is a generator that passes on a `throw()`.
    /// Only the last has no native frame.
    pub fn is_paused(&self) -> bool {
        self.anchor & PAUSED != 0
    }
}

/// The frames of a thread, innermost first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Chain {
    pub frames: Vec<RawFrame>,
    /// The thread's id in its own namespace, or 0.
    pub native_id: u64,
    pub is_whole: bool,
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes)
}

fn take<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (head, rest) = bytes.split_at_checked(8 * N)?;
    let mut words = words(head);
    Some((std::array::from_fn(|_| words.next().unwrap_or(0)), rest))
}

fn bytes_of(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_ne_bytes).collect()
}

impl Chain {
    /// `None` if no capture has frames of the interpreter whose list is at `interpreters`.
    pub fn of(captures: &[&[u8]], interpreters: u64) -> Option<Self> {
        let mut chain = None;
        for (head, mut rest) in captures.iter().filter_map(|it| take(it)) {
            let [kind, list, native_id, status] = head;
            if (kind, list) != (FRAMES, interpreters) {
                continue;
            }
            let chain = chain.get_or_insert_with(Self::default);
            (chain.native_id, chain.is_whole) = (native_id, status == WHOLE);
            while let Some(([address, instruction, fingerprint, anchor], after)) = take(rest) {
                let code = CodeId {
                    address,
                    fingerprint,
                };
                chain.frames.push(RawFrame {
                    code,
                    instruction,
                    anchor,
                });
                rest = after;
            }
        }
        chain
    }

    pub fn has_paused_frames(&self) -> bool {
        self.frames.iter().any(RawFrame::is_paused)
    }

    pub fn to_captures(&self, interpreters: u64) -> Vec<Vec<u8>> {
        let head = |status| [FRAMES, interpreters, self.native_id, status];
        let words = |it: &RawFrame| {
            [
                it.code.address,
                it.instruction,
                it.code.fingerprint,
                it.anchor,
            ]
        };
        let parts = self.frames.chunks(FRAMES_PER_CAPTURE);
        let parts =
            parts.map(|it| bytes_of(head(MORE).into_iter().chain(it.iter().flat_map(words))));
        parts
            .chain([bytes_of(head(if self.is_whole { WHOLE } else { BROKEN }))])
            .collect()
    }
}

/// A copy of a code object and of what it points to.
pub(super) struct Definition<'a> {
    pub id: CodeId,
    blocks: [(u64, &'a [u8]); 4],
}

impl<'a> Definition<'a> {
    pub fn of(capture: &'a [u8]) -> Option<Self> {
        let ([CODE, fingerprint], rest) = take(capture)? else {
            return None;
        };
        let (places, mut rest) = take::<8>(rest)?;
        let mut blocks = [(0, &[][..]); 4];
        for ((block, &[address, size]), room) in
            blocks.iter_mut().zip(places.as_chunks().0).zip(BLOCK_SIZES)
        {
            *block = (address, rest.get(..usize::try_from(size).ok()?.min(room))?);
            rest = rest.get(room..).unwrap_or_default();
        }
        let id = CodeId {
            address: places[0],
            fingerprint,
        };
        Some(Self { id, blocks })
    }

    /// Makes the capture, for a code object that cannot go away meanwhile.
    pub fn capture(layout: &Layout, memory: &dyn Memory, id: CodeId) -> Vec<u8> {
        let word = |object: u64, offset| memory.u64(object.wrapping_add(offset)).unwrap_or(0);
        let [name, file, table] =
            [layout.name, layout.file, layout.table].map(|it| word(id.address, it));
        let mut sizes = BLOCK_SIZES;
        sizes[3] = (word(table, layout.length).min(sizes[3] as u64) + layout.length + 16)
            .next_multiple_of(8) as usize;
        let (mut head, mut bytes) = (vec![CODE, id.fingerprint], Vec::new());
        for (address, size) in [id.address, name, file, table].into_iter().zip(sizes) {
            let start = bytes.len();
            bytes.resize(start + size, 0);
            head.extend([address, memory.read(address, &mut bytes[start..]) as u64]);
        }
        [bytes_of(head), bytes].concat()
    }
}

impl Memory for Definition<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let found = self.blocks.iter().find_map(|(start, bytes)| {
            let rest = bytes.get(usize::try_from(address.checked_sub(*start)?).ok()?..)?;
            rest.get(..buffer.len())
        });
        found.map_or(0, |bytes| {
            buffer.copy_from_slice(bytes);
            bytes.len()
        })
    }
}
