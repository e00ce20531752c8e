//! Other sessions' terminals, System V objects and keys are out of reach, and a sandbox's own are not.

use libc::{EACCES, EPERM, IPC_RMID, SYS_keyctl, SYS_msgctl, SYS_semctl, SYS_shmat, SYS_shmctl};
use paddock_tests::{HOST, Scene, case, routine};

#[test]
fn another_sessions_terminal_cannot_be_opened() {
    let scene = Scene::warm();
    let mut session = HOST.spawn("exec script -qec 'tty; exec cat' /dev/null");
    session.wait_for("\n");
    let terminal = session.stdout().trim().to_owned();
    let cases = [
        case(format!("file read {terminal}"), format!("read other {terminal}")),
        case(format!("file open-to-write {terminal}"), format!("write other {terminal}")),
    ];
    let daemon = scene.check_refusals("files: { write: [/dev] }\n", ("file", EACCES), ("", || ()), &cases);

    // Each new terminal is likely to get the memory of the one before it.
    let mut sandbox = scene.sandbox().spawn("exec act terminal make-and-close");
    sandbox.wait().expect(0, &["0"]);
    for (maker, errno) in [(HOST, EACCES), (scene.cgroup("/sandboxes/b"), EACCES), (scene.sandbox(), 0)] {
        let mut holder = maker.spawn("exec act terminal hold");
        holder.wait_for("\n");
        assert_eq!(scene.sandbox().act(&format!("file open-to-write {}", holder.stdout().trim())), errno);
        holder.finish();
    }
    daemon.events(4);
    session.finish();
}

#[test]
fn system_v_objects_and_keys_from_outside_cannot_be_used() {
    let scene = Scene::warm();
    // The acts remove them, so they are made anew under the same ids.
    let prepare = "ipcrm -a; for kind in shm msg sem; do echo 7 >/proc/sys/kernel/${kind}_next_id; done; ipcmk -M 4096 -Q -S 1";
    let object = |call: String, operation: &str| {
        case(format!("call {call}"), format!("{operation} other System V object 7"))
    };
    let cases = [
        object(format!("{SYS_shmat} 7 0 0"), "use").by("escape", EACCES),
        object(format!("{SYS_shmctl} 7 {IPC_RMID} 0"), "shmctl"),
        object(format!("{SYS_semctl} 7 0 {} 1", libc::SETVAL), "use").by("escape", EACCES),
        object(format!("{SYS_msgctl} 7 {IPC_RMID} 0"), "msgctl"),
        object(format!("{SYS_semctl} 7 0 {IPC_RMID} 0"), "semctl"),
        case(
            format!("call {SYS_keyctl} {} {} 0 0", libc::KEYCTL_READ, libc::KEY_SPEC_USER_KEYRING),
            "use other a keyring",
        )
        .by("escape", libc::ENOKEY),
        routine(format!("call {SYS_keyctl} 0 {} 1", libc::KEY_SPEC_THREAD_KEYRING)),
        case("file read /proc/keys", "read secret /proc/keys").by("file", EACCES),
        case("escape open-message-queue", "write other *").by("file", EACCES),
    ];
    let daemon = scene.check_refusals("", ("escape", EPERM), (prepare, || HOST.sh("ipcs")), &cases);

    let (own, neighbour) = (scene.sandbox(), scene.cgroup("/sandboxes/b"));
    let id = own.sh("ipcmk -M 4096 | grep -o '[0-9]*$'");
    let attach = format!("call {SYS_shmat} {id} 0 0");
    assert_eq!(
        [own.act(&attach), neighbour.act(&attach), own.act(&format!("call {SYS_shmctl} {id} {IPC_RMID} 0"))],
        [0, EACCES, 0]
    );
    // In a namespace of its own, whatever it finds is its own.
    let private = format!(
        "unshare --ipc sh -c 'ipcmk -M 4096; export ACT_CGROUP=/sandboxes/a; act call {SYS_shmat} 0 0 0; act escape open-message-queue'"
    );
    assert!(HOST.sh(&private).ends_with("\n0\n0"));
    daemon.events(9);
}
