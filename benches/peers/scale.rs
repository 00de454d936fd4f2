//! Machines and recordings larger than the one at hand, made from real dumps of Python.

use std::fs::File;
use std::num::NonZeroUsize;
use std::time::Instant;

use prec_format::{
    Codec, Comm, Features, Mmap, RawRecord, RawRecords, Reader, Record, Sample, Sorter, StackEnd,
    Trailer, WriteOptions, Writer,
};
use prec_pipeline::{Options, Pipeline};
use prec_symbols::Finder;

use crate::measure::{Bench, anonymous_megabytes, compare, cpu_seconds, percent};

const PERIOD: u64 = 1_001_001;

/// One process of Python: its mapping records and its samples.
struct Model {
    codec: Codec,
    features: Features,
    mappings: Vec<u8>,
    samples: Vec<u8>,
}

impl Model {
    fn record(bench: &Bench) -> Self {
        bench.run("prec record --no-unwind -o model.data -- /usr/bin/python3 pywork.py 10");
        let mut reader = Reader::open(bench.dir.join("model.data")).unwrap();
        let (mut bytes, mut mappings, mut samples) = (Vec::new(), Vec::new(), Vec::new());
        while reader.read_into(&mut bytes).unwrap() {
            match reader
                .codec()
                .decode(RawRecord::parse(reader.byte_order(), &bytes).unwrap())
                .unwrap()
            {
                Record::Mmap(mmap) if mmap.is_executable() => mappings.extend_from_slice(&bytes),
                Record::Sample(sample) if !sample.stack_user.is_empty() => {
                    samples.extend_from_slice(&bytes)
                }
                _ => {}
            }
            bytes.clear();
        }
        Self {
            codec: reader.codec().clone(),
            features: reader.features().clone(),
            mappings,
            samples,
        }
    }

    fn mappings(&self) -> impl Iterator<Item = Mmap<'_>> {
        RawRecords::new(self.codec.byte_order(), &self.mappings).filter_map(|raw| {
            match self.codec.decode(raw) {
                Ok(Record::Mmap(mmap)) => Some(Mmap {
                    trailer: Trailer::default(),
                    ..mmap
                }),
                _ => None,
            }
        })
    }

    fn samples(&self) -> Vec<Sample<'_>> {
        RawRecords::new(self.codec.byte_order(), &self.samples)
            .map(|raw| self.codec.decode_sample(raw).unwrap())
            .collect()
    }

    fn put(&self, record: Record<'_>, out: &mut Vec<u8>) {
        self.codec.encode(&record, out).unwrap();
    }

    fn put_process(&self, pid: i32, out: &mut Vec<u8>) {
        self.mappings().for_each(|mmap| {
            self.put(
                Record::Mmap(Mmap {
                    pid,
                    tid: pid,
                    ..mmap
                }),
                out,
            )
        });
    }

    /// The sample as the kernel lays it out, with all the room that a dump may take.
    fn in_ring(&self, sample: &Sample<'_>, out: &mut Vec<u8>) {
        let mut room = sample.stack_user.to_vec();
        room.resize(64_000, 0);
        self.put(
            Record::Sample(Sample {
                stack_user: &room,
                ..*sample
            }),
            out,
        );
        let used = out.len() - 8;
        out[used..].copy_from_slice(&(sample.stack_user.len() as u64).to_ne_bytes());
    }
}

/// The drains' copying, the ordering, the unwinding and the writing, for 256 busy CPUs at 999 Hz.
pub fn many_cpus(bench: &Bench) {
    const CPUS: usize = 256;
    const PER_PASS: usize = 8;
    const PASSES: usize = 250;
    let model = Model::record(bench);
    let samples = model.samples();
    let rings: Vec<Vec<u8>> = (0..CPUS)
        .map(|cpu| {
            let (mut ring, pid) = (Vec::new(), cpu as i32 + 1);
            for sample in samples
                .iter()
                .cycle()
                .skip(cpu * 13)
                .step_by(7)
                .take(PER_PASS)
            {
                model.in_ring(
                    &Sample {
                        pid,
                        tid: pid,
                        ..*sample
                    },
                    &mut ring,
                );
            }
            ring
        })
        .collect();
    let before = anonymous_megabytes(std::process::id()).unwrap();

    let mut digests = Vec::new();
    for threads in [1, 2, 8] {
        let mut options = Options::new(Finder::new());
        options.threads = NonZeroUsize::new(threads).unwrap();
        let mut pipeline = Pipeline::new(&model.codec, &model.features, options);
        let file = File::create(bench.dir.join("many.data")).unwrap();
        let mut writer = Writer::to_file(
            file,
            pipeline.codec().events(),
            &model.features,
            WriteOptions::default(),
        )
        .unwrap();
        let (mut sorter, mut start) = (Sorter::new(model.codec.byte_order(), 2 << 30), Vec::new());
        (1..=CPUS as i32).for_each(|pid| model.put_process(pid, &mut start));
        sorter.push_records(&model.codec, start);
        let (cpu_before, mut copying, mut piping, mut peak) =
            (cpu_seconds(libc::RUSAGE_SELF), 0.0, 0.0, 0.0_f64);
        for pass in 0..PASSES + 4 {
            for (cpu, ring) in rings.iter().enumerate().filter(|_| pass < PASSES) {
                let (begun, mut batch, mut keys) = (
                    Instant::now(),
                    sorter.spare_buffer().unwrap_or_default(),
                    Vec::new(),
                );
                for (index, raw) in RawRecords::new(model.codec.byte_order(), ring).enumerate() {
                    keys.push((
                        PERIOD * (1 + pass * PER_PASS + index) as u64 + cpu as u64 * 3889,
                        batch.len(),
                    ));
                    let dump = model.codec.locate_dump(raw.bytes).unwrap().unwrap();
                    let used = dump
                        .used(*raw.bytes[dump.room().end..].first_chunk().unwrap())
                        .unwrap();
                    dump.append_trimmed(used, &mut batch, |range, out| {
                        out.extend_from_slice(&raw.bytes[range])
                    });
                }
                sorter.push(batch, keys);
                copying += begun.elapsed().as_secs_f64();
            }
            // As in a recording, records settle for 25 ms.
            let (begun, until) = (
                Instant::now(),
                (PERIOD * ((pass + 1) * PER_PASS) as u64).saturating_sub(25_000_000),
            );
            writer
                .write(pipeline.process(sorter.flush_until(until)))
                .unwrap();
            piping += begun.elapsed().as_secs_f64();
            peak = peak.max(anonymous_megabytes(std::process::id()).unwrap() - before);
        }
        let cpu = cpu_seconds(libc::RUSAGE_SELF) - cpu_before;
        let summary = pipeline.finish(0).1;
        writer.finish(&model.features).unwrap();
        digests.push(std::hash::BuildHasher::hash_one(
            &std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new(),
            std::fs::read(bench.dir.join("many.data")).unwrap(),
        ));
        let (each, whole) = (
            1e6 / summary.samples as f64,
            summary.stacks.ending(StackEnd::Root) as usize,
        );
        println!(
            "{threads} threads: {:.2} us CPU a sample ({:.2} cores); elapsed {:.2} us copying, {:.2} us in the pipeline; {peak:.0} MB; {} whole",
            cpu * each,
            cpu * each * CPUS as f64 * 999e-6,
            copying * each,
            piping * each,
            percent(whole, summary.samples as usize),
        );
    }
    assert!(
        digests.iter().all(|it| *it == digests[0]),
        "the output depends on the number of threads"
    );
    println!("the output is the same for every number of threads");
}

#[derive(Clone, Copy)]
struct Size {
    samples: usize,
    threads: usize,
    mappings: usize,
    binaries: usize,
}

/// `prec unwind` with ten times the samples, threads, mappings or binaries.
pub fn growth(bench: &Bench) {
    let model = Model::record(bench);
    let base = Size {
        samples: 10_000,
        threads: 10_000,
        mappings: 10_000,
        binaries: 200,
    };
    let sizes = [
        ("base", base),
        (
            "samples",
            Size {
                samples: 100_000,
                ..base
            },
        ),
        (
            "threads",
            Size {
                threads: 100_000,
                ..base
            },
        ),
        (
            "mappings",
            Size {
                mappings: 100_000,
                ..base
            },
        ),
        (
            "binaries",
            Size {
                binaries: 2000,
                ..base
            },
        ),
        (
            "all",
            Size {
                samples: 100_000,
                threads: 100_000,
                mappings: 100_000,
                binaries: 2000,
            },
        ),
    ];
    sizes
        .iter()
        .for_each(|&(name, size)| write_grown(bench, &model, name, size));
    println!(
        "base: 10,000 samples, threads and mappings, 200 binaries; the others have ten times as many of one"
    );
    compare("s", 5, &sizes.map(|(name, _)| name), |name| {
        let cost = bench.run(&format!(
            "/usr/bin/time -f %M prec unwind -q -i {name} -o perf.data"
        ));
        let peak = String::from_utf8_lossy(&cost.output.stderr)
            .trim()
            .parse::<f64>()
            .unwrap()
            * 1024.0
            / 1e6;
        (
            cost.wall,
            format!(
                "({peak:.0} MB resident with mapped files, {})",
                bench.whole("perf.data")
            ),
        )
    });
    sizes
        .iter()
        .for_each(|(name, _)| std::fs::remove_file(bench.dir.join(name)).unwrap());
}

/// Each binary is libc under a name of its own, in a process of its own. The extra mappings all go
/// to one process, between its samples, which is the worst case for the snapshots of its space.
fn write_grown(bench: &Bench, model: &Model, name: &str, size: Size) {
    let file = File::create(bench.dir.join(name)).unwrap();
    let mut writer = Writer::to_file(
        file,
        model.codec.events(),
        &model.features,
        WriteOptions::default(),
    )
    .unwrap();
    let (samples, mut out) = (model.samples(), Vec::new());
    let libc = model
        .mappings()
        .find(|it| it.path.ends_with(b"libc.so.6"))
        .unwrap();
    for pid in 1..=size.binaries as i32 {
        let link = bench.dir.join(format!("libc-{pid}.so"));
        let _ = std::os::unix::fs::symlink(&*String::from_utf8_lossy(libc.path), &link);
        model.put_process(pid, &mut out);
        model.put(
            Record::Mmap(Mmap {
                pid,
                tid: pid,
                path: link.as_os_str().as_encoded_bytes(),
                ..libc
            }),
            &mut out,
        );
    }
    let pid_of = |number: usize| {
        if number.is_multiple_of(2) {
            1
        } else {
            (number / 2 % size.binaries) as i32 + 1
        }
    };
    let share =
        |total: usize, step: usize| total * step / size.samples..total * (step + 1) / size.samples;
    for step in 0..size.samples {
        let trailer = Trailer {
            time: PERIOD * (step as u64 + 1),
            ..Trailer::default()
        };
        for thread in share(size.threads, step) {
            model.put(
                Record::Comm(Comm {
                    pid: pid_of(thread),
                    tid: 10_000 + thread as i32,
                    name: b"worker",
                    trailer,
                    misc: 0,
                }),
                &mut out,
            );
        }
        for start in share(size.mappings, step).map(|it| (1 << 40) + it as u64 * 8192) {
            model.put(
                Record::Mmap(Mmap {
                    pid: 1,
                    tid: 1,
                    start,
                    len: 4096,
                    path: b"//anon",
                    file: prec_format::FileId::Unknown,
                    trailer,
                    ..libc
                }),
                &mut out,
            );
        }
        let (pid, time) = (pid_of(step), trailer.time);
        model.put(
            Record::Sample(Sample {
                pid,
                tid: pid,
                time,
                ..samples[step % samples.len()]
            }),
            &mut out,
        );
        writer.write(&std::mem::take(&mut out)).unwrap();
        if step % 100 == 0 {
            writer.finish_round().unwrap();
        }
    }
    writer.finish(&model.features).unwrap();
}
