//! Build ids, and the entries that tie them to paths.

use std::fmt;

use crate::bytes::{Cursor, Sink, until_nul};
use crate::misc;

/// The path that stands for the kernel in a table of build ids, and starts its mapping's name.
pub const KERNEL_NAME: &str = "[kernel.kallsyms]";

/// A GNU build id, of at most the 20 bytes that the format holds.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct BuildId {
    bytes: [u8; Self::MAX_LEN],
    len: u8,
}

impl BuildId {
    pub(crate) const MAX_LEN: usize = 20;

    /// Keeps the first 20 bytes, as perf does.
    pub fn new(id: &[u8]) -> Self {
        let len = id.len().min(Self::MAX_LEN);
        let mut bytes = [0; Self::MAX_LEN];
        bytes[..len].copy_from_slice(&id[..len]);
        Self {
            bytes,
            len: len as u8,
        }
    }

    pub(crate) fn from_padded(padded: &[u8], len: u8) -> Self {
        Self::new(padded.get(..len.into()).unwrap_or(padded))
    }

    /// The id.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// Whether a file whose build id is `id` is this build.
    ///
    /// Before 5.11 perf stored no length, so a shorter id comes padded with zeros.
    pub fn matches(&self, id: &[u8]) -> bool {
        !id.is_empty() && self.bytes == Self::new(id).bytes
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = self.as_bytes().iter();
        bytes.try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The build id that a mapped file had when it was recorded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct BuildIdEntry {
    /// [`misc::KERNEL`] or [`misc::USER`], or their guest forms.
    pub misc: u16,
    /// The machine: -1 for the host, else a guest's pid.
    pub pid: i32,
    /// The build id.
    pub id: BuildId,
    /// The path as mappings give it, or [`KERNEL_NAME`].
    pub path: Vec<u8>,
}

impl BuildIdEntry {
    pub(crate) fn parse(misc: u16, body: &mut Cursor<'_>) -> Option<Self> {
        let pid = body.i32()?;
        let (id, len) = (body.take(BuildId::MAX_LEN)?, body.take(4)?[0]);
        let sized = misc & misc::BUILD_ID_SIZE != 0;
        Some(Self {
            misc: misc & !misc::BUILD_ID_SIZE,
            pid,
            id: BuildId::from_padded(id, if sized { len } else { u8::MAX }),
            path: until_nul(body.rest).to_vec(),
        })
    }

    /// A full-length id goes without its length: it may be a padded one, and perf allows for that
    /// only when no length is given.
    pub(crate) fn stored_misc(&self) -> u16 {
        match self.id.as_bytes().len() {
            BuildId::MAX_LEN => self.misc & !misc::BUILD_ID_SIZE,
            _ => self.misc | misc::BUILD_ID_SIZE,
        }
    }

    pub(crate) fn write(&self, sink: &mut Sink<'_>) {
        sink.i32(self.pid);
        sink.fixed(self.id.as_bytes(), BuildId::MAX_LEN);
        sink.fixed(&[self.id.len], 4);
        sink.c_string(&self.path);
    }
}
