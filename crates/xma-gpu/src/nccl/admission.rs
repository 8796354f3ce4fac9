//! How the ranks find rank 0, and how both sides learn that they belong to one job.
//!
//! 1. Rank 0 sends `MAGIC` and a nonce. It speaks first, so that nothing is sent to another program on the port.
//! 2. The rank sends its own nonce, its proof, and its claim: a version, a rank and the number of ranks.
//! 3. Rank 0 sends its proof, and a message that admits the rank or says why not.
//!
//! A proof is an HMAC of both nonces under the job's name, so that name is never sent.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use xma_core::distributed::Launch;

use super::wire::{GRACE, Outcome, encode, receive, send, time_left};

const MAGIC: [u8; 8] = *b"xma meet";
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const NONCE_BYTES: usize = 16;
const PROOF_BYTES: usize = 32;
/// A claim is padded with spaces to this size.
const CLAIM_BYTES: usize = 80;
const GREETING_BYTES: usize = NONCE_BYTES + PROOF_BYTES + CLAIM_BYTES;
/// Past this many connections that have not greeted, the oldest is dropped. If it was a rank, that tries again.
const MOST_CALLERS: usize = 256;
/// Few enough that each caller has several rounds in which to greet.
const ACCEPTS_PER_ROUND: usize = MOST_CALLERS / 8;

fn nonce() -> io::Result<[u8; NONCE_BYTES]> {
    let mut nonce = [0; NONCE_BYTES];
    getrandom::fill(&mut nonce).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(nonce)
}

/// `subject` is a rank's claim, or empty for rank 0, so that neither side's proof serves as the other's.
fn proof(launch: &Launch, nonces: [&[u8]; 2], subject: &[u8]) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(launch.job.as_bytes()).expect("HMAC takes a key of any length");
    mac.chain_update(nonces.concat()).chain_update(subject)
}

fn claim(rank: usize, ranks: usize) -> String {
    format!("xma {}, rank {rank} of {ranks}", env!("CARGO_PKG_VERSION"))
}

fn ports(launch: &Launch) -> impl Iterator<Item = u16> {
    [launch.port].into_iter().chain(launch.spare_ports.iter().copied())
}

/// Without the brackets that an IPv6 address has in a URL.
fn host(launch: &Launch) -> &str {
    launch.host.trim_matches(['[', ']'])
}

fn listen(launch: &Launch) -> Outcome<Vec<TcpListener>> {
    let addresses: Vec<IpAddr> = match host(launch).parse() {
        Ok(address) => vec![address],
        Err(_) if host(launch).eq_ignore_ascii_case("localhost") => vec![Ipv4Addr::LOCALHOST.into()],
        // Other machines may know this one's name by any of its addresses. Where the IPv6 socket takes IPv4 too, the
        // second fails to bind, and where there is no IPv6, the first does.
        Err(_) => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    };
    let mut problem = String::new();
    for port in ports(launch) {
        let mut listeners = Vec::new();
        for &address in &addresses {
            let bound = TcpListener::bind((address, port));
            match bound.and_then(|listener| listener.set_nonblocking(true).map(|()| listener)) {
                Ok(listener) => listeners.push(listener),
                Err(cause) => problem = format!("cannot listen on {}: {cause}", SocketAddr::new(address, port)),
            }
        }
        if !listeners.is_empty() {
            return Ok(listeners);
        }
    }
    Err(format!("{problem}; set MASTER_PORT"))
}

/// A connection to rank 0 that has yet to greet. It never blocks, so a silent one holds nobody up.
struct Caller {
    link: TcpStream,
    nonce: [u8; NONCE_BYTES],
}

impl Caller {
    fn challenge(mut link: TcpStream) -> io::Result<Self> {
        let nonce = nonce()?;
        link.set_nonblocking(true)?;
        link.set_nodelay(true)?;
        link.write_all(&[&MAGIC[..], &nonce].concat())?;
        Ok(Self { link, nonce })
    }

    fn is_still_to_greet(&self) -> bool {
        match self.link.peek(&mut [0; GREETING_BYTES]) {
            Ok(bytes) => (1..GREETING_BYTES).contains(&bytes),
            Err(cause) => cause.kind() == ErrorKind::WouldBlock,
        }
    }

    /// Reads the greeting, and returns the proof that answers it and its claim. Fails unless it is from this job.
    fn verify(&mut self, launch: &Launch) -> io::Result<(Vec<u8>, String)> {
        let mut greeting = [0; GREETING_BYTES];
        self.link.read_exact(&mut greeting)?;
        let (nonce, rest) = greeting.split_at(NONCE_BYTES);
        let (given, claim) = rest.split_at(PROOF_BYTES);
        let nonces = [&self.nonce, nonce];
        proof(launch, nonces, claim).verify_slice(given).map_err(|_| ErrorKind::PermissionDenied)?;
        self.link.set_nonblocking(false)?;
        let answer = proof(launch, nonces, &[]).finalize().into_bytes().to_vec();
        Ok((answer, String::from_utf8_lossy(claim).trim_end().to_owned()))
    }
}

/// The rank that a process of this job may have, or why it may have none.
fn rank_claimed(launch: &Launch, claimed: &str, admitted: &BTreeMap<usize, TcpStream>) -> Outcome<usize> {
    let rank = claimed.rsplit(' ').nth(2).and_then(|rank| rank.parse().ok());
    match rank.filter(|&rank| (1..launch.ranks).contains(&rank) && claimed == claim(rank, launch.ranks)) {
        Some(rank) if admitted.contains_key(&rank) => Err(format!("a second process came as rank {rank}")),
        Some(rank) => Ok(rank),
        None => Err(format!("a process came as {claimed:?}, unlike {:?}", claim(0, launch.ranks))),
    }
}

/// Rank 0's side: fills `admitted` with a link to each other rank. Nothing that a stranger sends ends the wait.
pub(super) fn admit_all(launch: &Launch, admitted: &mut BTreeMap<usize, TcpStream>) -> Outcome<()> {
    let listeners = listen(launch)?;
    let deadline = Instant::now() + launch.timeout;
    let mut callers = VecDeque::new();
    let mut last_refusal = String::new();
    while let Some(missing) = (1..launch.ranks).find(|rank| !admitted.contains_key(rank)) {
        if Instant::now() > deadline {
            let address = listeners[0].local_addr().map_err(|cause| cause.to_string())?;
            return Err(format!("rank {missing} did not reach {address} within {:?}{last_refusal}", launch.timeout));
        }
        std::thread::sleep(RETRY_INTERVAL);
        for listener in &listeners {
            let links = listener.incoming().map_while(Result::ok).take(ACCEPTS_PER_ROUND);
            callers.extend(links.flat_map(Caller::challenge));
        }
        callers.drain(..callers.len().saturating_sub(MOST_CALLERS));
        let greeted: VecDeque<_>;
        (callers, greeted) = callers.into_iter().partition(Caller::is_still_to_greet);
        for mut caller in greeted {
            let Ok((answer, claimed)) = caller.verify(launch) else { continue };
            let rank = rank_claimed(launch, &claimed, admitted);
            let verdict = encode(rank.as_ref().map(|_| &[][..]).map_err(String::as_str));
            match (rank, send(&caller.link, &[answer, verdict].concat(), deadline)) {
                (Ok(rank), Ok(())) => _ = admitted.insert(rank, caller.link),
                (Ok(_), Err(_)) => {}
                (Err(refusal), _) => last_refusal = format!("; {refusal}"),
            }
        }
    }
    Ok(())
}

/// The outer error means that this job's rank 0 is not at `address`, and the inner one that it refuses this rank.
fn call(launch: &Launch, address: SocketAddr, deadline: Instant) -> io::Result<Outcome<TcpStream>> {
    let stranger = |who| io::Error::new(ErrorKind::PermissionDenied, format!("{who} is listening on {address}"));
    let patience = time_left(deadline).clamp(RETRY_INTERVAL * 5, GRACE);
    let mut link = TcpStream::connect_timeout(&address, patience)?;
    link.set_nodelay(true)?;
    link.set_read_timeout(Some(patience))?;
    let mut challenge = [0; MAGIC.len() + NONCE_BYTES];
    if link.read_exact(&mut challenge).is_err() || !challenge.starts_with(&MAGIC) {
        return Err(stranger("another program"));
    }

    let own_nonce = nonce()?;
    let nonces = [&challenge[MAGIC.len()..], &own_nonce];
    let claim = format!("{:CLAIM_BYTES$.CLAIM_BYTES$}", claim(launch.rank, launch.ranks)).into_bytes();
    let own_proof = proof(launch, nonces, &claim).finalize().into_bytes();
    send(&link, &[&own_nonce[..], &own_proof, &claim].concat(), deadline)?;

    // Rank 0 may have admitted this link by now, so to give up early and call again would look like a second process.
    link.set_read_timeout(Some(time_left(deadline + GRACE)))?;
    let mut answer = [0; PROOF_BYTES];
    if link.read_exact(&mut answer).is_err() || proof(launch, nonces, &[]).verify_slice(&answer).is_err() {
        return Err(stranger("another job"));
    }
    Ok(receive(&link, deadline + GRACE)?.map(|_| link))
}

/// Any other rank's side: its link to rank 0.
pub(super) fn connect(launch: &Launch) -> Outcome<TcpStream> {
    let deadline = Instant::now() + launch.timeout;
    let mut problem = io::Error::from(ErrorKind::AddrNotAvailable);
    loop {
        let resolved = (host(launch), launch.port).to_socket_addrs().map(Vec::from_iter);
        let addresses = resolved.map_err(|cause| problem = cause).unwrap_or_default();
        for port in ports(launch) {
            for mut address in addresses.iter().copied() {
                address.set_port(port);
                match call(launch, address, deadline) {
                    Ok(verdict) => return verdict,
                    // That a stranger is on one port says more than that the others are closed.
                    Err(_) if problem.kind() == ErrorKind::PermissionDenied => {}
                    Err(cause) => problem = cause,
                }
            }
        }
        if Instant::now() > deadline {
            let Launch { host, port, timeout, .. } = launch;
            return Err(format!("cannot reach rank 0 at {host}, port {port}, within {timeout:?}: {problem}"));
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::thread::scope;

    use super::*;

    pub fn free_port() -> u16 {
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port()
    }

    fn launch(job: &str, rank: usize, ranks: usize, port: u16) -> Launch {
        let mut launch = Launch::new(rank, ranks, "127.0.0.1", port);
        launch.job = job.into();
        launch.timeout = Duration::from_secs(30);
        launch
    }

    fn impatient(mut launch: Launch) -> Launch {
        launch.timeout = Duration::from_millis(500);
        launch
    }

    fn lead(launch: &Launch) -> Outcome<BTreeMap<usize, TcpStream>> {
        let mut admitted = BTreeMap::new();
        admit_all(launch, &mut admitted).map(|()| admitted)
    }

    fn when_listening(port: u16) -> TcpStream {
        let attempts = (0..1000).map(|_| {
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).inspect_err(|_| std::thread::sleep(RETRY_INTERVAL))
        });
        attempts.flatten().next().unwrap()
    }

    fn assert_joined(admitted: &TcpStream, link: &TcpStream) {
        assert_eq!(admitted.peer_addr().unwrap(), link.local_addr().unwrap());
    }

    #[test]
    fn stray_and_silent_connections_hold_nobody_up() {
        let port = free_port();
        scope(|scope| {
            let leader = scope.spawn(|| lead(&launch("a", 0, 2, port)));
            // At two seconds each, these would outlast the time-out.
            let mut strays: Vec<_> = (0..MOST_CALLERS + 20).map(|_| when_listening(port)).collect();
            for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &encode(Ok(b"xma 0.0.1, rank 1 of 2")), &[7; 4096]] {
                strays.push(when_listening(port));
                strays.last().unwrap().write_all(bytes).unwrap();
            }
            drop(when_listening(port));
            let link = connect(&launch("a", 1, 2, port)).unwrap();
            assert_joined(&leader.join().unwrap().unwrap()[&1], &link);
        });
    }

    #[test]
    fn only_this_jobs_ranks_are_admitted_and_each_only_once() {
        let port = free_port();
        scope(|scope| {
            let leader = scope.spawn(|| lead(&launch("a", 0, 3, port)));
            let first = connect(&launch("a", 1, 3, port)).unwrap();
            for (intruder, reason) in [
                (impatient(launch("b", 2, 3, port)), "is listening on"),
                (impatient(launch("", 2, 3, port)), "is listening on"),
                (launch("a", 1, 3, port), "a second process came as rank 1"),
                (launch("a", 2, 4, port), "rank 2 of 4"),
            ] {
                let message = connect(&intruder).unwrap_err();
                assert!(message.contains(reason), "{message}");
            }
            let second = connect(&launch("a", 2, 3, port)).unwrap();
            let admitted = leader.join().unwrap().unwrap();
            assert_joined(&admitted[&1], &first);
            assert_joined(&admitted[&2], &second);
        });
    }

    #[test]
    fn two_jobs_move_past_a_port_that_is_taken_and_send_it_nothing() {
        let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = taken.local_addr().unwrap().port();
        let spare_ports = vec![free_port(), free_port(), free_port()];
        let with_spares = |job, rank| {
            let mut launch = launch(job, rank, 2, port);
            launch.spare_ports.clone_from(&spare_ports);
            launch
        };
        scope(|scope| {
            let leaders = ["a", "b"].map(|job| scope.spawn(move || lead(&with_spares(job, 0))));
            let ranks = ["a", "b"].map(|job| scope.spawn(move || connect(&with_spares(job, 1))));
            for (leader, rank) in leaders.into_iter().zip(ranks) {
                assert_joined(&leader.join().unwrap().unwrap()[&1], &rank.join().unwrap().unwrap());
            }
        });
        assert_eq!(taken.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
        assert!(lead(&launch("a", 0, 2, port)).unwrap_err().contains("set MASTER_PORT"));
    }

    #[test]
    fn ranks_meet_on_loopback_by_any_of_its_names() {
        let has_ipv6 = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
        for host in ["127.0.0.1", "localhost", "::1", "[::1]"] {
            if host.contains(':') && !has_ipv6 {
                eprintln!("not run for {host}: this machine has no IPv6");
                continue;
            }
            let port = free_port();
            let [leader, rank] = [0, 1].map(|rank| Launch::new(rank, 2, host, port));
            assert!(listen(&leader).unwrap().iter().all(|listener| listener.local_addr().unwrap().ip().is_loopback()));
            scope(|scope| {
                let leader = scope.spawn(|| lead(&leader));
                let link = connect(&rank).unwrap();
                assert_joined(&leader.join().unwrap().unwrap()[&1], &link);
            });
        }
    }
}
