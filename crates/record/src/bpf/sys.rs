//! The few commands of bpf(2) that prec needs.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_insn, bpf_prog_type};
use perf_event_open_sys::ioctls;

use crate::sys::EventFd;

/// Runs `command` with the arguments that `fill` sets, and returns its result.
///
/// # Safety
/// Each address among them must be valid for what `command` does with it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<i32> {
    // SAFETY: the union holds only numbers, and the kernel demands zeros in the unused ones.
    let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attr);
    // SAFETY: `attr` has the size that is given, and the caller answers for its addresses.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            &raw mut attr,
            size_of_val(&attr),
        )
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// A map whose keys are 32-bit numbers.
#[derive(Debug)]
pub(super) struct Map {
    fd: OwnedFd,
    value_size: usize,
}

impl Map {
    /// It must not be one of the per-CPU types, whose lookups write a value for each CPU.
    pub fn create(kind: u32, value_size: u32, entries: u32) -> io::Result<Self> {
        // SAFETY: the command takes no address.
        let fd = unsafe {
            bpf(bpf_cmd::BPF_MAP_CREATE, |attr| {
                attr.__bindgen_anon_1.map_type = kind;
                attr.__bindgen_anon_1.key_size = size_of::<u32>() as u32;
                attr.__bindgen_anon_1.value_size = value_size;
                attr.__bindgen_anon_1.max_entries = entries;
            })
        }?;
        Ok(Self {
            // SAFETY: the descriptor is new, so nothing else owns it.
            fd: unsafe { OwnedFd::from_raw_fd(fd) },
            value_size: value_size as usize,
        })
    }

    pub fn set(&self, key: u32, value: &[u8]) -> io::Result<()> {
        self.access(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, &mut value.to_vec())
    }

    pub fn get(&self, key: u32, value: &mut [u8]) -> io::Result<()> {
        self.access(bpf_cmd::BPF_MAP_LOOKUP_ELEM, key, value)
    }

    fn access(&self, command: bpf_cmd, key: u32, value: &mut [u8]) -> io::Result<()> {
        if value.len() != self.value_size {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: the key and the value have the map's sizes, and outlive the call.
        unsafe {
            bpf(command, |attr| {
                attr.__bindgen_anon_2.map_fd = self.fd.as_raw_fd() as u32;
                attr.__bindgen_anon_2.key = (&raw const key).expose_provenance() as u64;
                attr.__bindgen_anon_2.__bindgen_anon_1.value =
                    value.as_mut_ptr().expose_provenance() as u64;
            })
        }
        .map(drop)
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A program that the verifier has accepted, to be run at samples.
#[derive(Debug)]
pub(super) struct Program(OwnedFd);

impl Program {
    pub fn load(instructions: &[bpf_insn], licence: &CStr) -> io::Result<Self> {
        let load = |attr: &mut bpf_attr| {
            attr.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT as u32;
            attr.__bindgen_anon_3.insn_cnt = instructions.len() as u32;
            attr.__bindgen_anon_3.insns = instructions.as_ptr().expose_provenance() as u64;
            attr.__bindgen_anon_3.license = licence.as_ptr().expose_provenance() as u64;
            attr.__bindgen_anon_3.prog_name = b"prec_stack\0\0\0\0\0\0".map(|byte| byte as _);
        };
        // SAFETY: the kernel only reads the instructions and the string, which outlive the call.
        let fd = unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, load) }?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// The event keeps the program, and so do the copies that tasks inherit from now on.
    pub fn attach_to(&self, event: &EventFd) -> io::Result<()> {
        // SAFETY: the descriptors are a perf event and a program, and the request takes no pointer.
        match unsafe { ioctls::SET_BPF(event.as_fd().as_raw_fd(), self.0.as_raw_fd() as u32) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
