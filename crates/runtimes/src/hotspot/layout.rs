//! Where one JVM keeps what prec reads. The differences between versions are all here.

use std::ops::RangeInclusive;

use super::object::{Field, Object, as_pointer};
use super::stream::Encoding;
use super::structs::Structs;

pub(super) const VERSIONS: RangeInclusive<u32> = 8..=25;

pub(super) struct Layout {
    pub encoding: Encoding,
    /// The address of the variable that holds the return address of Java methods that C++ calls.
    pub call_stub_return: u64,
    /// The address of the flag that is set once an agent may redefine classes.
    pub can_redefine: Option<u64>,
    pub heap: HeapLayout,
    pub blob: BlobLayout,
    pub nmethod: NmethodLayout,
    pub interpreter: InterpreterLayout,
    pub method: MethodLayout,
    pub counters: Option<CounterLayout>,
}

impl Layout {
    pub fn of(structs: &Structs, version: u32) -> Option<Self> {
        Some(Self {
            encoding: match version {
                ..20 => Encoding::WithZeros,
                _ => Encoding::WithoutZeros,
            },
            call_stub_return: structs.address("StubRoutines::_call_stub_return_address")?,
            can_redefine: structs.address("JvmtiExport::_can_hotswap_or_post_breakpoint"),
            heap: HeapLayout::of(structs)?,
            blob: BlobLayout::of(structs)?,
            nmethod: NmethodLayout::of(structs)?,
            interpreter: InterpreterLayout::of(structs, version)?,
            method: MethodLayout::of(structs)?,
            counters: CounterLayout::of(structs),
        })
    }
}

/// An address that a blob's header gives: a pointer or the header's own address, plus offsets.
#[derive(Clone, Copy)]
pub(super) struct Place {
    base: Option<Field>,
    offsets: [Option<Field>; 2],
}

impl Place {
    fn pointer(field: Field) -> Self {
        Self {
            base: Some(field),
            offsets: [None; 2],
        }
    }

    fn offset(field: Field) -> Self {
        Self {
            base: None,
            offsets: [Some(field), None],
        }
    }

    fn plus(mut self, field: Field) -> Self {
        self.offsets[1] = Some(field);
        self
    }

    pub fn locate(self, header: &Object) -> Option<u64> {
        let mut address = (self.base).map_or(Some(header.address), |it| header.pointer(it))?;
        for field in self.offsets.into_iter().flatten() {
            address = address.checked_add_signed(header.int(field)?.into())?;
        }
        as_pointer(address)
    }
}

/// Between JDK 9 and 22, some offsets are pointers instead.
fn place(structs: &Structs, pointer: &str, offsets: &[&str]) -> Option<Place> {
    let pointer = structs.field(pointer).map(Place::pointer);
    pointer.or_else(|| structs.any_field(offsets).map(Place::offset))
}

pub(super) enum Heaps {
    /// The address of a pointer to it.
    One(u64),
    /// The address of a pointer to a `GrowableArray` of pointers.
    Several { array: u64, len: Field, data: Field },
}

pub(super) struct HeapLayout {
    pub heaps: Heaps,
    pub size: usize,
    pub start: Field,
    pub end: Field,
    pub segment_map: Field,
    pub log2_segment_size: Field,
    pub block_size: usize,
    pub block_is_used: Field,
}

impl HeapLayout {
    fn of(structs: &Structs) -> Option<Self> {
        let within = |space: &str, bound: &str| {
            let offset = structs.field(space)?.offset + structs.field(bound)?.offset;
            Some(Field::word(offset))
        };
        Some(Self {
            heaps: match structs.address("CodeCache::_heap") {
                Some(heap) => Heaps::One(heap),
                None => Heaps::Several {
                    array: structs.address("CodeCache::_heaps")?,
                    len: structs
                        .any_field(&["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?,
                    data: structs.field("GrowableArray<int>::_data")?,
                },
            },
            size: structs.size("CodeHeap")?,
            start: within("CodeHeap::_memory", "VirtualSpace::_low_boundary")?,
            end: within("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
            segment_map: within("CodeHeap::_segmap", "VirtualSpace::_low_boundary")?,
            log2_segment_size: structs.field("CodeHeap::_log2_segment_size")?,
            block_size: structs.size("HeapBlock")?,
            block_is_used: structs.field("HeapBlock::Header::_used")?,
        })
    }
}

pub(super) struct BlobLayout {
    pub header_size: usize,
    pub name: Field,
    pub size: Field,
    pub frame_size: Field,
    pub oop_maps: Field,
    pub code: [Place; 2],
}

impl BlobLayout {
    fn of(structs: &Structs) -> Option<Self> {
        Some(Self {
            header_size: structs.size("CodeBlob")?,
            name: structs.field("CodeBlob::_name")?,
            size: structs.field("CodeBlob::_size")?,
            frame_size: structs.field("CodeBlob::_frame_size")?,
            oop_maps: structs.field("CodeBlob::_oop_maps")?,
            code: [
                place(
                    structs,
                    "CodeBlob::_code_begin",
                    &["CodeBlob::_code_offset"],
                )?,
                place(structs, "CodeBlob::_code_end", &["CodeBlob::_data_offset"])?,
            ],
        })
    }
}

pub(super) struct NmethodLayout {
    pub header_size: usize,
    pub method: Field,
    pub compile_id: Field,
    pub original_pc_offset: Field,
    pub stubs: Place,
    pub deopt_handlers: [Place; 2],
    pub metadata: [Place; 2],
    pub scopes: [Place; 2],
    pub pc_descs: [Place; 2],
    pub pc_desc_size: usize,
    pub pc_desc_pc: Field,
    pub pc_desc_scope: Field,
}

impl NmethodLayout {
    fn of(structs: &Structs) -> Option<Self> {
        let field = |name: &str| structs.field(&format!("nmethod::{name}"));
        let offset = |name: &str| field(name).map(Place::offset);
        let (metadata, scopes, pc_descs);
        // JDK 23 moved the debug information out of the code cache, and 25 the metadata.
        if let Some(data) = field("_immutable_data").map(Place::pointer) {
            let scopes_begin = data.plus(field("_scopes_data_offset")?);
            pc_descs = [data.plus(field("_scopes_pcs_offset")?), scopes_begin];
            scopes = [scopes_begin, data.plus(field("_immutable_data_size")?)];
            let blob = |name: &str| structs.field(&format!("CodeBlob::{name}"));
            metadata = match blob("_mutable_data").map(Place::pointer) {
                Some(data) => [
                    data.plus(blob("_relocation_size")?),
                    data.plus(blob("_mutable_data_size")?),
                ],
                None => [
                    Place::offset(blob("_data_offset")?).plus(field("_metadata_offset")?),
                    Place::offset(blob("_size")?),
                ],
            };
        } else {
            let pointer = "CompiledMethod::_scopes_data_begin";
            let scopes_begin = place(structs, pointer, &["nmethod::_scopes_data_offset"])?;
            metadata = [offset("_metadata_offset")?, scopes_begin];
            scopes = [scopes_begin, offset("_scopes_pcs_offset")?];
            pc_descs = [scopes[1], offset("_dependencies_offset")?];
        }
        Some(Self {
            header_size: structs.size("nmethod")?,
            method: structs.any_field(&["nmethod::_method", "CompiledMethod::_method"])?,
            compile_id: field("_compile_id")?,
            original_pc_offset: field("_orig_pc_offset")?,
            stubs: offset("_stub_offset")?,
            deopt_handlers: [
                place(
                    structs,
                    "CompiledMethod::_deopt_handler_begin",
                    &[
                        "nmethod::_deopt_handler_offset",
                        "nmethod::_deoptimize_offset",
                    ],
                )?,
                place(
                    structs,
                    "CompiledMethod::_deopt_mh_handler_begin",
                    &[
                        "nmethod::_deopt_mh_handler_offset",
                        "nmethod::_deoptimize_mh_offset",
                    ],
                )?,
            ],
            metadata,
            scopes,
            pc_descs,
            pc_desc_size: structs.size("PcDesc").filter(|&it| it > 0)?,
            pc_desc_pc: structs.field("PcDesc::_pc_offset")?,
            pc_desc_scope: structs.field("PcDesc::_scope_decode_offset")?,
        })
    }
}

pub(super) struct InterpreterLayout {
    /// The address of a pointer to the `StubQueue` of codelets.
    pub queue: u64,
    pub queue_size: usize,
    pub buffer: Field,
    pub queue_end: Field,
    pub codelet_size: Field,
    pub codelet_description: Field,
    /// How many words below the frame pointer the bytecode pointer is saved.
    pub bcp_slot: u64,
    /// While the collector runs, that slot holds an index instead.
    pub has_bci_in_gc: bool,
}

impl InterpreterLayout {
    fn of(structs: &Structs, version: u32) -> Option<Self> {
        Some(Self {
            queue: structs.address("AbstractInterpreter::_code")?,
            queue_size: structs.size("StubQueue")?,
            buffer: structs.field("StubQueue::_stub_buffer")?,
            queue_end: structs.field("StubQueue::_queue_end")?,
            codelet_size: structs.field("InterpreterCodelet::_size")?,
            codelet_description: structs.field("InterpreterCodelet::_description")?,
            bcp_slot: if version == 8 { 7 } else { 8 },
            has_bci_in_gc: version == 8,
        })
    }
}

/// In which object the index of a class's source file is.
pub(super) enum SourceFile {
    InClass(Field),
    InPool(Field),
}

pub(super) struct MethodLayout {
    pub const_method: Field,
    pub const_method_size: usize,
    pub pool: Field,
    pub total_words: Field,
    pub flags: Field,
    pub code_size: Field,
    pub name_index: Field,
    pub signature_index: Field,
    pub pool_size: usize,
    pub pool_length: Field,
    pub pool_holder: Field,
    pub class_size: usize,
    pub class_name: Field,
    pub class_loader: Field,
    /// The link from a loader to its newest class, and from that to the next. Not in JDK 8.
    pub class_list: Option<[Field; 2]>,
    pub source_file: SourceFile,
    pub symbol_length: Field,
    pub symbol_body: usize,
}

impl MethodLayout {
    fn of(structs: &Structs) -> Option<Self> {
        let in_pool = structs.field("ConstantPool::_source_file_name_index");
        let in_class = structs.field("InstanceKlass::_source_file_name_index");
        Some(Self {
            const_method: structs.field("Method::_constMethod")?,
            const_method_size: structs.size("ConstMethod")?,
            pool: structs.field("ConstMethod::_constants")?,
            total_words: structs.field("ConstMethod::_constMethod_size")?,
            flags: structs.any_field(&["ConstMethod::_flags", "ConstMethod::_flags._flags"])?,
            code_size: structs.field("ConstMethod::_code_size")?,
            name_index: structs.field("ConstMethod::_name_index")?,
            signature_index: structs.field("ConstMethod::_signature_index")?,
            pool_size: structs.size("ConstantPool")?,
            pool_length: structs.field("ConstantPool::_length")?,
            pool_holder: structs.field("ConstantPool::_pool_holder")?,
            class_size: structs.size("InstanceKlass")?,
            class_name: structs.field("Klass::_name")?,
            class_loader: structs.any_field(&[
                "Klass::_class_loader_data",
                "InstanceKlass::_class_loader_data",
            ])?,
            class_list: (structs.field("ClassLoaderData::_klasses"))
                .zip(structs.field("Klass::_next_link"))
                .map(Into::into),
            source_file: (in_pool.map(SourceFile::InPool)).or(in_class.map(SourceFile::InClass))?,
            symbol_length: structs.field("Symbol::_length")?,
            symbol_body: structs.field("Symbol::_body")?.offset,
        })
    }
}

/// The counters that `jstat` shows.
pub(super) struct CounterLayout {
    /// The address of a pointer to them.
    pub prologue: u64,
    pub first_entry: Field,
    pub entries: Field,
    pub entry_length: Field,
    pub entry_name: Field,
    pub entry_data: Field,
}

impl CounterLayout {
    fn of(structs: &Structs) -> Option<Self> {
        Some(Self {
            prologue: structs.address("PerfMemory::_prologue")?,
            first_entry: structs.field("PerfDataPrologue::entry_offset")?,
            entries: structs.field("PerfDataPrologue::num_entries")?,
            entry_length: structs.field("PerfDataEntry::entry_length")?,
            entry_name: structs.field("PerfDataEntry::name_offset")?,
            entry_data: structs.field("PerfDataEntry::data_offset")?,
        })
    }
}
