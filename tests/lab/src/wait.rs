//! Waiting for conditions and for threads.

use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::Result;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Repeats `attempt` until it succeeds. After `timeout`, reports `what` was awaited and the last error.
pub fn wait_for<T>(
    what: &str,
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + timeout;
    let mut pause = FIRST_PAUSE;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if Instant::now() >= deadline => {
                return Err(error.context(format!("waited {timeout:?} in vain for {what}")));
            }
            Err(_) => thread::sleep(pause),
        }
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
}

/// Does `work` on all items at once, and returns the results in order, or the first error.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(join).collect()
    })
}

/// Joins a thread and passes its panic on, so that a failed assertion keeps its message.
pub(crate) fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
}
