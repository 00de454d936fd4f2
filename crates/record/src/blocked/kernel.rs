//! The kernel frames of a blocked thread. /proc gives them to root, but as names, not addresses.

use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io::{BufRead, BufReader};

use prec_format::context;
use rustc_hash::FxBuildHasher;

/// The kernel's functions as hashes of their names, their lengths and their addresses, sorted.
#[derive(Default)]
pub(crate) struct KernelFrames(Vec<(u64, u64, u64)>);

impl KernelFrames {
    /// Takes some 70 ms, unless we may not read such stacks anyway.
    pub fn load() -> Self {
        match fs::read("/proc/self/stack").and_then(|_| File::open("/proc/kallsyms")) {
            Ok(file) => Self::parse(BufReader::new(file).lines().map_while(Result::ok)),
            Err(_) => Self::default(),
        }
    }

    fn parse(kallsyms: impl Iterator<Item = impl AsRef<str>>) -> Self {
        let parse = |line: &str| {
            let mut fields = line.split_whitespace();
            let address = u64::from_str_radix(fields.next()?, 16)
                .ok()
                .filter(|&it| it != 0)?;
            Some((FxBuildHasher.hash_one(fields.nth(1)?), 0, address))
        };
        let mut symbols: Vec<_> = kallsyms.filter_map(|line| parse(line.as_ref())).collect();
        symbols.sort_unstable_by_key(|&(.., address)| std::cmp::Reverse(address));
        let (mut next, mut current) = (0_u64, 0);
        for (_, len, address) in &mut symbols {
            if *address != current {
                (next, current) = (current, *address);
            }
            *len = next.saturating_sub(*address);
        }
        symbols.sort_unstable();
        Self(symbols)
    }

    /// The kernel's part of the thread's chain; empty if it cannot be read.
    pub fn of(&self, tid: i32) -> Vec<u64> {
        if self.0.is_empty() {
            return Vec::new();
        }
        self.chain(&fs::read_to_string(format!("/proc/{tid}/stack")).unwrap_or_default())
    }

    /// Stops at a frame that cannot be placed, as leaving it out would invent a call.
    fn chain(&self, stack: &str) -> Vec<u64> {
        let mut chain: Vec<u64> = stack.lines().map_while(|line| self.address(line)).collect();
        if !chain.is_empty() {
            chain.insert(0, context::KERNEL);
        }
        chain
    }

    /// From a line such as `[<0>] do_nanosleep+0x6e/0x170`. The length tells functions of the same name apart.
    fn address(&self, line: &str) -> Option<u64> {
        let (name, place) = line.split_whitespace().nth(1)?.split_once("+0x")?;
        let (offset, len) = place.split_once("/0x")?;
        let (offset, len) = (
            u64::from_str_radix(offset, 16).ok()?,
            u64::from_str_radix(len, 16).ok()?,
        );
        let hash = FxBuildHasher.hash_one(name);
        let first = self.0.partition_point(|it| it.0 < hash);
        let named = &self.0[first..self.0.partition_point(|it| it.0 <= hash)];
        let fits = |it: &&(u64, u64, u64)| it.1 == len || named.len() == 1;
        named.iter().find(fits)?.2.checked_add(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_addresses_until_one_is_unknown() {
        let kallsyms = "1000 t wait\n1040 T alias\n1040 T sleep\n1100 t wait\n1120 t read\t[nfs]\n0000 t hidden";
        let frames = KernelFrames::parse(kallsyms.lines());
        let stack = "[<0>] wait+0x8/0x20\n[<0>] wait+0x8/0x40\n[<0>] read+0x1/0x9 [nfs]\n\
                     [<0>] hidden+0x1/0x2\n[<0>] sleep+0x4/0xc0";
        assert_eq!(
            frames.chain(stack),
            [context::KERNEL, 0x1108, 0x1008, 0x1121]
        );
        assert_eq!(frames.chain(""), []);
    }
}
