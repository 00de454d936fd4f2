use prec_testkit::Scratch;
use proptest::prelude::*;

use super::*;

/// A machine with the given core PMUs, two memory controllers and a few tracepoints.
fn machine(cores: &[(&str, u32, Option<&str>)]) -> (Scratch, Catalog) {
    let dir = Scratch::new();
    let sysfs = |path: String, text: &str| {
        dir.write(
            format!("sys/bus/event_source/devices/{path}"),
            format!("{text}\n"),
        )
    };
    for (name, kind, cpus) in cores {
        sysfs(format!("{name}/type"), &kind.to_string());
        cpus.map(|cpus| sysfs(format!("{name}/cpus"), cpus));
        for (file, text) in [
            ("format/event", "config:0-7,32-35"),
            ("format/umask", "config:8-15"),
            ("format/inv", "config:23"),
            ("format/ldlat", "config1:0-15"),
            ("events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
            ("events/mem-loads.scale", "2"),
            ("events/on-core", "event=1,umask=?"),
        ] {
            sysfs(format!("{name}/{file}"), text);
        }
    }
    for index in 0..2 {
        sysfs(
            format!("uncore_imc_{index}/type"),
            &(20 + index).to_string(),
        );
        sysfs(format!("uncore_imc_{index}/cpumask"), "0");
    }
    for file in [
        "header_page",
        "header_event",
        "enable",
        "sched/enable",
        "ftrace/print/format",
    ] {
        dir.write(format!("tracing/events/{file}"), "");
    }
    for (id, name) in [
        "sched/sched_switch",
        "sched/sched_waking",
        "sched/sched_wakeup",
        "9p/9p_client_req",
    ]
    .iter()
    .enumerate()
    {
        dir.write(
            format!("tracing/events/{name}/id"),
            format!("{}\n", 300 + id),
        );
        dir.write(
            format!("tracing/events/{name}/format"),
            format!("name: {name}"),
        );
    }
    let catalog = Catalog::at(&dir.join("sys"), &dir.join("tracing"));
    (dir, catalog)
}

fn plain() -> (Scratch, Catalog) {
    machine(&[("cpu", 4, None)])
}

/// `NAME=TYPE:CONFIG` for each event, with `+` inside a group and `@CPUS` after it.
fn outline(catalog: &Catalog, list: &str) -> String {
    let group = |group: Group| {
        let events = group
            .events
            .iter()
            .map(|it| format!("{}={}:{:x}", it.name, it.attr.kind, it.attr.config));
        events.collect::<Vec<_>>().join("+")
            + &group
                .cpus
                .map(|cpus| format!("@{cpus}"))
                .unwrap_or_default()
    };
    match catalog.parse(&[list]) {
        Ok(groups) => groups.into_iter().map(group).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    }
}

fn one(catalog: &Catalog, text: &str) -> EventSpec {
    catalog.parse(&[text]).unwrap().remove(0).events.remove(0)
}

#[test]
fn resolves_each_kind_of_event() {
    let (_dir, catalog) = plain();
    for (list, expected) in [
        ("cycles:u, cs", "cycles:u=0:0 cs=1:3"),
        (
            "branch-misses,branch-load-misses",
            "branch-misses=0:5 branch-load-misses=3:10005",
        ),
        ("r1a8:k", "r1a8:k=4:1a8"),
        (
            "cpu/event=0x1c2,umask=3,inv,name='a,b'/u,faults",
            "a,b=4:1008003c2 faults=1:2",
        ),
        ("cpu/umask=2,mem-loads/", "cpu/umask=2,mem-loads/=4:2cd"),
        ("MEM-LOADS:pp", "MEM-LOADS:pp=4:1cd"),
        (
            "cpu/on-core,umask=7/,cpu/r12/",
            "cpu/on-core,umask=7/=4:701 cpu/r12/=4:12",
        ),
        (
            "imc/config=1/",
            "uncore_imc_0/config=1/=20:1@0 uncore_imc_1/config=1/=21:1@0",
        ),
        (
            "sched:sched_wak*:k",
            "sched:sched_wakeup=2:12e sched:sched_waking=2:12d",
        ),
        ("*:9p*/period=2/", "9p:9p_client_req=2:12f"),
        (
            "{cycles,sched:*_switch}:S,cs",
            "cycles=0:0+sched:sched_switch=2:12c cs=1:3",
        ),
        ("mem:0x1000/8:w,mem:16/2", "mem:0x1000/8:w=5:0 mem:16/2=5:0"),
    ] {
        assert_eq!(outline(&catalog, list), expected);
    }
    assert_eq!(one(&catalog, "mem-loads/ldlat=30/").attr.config1, 30);
    assert_eq!(
        one(&catalog, "cs/period=0x10/").rate,
        Some(Rate::Period(16))
    );
    assert_eq!(
        one(&catalog, "cycles/freq=99/:u").rate,
        Some(Rate::Frequency(99))
    );
    assert!(
        one(&catalog, "{cs,faults}:uS").levels_given && !one(&catalog, "cycles:P").levels_given
    );
    for offer in catalog
        .counters_on_offer()
        .into_iter()
        .filter(|offer| offer.name != "cpu/on-core/")
    {
        assert_eq!(one(&catalog, &offer.name).name, offer.name);
    }
    assert_eq!(catalog.tracepoints_on_offer().unwrap().len(), 4);
}

#[test]
fn a_hybrid_machine_gets_an_event_for_each_kind_of_core() {
    let (_dir, catalog) = machine(&[("cpu_core", 4, Some("0-3")), ("cpu_atom", 10, Some("4-7"))]);
    for (list, expected) in [
        (
            "cycles:u",
            "cpu_atom/cycles/u=0:a00000000@4-7 cpu_core/cycles/u=0:400000000@0-3",
        ),
        ("r3c", "cpu_atom/r3c/=10:3c@4-7 cpu_core/r3c/=4:3c@0-3"),
        (
            "cpu_atom/instructions/,cs",
            "cpu_atom/instructions/=0:a00000001@4-7 cs=1:3",
        ),
        (
            "{r1,cs}",
            "cpu_atom/r1/=10:1+cs=1:3@4-7 cpu_core/r1/=4:1+cs=1:3@0-3",
        ),
    ] {
        assert_eq!(outline(&catalog, list), expected);
    }
}

#[test]
fn errors_name_the_fault() {
    let (dir, catalog) = plain();
    for (list, expected) in [
        ("cylces", "did you mean `cycles`?"),
        ("sched:sched_swich", "did you mean `sched:sched_switch`?"),
        ("sched:switch", "did you mean `sched:sched_switch`?"),
        ("sched_switch", "did you mean `sched:sched_switch`?"),
        ("ftrace:print", "no such event `ftrace:print`; `prec list`"),
        ("sched:../sched/sched_switch", "no such event"),
        ("iTLB-stores", "no such event"),
        ("cpu/umsk=1/", "did you mean `umask`?"),
        ("cpu/umask=256/", "`umask` is at most 0xff"),
        ("cpu/on-core/", "needs a value for `umask`"),
        ("cpu/event=x/", "needs a number"),
        ("power/x/", "PMUs are cpu, uncore_imc_0"),
        ("cs/period=0/", "above 0"),
        ("cs:z", "`z` is not a modifier"),
        ("cycles:pppp", "`ppp`"),
        ("{cs,faults", "`{` is not closed"),
        ("{cs,{faults}}", "cannot nest"),
        ("{cs}u", "only `:modifiers`"),
        ("cpu/event=1", "`/` is not closed"),
        ("cs,,faults", "name is missing"),
        ("{}", "name is missing"),
        ("mem:main", "mem:0xADDRESS"),
    ] {
        let message = outline(&catalog, list);
        assert!(message.contains(expected), "{list}: {message}");
    }
    let unmounted = Catalog::at(&dir.join("sys"), &dir.join("sys"));
    assert!(outline(&unmounted, "sched:sched_switch").contains("tracefs is not mounted"));
}

#[test]
fn no_text_causes_a_panic_or_an_empty_group() {
    let (_dir, catalog) = plain();
    let word = "cycles|cpu|mem|sched|r|L1-dcache|event|name|0x|18446744073709551616|[-{}/:,='*\\[\\]up1é ]";
    proptest!(|(list in proptest::string::string_regex(&format!("({word}){{0,9}}")).unwrap())| {
        for group in catalog.parse(&[list]).unwrap_or_default() {
            prop_assert!(!group.events.is_empty());
        }
    });
}
