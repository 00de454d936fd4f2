//! The thread of `prec top` that runs the session, and names each interval's frames.

use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use prec_format::Features;
use prec_record::Losses;
use prec_record::events::Catalog;
use prec_record::host::{HostState, raise_descriptor_limit};
use prec_report::{Options, ProfileBuilder};
use prec_session::{Config, End, Header, OpenSession, Session};
use prec_symbols::Finder;
use prec_symbols::names::NameCache;

use super::frame::Frame;
use super::{Args, Event};

pub struct Sampler {
    session: Session<ProfileBuilder>,
    frames: FrameMaker,
    interval: Duration,
    limit: u64,
}

struct FrameMaker {
    options: Options,
    finder: Finder,
    began: Instant,
    lost: u64,
}

impl Sampler {
    pub fn open(args: &Args) -> anyhow::Result<Self> {
        raise_descriptor_limit();
        let (host, catalog) = (HostState::read(), Catalog::system());
        let mut settings = args.targets.settings(&host, false, args.off_cpu)?;
        if let Some(event) = &args.event {
            settings.groups = catalog.parse(&[event])?;
        }
        settings.rate = args.freq.map(|it| it.rate(&host));
        (settings.off_cpu, settings.switch_records, settings.wakeups) =
            (args.off_cpu, args.off_cpu, false);
        let mut options = Options::default();
        options.view = args.off_cpu.then_some(prec_report::View::Wall);
        (
            options.by_period,
            options.explain_waits,
            options.allows_empty,
        ) = (true, true, true);
        args.patterns.apply(&mut options.filter);

        prec_record::heap::limit_slack();
        let opened = OpenSession::new(Config::new(settings, catalog, host)?)?;
        let mut frames = FrameMaker {
            options,
            finder: Finder::new()
                .with_same_kernel(true)
                .with_name_cache(NameCache::default()),
            began: Instant::now(),
            lost: 0,
        };
        let sink = frames.sink(opened.header())?;
        let session = opened.start(sink)?;
        frames.began = Instant::now();
        Ok(Self {
            session,
            frames,
            interval: args.delay,
            limit: args.frames.map_or(u64::MAX, u64::from),
        })
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        self.session.take_warnings()
    }

    pub fn spawn(self, events: SyncSender<Event>) -> std::io::Result<()> {
        let run = move || drop(events.send(Event::Ended(self.run(&events))));
        std::thread::Builder::new()
            .name("prec-top".into())
            .spawn(run)
            .map(drop)
    }

    /// Returns whether the targets have exited.
    fn run(mut self, events: &SyncSender<Event>) -> anyhow::Result<bool> {
        let (session, frames) = (&mut self.session, &mut self.frames);
        let mut count = 0;
        let end = loop {
            // Naming that takes longer than an interval must still leave time to sample in.
            let left = self
                .interval
                .saturating_sub(frames.began.elapsed())
                .max(self.interval / 10);
            let end = session.wait(Some(left), None);
            count += 1;
            if end.is_some() || count == self.limit {
                break end;
            }
            let (sink, ended) = (frames.sink(session.header())?, Instant::now());
            let old = session.change_sink(sink)?;
            old.copies.wait();
            let about = (&session.statistics().losses, session.take_warnings());
            let frame = frames.make(old.sink, &old.features, ended, about)?;
            if events.send(Event::Frame(frame)).is_err() {
                return Ok(false);
            }
            prec_record::heap::trim();
        };
        let (ended, outcome) = (Instant::now(), self.session.stop()?);
        let last = (self.frames).make(
            outcome.sink,
            &outcome.features,
            ended,
            (&outcome.losses, outcome.warnings),
        )?;
        let _ = events.send(Event::Frame(last));
        Ok(end == Some(End::TargetsExited))
    }
}

impl FrameMaker {
    fn sink(&self, header: &Header) -> anyhow::Result<ProfileBuilder> {
        let sink = ProfileBuilder::new(
            &header.codec,
            &header.features,
            self.finder.clone(),
            &self.options,
        );
        sink.map_err(|error| match error {
            prec_report::Error::NoRunningTime => anyhow::anyhow!(
                "--off-cpu needs cycles, cpu-clock or task-clock beside it; leave out -e"
            ),
            other => other.into(),
        })
    }

    fn make(
        &mut self,
        sink: ProfileBuilder,
        features: &Features,
        ended: Instant,
        (losses, warnings): (&Losses, Vec<String>),
    ) -> anyhow::Result<Box<Frame>> {
        let lost = losses.records();
        Ok(Box::new(Frame {
            ended: jiff::Timestamp::now(),
            length: ended - std::mem::replace(&mut self.began, ended),
            lost: lost.saturating_sub(std::mem::replace(&mut self.lost, lost)),
            warnings,
            profile: sink.into_profile(features)?,
        }))
    }
}
