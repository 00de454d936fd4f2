//! Plans for [Go code](crate::go).

use super::Plan;
use crate::arch::Arch;
use crate::elf::ElfAddress;
use crate::go::Switch;
use crate::module::Module;
use crate::row::{Cfa, Row, Rule};
use crate::trace::{Flow, idioms, prologue};

/// The plan for `address`, if that is in Go code.
pub(super) fn plan(module: &Module, address: ElfAddress, exact: bool) -> Option<Plan> {
    let (binary, arch) = (module.go()?, module.arch());
    // The runtime makes up return addresses that are the very start of a function.
    let pc = address.0.wrapping_add((!exact).into());
    let function = binary.function_at(pc)?;
    let trampoline = !exact && pc == function.range.start;
    let delta = function.sp_delta(if trampoline { pc } else { address.0 })?;
    let text = module.text(address)?;

    let name = function.name.strip_prefix(b"runtime.").unwrap_or_default();
    if name.starts_with(b"sigreturn") {
        return idioms::signal_return(&text, pc, exact).map(Plan::Row);
    }
    if function.is_top_frame() && name != b"sigtramp" {
        return Some(Plan::Root);
    }
    let mut row = row(arch, delta);
    row.trampoline = trampoline;
    if matches!(name, b"asyncPreempt" | b"sigpanic" | b"sigpanic0") {
        // A signal handler makes the interrupted instruction seem to have called these.
        row.interrupts = true;
        if let Some(link) = arch.link() {
            row.saved
                .extend([(link, Rule::At(0)), (arch.sp(), Rule::Is(16))]);
        }
    }
    // `cgocallback` builds a copy of its frame on the goroutine's stack.
    if name == b"cgocallback" && !exact {
        return Some(Plan::GoCallback(row));
    }
    // At its `ret` a function is back on its caller's stack, and has given up its frame pointer.
    let returns = || exact && matches!(text.flow(pc), Some((_, Flow::Return)));
    if !function.writes_sp() || returns() {
        return Some(Plan::Row(row));
    }
    let state = prologue::state_at(&text, function.range.clone(), address.0, exact)?;
    Some(match name {
        _ if state.is_on_entry_stack() => Plan::Row(row),
        b"mcall" | b"morestack" | b"clone" => Plan::Root,
        // `gogo` has no caller to go back to, and only x86-64 keeps a usable chain.
        _ if arch != Arch::X86_64 || function.name.ends_with(b"gogo") => Plan::Unknown,
        _ => Plan::GoSwitch(Switch {
            function: ElfAddress(function.range.start),
            has_frame: state.has_set_fp(),
        }),
    })
}

fn row(arch: Arch, delta: i32) -> Row {
    let word = i32::from(arch.word());
    let (pushed, return_address, fp) = match (arch.link(), delta) {
        (Some(link), 0) => (0, Rule::In(link), None),
        (Some(_), _) => (0, Rule::At(-delta), None),
        (None, 1..) if arch == Arch::X86_64 => (word, Rule::At(-word), Some(Rule::At(-2 * word))),
        (None, _) => (word, Rule::At(-word), None),
    };
    let cfa = Cfa::Register(arch.sp(), delta.saturating_add(pushed));
    let saved = fp.map(|rule| (arch.fp(), rule));
    Row::new(cfa, return_address, saved.into_iter().collect())
}
