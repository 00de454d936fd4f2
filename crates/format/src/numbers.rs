//! perf's numbers for record types and header features, and their names.

/// Gives a number type its named values, and prints it by name.
macro_rules! named_numbers {
    ($type:ident, $prefix:literal: $($name:ident = $number:literal),* $(,)?) => {
        impl $type {
            $(
                #[doc = concat!("perf's `", $prefix, stringify!($name), "`.")]
                pub const $name: Self = Self($number);
            )*

            /// The name that perf prints, if the number is known.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => f.pad(&format!("UNKNOWN_{}", self.0)),
                }
            }
        }

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// The type of a record.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordKind(pub u32);

named_numbers! { RecordKind, "":
    MMAP = 1,
    LOST = 2,
    COMM = 3,
    EXIT = 4,
    THROTTLE = 5,
    UNTHROTTLE = 6,
    FORK = 7,
    READ = 8,
    SAMPLE = 9,
    MMAP2 = 10,
    AUX = 11,
    ITRACE_START = 12,
    LOST_SAMPLES = 13,
    SWITCH = 14,
    SWITCH_CPU_WIDE = 15,
    NAMESPACES = 16,
    KSYMBOL = 17,
    BPF_EVENT = 18,
    CGROUP = 19,
    TEXT_POKE = 20,
    AUX_OUTPUT_HW_ID = 21,
    CALLCHAIN_DEFERRED = 22,
    ATTR = 64,
    EVENT_TYPE = 65,
    TRACING_DATA = 66,
    BUILD_ID = 67,
    FINISHED_ROUND = 68,
    ID_INDEX = 69,
    AUXTRACE_INFO = 70,
    AUXTRACE = 71,
    AUXTRACE_ERROR = 72,
    THREAD_MAP = 73,
    CPU_MAP = 74,
    STAT_CONFIG = 75,
    STAT = 76,
    STAT_ROUND = 77,
    EVENT_UPDATE = 78,
    TIME_CONV = 79,
    FEATURE = 80,
    COMPRESSED = 81,
    FINISHED_INIT = 82,
    COMPRESSED2 = 83,
    BPF_METADATA = 84,
    SCHEDSTAT_CPU = 85,
    SCHEDSTAT_DOMAIN = 86,
}

impl RecordKind {
    /// Whether the kernel defines this type. The others come from tools, and have no time.
    #[inline]
    pub fn is_from_kernel(self) -> bool {
        self.0 < Self::ATTR.0
    }

    /// Whether it is either type of context switch.
    #[inline]
    pub fn is_switch(self) -> bool {
        self == Self::SWITCH || self == Self::SWITCH_CPU_WIDE
    }

    pub(crate) fn is_compressed(self) -> bool {
        matches!(self, Self::COMPRESSED | Self::COMPRESSED2)
    }

    /// Records with a payload, and those of a pipe's header, are never inside compressed ones.
    pub(crate) fn is_never_compressed(self) -> bool {
        matches!(
            self,
            Self::AUXTRACE | Self::TRACING_DATA | Self::ATTR | Self::FEATURE
        )
    }
}

/// The number of a header feature.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Feature(pub u8);

named_numbers! { Feature, "HEADER_":
    TRACING_DATA = 1,
    BUILD_ID = 2,
    HOSTNAME = 3,
    OSRELEASE = 4,
    VERSION = 5,
    ARCH = 6,
    NRCPUS = 7,
    CPUDESC = 8,
    CPUID = 9,
    TOTAL_MEM = 10,
    CMDLINE = 11,
    EVENT_DESC = 12,
    CPU_TOPOLOGY = 13,
    NUMA_TOPOLOGY = 14,
    BRANCH_STACK = 15,
    PMU_MAPPINGS = 16,
    GROUP_DESC = 17,
    AUXTRACE = 18,
    STAT = 19,
    CACHE = 20,
    SAMPLE_TIME = 21,
    MEM_TOPOLOGY = 22,
    CLOCKID = 23,
    DIR_FORMAT = 24,
    BPF_PROG_INFO = 25,
    BPF_BTF = 26,
    COMPRESSED = 27,
    CPU_PMU_CAPS = 28,
    CLOCK_DATA = 29,
    HYBRID_TOPOLOGY = 30,
    PMU_CAPS = 31,
}
