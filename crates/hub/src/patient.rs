//! A reader that gives up on a source that has stalled. `ureq` can limit only the time for a whole body.

use std::io::{self, Cursor, ErrorKind, Read};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

const PIECE_BYTES: usize = 256 << 10;

pub struct Patient {
    pieces: Receiver<io::Result<Vec<u8>>>,
    piece: Cursor<Vec<u8>>,
    patience: Duration,
}

impl Patient {
    /// A thread reads ahead. After a stall it stays until the source gives or fails.
    pub fn new(mut source: impl Read + Send + 'static, patience: Duration) -> Patient {
        let (sender, pieces) = sync_channel(16);
        std::thread::spawn(move || {
            let mut buffer = vec![0; PIECE_BYTES];
            loop {
                let piece = source.read(&mut buffer).map(|len| buffer[..len].to_vec());
                let is_last = !piece.as_ref().is_ok_and(|piece| !piece.is_empty());
                if sender.send(piece).is_err() || is_last {
                    return;
                }
            }
        });
        Patient { pieces, piece: Cursor::default(), patience }
    }
}

impl Read for Patient {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            self.piece = match self.pieces.recv_timeout(self.patience) {
                Ok(piece) => Cursor::new(piece?),
                Err(RecvTimeoutError::Timeout) => return Err(ErrorKind::TimedOut.into()),
                Err(RecvTimeoutError::Disconnected) => return Ok(0),
            };
        }
        self.piece.read(into)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn what_came_before_a_stall_is_kept_and_the_stall_is_an_error() {
        let ((source, mut sink), mut bytes) = (io::pipe().unwrap(), [0; 3]);
        sink.write_all(b"abc").unwrap();
        let mut reader = Patient::new(source, Duration::from_secs(60));
        reader.read_exact(&mut bytes).unwrap();
        reader.patience = Duration::from_millis(10);
        assert_eq!((&bytes.clone(), reader.read(&mut bytes).unwrap_err().kind()), (b"abc", ErrorKind::TimedOut));
    }
}
