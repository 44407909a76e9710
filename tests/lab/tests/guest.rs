//! The emulated machine.

use anyhow::Result;
use tombolo_lab::{ClusterSpec, GuestSpec, Lab};

#[test]
fn a_guest_has_kernel_wireguard_and_reaches_the_wan() -> Result<()> {
    let lab = Lab::start(&[ClusterSpec::new("hub").nodes(0)])?;
    let guest =
        lab.cluster("hub").boot_guest(GuestSpec::new("guest").file("/etc/note", "hello"))?;

    guest.sh("ip link add wg0 type wireguard; ip link add vx0 type vxlan id 1 dstport 4789")?;
    guest.sh(&format!("ping -c 1 {}", lab.workstation().address()))?;
    assert_eq!(guest.sh("sleep 999 & cat /etc/note")?, "hello");
    assert!(guest.sh("echo oops >&2; false").unwrap_err().to_string().ends_with("oops\n"));
    Ok(())
}
