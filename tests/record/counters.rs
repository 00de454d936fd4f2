//! Samples as only hardware counters give them, made by patching a real recording of dumps.

use std::fs::File;

use prec_format::{
    AttrFlags, Codec, RawRecord, Reader, Record, Regs, Sample, StackEnd, StackNote, WriteOptions,
    Writer, context, misc,
};
use prec_testkit::{Need, Run, Scratch, require};

use crate::{PREC, build, for_each_record, from_main, record, samples, unwind_dumps};

const KERNEL_IP: u64 = 0xffff_ffff_8100_0000;

/// A directory with the dumps of a program that runs in user code, and no others.
fn recorded() -> Scratch {
    let dir = Scratch::new();
    let flags = [
        "-e",
        "cpu-clock:u",
        "--no-unwind",
        "--duration",
        "0.3",
        "-o",
        "real.data",
        "--",
    ];
    record(&dir, &flags)
        .arg(build(&dir, "programs/deep.c"))
        .arg("3")
        .run()
        .success();
    dir
}

/// Unwinds a copy in which `flags` has changed the event, and `patch` has written each sample.
/// Returns what came out: the mode, the note and the chain.
fn unwound(
    dir: &Scratch,
    flags: impl Fn(&mut AttrFlags),
    patch: impl Fn(Sample<'_>, &mut dyn FnMut(Sample<'_>)),
) -> Vec<(u16, StackNote, Vec<u64>)> {
    let mut reader = Reader::open(dir.join("real.data")).unwrap();
    let mut events = reader.events().to_vec();
    flags(&mut events[0].attr.flags);
    let codec = Codec::new(reader.byte_order(), &events);
    let file = File::create(dir.join("dumps.data")).unwrap();
    let mut writer =
        Writer::to_file(file, &events, reader.features(), WriteOptions::default()).unwrap();
    let mut bytes = Vec::new();
    while reader.read_into(&mut bytes).unwrap() {
        match codec
            .decode(RawRecord::parse(codec.byte_order(), &bytes).unwrap())
            .unwrap()
        {
            Record::Sample(it) => patch(it, &mut |it| {
                writer.write_record(&Record::Sample(it)).unwrap()
            }),
            _ => writer.write(&bytes).unwrap(),
        }
        bytes.clear();
    }
    writer.finish(reader.features()).unwrap();
    unwind_dumps(dir);
    let mut all = Vec::new();
    for_each_record(&dir.join("perf.data"), |_, record| {
        if let Record::Sample(it) = record {
            let note = StackNote::from_misc(it.misc).unwrap();
            all.push((
                it.misc & misc::MODE_MASK,
                note,
                it.callchain.iter().collect(),
            ));
        }
    });
    // The first may be in the loader, whose frames are inferred.
    assert!(all.len() > 30);
    all.split_off(10)
}

fn with_kernel(flags: &mut AttrFlags) {
    *flags -= AttrFlags::EXCLUDE_KERNEL;
}

#[test]
fn a_precise_sample_is_inferred_unless_the_interrupt_found_the_same_pc() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = recorded();
    for (precision, moved_by, is_inferred) in [
        (2, Some(0), false),
        (2, Some(64), true),
        (2, None, true),
        (0, None, false),
    ] {
        let all = unwound(
            &dir,
            |flags| flags.set_precise_ip(precision),
            |sample, write| {
                let chain = moved_by.map(|it| [context::USER, sample.ip + it]);
                write(Sample {
                    callchain: chain.as_slice().as_flattened().into(),
                    ..sample
                });
            },
        );
        assert!(
            all.iter().all(|it| it.1.inferred == is_inferred),
            "{precision} {moved_by:?}"
        );
    }
}

#[test]
fn a_guests_time_is_not_the_hosts() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = recorded();
    for mode in [misc::GUEST_KERNEL, misc::GUEST_USER] {
        unwound(&dir, with_kernel, |sample, write| {
            write(Sample {
                misc: mode,
                ip: 0x1234,
                ..sample
            })
        });
        let folded = dir
            .command(PREC)
            .args(["report", "--format", "folded"])
            .run()
            .success()
            .stdout;
        assert!(folded.contains(";main;left;descend;"), "{folded}");
        assert!(
            folded
                .lines()
                .all(|it| it.rsplit(';').next().unwrap().starts_with("[guest]")),
            "{folded}"
        );
    }
}

#[test]
fn a_user_task_without_registers_counts_as_cut() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = recorded();
    // Far into the kernel, it is a worker or a task that exits.
    for (frames, end) in [(1, StackEnd::UnknownRegister), (9, StackEnd::NoUserStack)] {
        let chain = [vec![context::KERNEL], vec![KERNEL_IP; frames]].concat();
        let all = unwound(&dir, with_kernel, |sample, write| {
            write(Sample {
                misc: misc::KERNEL,
                ip: KERNEL_IP,
                callchain: chain[..].into(),
                regs_user: Regs::default(),
                stack_user: &[],
                ..sample
            });
        });
        assert!(all.iter().all(|it| it.1.end == end && it.2 == chain));
    }
}

#[test]
fn a_user_only_sample_that_skids_into_the_kernel_stays_in_user_code() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = recorded();
    let plain = unwound(&dir, |_| {}, |sample, write| write(sample));
    for ip in [KERNEL_IP, 0] {
        let skidded = unwound(
            &dir,
            |_| {},
            |sample, write| {
                write(Sample {
                    misc: misc::KERNEL,
                    ip,
                    ..sample
                })
            },
        );
        assert!(skidded == plain);
        let last = samples(&dir).pop().unwrap();
        assert!(from_main(&last).is_some() && !last.frames[0].is_kernel());
    }
}
