//! The ways in which a request fails, and trying it again.

use std::time::Duration;

const MOST_RETRIES: u32 = 5;
/// Each further pause is twice as long, unless the server names one.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("it is not on the hub")]
    NoFile,
    #[error("the hub has no such branch, tag or commit")]
    NoRevision,
    /// The failure may pass, after the pause that the server has asked for.
    #[error("{0}")]
    Passing(String, Option<Duration>),
    #[error("{0}")]
    Lasting(String),
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        use std::io::ErrorKind::*;
        let may_pass = match &error {
            ureq::Error::Timeout(_) => true,
            ureq::Error::Io(cause) => matches!(
                cause.kind(),
                ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof | TimedOut
            ),
            _ => false,
        };
        match may_pass {
            true => Self::Passing(error.to_string(), None),
            false => Self::Lasting(error.to_string()),
        }
    }
}

/// Counts the failures of something that is tried again and again.
#[derive(Default)]
pub struct Retries(u32);

impl Retries {
    /// Pauses if `failure` is worth another try, and otherwise gives it back.
    pub fn after(&mut self, failure: Failure) -> Result<(), Failure> {
        let Failure::Passing(why, asked) = &failure else {
            return Err(failure);
        };
        if self.0 == MOST_RETRIES {
            return Err(failure);
        }
        let pause = asked
            .unwrap_or(FIRST_PAUSE * (1 << self.0))
            .min(LONGEST_PAUSE);
        log::warn!("{why}; trying again in {pause:?}");
        std::thread::sleep(pause);
        self.0 += 1;
        Ok(())
    }
}

/// Makes a request. Only if `is_patient` is a failure tried again.
pub fn trying<T>(is_patient: bool, request: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
    let mut retries = Retries::default();
    loop {
        match request() {
            Err(failure) if is_patient => retries.after(failure)?,
            outcome => return outcome,
        }
    }
}
