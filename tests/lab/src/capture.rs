//! Packet captures.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::{Host, Process, wait_for};

/// A running `tcpdump`, from [`Host::capture`].
#[derive(Debug)]
pub struct Capture {
    tcpdump: Process,
}

struct Counters {
    written: u64,
    seen: u64,
    dropped: u64,
}

const PATIENCE: Duration = Duration::from_secs(20);
const BUFFER_KIB: &str = "65536";
/// The kernel hands tcpdump a partly filled buffer once a second.
const LONGEST_HANDOVER: Duration = Duration::from_secs(3);

impl Capture {
    pub(crate) fn start(host: &Host, device: &str, filter: &str) -> Result<Self> {
        let mut command = host.network_command("tcpdump");
        command.args(["-n", "-Z", "root", "-B", BUFFER_KIB, "-w", "-", "-i", device, filter]);
        let tcpdump = Process::spawn(&mut command)?;
        tcpdump.wait_for_output("listening on", PATIENCE)?;
        Ok(Self { tcpdump })
    }

    /// Ends the capture and returns it in pcap format. Fails if the kernel dropped any packet from it.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        self.stop()?;
        self.tcpdump.stdout_bytes()
    }

    /// Ends the capture, and says how many packets it has.
    pub fn count(mut self) -> Result<usize> {
        self.stop()?;
        let report = self.tcpdump.stderr();
        let count = report
            .lines()
            .rev()
            .find_map(|line| line.strip_suffix(" captured")?.split(' ').next()?.parse().ok());
        count.with_context(|| format!("tcpdump has printed no count: {report}"))
    }

    fn stop(&mut self) -> Result<()> {
        let Counters { seen, dropped, .. } = self.counters()?;
        ensure!(dropped == 0, "the capture lost {dropped} of {seen} packets: narrow its filter");
        // Timing out is no error: `seen` counts loopback packets twice, and those from before the filter was set.
        let _ = wait_for("tcpdump to catch up", LONGEST_HANDOVER, || {
            ensure!(self.counters()?.written >= seen, "packets are still in the kernel");
            Ok(())
        });
        self.tcpdump.signal(Signal::SIGTERM)?;
        ensure!(
            self.tcpdump.wait(PATIENCE)?.success(),
            "tcpdump failed: {}",
            self.tcpdump.stderr()
        );
        Ok(())
    }

    fn counters(&self) -> Result<Counters> {
        let already_printed = self.tcpdump.stderr().len();
        self.tcpdump.signal(Signal::SIGUSR1)?;
        wait_for("tcpdump's counters", PATIENCE, || {
            let stderr = self.tcpdump.stderr();
            let report = stderr.get(already_printed..).unwrap_or_default();
            let mut numbers = report.split_whitespace().filter_map(|word| word.parse().ok());
            let mut next = || numbers.next().with_context(|| format!("it has printed: {stderr}"));
            let counters = Counters { written: next()?, seen: next()?, dropped: next()? };
            ensure!(report.ends_with('\n'), "its report is not complete");
            Ok(counters)
        })
    }
}
