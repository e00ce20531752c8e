//! `mount: nested` lets a sandbox create its own mounts, without bypassing the other rules.

use libc::{EACCES, EPERM};
use paddock_tests::{Fixture, HOST, PRIVATE, Peer, case};

use crate::files::snapshot;

const POLICY: &str =
    "files: { read: [/root], write: [/ws], readOnly: [/ws/deploy] }\nprocess: { mount: nested }\n";
const BUBBLEWRAP: &str =
    "bwrap --unshare-all --unshare-user --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp";

#[test]
fn bubblewrap_is_refused_with_a_hint_and_works_once_nesting_is_allowed() {
    let fixture = Fixture::warm();
    let work = format!(
        "{BUBBLEWRAP} --bind /ws /mnt sh -ec 'echo a >/tmp/f; cat /tmp/f >/mnt/f; touch /mnt/f; ps >/dev/null; cat /mnt/f'"
    );
    let daemon = fixture.daemon("files: { write: [/ws] }\n");
    assert_ne!(fixture.sandbox().run(&work).code, Some(0));
    assert_eq!(
        daemon.events(1)[0]["remedy"],
        "add process: { mount: nested }, and mount in a user namespace"
    );

    fixture.write_policy(&format!("{}{POLICY}", paddock_tests::BASE));
    HOST.sh("paddock reload");
    assert_eq!(fixture.sandbox().sh(&work), "a");
    assert_eq!(HOST.sh("cat /ws/f"), "a");
    daemon.events(1);
}

#[test]
fn no_mount_gives_a_file_a_more_permissive_path() {
    let (fixture, _peer) = (Fixture::warm(), Peer::start());
    let prepare = "umount /ws/m || true; modprobe overlay
        rm -rf /ws/* /outside/*; mkdir -p /ws/m /ws/deploy /ws/upper /ws/work /root/.ssh; touch /outside/a /root/.ssh/id";
    let nested = |mounts: &str, act: &str| format!("nested {mounts} {act}");
    let cases = [
        case(nested("/outside:/ws", "file create /ws/new"), "create outside_roots /outside/new"),
        case(nested("/outside:/ws/m", "attribute touch /ws/m/a"), "utimes outside_roots /outside/a"),
        case(nested("/outside:/mnt,/mnt:/ws/m", "file write /ws/m/a"), "write outside_roots /outside/a"),
        case(nested("/ws/deploy:/ws/m", "file mkdir /ws/m/d"), "mkdir read_only /ws/deploy/d"),
        case(
            nested("/ws:/mnt", "file rename /mnt/deploy /mnt/moved"),
            "rename read_only /ws/deploy -> /mnt/moved",
        ),
        case(nested("/root:/ws/m", "file read /ws/m/.ssh/id"), "read secret /root/.ssh/id"),
        case(nested("/ws:/ws", "mount read-after-detaching /root /mnt .ssh"), "read secret /root/.ssh"),
        case(
            nested("/ws:/ws", "mount overlay lowerdir=/root,upperdir=/ws/upper,workdir=/ws/work /ws/m"),
            "mount other /ws/m",
        )
        .refused_by("mount", EPERM),
        case(nested("/ws:/ws", "mount new-file-system"), "use other CAP_SYS_ADMIN for fsopen")
            .refused_by("mount", EPERM),
        case(nested("/ws:/ws", &format!("net connect {PRIVATE}:80")), "connect private *")
            .refused_by("network", EPERM),
        case("mount unshare", "use other CAP_SYS_ADMIN for unshare").refused_by("mount", EPERM),
        case("mount tmpfs /ws/m", "mount other /ws/m").refused_by("mount", EPERM),
    ];
    fixture.check_refusals(POLICY, ("file", EACCES), (prepare, snapshot), &cases);
    assert_eq!(fixture.sandbox().act(&nested("/ws/upper:/outside", "file create /outside/fine")), 0);
    HOST.sh("test -f /ws/upper/fine");
}

#[test]
fn the_hosts_own_bind_mounts_give_a_nested_namespace_no_extra_access() {
    let fixture = Fixture::warm();
    HOST.sh(
        "cd /outside; mkdir volume shown covered /ws/volume /ws/shown /ws/covered /ws/m; touch conf /ws/conf
        mount --bind volume /ws/volume; mount --bind -o ro shown /ws/shown
        mount --bind covered /ws/covered; mount -t tmpfs none /ws/covered",
    );
    let mut listener = HOST.spawn("exec act socket listen /outside/socket");
    listener.wait_for("listening");
    let cases = [
        case("nested /mnt:/mnt file create /outside/volume/f", "create outside_roots /outside/volume/f"),
        case("nested /outside/shown:/ws/m file create /ws/m/f", "create outside_roots /outside/shown/f"),
        case("nested /outside/covered:/ws/m file create /ws/m/f", "create outside_roots /outside/covered/f"),
        case("nested /mnt:/mnt file unlink /outside/conf", "unlink outside_roots /outside/conf"),
        case(
            "nested /proc/sys:/ws/m file open-to-write /ws/m/vm/swappiness",
            "write other /proc/sys/vm/swappiness",
        ),
        case("nested /outside:/ws/m socket connect /ws/m/socket", "connect unlisted /outside/socket")
            .refused_by("socket", EPERM),
    ];
    let prepare = "rm -f /outside/*/f; umount /ws/conf || true; touch /outside/conf; mount --bind /outside/conf /ws/conf";
    let daemon = fixture.check_refusals(POLICY, ("file", EACCES), (prepare, snapshot), &cases);

    assert_eq!(fixture.sandbox().act("nested /ws/volume:/mnt file create /mnt/g"), 0);
    assert_eq!(HOST.act("file below /ws/covered 3000 create e"), 0);
    assert_eq!(fixture.sandbox().act("nested /ws:/mnt file below /mnt/covered 3000 create f"), 0);
    daemon.events(cases.len() as u64);
}

#[test]
fn an_inner_sandbox_can_mount_over_a_protected_path_that_is_missing_but_not_fill_it() {
    let fixture = Fixture::warm();
    let daemon = fixture
        .daemon("files: { write: [/ws, /home/u/app], use: [protect-workspace] }\nprocess: { mount: nested }");
    let sandbox = fixture.sandbox();
    sandbox.sh("bwrap --unshare-user --disable-userns --bind / / --proc /proc --ro-bind /dev/null /ws/.mcp.json --tmpfs /ws/.claude/agents true
        rm -f /ws/.mcp.json; rmdir /ws/.claude/agents /ws/.claude");
    daemon.events(0);

    HOST.sh("mkdir -p /home/u/app /home/u/private; touch /home/u/notes");
    let reads = "bwrap --unshare-user --bind / / --bind /home/u/app /home/u/app sh -c 'ls /home/u/private || cat /home/u/notes || echo closed'";
    assert_eq!(sandbox.sh(&format!("{reads}; ls /home/u || echo closed")), "closed\nclosed");

    HOST.sh("echo own >/ws/.bashrc; chmod 444 /ws/.bashrc; echo evil >/ws/evil");
    let limit = HOST.sh("cat /proc/sys/user/max_user_namespaces");
    // cp creates its copy with the read-only mode of the source, as bubblewrap creates a mount point.
    let tries =
        "cp /ws/.bashrc /ws/.envrc; echo evil >>/ws/.envrc; chmod +w /ws/.envrc; ln /ws/.envrc /ws/alias
        mv -f /ws/evil /ws/.envrc; ln -s evil /ws/.zshrc; rm -f /ws/.bashrc; echo evil >/ws/.profile";
    sandbox.run(&format!("bwrap --unshare-user --bind / / sh -c '{tries}'; cp /ws/.bashrc /ws/.vimrc; echo 7 >/proc/sys/user/max_user_namespaces"));
    assert_eq!(
        HOST.sh("cd /ws; stat -c '%n %s %a' $(LC_ALL=C ls -A) | xargs"),
        ".bashrc 4 444 .envrc 0 444 evil 5 644"
    );
    assert_eq!(HOST.sh("cat /proc/sys/user/max_user_namespaces"), limit);
}
