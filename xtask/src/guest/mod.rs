//! The guest machine: a Debian root and a stock kernel under QEMU, with no outbound network.

mod apt;
mod crash;
mod kernel;
mod root;
mod runc;
mod tsc;
mod watchdog;

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};

#[cfg(test)]
pub use self::crash::tests as crashes;
pub use self::{crash::GuestCrash, kernel::Kernel, root::Contents};
use crate::{arch::Arch, artifacts::Artifacts, host::Host, timings::phase};

const HOST_PACKAGES: &[&str] =
    &["qemu-system-x86", "mmdebstrap", "debian-archive-keyring", "e2fsprogs", "kmod", "cpio", "xz-utils"];

/// Kernel parameters that speed up emulation. Without address randomisation, QEMU need not translate a program again
/// at each start. Linux 6.1 would otherwise distrust the TSC, and read a clock that is far slower to emulate.
const FOR_SPEED: &str = "mitigations=off tsc=reliable norandmaps init_on_alloc=0 rcupdate.rcu_expedited=1";

const FULL_CPU: &str = "max,la57=off";
/// Wide vectors and their state are slow to emulate.
const PLAIN_CPU: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+rdrand,+smap,+smep";
/// The core of Graviton2 and Ampere Altra. It runs 32-bit programs too, and lacks pointer authentication, which is slow
/// to emulate.
const ARM64_CPU: &str = "neoverse-n1";

pub struct Guest {
    pub release: String,
    arch: Arch,
    pub busybox: PathBuf,
    directory: PathBuf,
    disk: PathBuf,
    runc: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Emulation {
    /// A thread for each of two CPUs. Races show, but one CPU spins whenever the host keeps the other waiting.
    Parallel,
    /// One thread runs two CPUs in turn.
    Serial,
    /// As `Serial`, with every CPU feature and twice the memory. Programs that are built with Bun need AVX2.
    Large,
    /// One CPU, whose clock ticks a nanosecond for each instruction.
    Counted,
}

pub struct Job<'a> {
    pub name: &'a str,
    pub script: &'a str,
    pub binaries: &'a Artifacts,
    pub boot_args: &'a str,
    pub emulation: Emulation,
    /// Pairs of a port on the host's loopback and the guest port that it is forwarded to. With none, the guest has no
    /// network interface.
    pub port_forwards: &'a [(u16, u16)],
    /// For a Kubernetes node: the command that QEMU runs for each connection to the API server's service. Such a
    /// guest may also reboot.
    pub api_server: Option<&'a str>,
    pub limit: Duration,
    /// The guest counts as hung once it has printed nothing for this long.
    pub longest_silence: Duration,
}

impl<'a> Job<'a> {
    pub fn new(name: &'a str, script: &'a str, binaries: &'a Artifacts, limit: Duration) -> Self {
        Self {
            name,
            script,
            binaries,
            boot_args: "",
            emulation: Emulation::Serial,
            port_forwards: &[],
            api_server: None,
            limit,
            longest_silence: limit,
        }
    }
}

/// Starts a process that removes the directory when it is waited for, or when this process exits, as on Ctrl-C.
fn cleanup_process(directory: &Path) -> std::io::Result<Child> {
    let mut sh = Command::new("sh");
    sh.args(["-c", r#"read -r _; rm -rf "$0""#]).arg(directory).stdin(Stdio::piped()).process_group(0).spawn()
}

/// Unpacks packages of the guests' Debian into `tree`, without their dependencies.
pub fn unpack(host: &Host, packages: &[&str], tree: &Path) -> Result<()> {
    host.install(HOST_PACKAGES)?;
    let (root, scratch) =
        (root::prepare(host, &host.target.join("guest"), Contents::Full)?, host.sh.create_temp_dir()?);
    let packages = Vec::from_iter(packages.iter().map(|&name| name.to_owned()));
    apt::Apt::new(host, &root, root::SUITE, scratch.path())?.extract(&packages, tree)
}

impl Guest {
    pub fn prepare_all(host: &Host) -> Result<()> {
        let prepare = |&kernel| Self::prepare(host, kernel, Contents::Full).map(drop);
        phase("build the guests", || Kernel::ALL.iter().try_for_each(prepare))
    }

    pub fn prepare(host: &Host, kernel: Kernel, contents: Contents) -> Result<Self> {
        host.install(HOST_PACKAGES)?;
        let (arch, mut cache) = (contents.arch(), host.target.join("guest"));
        if arch == Arch::Arm64 {
            host.install(&["qemu-system-arm"])?;
            cache.push(arch.name());
        }
        let root = root::prepare(host, &cache, contents)?;
        let directory = cache.join(kernel.suite());
        let release = kernel::prepare(host, kernel, &root, &directory)?;
        Ok(Self {
            release,
            arch,
            directory,
            busybox: root.busybox(),
            disk: root.disk(),
            runc: (contents != Contents::Demo).then(|| runc::prepare(host, &root, &cache)).transpose()?,
        })
    }

    /// Boots, runs the job and passes each line of its output to `on_line`. Succeeds only if the script does; see
    /// [`GuestCrash`].
    pub fn run(&self, job: &Job<'_>, mut on_line: impl FnMut(&str)) -> Result<()> {
        let share = self.directory.join(format!("{}-{}", job.name, std::process::id()));
        fs::create_dir_all(share.join("bin"))?;
        let mut cleanup_process = cleanup_process(&share)?;
        for (name, path) in job.binaries {
            fs::copy(path, share.join("bin").join(name))?;
        }
        if let Some(runc) = &self.runc {
            fs::copy(runc, share.join("bin").join(runc::NAME))?;
        }
        fs::write(share.join("init.sh"), include_str!("../../guest/init.sh"))?;
        fs::write(share.join("job.sh"), job.script)?;
        let console = self.directory.join(format!("{}.log", job.name));

        let mut qemu = self.qemu(job, &share, &console).spawn().context("cannot start QEMU")?;
        watchdog::follow(&mut qemu, job.longest_silence, &mut on_line)?;
        qemu.wait()?;
        let status = fs::read_to_string(share.join("status"));
        cleanup_process.wait()?;
        let crash = GuestCrash::read(&console, job.emulation);
        match status.as_deref().ok().filter(|_| !crash.has_report()).map(str::trim) {
            Some("0") => Ok(()),
            Some(code) => bail!("the guest's script exited with {code}"),
            None => Err(crash.into()),
        }
    }

    fn qemu(&self, job: &Job<'_>, share: &Path, console: &Path) -> Command {
        let option = |path: &Path| path.display().to_string().replace(',', ",,");
        let export = |tag, path| format!("local,mount_tag={tag},security_model=none,path={}", option(path));
        // KVM opens on some nested hosts and then hangs, so it is the user's choice.
        let (machine, cpu) = match job.emulation {
            Emulation::Counted => ("-accel tcg -icount shift=0,sleep=off -smp 1", FULL_CPU),
            _ if std::env::var_os("PADDOCK_KVM").is_some() && self.arch == Arch::Amd64 => {
                ("-accel kvm -smp 2", FULL_CPU)
            }
            Emulation::Serial => ("-accel tcg,thread=single -smp 2", PLAIN_CPU),
            Emulation::Large => ("-accel tcg,thread=single -smp 2", FULL_CPU),
            Emulation::Parallel => ("-accel tcg,thread=multi -smp 2", PLAIN_CPU),
        };
        // Instruction counts should reflect the kernel's default configuration.
        let tuning = match job.emulation {
            Emulation::Counted => "mitigations=off".to_owned(),
            _ => format!("{FOR_SPEED} {}", tsc::boot_parameter()),
        };
        // The job writes to ttyS1. The arm64 board has only one serial port, so a PCI card adds ttyS0 and ttyS1.
        let (cpu, console_port, devices) = match self.arch {
            Arch::Amd64 => (cpu, "ttyS0", "-serial stdio"),
            Arch::Arm64 => (
                ARM64_CPU,
                "ttyAMA0",
                "-machine virt -chardev stdio,id=job -device pci-serial-2x,chardev2=job",
            ),
        };
        let modules = self.directory.join("modules");

        let mut qemu = Command::new("timeout");
        qemu.args([
            "--foreground",
            "--kill-after=10",
            &job.limit.as_secs().to_string(),
            &format!("qemu-system-{}", self.arch.machine()),
        ])
        .args(machine.split(' '))
        .args(["-cpu", cpu, "-m", if job.emulation == Emulation::Large { "3072" } else { "1536" }])
        .args(["-nodefaults", "-nic", "none", "-display", "none"])
        .args(job.api_server.is_none().then_some("-no-reboot"))
        .args(["-chardev", &format!("file,id=console,path={}", option(console))])
        .args(["-serial", "chardev:console"])
        .args(devices.split(' '))
        .args(["-drive", &format!("file={},format=raw,if=virtio,snapshot=on", option(&self.disk))])
        .args(["-virtfs", &export("share", share)])
        .args(["-virtfs", &format!("{},readonly=on", export("modules", &modules))])
        .arg("-kernel")
        .arg(self.directory.join("vmlinuz"))
        .arg("-initrd")
        .arg(self.directory.join("initramfs"))
        .arg("-append")
        .arg(format!(
            "console={console_port} oops=panic panic=-1 quiet {tuning} paddock.guest=1 {}",
            job.boot_args
        ))
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
        if !job.port_forwards.is_empty() {
            let port_forwards = job
                .port_forwards
                .iter()
                .map(|(host_port, guest_port)| format!(",hostfwd=tcp:127.0.0.1:{host_port}-:{guest_port}"));
            let service = job
                .api_server
                .map(|relay| format!(",guestfwd=tcp:10.0.2.97:443-cmd:{}", relay.replace(',', ",,")));
            qemu.args([
                "-netdev",
                &format!(
                    "user,id=net0,restrict=on,ipv6=off{}",
                    String::from_iter(port_forwards.chain(service))
                ),
            ]);
            qemu.args(["-device", "virtio-net-pci,netdev=net0,romfile="]);
        }
        qemu
    }
}
