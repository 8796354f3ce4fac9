//! Short notes between the hosts, over TCP through rank 0. They carry NCCL's id, and the comparison of each call that
//! NCCL does not make. No tensor passes here.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use xma_core::distributed::{Group, Launch};

const GREETING: &str = concat!("xma ", env!("CARGO_PKG_VERSION"));
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How much longer the others wait for rank 0 than it waits for them, so that its account of a failure reaches them.
/// It is also all that a stranger on the port is given.
const GRACE: Duration = Duration::from_secs(2);
/// A note and its heading.
const LONGEST_MESSAGE: usize = 2 * Group::LONGEST_NOTE;

type Outcome<T> = Result<T, String>;

/// A message is a note, or rank 0's account of why the group has failed.
type Message = Outcome<Vec<u8>>;

pub struct Rendezvous {
    /// Rank 0 has one to each of the others, in order, and they have one to it.
    links: Vec<TcpStream>,
    rank: usize,
    ranks: usize,
    timeout: Duration,
}

fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

fn encode(message: Result<&[u8], &str>) -> Vec<u8> {
    let bytes = message.unwrap_or_else(str::as_bytes);
    [&[message.is_err().into()], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat()
}

fn send(mut link: &TcpStream, encoded: &[u8], deadline: Instant) -> io::Result<()> {
    link.set_write_timeout(Some(time_left(deadline)))?;
    link.write_all(encoded)
}

fn receive(mut link: &TcpStream, deadline: Instant) -> io::Result<Message> {
    let mut heading = [0; 5];
    link.set_read_timeout(Some(time_left(deadline)))?;
    link.read_exact(&mut heading)?;
    let [is_failure, len @ ..] = heading;
    let len = u32::from_le_bytes(len) as usize;
    if is_failure > 1 || len > LONGEST_MESSAGE {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; len];
    link.read_exact(&mut bytes)?;
    Ok(if is_failure == 0 { Ok(bytes) } else { Err(String::from_utf8_lossy(&bytes).into_owned()) })
}

impl Rendezvous {
    /// Returns once every rank has arrived.
    pub fn open(launch: &Launch) -> Outcome<Self> {
        let Launch { rank, ranks, timeout, .. } = *launch;
        let mut hosts = Self { links: Vec::new(), rank, ranks, timeout };
        match rank {
            _ if ranks == 1 => {}
            0 => hosts.admit_all(launch).inspect_err(|problem| hosts.announce(problem))?,
            _ => hosts.connect(launch)?,
        }
        hosts.gather(&[]).map(|_| hosts)
    }

    fn admit_all(&mut self, Launch { host, port, .. }: &Launch) -> Outcome<()> {
        // A machine's own name may stand for its loopback address, which the others cannot reach.
        let address = match host.parse::<IpAddr>() {
            Ok(address) => address,
            Err(_) if host == "localhost" => Ipv4Addr::LOCALHOST.into(),
            Err(_) => Ipv4Addr::UNSPECIFIED.into(),
        };
        let listener =
            TcpListener::bind((address, *port)).and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        let listener = listener.map_err(|cause| format!("cannot listen on {host}:{port}: {cause}; set MASTER_PORT"))?;
        let (deadline, mut arrived) = (Instant::now() + self.timeout, Vec::new());
        while let Some(missing) = (1..self.ranks).find(|rank| !arrived.contains(rank)) {
            if Instant::now() > deadline {
                return Err(format!("rank {missing} did not reach {host}:{port} within {:?}", self.timeout));
            }
            let Some((link, greeting)) = listener.accept().ok().and_then(|(link, _)| Self::greeted(link)) else {
                std::thread::sleep(RETRY_INTERVAL);
                continue;
            };
            let rank = (1..self.ranks).find(|&rank| greeting == self.greeting(rank) && !arrived.contains(&rank));
            let place = arrived.partition_point(|&earlier| Some(earlier) < rank);
            self.links.insert(place, link);
            let expected = || format!("a process came as \"{greeting}\", twice or unlike \"{}\"", self.greeting(0));
            arrived.insert(place, rank.ok_or_else(expected)?);
        }
        Ok(())
    }

    fn greeting(&self, rank: usize) -> String {
        format!("{GREETING}, rank {rank} of {}", self.ranks)
    }

    /// `None` for a stranger.
    fn greeted(link: TcpStream) -> Option<(TcpStream, String)> {
        link.set_nonblocking(false).and_then(|()| link.set_nodelay(true)).ok()?;
        let greeting = String::from_utf8(receive(&link, Instant::now() + GRACE).ok()?.ok()?).ok()?;
        greeting.starts_with("xma ").then_some((link, greeting))
    }

    fn connect(&mut self, Launch { host, port, .. }: &Launch) -> Outcome<()> {
        let (deadline, greeting) = (Instant::now() + self.timeout, encode(Ok(self.greeting(self.rank).as_bytes())));
        let attempt = || {
            let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
            let addresses: Vec<SocketAddr> = (host.as_str(), *port).to_socket_addrs()?.collect();
            for address in &addresses {
                outcome = outcome.or_else(|_| TcpStream::connect_timeout(address, time_left(deadline).min(GRACE)));
            }
            let link = outcome?;
            link.set_nodelay(true).and_then(|()| send(&link, &greeting, deadline)).map(|()| link)
        };
        loop {
            match attempt() {
                Ok(link) => break self.links.push(link),
                Err(cause) if Instant::now() > deadline => {
                    return Err(format!("cannot reach rank 0 at {host}:{port} within {:?}: {cause}", self.timeout));
                }
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        }
        Ok(())
    }

    /// Every rank's note, in order.
    pub fn gather(&mut self, note: &[u8]) -> Outcome<Vec<Vec<u8>>> {
        if self.links.is_empty() && self.ranks > 1 {
            return Err("the group has ended".into());
        }
        let gathered = if self.rank == 0 { self.collect(note) } else { self.ask(note) };
        gathered.inspect_err(|problem| self.announce(problem))
    }

    fn collect(&self, note: &[u8]) -> Outcome<Vec<Vec<u8>>> {
        let (deadline, mut notes) = (Instant::now() + self.timeout, vec![note.to_vec()]);
        for (link, rank) in self.links.iter().zip(1..) {
            notes.push(receive(link, deadline).map_err(|cause| self.lost(rank, &cause))??);
        }
        // Usually all are the same, and then one is enough.
        let distinct = if notes.iter().all(|other| other == note) { &notes[..1] } else { &notes };
        let count = encode(Ok(&[(distinct.len() > 1).into()]));
        let reply: Vec<_> = count.into_iter().chain(distinct.iter().flat_map(|note| encode(Ok(note)))).collect();
        for (link, rank) in self.links.iter().zip(1..) {
            send(link, &reply, deadline + GRACE).map_err(|cause| self.lost(rank, &cause))?;
        }
        Ok(notes)
    }

    fn ask(&self, note: &[u8]) -> Outcome<Vec<Vec<u8>>> {
        let (link, deadline) = (&self.links[0], Instant::now() + self.timeout + GRACE);
        // If rank 0 has left, its reason may still be there to read.
        _ = send(link, &encode(Ok(note)), deadline);
        let next = || receive(link, deadline).map_err(|cause| self.lost(0, &cause))?;
        let do_differ = next()? == [1];
        if do_differ { (0..self.ranks).map(|_| next()).collect() } else { Ok(vec![next()?; self.ranks]) }
    }

    fn lost(&self, rank: usize, cause: &io::Error) -> String {
        match cause.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                format!("rank {rank} did not answer within {:?}", self.timeout)
            }
            ErrorKind::InvalidData => format!("another program answered in the place of rank {rank}; set MASTER_PORT"),
            _ => format!("rank {rank} has died or left the group"),
        }
    }

    /// Tells the others what went wrong, and closes the links.
    fn announce(&mut self, problem: &str) {
        if self.rank == 0 {
            let (message, now) = (encode(Err(problem)), Instant::now());
            self.links.iter().for_each(|link| _ = send(link, &message, now));
        }
        self.close();
    }

    pub fn close(&mut self) {
        self.links.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs each of `present` on a thread, as one of three ranks on a free port of this machine.
    fn run<T: Send>(
        present: &[usize],
        seconds: f32,
        work: impl Fn(&mut Launch) -> Outcome<T> + Sync,
    ) -> Vec<Outcome<T>> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
        let as_rank = |rank| {
            let mut launch = Launch::new(rank, 3, "127.0.0.1", port);
            launch.timeout = Duration::from_secs_f32(seconds);
            work(&mut launch)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = present.iter().map(|&rank| scope.spawn(move || as_rank(rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn assert_all_say<T: std::fmt::Debug>(outcomes: &[Outcome<T>], expected: &str) {
        assert!(
            outcomes.iter().all(|outcome| outcome.as_ref().is_err_and(|text| text.contains(expected))),
            "{outcomes:?}"
        );
    }

    #[test]
    fn every_rank_gets_every_note_in_order() {
        let gathered = run(&[2, 1, 0], 60.0, |launch| {
            let mut hosts = Rendezvous::open(launch)?;
            Ok([hosts.gather(&vec![7; launch.rank])?, hosts.gather(b"same")?])
        });
        assert_eq!(gathered, vec![Ok([vec![vec![], vec![7], vec![7, 7]], vec![b"same".to_vec(); 3]]); 3]);
    }

    #[test]
    fn a_rank_that_never_comes_is_named() {
        assert_all_say(&run(&[0, 1], 1.0, |launch| Rendezvous::open(launch).map(drop)), "rank 2 did not reach");
        assert_all_say(&run(&[1], 0.1, |launch| Rendezvous::open(launch).map(drop)), "cannot reach rank 0");
    }

    #[test]
    fn a_rank_that_dies_is_named_at_once() {
        let start = Instant::now();
        let outcomes = run(&[0, 1, 2], 60.0, |launch| {
            let mut hosts = Rendezvous::open(launch)?;
            if launch.rank == 2 { Ok(()) } else { hosts.gather(b"note").map(drop) }
        });
        assert_all_say(&outcomes[..2], "rank 2 has died");
        assert!(start.elapsed() < Duration::from_secs(30));
    }

    #[test]
    fn a_rank_that_stalls_is_named_after_the_timeout() {
        let given_up = std::sync::Barrier::new(3);
        let outcomes = run(&[0, 1, 2], 60.0, |launch| {
            let mut hosts = Rendezvous { timeout: Duration::from_millis(200), ..Rendezvous::open(launch)? };
            let outcome = if launch.rank == 1 { Ok(()) } else { hosts.gather(b"note").map(drop) };
            given_up.wait();
            outcome
        });
        assert_all_say(&[outcomes[0].clone(), outcomes[2].clone()], "rank 1 did not answer within 200ms");
    }

    #[test]
    fn ranks_that_disagree_on_their_number_are_refused() {
        let outcomes = run(&[0, 1], 60.0, |launch| {
            launch.ranks += launch.rank;
            Rendezvous::open(launch).map(drop)
        });
        assert_all_say(&outcomes, "rank 1 of 4");
    }
}
