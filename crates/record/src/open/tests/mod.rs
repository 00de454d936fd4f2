//! The default event and the fallbacks, on machines that we do not have.

mod mock_kernel;

use prec_format::AttrFlags as Flag;
use prec_testkit::{Need, Scratch, require};

use super::*;
use crate::ring::RingKind;
use mock_kernel::{CPUS, Cpu, Machine, accepted};

const OLD: (u32, u32) = (5, 10);
const LTS: (u32, u32) = (6, 1);
const NEW: (u32, u32) = (6, 12);

fn root(cpu: Cpu, kernel: (u32, u32)) -> Machine {
    Machine {
        cpu,
        kernel,
        is_root: true,
    }
}

fn user(cpu: Cpu, kernel: (u32, u32)) -> Machine {
    Machine {
        is_root: false,
        ..root(cpu, kernel)
    }
}

/// Runs `work` with the settings of `record -e EVENTS -C CPUS COMMAND`.
fn on<T>(
    machine: Machine,
    events: &str,
    cpus: impl IntoIterator<Item = u32>,
    work: impl FnOnce(Settings, &Catalog, &HostState) -> T,
) -> T {
    let dir = Scratch::new();
    for (name, kind, cpus) in machine.pmus() {
        let file = |it| format!("bus/event_source/devices/{name}/{it}");
        dir.write(file("type"), format!("{kind}\n"));
        cpus.map(|[first, last]| dir.write(file("cpus"), format!("{first}-{last}\n")));
    }
    let catalog = Catalog::at(dir.path(), dir.path());
    let host = HostState {
        online: CPUS.collect(),
        paranoid: Some(2),
        capabilities: if machine.is_root { u64::MAX } else { 0 },
        in_user_namespace: false,
        ..HostState::read()
    };
    let mut settings = Settings::new(Target::Command(std::process::id()));
    settings.cpus = cpus.into_iter().collect();
    settings.groups = catalog
        .parse(&Vec::from_iter(events.split_whitespace()))
        .unwrap();
    machine.run(|| work(settings, &catalog, &host))
}

/// For each event, its name and what the machine was told and did; then the notices. Or else the error.
fn outline(opened: Result<Opened, OpenError>) -> String {
    let opened = match opened {
        Ok(opened) => opened,
        Err(error) => return error.to_string(),
    };
    let mut words = Vec::new();
    for (index, event) in opened.codec().events().iter().enumerate() {
        let samplers = opened
            .instances
            .iter()
            .filter(|it| it.ring == RingKind::Samples);
        let mut places = String::new();
        for instance in samplers {
            let member = instance.events.iter().position(|&it| it == index);
            if let Some(told) = member.and_then(|it| instance.fds.get(it)).map(accepted) {
                let in_file = event.attr.flags - SIDEBAND - Flag::CONTEXT_SWITCH;
                assert_eq!(
                    (told.attr.flags, told.attr.config),
                    (in_file, event.attr.config)
                );
                places += &format!(" {}:{}", instance.cpu, told.pmu.unwrap_or(Attr::SOFTWARE));
            }
        }
        let flags = event.attr.flags;
        let marks = [
            (flags.precise_ip() > 0, format!(" p{}", flags.precise_ip())),
            (flags.contains(Flag::EXCLUDE_GUEST), " host".into()),
            (event.attr.config >> 32 != 0, " extended".into()),
            (!flags.contains(Flag::INHERIT), " uninherited".into()),
        ];
        let marks: String = marks.into_iter().filter(|it| it.0).map(|it| it.1).collect();
        words.push(format!("{}{marks} [{}]", event.name, places.trim()));
    }
    let notices = opened.notices().iter().filter(|it| !it.contains("rings"));
    words.extend(notices.cloned());
    words.join("; ")
}

fn record(machine: Machine, events: &str) -> String {
    outline(on(machine, events, CPUS, Opened::new))
}

/// In the outlines, `[CPU:PMU ...]` says which PMU took the event on each CPU.
#[track_caller]
fn assert_outlines(cases: &[(Machine, &str, &str)]) {
    for &(machine, events, expected) in cases {
        assert_eq!(record(machine, events), expected, "{machine:?} {events}");
    }
}

#[test]
fn the_default_is_cycles_on_every_cpu_that_can_sample_it() {
    require!(Need::Recording);
    let arm = "armv8_cortex_a55/cycles/ [0:8 1:8]; armv8_cortex_a76/cycles/ [2:9 3:9]";
    let apple =
        "apple_firestorm_pmu/cycles/u host [2:9 3:9]; apple_icestorm_pmu/cycles/u host [0:8 1:8]";
    assert_outlines(&[
        (root(Cpu::Intel, LTS), "", "cycles [0:4 1:4 2:4 3:4]"),
        (user(Cpu::Amd, LTS), "", "cycles:u [0:4 1:4 2:4 3:4]"),
        (
            root(Cpu::IntelHybrid, LTS),
            "",
            "cpu_atom/cycles/ extended [2:10 3:10]; cpu_core/cycles/ extended [0:4 1:4]",
        ),
        (root(Cpu::BigLittle, OLD), "", arm),
        (root(Cpu::BigLittle, LTS), "cycles", arm),
        (
            root(Cpu::BigLittle, NEW),
            "",
            &arm.replace(" [", " extended ["),
        ),
        (user(Cpu::Apple, LTS), "", apple),
        (
            user(Cpu::Apple, NEW),
            "",
            &apple.replace(" [", " extended ["),
        ),
    ]);
}

#[test]
fn cpu_clock_stands_in_silently_only_where_there_are_no_counters() {
    require!(Need::Recording);
    let clock = "cpu-clock [0:1 1:1 2:1 3:1]";
    assert_eq!(record(root(Cpu::Virtual, NEW), ""), clock);
    for (cpu, events, cause) in [
        (Cpu::Virtual, "cycles", "cpu-clock is recorded instead"),
        (Cpu::CountingOnly, "", "it may only count"),
        (Cpu::BigOnly, "", "on CPU 2"),
    ] {
        let outline = record(root(cpu, NEW), events);
        assert!(
            outline.starts_with(clock) && outline.contains(cause),
            "{outline}"
        );
    }
    let big_cores = on(root(Cpu::BigOnly, NEW), "", 0..2, Opened::new);
    assert_eq!(outline(big_cores), "cycles [0:9 1:9]");
}

#[test]
fn the_most_precise_is_the_most_that_the_machine_takes() {
    require!(Need::Recording);
    let (core, ibs) = ("[0:4 1:4 2:4 3:4]", "[0:11 1:11 2:11 3:11]");
    assert_outlines(&[
        (
            root(Cpu::Intel, NEW),
            "cycles:P",
            &format!("cycles:P p2 host {core}"),
        ),
        (
            user(Cpu::IntelHybrid, NEW),
            "cycles:P",
            "cpu_atom/cycles/Pu p2 host extended [2:10 3:10]; cpu_core/cycles/Pu p3 host extended [0:4 1:4]",
        ),
        (
            root(Cpu::Amd, NEW),
            "cycles:P",
            &format!("cycles:P p2 {ibs}"),
        ),
        (
            root(Cpu::Amd, NEW),
            "cycles:p",
            &format!("cycles:p p1 {ibs}"),
        ),
        (
            user(Cpu::Amd, NEW),
            "cycles:P",
            &format!("cycles:Pu {core}"),
        ),
        (
            root(Cpu::Amd, NEW),
            "cycles:PH",
            &format!("cycles:PH host {core}"),
        ),
        (
            root(Cpu::Amd, NEW),
            "instructions:P",
            &format!("instructions:P {core}"),
        ),
        (
            root(Cpu::Amd, NEW),
            "{cycles,instructions}:P",
            &format!("cycles {core}; instructions {core}"),
        ),
    ]);
}

#[test]
fn giving_up_inheritance_costs_no_precision() {
    require!(Need::Recording);
    for (cpu, kept) in [
        (Cpu::Intel, "cycles:SP p2 host"),
        (Cpu::Amd, "cycles:SP p2"),
    ] {
        let (before, since) = [LTS, NEW]
            .map(|it| record(root(cpu, it), "cycles:SP"))
            .into();
        assert!(
            before.starts_with(&format!("{kept} uninherited [")),
            "{before}"
        );
        assert!(before.contains("Linux 6.12 can"), "{before}");
        assert!(
            since.starts_with(&format!("{kept} [")) && since.ends_with(']'),
            "{since}"
        );
    }
}

#[test]
fn a_refusal_names_its_own_cause() {
    require!(Need::Recording);
    for (machine, events, cause) in [
        (root(Cpu::Amd, NEW), "cycles:ppp", "that precisely"),
        (root(Cpu::Amd, NEW), "instructions:pp", "that precisely"),
        (user(Cpu::Amd, NEW), "cycles:pp", "must include the kernel"),
        (
            root(Cpu::Amd, NEW),
            "cache-misses:P",
            "no such hardware counter",
        ),
        (
            root(Cpu::Intel, NEW),
            "cache-misses:ppp",
            "no such hardware counter",
        ),
        (
            root(Cpu::IntelHybrid, NEW),
            "cycles:ppp",
            "cpu_atom/cycles/ppp: the CPU cannot",
        ),
        (
            root(Cpu::BigLittle, OLD),
            "cache-misses",
            "no such hardware counter",
        ),
        (
            root(Cpu::Apple, NEW),
            "cycles:G",
            "cannot be sampled as asked",
        ),
        (
            user(Cpu::Apple, NEW),
            "cycles:k",
            "sampling in the kernel needs 1",
        ),
    ] {
        let outline = record(machine, events);
        assert!(
            outline.starts_with("cannot record") && outline.contains(cause),
            "{machine:?} {events}: {outline}"
        );
    }
    let atoms = "cpu_atom/cycles/ cpu_atom/instructions/";
    let elsewhere = outline(on(root(Cpu::IntelHybrid, NEW), atoms, 0..2, Opened::new));
    assert!(elsewhere.contains("widen -C"), "{elsewhere}");
}

#[test]
fn a_probe_agrees_with_the_recording() {
    require!(Need::Recording);
    for cpu in [
        Cpu::Virtual,
        Cpu::IntelHybrid,
        Cpu::Amd,
        Cpu::Apple,
        Cpu::BigLittle,
    ] {
        for machine in [root(cpu, LTS), user(cpu, NEW)] {
            for events in ["instructions", "cache-misses", "r11", "context-switches"] {
                let (probed, opened) = on(machine, events, CPUS, |settings, catalog, host| {
                    let probed = Opened::probe(&settings, host);
                    (probed, Opened::new(settings, catalog, host).map(drop))
                });
                let [probed, opened] = [probed, opened].map(|it| it.map_err(|it| it.to_string()));
                assert_eq!(probed, opened, "{machine:?} {events}");
                let exists = match events {
                    "context-switches" => machine.is_root,
                    _ => cpu != Cpu::Virtual && events != "cache-misses",
                };
                assert_eq!(opened.is_ok(), exists, "{machine:?} {events}");
            }
        }
    }
}

#[test]
fn a_name_does_not_change_an_events_role() {
    use EventRole::*;
    require!(Need::Recording);
    let events = "cpu-clock/name=offcpu-time/ dummy cycles";
    let opened = on(
        root(Cpu::Intel, NEW),
        events,
        CPUS,
        |mut it, catalog, host| {
            it.off_cpu = true;
            Opened::new(it, catalog, host).unwrap()
        },
    );
    let mut roles = opened.roles().to_vec();
    assert_eq!(roles.len(), opened.codec().events().len());
    roles.dedup();
    assert_eq!(roles[..3], [Sampling, Sideband, Sampling]);
    assert_eq!(roles[3..], [EverySwitch, SomeSwitches, BlockedThreads]);
}

#[test]
fn no_event_asks_for_build_ids() {
    require!(Need::Recording);
    let opened = on(root(Cpu::Intel, NEW), "", CPUS, Opened::new).unwrap();
    let fds = opened.instances.iter().flat_map(|it| &it.fds);
    let flags = fds.fold(Flag::empty(), |all, fd| all | accepted(fd).attr.flags);
    assert!(flags.contains(Flag::MMAP2) && !flags.contains(Flag::BUILD_ID));
}
