//! Bare hosts.

use std::{net::UdpSocket, path::Path, time::Duration};

use anyhow::Result;
use tombolo_lab::{Network, Signal};

const PATIENCE: Duration = Duration::from_secs(20);

#[test]
fn a_capture_holds_the_last_packet_that_crossed_the_cable() -> Result<()> {
    let network = Network::new()?;
    let (a, b) = (network.add_host("a")?, network.add_host("b")?);
    network.cable(&a, "eth0", &b, "eth0")?;
    a.sh("ip address add 192.0.2.1/24 dev eth0")?;
    b.sh("ip address add 192.0.2.2/24 dev eth0")?;
    let sender = a.enter(|| Ok(UdpSocket::bind("192.0.2.1:0")?))?;
    let receiver = b.enter(|| Ok(UdpSocket::bind("192.0.2.2:7")?))?;
    receiver.set_read_timeout(Some(PATIENCE))?;

    let capture = b.capture("eth0", "udp")?;
    sender.send_to(b"last words", "192.0.2.2:7")?;
    receiver.recv(&mut [0; 16])?;
    assert!(capture.finish()?.ends_with(b"last words"));
    Ok(())
}

#[test]
fn a_failed_command_says_what_ran_and_what_it_printed() -> Result<()> {
    let network = Network::new()?;
    let error =
        network.add_host("a")?.run(&["ip", "link", "show", "eth9"]).unwrap_err().to_string();
    assert!(error.contains("ip link show eth9") && error.contains("does not exist"), "{error}");
    Ok(())
}

#[test]
fn a_process_can_be_signalled_and_dies_when_dropped() -> Result<()> {
    let network = Network::new()?;
    let host = network.add_host("a")?;
    let process =
        host.spawn(&["sh", "-c", "trap 'echo heard' USR1; echo ready; while :; do sleep 9; done"])?;
    process.wait_for_output("ready", PATIENCE)?;
    process.signal(Signal::SIGUSR1)?;
    process.wait_for_output("heard", PATIENCE)?;

    let entry = format!("/proc/{}", process.pid());
    drop(process);
    assert!(!Path::new(&entry).exists());
    Ok(())
}
