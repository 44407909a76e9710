//! An emulated machine, for what this machine's kernel may lack: WireGuard above all.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::Ipv4Addr,
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError, atomic::Ordering},
};

use anyhow::{Context, Result, bail, ensure};

use super::{Cluster, FIRST_GUEST_BYTE};
use crate::{
    PATIENCE, Process,
    command::{Run, local},
    images,
    machine::write_file,
    tools, wait_for,
};

/// What a guest has, beyond busybox, iproute2 and the files of every image that the lab has loaded.
#[derive(Clone, Debug, Default)]
pub struct GuestSpec {
    pub name: String,
    /// Paths in the guest and their contents. The files are executable.
    pub files: Vec<(String, Vec<u8>)>,
}

/// A distribution's kernel under qemu, on a cluster's LAN. Dropping it cuts its power.
#[derive(Debug)]
pub struct Guest {
    name: String,
    address: Ipv4Addr,
    console: PathBuf,
    port: Mutex<BufReader<UnixStream>>,
    _qemu: Process,
}

impl GuestSpec {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), files: Vec::new() }
    }

    pub fn file(mut self, path: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.files.push((path.to_owned(), contents.into()));
        self
    }
}

impl Cluster {
    /// Boots a guest that forwards packets and has a default route through the site's router.
    pub fn boot_guest(&self, spec: GuestSpec) -> Result<Guest> {
        let last_byte =
            FIRST_GUEST_BYTE.saturating_add(self.guests.fetch_add(1, Ordering::Relaxed));
        ensure!(last_byte < u8::MAX, "the LAN has no address left for a guest");
        self.boot_guest_at(spec, self.site.lan_address(last_byte), &["guest/root.cpio"])
    }

    /// Its root begins as these archives of the tools.
    pub(super) fn boot_guest_at(
        &self,
        spec: GuestSpec,
        address: Ipv4Addr,
        archives: &[&str],
    ) -> Result<Guest> {
        let dir = self.folder.path().join("guests").join(address.to_string());
        self.build_initrd(&spec, address, &dir, archives)?;

        let listener = UnixListener::bind(dir.join("port"))?;
        listener.set_nonblocking(true)?;
        let mut qemu = self.start_qemu(&self.site.add_tap(address)?, &dir)?;
        let connected = wait_for("qemu to start", PATIENCE, || match listener.accept() {
            Ok((stream, _)) => Ok(Some(stream)),
            Err(_) if !qemu.is_running() => Ok(None),
            Err(error) => Err(error.into()),
        });
        let stream = connected?.with_context(|| format!("qemu failed: {}", qemu.output()))?;
        stream.set_read_timeout(Some(PATIENCE))?;

        let mut port = BufReader::new(stream);
        let console = dir.join("console.log");
        read_line(&mut port).with_context(|| {
            format!("the guest did not boot: {}{}", qemu.output(), read(&console))
        })?;
        Ok(Guest { name: spec.name, address, console, port: Mutex::new(port), _qemu: qemu })
    }

    fn build_initrd(
        &self,
        spec: &GuestSpec,
        address: Ipv4Addr,
        dir: &Path,
        archives: &[&str],
    ) -> Result<()> {
        let add = |path: &str, contents| {
            write_file(&dir.join("files").join(path.trim_start_matches('/')), contents, 0o755)
        };
        let network = format!(
            "hostname {}\necho 1 >/proc/sys/net/ipv4/ip_forward\nip -batch - <<END\nlink set lo up\n{}END\n",
            spec.name,
            self.site.eth0_setup(address)
        );
        add("/init", include_bytes!("../../boot/guest-init.sh"))?;
        add("/etc/network.sh", network.as_bytes())?;
        spec.files.iter().try_for_each(|(path, contents)| add(path, contents))?;
        let mut initrd = fs::File::create(dir.join("initrd"))?;
        for archive in archives {
            io::copy(&mut fs::File::open(tools::file(archive)?)?, &mut initrd)?;
        }
        local(self.folder.script("guest-root.sh"))
            .arg(dir)
            .args(images::loaded(&self.folder))
            .run()
            .map(drop)
    }

    fn start_qemu(&self, tap: &str, dir: &Path) -> Result<Process> {
        // Without RDRAND the guest has no entropy, and WireGuard answers no handshake.
        let options = format!(
            "-accel tcg -cpu qemu64,+rdrand -m 2048 -nodefaults -display none -no-reboot -rtc base=utc \
             -serial file:console.log -initrd initrd \
             -netdev tap,id=lan,ifname={tap},script=no,downscript=no -device virtio-net-pci,netdev=lan,romfile= \
             -chardev socket,id=port,path=port -device virtio-serial-pci -device virtserialport,chardev=port"
        );
        let mut qemu = self.site.router().command(tools::path("qemu-system-x86_64")?);
        qemu.current_dir(dir)
            .args(options.split_whitespace())
            .arg("-kernel")
            .arg(tools::file("guest/vmlinuz")?);
        // On a busy machine the emulated timer can fail the kernel's check of it.
        Process::spawn(
            qemu.args(["-append", "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off"]),
        )
    }
}

impl Guest {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// Runs a shell script, which stops at the first command that fails, and returns its standard output.
    /// Programs that it starts with `&` go on running. It does not use the network.
    pub fn sh(&self, script: &str) -> Result<String> {
        let mut port = self.port.lock().unwrap_or_else(PoisonError::into_inner);
        let (status, stdout, stderr) = exchange(&mut port, script).with_context(|| {
            format!("{} did not finish `{script}`; its console: {}", self.name, read(&self.console))
        })?;
        ensure!(
            status == 0,
            "`{script}` failed on {} (exit status: {status}): {stderr}{stdout}",
            self.name
        );
        Ok(stdout)
    }
}

/// The other half of this protocol is in `guest-init.sh`.
fn exchange(port: &mut BufReader<UnixStream>, script: &str) -> Result<(usize, String, String)> {
    port.get_mut().write_all(format!("{}\n{script}", script.len()).as_bytes())?;
    let header = read_line(port)?;
    let numbers = header.split_whitespace().map(str::parse).collect::<Result<Vec<usize>, _>>();
    let Ok(&[status, stdout_length, stderr_length]) = numbers.as_deref() else {
        bail!("it answered {header:?}")
    };
    let mut text = |length| {
        let mut bytes = vec![0; length];
        port.read_exact(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok((status, text(stdout_length)?, text(stderr_length)?))
}

fn read_line(port: &mut impl BufRead) -> Result<String> {
    let mut line = String::new();
    ensure!(port.read_line(&mut line)? > 0, "it has powered off");
    Ok(line)
}

fn read(console: &Path) -> String {
    fs::read_to_string(console).unwrap_or_default()
}
