//! Where the kernel and its modules are loaded.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// The kernel's code in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// The symbol that `text` starts at, by which readers undo address randomisation.
    ref_symbol: &'static str,
    text: Range<u64>,
    modules: Vec<KernelModule>,
}

/// A loaded module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelModule {
    /// Its name. Its mapping is called `[NAME]`.
    pub name: String,
    range: Range<u64>,
}

impl Kernel {
    /// Reads the running kernel's addresses.
    pub fn read() -> Self {
        let text = |path| fs::read_to_string(path).unwrap_or_default();
        // The kernel formats as many lines as a read has room for, and all of them take 50 ms or more.
        let kallsyms =
            File::open("/proc/kallsyms").map(|file| BufReader::with_capacity(4096, file));
        let lines = kallsyms
            .into_iter()
            .flat_map(|file| file.lines().map_while(Result::ok));
        Self::parse(lines, &text("/proc/iomem"), &text("/proc/modules"))
    }

    fn parse(kallsyms: impl Iterator<Item = String>, iomem: &str, modules: &str) -> Self {
        let (ref_symbol, text) = text_range(kallsyms, iomem).unwrap_or(("_text", 0..0));
        let mut modules: Vec<_> = modules.lines().filter_map(KernelModule::parse).collect();
        // A module's size includes its data, which since Linux 6.4 lies elsewhere.
        modules.sort_by_key(|module| module.range.start);
        let mut next_start = u64::MAX;
        for module in modules.iter_mut().rev() {
            module.range.end = module.range.end.min(next_start);
            next_start = module.range.start;
        }
        Self {
            ref_symbol,
            text,
            modules,
        }
    }

    /// Whether the kernel hides its addresses from us, so that its functions cannot be named.
    pub fn is_hidden(&self) -> bool {
        self.text.is_empty()
    }

    /// The modules whose addresses are known.
    pub fn modules(&self) -> &[KernelModule] {
        &self.modules
    }

    /// Each mapping's addresses, offset field and name. To perf, all zeros cover every address.
    pub(super) fn maps(&self) -> impl Iterator<Item = (Range<u64>, u64, String)> {
        let kernel = (
            self.text.clone(),
            self.text.start,
            format!("{}{}", prec_format::KERNEL_NAME, self.ref_symbol),
        );
        let modules = self
            .modules
            .iter()
            .map(|module| (module.range.clone(), 0, format!("[{}]", module.name)));
        std::iter::once(kernel).chain(modules)
    }
}

impl KernelModule {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split(' ');
        let (name, size) = (fields.next()?.to_owned(), fields.next()?.parse().ok()?);
        let start =
            hex(fields.find_map(|field| field.strip_prefix("0x"))?).filter(|&start| start != 0)?;
        Some(Self {
            name,
            range: start..start.checked_add(size)?,
        })
    }
}

fn text_range(
    kallsyms: impl Iterator<Item = String>,
    iomem: &str,
) -> Option<(&'static str, Range<u64>)> {
    let size = code_size(iomem);
    let (mut text, mut stext, mut end) = (None, None, None);
    for line in kallsyms {
        let mut fields = line.split_whitespace();
        let address = hex(fields.next()?)?;
        // `_text` is never above `_stext`, but may follow it at the same address, or be missing.
        if let (Some(stext), Some(size)) = (stext, size)
            && address > stext
        {
            end = u64::checked_add(stext, size);
            break;
        }
        match fields.nth(1)? {
            "_text" | "_stext" if address == 0 => return None,
            "_text" => text = Some(address),
            "_stext" => stext = Some(address),
            "_etext" => {
                end = Some(address);
                break;
            }
            _ => {}
        }
    }
    let (ref_symbol, start) = text
        .map(|start| ("_text", start))
        .or(stext.map(|start| ("_stext", start)))?;
    Some((ref_symbol, start..end.filter(|&end| end > start)?))
}

/// Without CAP_SYS_ADMIN every range reads as zeros.
fn code_size(iomem: &str) -> Option<u64> {
    let range = iomem
        .lines()
        .find_map(|line| line.strip_suffix(" : Kernel code"))?;
    let (first, last) = range.trim().split_once('-')?;
    hex(last)?
        .checked_sub(hex(first)?)
        .filter(|&span| span > 0)?
        .checked_add(1)
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KALLSYMS: &str = "0 A percpu\n1000 T _stext\n1000 T _text\n1010 t first\n5000 T _etext";

    fn maps(kallsyms: &str, iomem: &str, modules: &str) -> Vec<(Range<u64>, u64, String)> {
        Kernel::parse(kallsyms.lines().map(String::from), iomem, modules)
            .maps()
            .collect()
    }

    #[test]
    fn stops_reading_symbols_early_when_iomem_gives_the_length() {
        let mut lines = KALLSYMS.lines().map(String::from);
        let kernel = Kernel::parse(&mut lines, "  100-40ff : Kernel code\n", "");
        assert_eq!((kernel.ref_symbol, kernel.text), ("_text", 0x1000..0x5000));
        assert_eq!(lines.next().unwrap(), "5000 T _etext");
    }

    #[test]
    fn copes_with_what_is_hidden_or_missing() {
        let kernel = |range: Range<u64>, ref_symbol| {
            vec![(
                range.clone(),
                range.start,
                format!("[kernel.kallsyms]{ref_symbol}"),
            )]
        };
        assert_eq!(
            maps(KALLSYMS, "  000-000 : Kernel code", ""),
            kernel(0x1000..0x5000, "_text")
        );
        assert_eq!(
            maps(&KALLSYMS.replace("_text", "x"), "", ""),
            kernel(0x1000..0x5000, "_stext")
        );
        assert_eq!(
            maps(
                "0 T _stext\n0 T _text\n0 T _etext",
                "",
                "tun 4096 0 - Live 0x0000000000000000"
            ),
            kernel(0..0, "_text")
        );
        assert_eq!(maps("", "", ""), kernel(0..0, "_text"));
    }

    #[test]
    fn modules_do_not_overlap() {
        let modules = "zfs 8192 2 a,b, Live 0x9000 (POE)\ntun 16384 0 - Live 0x7000\n";
        assert_eq!(
            maps(KALLSYMS, "", modules)[1..],
            [
                (0x7000..0x9000, 0, "[tun]".into()),
                (0x9000..0xb000, 0, "[zfs]".into())
            ]
        );
    }
}
