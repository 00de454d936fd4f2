//! What this machine has and allows: CPUs, cgroups, limits, and why the kernel refuses something.

mod cgroup;
mod cpus;
mod mounts;
mod namespaces;
mod probe;
mod refusal;
mod state;

pub use cgroup::{Cgroup, CgroupError};
pub use cpus::{CpuError, CpuSet};
pub(crate) use mounts::Mount;
pub(crate) use namespaces::monotonic_offset;
pub use namespaces::{check_namespaces, is_initial_pid_namespace};
pub use refusal::Refusal;
pub(crate) use refusal::Scope;
pub(crate) use state::{Capability, original_descriptor_limit};
pub use state::{HostState, raise_descriptor_limit};
