//! Starting, dying and being dropped.

use std::{
    env, fs,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
};

use anyhow::{Result, ensure};
use tombolo_lab::{Network, Run, wait_for};
use tombolo_wireguard::{Engine, Error};

use crate::{
    end::{End, PATIENCE, socket_of, unique_name},
    pair::Pair,
};

#[test]
fn a_dropped_engine_leaves_no_device_socket_or_port() -> Result<()> {
    let mut pair = Pair::new(End::engine, End::engine)?;
    pair.ping()?;
    let _client = UnixStream::connect(pair.near.socket())?;
    assert!(pair.near.engine.take().is_some_and(|engine| engine.is_running()));
    assert!(!pair.near.socket().exists());
    pair.near.wait_until_port_is_free()?;
    wait_for("the device to go", PATIENCE, || pair.near.sh("! ip link show $wg").map(drop))
}

#[test]
fn a_deleted_device_stops_the_engine_and_another_can_take_its_name() -> Result<()> {
    let network = Network::new()?;
    let mut end = End::engine(&network.add_host("alone")?)?;
    end.sh("ip link set $wg down; ip link set $wg up; wg show $wg")?;
    assert!(end.engine.as_ref().is_some_and(Engine::is_running));

    end.sh("ip link delete $wg")?;
    wait_for("the engine to stop and refuse clients", PATIENCE, || {
        ensure!(
            !end.engine.as_ref().is_some_and(Engine::is_running)
                && UnixStream::connect(end.socket()).is_err()
        );
        Ok(())
    })?;
    let successor = end.host.enter(|| Ok(Engine::start(&end.device)?))?;
    end.engine = None;
    assert!(successor.is_running(), "the dead engine took its successor's socket with it");
    Ok(())
}

#[test]
fn an_engine_whose_socket_was_deleted_is_not_running() -> Result<()> {
    let network = Network::new()?;
    let end = End::engine(&network.add_host("alone")?)?;
    fs::remove_file(end.socket())?;
    assert!(!end.engine.as_ref().is_some_and(Engine::is_running));
    Ok(())
}

#[test]
fn a_stale_socket_is_replaced_by_a_private_one_but_a_live_one_is_left() -> Result<()> {
    let network = Network::new()?;
    let host = network.add_host("alone")?;
    let name = unique_name();
    fs::create_dir_all("/var/run/wireguard")?;
    let squatter = UnixListener::bind(socket_of(&name))?;
    assert!(matches!(host.enter(|| Ok(Engine::start(&name)))?, Err(Error::Uapi { .. })));

    drop(squatter);
    let _engine = wait_for("a start", PATIENCE, || host.enter(|| Ok(Engine::start(&name)?)))?;
    assert_eq!(fs::metadata(socket_of(&name))?.permissions().mode() & 0o777, 0o600);
    Ok(())
}

#[test]
fn a_name_that_is_bad_or_taken_is_refused() -> Result<()> {
    let network = Network::new()?;
    network.add_host("alone")?.enter(|| {
        for name in ["", "a/b", "wg%d", "sixteen-letters-"] {
            assert!(matches!(Engine::start(name), Err(Error::Name(_))), "{name:?}");
        }
        assert!(matches!(Engine::start("lo"), Err(Error::Tun { .. })));
        Ok(())
    })
}

/// Runs itself again in a process of its own, where capabilities can be dropped and threads counted.
#[test]
fn four_engines_need_only_net_admin_and_leave_no_thread_or_descriptor() -> Result<()> {
    const CONFINED: &str = "TOMBOLO_TEST_CONFINED";
    if env::var_os(CONFINED).is_some() {
        let held = || {
            anyhow::Ok([
                fs::read_dir("/proc/self/task")?.count(),
                fs::read_dir("/proc/self/fd")?.count(),
            ])
        };
        let before = held()?;
        let engines = (0..4)
            .map(|lane| Engine::start(&format!("lane{lane}")))
            .collect::<Result<Vec<_>, _>>()?;
        std::process::Command::new("wg")
            .args(["set", "lane3", "listen-port", "51833", "fwmark", "7"])
            .run()?;
        assert!(engines.iter().all(Engine::is_running));
        drop(engines);
        return wait_for("threads and descriptors to go", PATIENCE, || {
            ensure!(held()? == before);
            Ok(())
        });
    }
    let confine = r#"mount -t tmpfs run /run
        mount -o remount,bind,ro /
        exec setpriv --bounding-set=-all,+net_admin --inh-caps=-all "$@""#;
    let network = Network::new()?;
    let mut command = network.add_host("confined")?.command("unshare");
    command
        .args(["--mount", "--propagation", "private", "sh", "-ec", confine, "sh"])
        .arg(env::current_exe()?);
    let output = command.arg("four_engines_need_only_net_admin").env(CONFINED, "1").run()?;
    assert!(output.contains("1 passed"), "{output}");
    Ok(())
}
