//! From a `Method*` to a name and a line table.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::layout::SourceFile;
use super::object::{Object, as_pointer, pointer_at};
use super::stream::Stream;
use super::text;
use super::unloading::Unloaded;
use super::vm::{Miss, View, lock};
use crate::{Frame, Function, FunctionId, Language};

const HAS_LINE_TABLE: u64 = 1;
const MAX_CACHED_BYTES: usize = 64 << 20;
/// Annotations are elsewhere, so a `ConstMethod` is little more than 64 KiB of code and its tables.
const MAX_TABLE_BYTES: u64 = 1 << 18;

#[derive(PartialEq, Eq)]
pub(super) struct Method {
    function: FunctionId,
    /// The addresses of its bytecodes. A native method has none.
    pub code: Range<u64>,
    lines: Vec<(u16, u16)>,
}

impl Method {
    /// Without an index, the method is being entered or left.
    pub fn frame(&self, bci: Option<u64>) -> Frame {
        let bci = bci.unwrap_or(0);
        let started = self.lines.partition_point(|it| u64::from(it.0) <= bci);
        let line = self.lines[..started].last().map(|it| it.1.into());
        Frame::new(self.function, line)
    }
}

#[derive(Clone)]
struct Entry {
    method: Arc<Method>,
    read_at: u64,
    /// A count of unloaded classes at which it was alive. Freed memory keeps its contents.
    unloaded: Option<u64>,
    /// Samples up to this time may have had another method at the address.
    doubtful_until: u64,
    has_replaced_another: bool,
    /// Its loader has lived through an unloading, if there was any.
    has_lasting_loader: bool,
}

#[derive(Default)]
pub(super) struct Methods {
    by_address: FxHashMap<u64, Entry>,
    bytes: usize,
}

pub(super) struct Class {
    pub name: String,
    loader: u64,
}

impl View<'_> {
    /// The method that was at `address` at the time of the sample, which must `fit` its frame.
    pub fn method(self, address: u64, fits: impl Fn(&Method) -> bool) -> Result<Arc<Method>, Miss> {
        let unloaded = self.unloaded();
        let known = lock(&self.vm.methods).by_address.get(&address).cloned();
        let sampled = self.when.sampled;
        let is_current = |it: &Entry| {
            let is_untouched = unloaded.counts_all() && it.unloaded == unloaded.count;
            sampled <= it.read_at || is_untouched && fits(&it.method)
        };
        let is_likely_left = |it: &Entry| {
            it.unloaded == unloaded.count && it.has_lasting_loader && !it.has_replaced_another
        };
        let entry = match known {
            Some(entry) if is_current(&entry) => entry,
            known => (self.reread_method(address, known.as_ref(), unloaded))
                .or(known.filter(is_likely_left))
                .ok_or(Miss::Unreadable)?,
        };
        let is_sure = sampled > entry.doubtful_until && fits(&entry.method);
        is_sure.then_some(entry.method).ok_or(Miss::Replaced)
    }

    fn reread_method(self, address: u64, old: Option<&Entry>, unloaded: Unloaded) -> Option<Entry> {
        let (method, class) = self.read_method(address)?;
        let changed_by = self.unloaded_now().changed_by;
        let alive_since = self.loader_alive_since(class.loader, changed_by);
        let doubtful_until = match old {
            Some(old) if *old.method == method => old.doubtful_until,
            // The change itself is then the only sign.
            Some(_) if !unloaded.counts_all() => self.when.now,
            Some(_) => changed_by,
            None => changed_by.min(alive_since),
        };
        let has_replaced_another =
            old.is_some_and(|it| it.has_replaced_another || *it.method != method);
        let entry = Entry {
            method: Arc::new(method),
            read_at: self.when.now,
            unloaded: unloaded.count.filter(|_| changed_by < self.when.sampled),
            doubtful_until,
            has_replaced_another,
            has_lasting_loader: changed_by == 0 || alive_since < changed_by,
        };
        let mut methods = lock(&self.vm.methods);
        if methods.bytes > MAX_CACHED_BYTES {
            *methods = Methods::default();
        }
        if old.is_none_or(|it| it.method != entry.method) {
            methods.bytes += 2 * size_of::<Entry>() + size_of_val(&entry.method.lines[..]);
        }
        methods.by_address.insert(address, entry.clone());
        Some(entry)
    }

    fn read_method(self, address: u64) -> Option<(Method, Class)> {
        let (layout, memory) = (&self.vm.layout.method, self.memory);
        let member = as_pointer(address)? + layout.const_method.offset as u64;
        let header = Object::read(
            memory,
            pointer_at(memory, member)?,
            layout.const_method_size,
        )?;
        let pool = Object::read(memory, header.pointer(layout.pool)?, layout.pool_size)?;
        let constant = |index: u64| {
            let length = u64::try_from(pool.int(layout.pool_length)?).ok()?;
            let slot = (1..length).contains(&index).then(|| 8 * index)?;
            // Older JVMs keep a flag in the lowest bit.
            self.symbol(pointer_at(memory, pool.address + layout.pool_size as u64 + slot)? & !1)
        };
        let name = constant(header.unsigned(layout.name_index)?)?;
        let parameters = text::parameters(&constant(header.unsigned(layout.signature_index)?)?)?;
        let (class, holder) = self.read_class(pool.pointer(layout.pool_holder)?)?;
        let file = match layout.source_file {
            SourceFile::InClass(index) => holder.unsigned(index)?,
            SourceFile::InPool(index) => pool.unsigned(index)?,
        };
        // The intrinsics of method handles have a pool of their own, with only name and signature.
        let file = constant(file).map(|it| text::source_path(&class.name, &it));
        let file = file.unwrap_or_default();

        let start = header.address + layout.const_method_size as u64;
        let code = start..start + u64::from(header.unsigned(layout.code_size)? as u16);
        let end = header.address + 8 * u64::try_from(header.int(layout.total_words)?).ok()?;
        let mut lines = Vec::new();
        if header.unsigned(layout.flags)? & HAS_LINE_TABLE != 0 {
            let len = end.checked_sub(code.end)?.min(MAX_TABLE_BYTES);
            let tables = memory.bytes(code.end, len as usize)?;
            lines = Stream::new(&tables, self.vm.layout.encoding).line_table()?;
        }
        let start_line = lines.iter().map(|it| it.1).min().unwrap_or(0);
        let name = format!("{}.{name}", text::class_name(&class.name));
        let mut function = Function::new(Language::Java, name, file, start_line.into());
        function.parameters = parameters;
        let method = Method {
            function: self.vm.functions.id(function),
            code,
            lines,
        };
        Some((method, class))
    }

    pub fn read_class(self, address: u64) -> Option<(Class, Object)> {
        let layout = &self.vm.layout.method;
        let object = Object::read(self.memory, address, layout.class_size)?;
        let class = Class {
            name: self.symbol(object.pointer(layout.class_name)?)?,
            loader: object.pointer(layout.class_loader)?,
        };
        Some((class, object))
    }

    fn symbol(self, address: u64) -> Option<String> {
        /// Nearly all fit, and so take one read.
        const FIRST_READ: usize = 192;
        let layout = &self.vm.layout.method;
        let mut bytes = vec![0; FIRST_READ];
        let len = self.memory.read(address, &mut bytes);
        bytes.truncate(len);
        let mut symbol = Object { address, bytes };
        let end = layout.symbol_body + usize::from(symbol.unsigned(layout.symbol_length)? as u16);
        if end > len {
            symbol = Object::read(self.memory, address, end)?;
        }
        text::decode(&symbol.bytes[layout.symbol_body..end])
    }
}
