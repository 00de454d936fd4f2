//! Asking the CPU for memory before it is needed.
#![allow(unsafe_code)]

const CACHE_LINE: usize = 64;

/// Starts loading `bytes` into the cache, and does not wait for them.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    for byte in bytes.iter().step_by(CACHE_LINE) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes nothing that a program can see, and every x86-64 has SSE.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = byte;
    }
}
