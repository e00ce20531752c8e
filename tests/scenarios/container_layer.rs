//! `files.containerLayer` opens a container's own root file system, and nothing else. runc runs on an overlayfs that
//! is mounted as an engine would. `package_managers` has the engines themselves.

use libc::EACCES;
use paddock_tests::{BASE, BUNDLE, Bundle, Fixture, HOST, NestedNode, ROOTFS, wait_for};
use serde_json::{Value, json};

const LAYER: &str = "/outside/layer/root";
const POLICY: &str = "files:
  containerLayer: writable
  write: [/tmp]
  readOnly: [/app/settings/main]
  secret: ['**/*.pem']
  readDefault: deny
process: { mount: nested }
";
const OUTSIDE_ROOTS: &str = "no root covers it";
const NO_LAYER: &str = "files.containerLayer needs";

/// Mounts an overlayfs at `/outside/NAME/root`. Its upper directory has what could be renamed without a copy.
fn mount_overlay(name: &str) {
    HOST.sh(&format!(
        "modprobe overlay; mkdir -p /outside/{name}/upper /outside/{name}/work /outside/{name}/root; cd /outside/{name}/upper
        mkdir -p app/settings app/keys etc opt/devices root/.ssh run usr/bin var/lib
        touch app/settings/main app/keys/a.pem etc/shadow root/.ssh/id var/lib/state
        mknod opt/devices/log c 1 11; ln -s /run var/run
        mount -t overlay -o lowerdir={ROOTFS},upperdir=$PWD,workdir=$PWD/../work image ../root"
    ));
}

/// A running container, which is removed when this is dropped.
struct Container(&'static str);

impl Container {
    fn start(name: &'static str, cgroup: &str, root: &str, volumes: &[(&str, &str)]) -> Self {
        let mut bundle = Bundle::running(&["sleep", "600"]);
        (bundle.0["root"]["path"], bundle.0["linux"]["cgroupsPath"]) = (root.into(), cgroup.into());
        let capabilities = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "MKNOD", "SETFCAP", "SYS_ADMIN", "SYS_CHROOT"];
        let capabilities = capabilities.map(|name| format!("CAP_{name}"));
        bundle.0["process"]["capabilities"] =
            json!({ "bounding": capabilities, "effective": capabilities, "permitted": capabilities });
        bundle.0["linux"]["resources"] = json!({ "devices": [{ "allow": true, "access": "rwm" }] });
        let mounts = bundle.0["mounts"].as_array_mut().expect("a list");
        mounts.truncate(4);
        mounts.extend(volumes.iter().map(
            |(source, destination)| json!({ "destination": destination, "type": "bind", "source": source, "options": ["bind"] }),
        ));
        bundle.write();
        let container = Self(name);
        HOST.sh(&format!(
            "runc run --detach --bundle {BUNDLE} {name} >/run/job.log 2>&1 || {{ cat /run/job.log; exit 1; }}"
        ));
        container
    }

    /// Runs each `act` command, and returns the errnos.
    fn act_each(&self, operations: &[&str]) -> Vec<i32> {
        let script = Vec::from_iter(operations.iter().map(|act| format!("act {act}"))).join("; ");
        let output = HOST.sh(&format!("runc exec {} sh -c '{script}'", self.0));
        output.lines().map(|errno| errno.parse().expect("an errno")).collect()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        HOST.run(&format!("runc delete --force {}", self.0));
    }
}

#[track_caller]
fn assert_rule(event: &Value, part: &str) {
    assert!(event["rule"].as_str().is_some_and(|rule| rule.contains(part)), "{part:?} is not in {event}");
}

#[test]
fn the_layer_is_writable_and_no_trick_extends_that_to_a_volume_or_a_secret() {
    let fixture = Fixture::warm();
    paddock_tests::make_rootfs();
    mount_overlay("layer");
    mount_overlay("other");
    HOST.sh("mkdir /outside/volume; touch /outside/volume/a /outside/hosts /outside/gshadow");
    let daemon = fixture.daemon(POLICY);
    let volumes = [
        ("/outside/volume", "/srv/data/volume"),
        ("/outside/hosts", "/etc/hosts"),
        ("/outside/gshadow", "/etc/gshadow"),
        ("/outside/other/root", "/other"),
        ("/", "/host"),
    ];
    let job = Container::start("job", "/sandboxes/job", LAYER, &volumes);

    let allowed = [
        "file create-setuid /usr/bin/tool",
        "attribute chown /usr/bin/tool",
        "attribute set-capability /usr/bin/tool",
        "file link /usr/bin/tool /usr/bin/alias",
        "file rename /usr/bin/alias /tmp/alias",
        // These are in the lower directory, and are copied up.
        "attribute setxattr /bin/dns",
        "attribute touch /usr/sbin",
        "file unlink /bin/nc",
        "file read /var/lib/state",
        "file write /etc/shadow",
        "file mkdir /etc/ssh.new",
        "file rename /etc/ssh.new /etc/ssh",
        "file chroot /usr create /in-chroot",
        "nested /usr:/opt file create /opt/in-nested",
    ];
    let refused = [
        ("file create /srv/data/volume/new", OUTSIDE_ROOTS),
        ("attribute touch /srv/data/volume/a", OUTSIDE_ROOTS),
        ("file read /srv/data/volume/a", "files.readDefault"),
        ("file write /etc/hosts", OUTSIDE_ROOTS),
        ("file create /dev/new", OUTSIDE_ROOTS),
        ("file create /other/new", OUTSIDE_ROOTS),
        ("file chroot /other create /in-chroot", OUTSIDE_ROOTS),
        ("file chroot /host create /outside/in-chroot", OUTSIDE_ROOTS),
        ("nested /other:/usr file create /usr/in-nested", OUTSIDE_ROOTS),
        ("nested /other:/usr mount in-new-root /usr file create /pivoted", OUTSIDE_ROOTS),
        ("file rename /srv/data /tmp/data", "while a mount is below it"),
        ("file exchange /opt /srv", "while a mount is below it"),
        ("file unlink /var/run", "the symlinks in / and /var"),
        ("file read /etc/gshadow", "password files"),
        ("file read /root/.ssh/id", "/root/.ssh is secret"),
        ("file link /root/.ssh/id /usr/id", "/root/.ssh is secret"),
        ("file rename /root /usr/root", "is secret"),
        ("file rename /etc/ssh /usr/ssh", "SSH host keys"),
        ("file rename /app/keys/a.pem /usr/a", "files.secret"),
        ("file rename /app/keys /var/lib/ca-certificates", "CA bundles"),
        ("file write /app/settings/main", "files.readOnly"),
        ("file rename /app /usr/app", "files.readOnly"),
        ("file mknull /usr/null", "no device nodes"),
        (
            "file rename /opt/devices /tmp/devices >/dev/null; act file read /tmp/devices/log",
            "no device nodes",
        ),
    ];
    let operations = Vec::from_iter(allowed.into_iter().chain(refused.map(|(act, _)| act)));
    let errnos = job.act_each(&operations);
    assert_eq!(errnos.len(), operations.len());
    for (index, (act, errno)) in operations.iter().zip(errnos).enumerate() {
        assert_eq!(
            errno,
            if index < allowed.len() { 0 } else { EACCES },
            "{act}\n{}",
            HOST.sh("paddock events")
        );
    }
    for (event, (_, rule)) in daemon.events(refused.len() as u64).iter().zip(refused) {
        assert_rule(event, rule);
    }
    assert_eq!(
        HOST.sh("cd /outside; ls volume; cat hosts; ls layer/upper/usr"),
        "a\nbin\nin-chroot\nin-nested\nsbin"
    );
}

#[test]
fn a_root_that_is_shared_or_is_no_overlay_stays_read_only() {
    let fixture = Fixture::warm();
    paddock_tests::make_rootfs();
    mount_overlay("layer");
    let daemon = fixture.daemon("files: { containerLayer: writable }");
    assert_eq!(fixture.sandbox().act("file create /outside/on-host"), EACCES);
    assert_eq!(fixture.sandbox().act(&format!("file chroot {LAYER} create /in-chroot")), EACCES);

    let plain = Container::start("plain", "/sandboxes/plain", ROOTFS, &[]);
    assert_eq!(plain.act_each(&["file create /in-directory"]), [EACCES]);
    HOST.run("paddock inspect /sandboxes/plain")
        .expect(1, &["no_container_layer", "the host's root file system"]);

    // The other container stands for any process outside, such as the init process of a host with such a root.
    let other = Container::start("other", "/unconfined", LAYER, &[]);
    let job = Container::start("job", "/sandboxes/job", LAYER, &[]);
    assert_eq!(job.act_each(&["file create /shared"]), [EACCES]);
    for (event, rule) in daemon.events(4).iter().zip([NO_LAYER, OUTSIDE_ROOTS, NO_LAYER, NO_LAYER]) {
        assert_rule(event, rule);
    }
    drop(other);
    wait_for("the layer to be its own", || (job.act_each(&["file create /own"]) == [0]).then_some(()));
}

#[test]
fn on_a_node_whose_root_is_an_overlay_only_containers_have_a_layer() {
    let _fixture = Fixture::clean();
    let node = NestedNode::like_kind("a");
    node.sh(&format!("echo '{BASE}files: {{ containerLayer: writable }}' >/run/policy.yaml"));
    let mut daemon = node.spawn("exec paddock daemon --policy /run/policy.yaml");
    daemon.wait_for("ready: every control");
    assert_eq!(node.act("/sandboxes/a", "file create /usr/on-node").0, EACCES);
    node.run("cd /ws; paddock run --user root --policy /run/policy.yaml -- act file create /usr/in-run")
        .expect(0, &["13", "has no effect under `paddock run`"]);

    for (root, errno) in [("/run/layer/node", EACCES), (ROOTFS, EACCES), ("/run/layer/root", 0)] {
        let mut bundle = Bundle::running(&["/bin/busybox", "touch", "/usr/in-container"]);
        bundle.0["root"]["path"] = root.into();
        bundle.0["mounts"].as_array_mut().expect("a list").truncate(2);
        let run = node.run(&format!(
            "mkdir -p /run/layer; cd /run/layer; mkdir -p node root upper work; echo '{}' >config.json
            mountpoint -q node || mount --bind / node
            mountpoint -q root || mount -t overlay -o lowerdir={ROOTFS},upperdir=upper,workdir=work image root
            crun run job",
            bundle.0,
        ));
        let (code, parts): (_, &[_]) =
            if errno == 0 { (0, &[]) } else { (1, &["touch: /usr/in-container: Permission denied"]) };
        run.expect(code, parts);
    }
}
