//! What torchrun, mpirun and Slurm tell each process that they start.

use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use crate::check::Check;
use crate::{Error, Result};

const OP: &str = "launch";
/// PyTorch's.
const DEFAULT_PORT: u16 = 29500;
const THIS_MACHINE: &str = "127.0.0.1";

/// The variables that give the number of ranks, this rank, its place on its machine, and the ranks there. A launcher
/// that can run inside another comes before it. A batch script has Slurm's rank too, but not a step's size.
const LAUNCHERS: [[&str; 4]; 4] = [
    ["WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
];

/// One process's place among several, and where they meet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This process's number, from 0.
    pub rank: usize,
    /// How many processes there are.
    pub ranks: usize,
    /// Its number among those on its machine.
    pub local_rank: usize,
    /// The name or address of rank 0's machine.
    pub host: String,
    /// The TCP port on which rank 0 listens.
    pub port: u16,
    /// The ports that it tries next if that one is taken. They need a `job`, by which the others tell where it is.
    pub spare_ports: Vec<u16>,
    /// A name or secret that this job's ranks share. Rank 0 admits no process that has another.
    pub job: String,
    /// The longest that a rank waits for another.
    pub timeout: Duration,
}

impl Launch {
    /// The most ranks in a launch.
    const MOST_RANKS: usize = 1 << 16;

    /// Ranks that each know their place, with a time-out of five minutes. `local_rank` starts as `rank`.
    pub fn new(rank: usize, ranks: usize, host: impl Into<String>, port: u16) -> Self {
        let (host, timeout) = (host.into(), Duration::from_secs(300));
        Self { rank, ranks, local_rank: rank, host, port, spare_ports: Vec::new(), job: String::new(), timeout }
    }

    /// Reads the variables of torchrun, of Open MPI's or MPICH's mpirun, or of Slurm's srun. `None` if none started this
    /// process. `MASTER_ADDR` and `MASTER_PORT` say where to meet under any of them, except that ranks which are all
    /// on one machine meet on its loopback address. `XMA_JOB_TOKEN` is added to the launcher's name for the job.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(&|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    fn from_variables(get: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        // A script may export `WORLD_SIZE` for PyTorch, and leave the rank to srun.
        let with = |count| LAUNCHERS.iter().find(|names| names[..count].iter().all(|name| get(name).is_some()));
        let Some(&[size, rank, local_rank, local_size]) = with(2).or_else(|| with(1)) else { return Ok(None) };
        let missing = |name, expected: &str| Error::invalid_argument(OP, name, "no value", expected);
        let required =
            |name| number(get, name)?.ok_or_else(|| missing(name, &format!("a number, since {size} is set")));
        let (ranks, rank_number) = (required(size)?, required(rank)?);
        Check(OP).value(rank, rank_number, rank_number < ranks, &format!("a number below {size}, {ranks}"))?;

        // Slurm's variables describe these ranks only if srun started each of them, and not just their launcher.
        let is_slurm_step = get("SLURM_STEP_NUM_TASKS") == get(size) && get("SLURM_PROCID") == get(rank);
        let local_size = get(local_size).or_else(|| get("SLURM_STEP_TASKS_PER_NODE").filter(|_| is_slurm_step));
        let host = if ranks == 1 || local_size == get(size) {
            get("MASTER_ADDR").filter(|host| is_loopback(host)).unwrap_or_else(|| THIS_MACHINE.into())
        } else {
            (get("MASTER_ADDR").or_else(|| get("SLURM_STEP_NODELIST").map(|nodes| first_node(&nodes))))
                .ok_or_else(|| missing("MASTER_ADDR", "the name of rank 0's machine"))?
        };

        let is_torchrun = get("TORCHELASTIC_RUN_ID").is_some();
        let job_variables: &[_] = match size {
            // Its id is "none" unless the user gives one, but no two runs hold the same port of a machine.
            _ if is_torchrun => &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
            "OMPI_COMM_WORLD_SIZE" => &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
            _ if is_slurm_step => &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            _ => &[],
        };
        let job: Vec<_> = job_variables.iter().chain(&["XMA_JOB_TOKEN"]).filter_map(|name| get(name)).collect();
        let job = job.join(" ");

        let (port, mut spare_ports) = match (number::<u16>(get, "MASTER_PORT")?, number(get, "SLURM_JOB_ID")?) {
            // torchrun listens on that port itself, and other runs often do on the next ones.
            (Some(port), _) if is_torchrun => derived_ports(port.into()),
            (Some(port), _) => (port, Vec::new()),
            (None, Some(slurm_job)) => derived_ports(slurm_job),
            (None, None) => (DEFAULT_PORT, derived_ports(DEFAULT_PORT.into()).1),
        };
        if job.is_empty() {
            spare_ports.clear();
        }
        let local_rank = number(get, local_rank)?.or(number(get, "SLURM_LOCALID")?).unwrap_or(rank_number);
        Ok(Some(Self { local_rank, spare_ports, job, ..Self::new(rank_number, ranks, host, port) }))
    }

    pub(super) fn validate(&self) -> Result<()> {
        let (check, Self { rank, ranks, port, timeout, .. }) = (Check(OP), self);
        check.value("ranks", ranks, (1..=Self::MOST_RANKS).contains(ranks), "a number from 1 to 65536")?;
        check.value("rank", rank, rank < ranks, "a number below that of the ranks")?;
        check.value("port", port, *port > 0, "a port that every rank knows")?;
        let is_usable = !timeout.is_zero() && timeout.as_secs() < 1 << 31;
        check.value("timeout", format_args!("{timeout:?}"), is_usable, "a time above 0 and below 2^31 s")
    }
}

fn number<T: FromStr>(get: &dyn Fn(&str) -> Option<String>, name: &'static str) -> Result<Option<T>> {
    let refuse = |text: &str| Error::invalid_argument(OP, name, format!("value {text:?}"), "a whole number in range");
    get(name).map(|text| text.parse().map_err(|_| refuse(&text))).transpose()
}

fn is_loopback(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// A port and five spares, from 20000 to 28999: below PyTorch's usual ones and those that the system hands out. If
/// `seed` is itself a port, each is more than 1900 away from it.
fn derived_ports(seed: u64) -> (u16, Vec<u16>) {
    let nth = |index: u64| 20000 + ((seed % 9000 + 1009 * index) % 9000) as u16;
    (nth(0), (1..=5).map(nth).collect())
}

/// The first name in a list such as `rack[2-3]-node[07,09-12],spare`.
fn first_node(nodes: &str) -> String {
    let (mut name, mut rest) = (String::new(), nodes);
    while let Some((before, inside)) = rest.split_once('[').filter(|(before, _)| !before.contains(',')) {
        let (ranges, after) = inside.split_once(']').unwrap_or((inside, ""));
        name.extend([before, ranges.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    name + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<Launch>> {
        let find = |name: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        Launch::from_variables(&|name| find(name).map(str::to_owned))
    }

    fn launch(variables: &str) -> Launch {
        read(variables).unwrap().unwrap()
    }

    #[test]
    fn ranks_on_one_machine_meet_on_loopback() {
        let slurm = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_STEP_NODELIST=node";
        for (variables, host) in [
            ("WORLD_SIZE=2 RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node", THIS_MACHINE),
            ("WORLD_SIZE=2 RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=0.0.0.0", THIS_MACHINE),
            ("WORLD_SIZE=2 RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=::1", "::1"),
            ("WORLD_SIZE=2 RANK=1 LOCAL_WORLD_SIZE=1 MASTER_ADDR=node", "node"),
            (slurm, THIS_MACHINE),
            (&format!("PMI_SIZE=2 PMI_RANK=1 {slurm}"), THIS_MACHINE),
        ] {
            assert_eq!(launch(variables).host, host, "{variables}");
        }
    }

    #[test]
    fn ranks_share_a_jobs_name_and_jobs_do_not() {
        for pattern in [
            "WORLD_SIZE=2 RANK=<rank> TORCHELASTIC_RUN_ID=none MASTER_PORT=2950<job>",
            "WORLD_SIZE=2 RANK=<rank> TORCHELASTIC_RUN_ID=<job> MASTER_PORT=29500",
            "WORLD_SIZE=2 RANK=<rank> XMA_JOB_TOKEN=<job> SLURM_STEP_ID=<rank>",
            "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=<rank> PMIX_NAMESPACE=<job>",
            "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=<rank> SLURM_JOB_ID=7 SLURM_STEP_ID=<job>",
        ] {
            let name = |job, rank| {
                launch(&format!("MASTER_ADDR=a {}", pattern.replace("<job>", job).replace("<rank>", rank))).job
            };
            assert_eq!(name("0", "0"), name("0", "1"), "{pattern}");
            assert_ne!(name("0", "1"), name("1", "1"), "{pattern}");
        }
    }

    #[test]
    fn ports_keep_clear_of_torchruns_and_spares_need_a_named_job() {
        for held in (1..=u16::MAX).step_by(7) {
            let found = launch(&format!("WORLD_SIZE=1 RANK=0 TORCHELASTIC_RUN_ID=none MASTER_PORT={held}"));
            assert_eq!(found.spare_ports.len(), 5);
            assert!(found.spare_ports.iter().chain([&found.port]).all(|port| port.abs_diff(held) > 1900), "{found:?}");
        }
        assert_eq!(launch("WORLD_SIZE=1 RANK=0").spare_ports, []);
        assert_eq!(launch("WORLD_SIZE=1 RANK=0 XMA_JOB_TOKEN=a MASTER_PORT=77").spare_ports, []);
    }

    #[test]
    fn each_launcher_is_understood() {
        let slurm = "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=8(x2) \
                     SLURM_JOB_ID=9007 SLURM_STEP_NODELIST=rack[2-3]-node[07,09-12],spare";
        let torchrun = "WORLD_SIZE=4 RANK=3 LOCAL_RANK=2 MASTER_ADDR=a MASTER_PORT=900 TORCHELASTIC_RUN_ID=x";
        for (variables, (rank, ranks, local_rank, host, port)) in [
            (slurm, (9, 16, 1, "rack2-node07", 20007)),
            (&format!("WORLD_SIZE=16 {slurm}"), (9, 16, 1, "rack2-node07", 20007)),
            (torchrun, (3, 4, 2, "a", 20900)),
            (&format!("{slurm} {torchrun}"), (3, 4, 2, "a", 20900)),
            (
                "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2",
                (1, 2, 1, THIS_MACHINE, 29500),
            ),
            ("PMI_SIZE=6 PMI_RANK=5 MPI_LOCALRANKID=0 MASTER_ADDR=b MASTER_PORT=77", (5, 6, 0, "b", 77)),
        ] {
            let found = Launch { job: String::new(), spare_ports: Vec::new(), ..launch(variables) };
            assert_eq!(found, Launch { local_rank, ..Launch::new(rank, ranks, host, port) });
        }
        assert_eq!(first_node("plain,other[1-2]"), "plain");
    }

    #[test]
    fn a_batch_script_is_not_a_launch() {
        assert_eq!(read("SLURM_NTASKS=8 SLURM_PROCID=0").unwrap(), None);
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (variables, named) in [
            ("WORLD_SIZE=two RANK=0", "`WORLD_SIZE` has value \"two\""),
            ("WORLD_SIZE=2", "`RANK` has no value"),
            ("WORLD_SIZE=2 RANK=2", "`RANK` has value 2"),
            ("WORLD_SIZE=2 RANK=1", "`MASTER_ADDR` has no value"),
            ("WORLD_SIZE=2 RANK=1 MASTER_ADDR=a MASTER_PORT=70000", "`MASTER_PORT` has value \"70000\""),
        ] {
            let message = read(variables).unwrap_err().to_string();
            assert!(message.contains(named), "{message}");
        }
    }
}
