//! The instruction sets, and the facts of their calling conventions that a walk needs.

/// An instruction set that can be unwound, on any host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// 64-bit x86.
    X86_64,
    /// 32-bit x86.
    X86,
    /// Little-endian 64-bit Arm.
    Aarch64,
}

/// A general register's DWARF number.
pub(crate) type Reg = u8;

impl Arch {
    /// The size of an address in bytes.
    pub(crate) const fn word(self) -> u8 {
        match self {
            Self::X86 => 4,
            Self::X86_64 | Self::Aarch64 => 8,
        }
    }

    /// Cuts the result of address arithmetic to the size of an address.
    pub(crate) const fn wrap(self, value: u64) -> u64 {
        value & u64::MAX >> (64 - 8 * self.word())
    }

    /// Clears the bits in which pointer authentication signs a return address, on a kernel with
    /// the usual 48-bit addresses.
    pub(crate) const fn strip_signature(self, address: u64) -> u64 {
        match self {
            Self::X86_64 | Self::X86 => address,
            Self::Aarch64 => address & ((1 << 48) - 1),
        }
    }

    /// How many general registers there are. They are numbered from 0.
    pub(crate) const fn registers(self) -> Reg {
        match self {
            Self::X86_64 => 16,
            Self::X86 => 8,
            Self::Aarch64 => 32,
        }
    }

    /// The number under which DWARF knows the program counter.
    pub(crate) const fn pc(self) -> Reg {
        self.registers()
    }

    pub(crate) const fn sp(self) -> Reg {
        match self {
            Self::X86_64 => 7,
            Self::X86 => 4,
            Self::Aarch64 => 31,
        }
    }

    pub(crate) const fn fp(self) -> Reg {
        match self {
            Self::X86_64 => 6,
            Self::X86 => 5,
            Self::Aarch64 => 29,
        }
    }

    /// The registers that a function must leave as it found them, fp first.
    pub(crate) const fn callee_saved(self) -> &'static [Reg] {
        match self {
            Self::X86_64 => &[6, 3, 12, 13, 14, 15],
            Self::X86 => &[5, 3, 6, 7],
            Self::Aarch64 => &[29, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28],
        }
    }

    /// How many bytes a call puts on the stack.
    pub(crate) const fn pushed_by_call(self) -> u8 {
        if self.link().is_some() {
            0
        } else {
            self.word()
        }
    }

    /// The register in which a call leaves its return address, unless it pushes it.
    pub(crate) const fn link(self) -> Option<Reg> {
        match self {
            Self::X86_64 | Self::X86 => None,
            Self::Aarch64 => Some(30),
        }
    }
}
