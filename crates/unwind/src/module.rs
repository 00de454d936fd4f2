//! One ELF file, and the unwind tables found in it so far.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::arch::Arch;
use crate::cfi::{self, Description, Detail};
use crate::elf::{ElfAddress, Functions, Layout, ModuleError};
use crate::go;
use crate::trace::Text;

/// The contents of a file, usually a mapping of it.
pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

type DebugFileSource = Box<dyn Fn() -> Option<Bytes> + Send + Sync>;

/// An executable or shared library, shared by all the processes that map it.
///
/// Making one reads only the headers. The bytes need not be trusted, and may change.
pub struct Module {
    image: Bytes,
    pub(crate) layout: Layout,
    /// Every byte of every module ever made has a number of its own, which keys the caches.
    pub(crate) first_key: u64,
    pub(crate) size: u64,
    eh_frame: OnceLock<Option<cfi::Table>>,
    debug_frame: OnceLock<Option<cfi::Table>>,
    functions: OnceLock<Functions>,
    go_table: OnceLock<Option<go::Table>>,
    go_sites: OnceLock<go::Sites>,
    debug_file_source: Option<DebugFileSource>,
    debug_file: OnceLock<Option<Box<Module>>>,
}

impl Module {
    /// Reads the headers of an ELF image.
    pub fn new(image: Bytes) -> Result<Self, ModuleError> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
        let bytes = (*image).as_ref();
        let size = bytes.len() as u64;
        Ok(Self {
            layout: Layout::parse(bytes)?,
            first_key: NEXT_KEY.fetch_add(size, Ordering::Relaxed),
            size,
            image,
            eh_frame: OnceLock::new(),
            debug_frame: OnceLock::new(),
            functions: OnceLock::new(),
            go_table: OnceLock::new(),
            go_sites: OnceLock::new(),
            debug_file_source: None,
            debug_file: OnceLock::new(),
        })
    }

    /// Names a source for the separate debug file. It is called at most once, and only when the
    /// image itself does not describe some address.
    #[must_use]
    pub fn with_debug_file(
        mut self,
        source: impl Fn() -> Option<Bytes> + Send + Sync + 'static,
    ) -> Self {
        self.debug_file_source = Some(Box::new(source));
        self
    }

    /// The architecture of its code.
    pub fn arch(&self) -> Arch {
        self.layout.arch
    }

    fn bytes(&self) -> &[u8] {
        (*self.image).as_ref()
    }

    /// What `.eh_frame` says about `address`.
    pub(crate) fn eh_frame(&self, address: ElfAddress, detail: Detail) -> Option<Description> {
        let find = || cfi::find_eh_frame(self.bytes(), &self.layout);
        let table = self.eh_frame.get_or_init(find).as_ref()?;
        table.describe(self.bytes(), address, detail)
    }

    /// What `.debug_frame` says about `address`, here or in the debug file.
    pub(crate) fn debug_frame(&self, address: ElfAddress, detail: Detail) -> Option<Description> {
        let find = || cfi::find_debug_frame(self.bytes(), self.arch());
        let table = self.debug_frame.get_or_init(find).as_ref();
        let own = table.and_then(|table| table.describe(self.bytes(), address, detail));
        own.or_else(|| self.debug_file()?.debug_frame(address, detail))
    }

    /// The executable segment that holds `address`.
    pub(crate) fn text(&self, address: ElfAddress) -> Option<Text<'_>> {
        self.layout.text(self.bytes(), address)
    }

    /// The function that a symbol, here or in the debug file, places around `address`.
    pub(crate) fn function(&self, address: ElfAddress) -> Option<Range<u64>> {
        let functions = self.functions.get_or_init(|| Functions::read(self.bytes()));
        let own = functions.around(address);
        own.or_else(|| self.debug_file()?.function(address))
    }

    /// Its Go code, if it has any.
    pub(crate) fn go(&self) -> Option<go::Binary<'_>> {
        let (image, layout) = (self.bytes(), &self.layout);
        let find = || go::Table::find(image, layout);
        let table = self.go_table.get_or_init(find).as_ref()?;
        Some(go::Binary {
            image,
            layout,
            table,
        })
    }

    /// The return address of a call that switched to Go's system stack, if `site` identifies it.
    pub(crate) fn resolve_go_site(&self, site: &go::Site) -> Option<ElfAddress> {
        let binary = self.go()?;
        let sites = self.go_sites.get_or_init(|| go::Sites::find(&binary));
        sites.resolve(&binary, site)
    }

    fn debug_file(&self) -> Option<&Module> {
        let load = || {
            let file = Self::new(self.debug_file_source.as_ref()?()?).ok()?;
            (file.arch() == self.arch()).then(|| Box::new(file))
        };
        self.debug_file.get_or_init(load).as_deref()
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("arch", &self.arch())
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
