//! Root in a sandbox cannot trace, use bpf(2) or mount.

use libc::EPERM;
use paddock_tests::{HOST, Scene, case};

#[test]
fn ptrace_is_refused() {
    let scene = Scene::clean();
    let outsider = HOST.spawn("exec sleep 600");
    let cases = [
        case(format!("trace {}", outsider.pid()), format!("attach other sleep (pid {})", outsider.pid())),
        case("trace-child", "attach other act (pid *"),
        case("trace-me", "traceme other *"),
    ];
    scene.check_refusals("", ("ptrace", EPERM), ("", || ()), &cases);
}

#[test]
fn ptrace_inside_allows_only_the_same_sandbox() {
    let scene = Scene::clean();
    let mut neighbour = scene.cgroup("/sandboxes/b").spawn("echo in; read _");
    neighbour.wait_for("in");
    let cases = [case(format!("trace {}", neighbour.pid()), "attach other sh (pid *")];
    let daemon =
        scene.check_refusals("process: { ptrace: inside }\n", ("ptrace", EPERM), ("", || ()), &cases);
    assert_eq!(scene.sandbox().act("trace-child"), 0);
    scene.sandbox().sh("strace -o /dev/null true");
    daemon.events(1);
}

#[test]
fn bpf_is_refused() {
    let cases = [case("bpf-map", "bpf other command 0"), case("bpf-list", "bpf other command 11")];
    Scene::clean().check_refusals("", ("bpf", EPERM), ("", || ()), &cases);
}

#[test]
fn mounting_is_refused() {
    let prepare =
        "cd /ws; mkdir -p a b c d e f; for name in *; do while umount $name 2>/dev/null; do :; done; done
        for name in c d e; do mount -t tmpfs none $name; done";
    let cases = [
        case("mount /ws/a", "mount other /ws/a"),
        case("bind-mount /outside /ws/b", "mount other /ws/b"),
        case("remount /ws/c", "mount other /ws/c"),
        case("make-private /ws/d", "mount other /ws/d"),
        case("umount /ws/d", "umount other /ws/d"),
        case("pivot-root /ws/e", "pivot_root other /ws/e"),
        case("new-file-system", "fsconfig other a tmpfs file system"),
        case("reconfigure /ws/e", "remount other a tmpfs file system"),
        case("move-mount /outside /ws/f", "move_mount other /ws/f"),
    ];
    let mounts = || HOST.sh("cat /proc/self/mountinfo");
    Scene::clean().check_refusals("files: { write: [/ws] }\n", ("mount", EPERM), (prepare, mounts), &cases);
}
