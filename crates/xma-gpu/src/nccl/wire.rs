//! The messages that the hosts send each other: a byte that marks a failure, a length, and the contents.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use xma_core::distributed::Group;

/// How much longer the others wait for rank 0 than it waits for them, so that its account of a failure reaches them.
/// It is also all that a silent stranger on rank 0's port is given.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// A note and its heading.
const LONGEST_MESSAGE: usize = 2 * Group::LONGEST_NOTE;

pub(super) type Outcome<T> = Result<T, String>;

/// A message is a note, or rank 0's account of why the group has failed.
type Message = Outcome<Vec<u8>>;

pub(super) fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

pub(super) fn encode(message: Result<&[u8], &str>) -> Vec<u8> {
    let bytes = message.unwrap_or_else(str::as_bytes);
    [&[message.is_err().into()], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat()
}

pub(super) fn send(mut link: &TcpStream, encoded: &[u8], deadline: Instant) -> io::Result<()> {
    link.set_write_timeout(Some(time_left(deadline)))?;
    link.write_all(encoded)
}

pub(super) fn receive(mut link: &TcpStream, deadline: Instant) -> io::Result<Message> {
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
