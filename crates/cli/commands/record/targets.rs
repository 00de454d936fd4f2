//! The arguments that say what to sample, for `prec record` and `prec top`.

use anyhow::ensure;
use prec_record::host::{Cgroup, CpuSet, HostState};
use prec_record::{ProcessFilter, Settings, Target};

use super::values::{process_name, task_id, user};
use crate::messages::warn;

#[derive(clap::Args)]
#[group(skip)]
pub struct Targets {
    /// Record everything on the machine
    #[arg(short, long, help_heading = "Target")]
    all_cpus: bool,

    /// Record these processes, with the threads and children that they start
    #[arg(short, long, help_heading = "Target", value_name = "PID,...", value_delimiter = ',', value_parser = task_id)]
    pid: Vec<u32>,

    /// With -p, also record the children that they already have, and theirs
    #[arg(long, help_heading = "Target", requires = "pid")]
    descendants: bool,

    /// Record these threads
    #[arg(short, long, help_heading = "Target", value_name = "TID,...", value_delimiter = ',', value_parser = task_id)]
    tid: Vec<u32>,

    /// Record the processes of these users, running and future
    #[arg(short, long, help_heading = "Target", value_name = "USER,...", value_delimiter = ',', value_parser = user)]
    #[arg(conflicts_with_all = ["pid", "tid", "cgroup"])]
    uid: Vec<u32>,

    /// Record the programs and scripts with these whole names, running and future, and what they
    /// start. A name can have * and ?
    #[arg(long, help_heading = "Target", value_name = "PATTERN,...", value_delimiter = ',', value_parser = process_name)]
    #[arg(conflicts_with_all = ["pid", "tid", "cgroup"])]
    name: Vec<String>,

    /// Record what runs in these cgroups, with every event in each
    #[arg(
        short = 'G',
        long,
        help_heading = "Target",
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    #[arg(conflicts_with_all = ["pid", "tid"])]
    pub cgroup: Vec<String>,

    /// Sample only on these CPUs, such as 0,2-5. Without -p, -t or -G it implies -a
    #[arg(short = 'C', long, help_heading = "Target", value_name = "LIST")]
    cpu: Option<String>,
}

impl Targets {
    /// Without a target or a command, it is the whole machine.
    pub fn settings(
        &self,
        host: &HostState,
        has_command: bool,
        records_waits: bool,
    ) -> anyhow::Result<Settings> {
        if self.all_cpus && !(self.pid.is_empty() && self.tid.is_empty()) {
            warn("-p and -t override -a, as in perf");
        }
        ensure!(
            !records_waits || self.cpu.is_none(),
            "--off-cpu needs the switches of every CPU, since time on the other CPUs would look like waiting; leave out -C here, and give it to `prec report`, which then keeps the waits that began on those CPUs"
        );
        let target = if !self.pid.is_empty() || !self.tid.is_empty() {
            Target::Running {
                pids: self.pid.clone(),
                tids: self.tid.clone(),
            }
        } else if !self.uid.is_empty() || !self.name.is_empty() {
            let mut filter = ProcessFilter::default();
            (filter.uids, filter.names) = (self.uid.clone(), self.name.clone());
            Target::Matching(filter)
        } else if !self.cgroup.is_empty() {
            let mut names = self.cgroup.clone();
            // perf takes one name for each event, so its users repeat them.
            names.dedup();
            Target::Cgroups(
                names
                    .iter()
                    .map(|name| Cgroup::open(name))
                    .collect::<Result<_, _>>()?,
            )
        } else if self.all_cpus || self.cpu.is_some() || !has_command {
            Target::System
        } else {
            Target::Command(0)
        };
        let mut settings = Settings::new(target);
        if let Some(list) = &self.cpu {
            settings.cpus = CpuSet::select(list, &host.online, &CpuSet::present())?;
        }
        (settings.samples_new_cpus, settings.descendants) = (self.cpu.is_none(), self.descendants);
        Ok(settings)
    }
}
