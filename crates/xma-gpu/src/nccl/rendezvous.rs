//! Short notes between the hosts, over TCP through rank 0. They carry NCCL's id, and the comparison of each call that
//! NCCL does not make. No tensor passes here.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use xma_core::distributed::Launch;

use super::admission;
use super::wire::{GRACE, Outcome, encode, receive, send};

pub struct Rendezvous {
    /// Rank 0 has one to each of the others, in order, and they have one to it.
    links: Vec<TcpStream>,
    rank: usize,
    ranks: usize,
    timeout: Duration,
}

impl Rendezvous {
    /// Returns once every rank has arrived.
    pub fn open(launch: &Launch) -> Outcome<Self> {
        let Launch { rank, ranks, timeout, .. } = *launch;
        let mut hosts = Self { links: Vec::new(), rank, ranks, timeout };
        match rank {
            _ if ranks == 1 => {}
            0 => {
                let mut admitted = BTreeMap::new();
                let outcome = admission::admit_all(launch, &mut admitted);
                hosts.links.extend(admitted.into_values());
                outcome.inspect_err(|problem| hosts.announce(problem))?;
            }
            _ => hosts.links.push(admission::connect(launch)?),
        }
        hosts.gather(&[]).map(|_| hosts)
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
        let port = admission::tests::free_port();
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
        let outcomes = run(&[0, 1], 2.0, |launch| {
            launch.ranks += launch.rank;
            Rendezvous::open(launch).map(drop)
        });
        assert_all_say(&outcomes, "rank 1 of 4");
    }
}
