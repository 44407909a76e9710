//! Waiting for conditions and for threads.

use std::{
    panic, thread,
    time::{Duration, Instant},
};

use anyhow::Result;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Repeats `attempt` until it succeeds. After `timeout`, reports `what` was awaited and the last error.
pub fn wait_for<T>(
    what: &str,
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    let deadline = started + timeout;
    let mut pause = FIRST_PAUSE;
    loop {
        match attempt() {
            Ok(value) => {
                trace(started, || what.to_owned());
                return Ok(value);
            }
            Err(error) if Instant::now() >= deadline => {
                return Err(error.context(format!("waited {timeout:?} in vain for {what}")));
            }
            Err(_) => thread::sleep(pause),
        }
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
}

/// With `TOMBOLO_LAB_TRACE` set, says where the time goes.
pub fn trace(started: Instant, what: impl FnOnce() -> String) {
    if started.elapsed() > Duration::from_secs(2) && std::env::var_os("TOMBOLO_LAB_TRACE").is_some()
    {
        eprintln!("lab: {:.1?} for {}", started.elapsed(), what());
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
