//! Reading a process.

/// The memory of a process as it is now, which is tens of milliseconds after a sample or more.
///
/// A read is a system call, and can block for as long as the process likes: hold no lock meanwhile.
/// The process may have exited, or become another program.
pub trait Memory {
    /// Copies up to the first byte that cannot be read, and returns the number of bytes.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize;

    /// Like [`read`](Self::read), but it fails once the sampled thread has exited.
    fn read_as_thread(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.read(address, buffer)
    }

    /// Like [`read`](Self::read), for generated code, of which a copy outlasts the process.
    fn read_code(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.read(address, buffer)
    }

    /// Whether `address` lay in code that no file holds, at the moment of the sample.
    fn is_generated(&self, address: u64) -> bool {
        let _ = address;
        false
    }

    /// Whether `address` lay in a runtime's own binary, in code that has no unwind table. V8's
    /// builtins are such code.
    fn is_builtin(&self, address: u64) -> bool {
        let _ = address;
        false
    }

    /// Whether the process has a perf map or a jitdump open. It takes many system calls.
    fn writes_jit_files(&self) -> bool {
        false
    }
}

impl dyn Memory + '_ {
    /// `N` bytes.
    pub fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read(address, &mut bytes) == N).then_some(bytes)
    }

    /// `len` bytes. The caller bounds `len`.
    pub fn bytes(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        (len == 0 || self.read(address, &mut bytes) == len).then_some(bytes)
    }

    /// A little-endian word.
    pub fn u64(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    /// Half of one.
    pub fn u32(&self, address: u64) -> Option<u32> {
        self.array(address).map(u32::from_le_bytes)
    }
}

impl<F: Fn(u64, &mut [u8]) -> usize> Memory for F {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self(address, buffer)
    }
}
