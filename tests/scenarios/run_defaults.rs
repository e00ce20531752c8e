//! The sandbox that `paddock run` builds.

use libc::{EACCES, EBADF, EINVAL, ENOSYS, EOPNOTSUPP, EPERM, EROFS};
use paddock_tests::{Background, Fixture, HOST, NODE, PRIVATE, Peer, Run};
use rustix::process::Signal;
use serde_json::Value;

use crate::run::no_run_is_left;

fn command(directory: &str, flags: &str, script: &str) -> String {
    format!("cd {directory}; exec paddock run {flags} -- sh -c '{script}'")
}

fn run_in(directory: &str, flags: &str, script: &str) -> Run {
    HOST.run(&command(directory, flags, script))
}

/// Returns the output of a script that must succeed with nothing on standard error.
#[track_caller]
fn quietly(directory: &str, flags: &str, script: &str) -> String {
    let run = run_in(directory, flags, &format!("set -e; {script}"));
    assert_eq!((run.code, run.stderr.as_str()), (Some(0), ""), "{run:#?}");
    run.stdout
}

/// Writes a policy, and returns the flag that applies it.
fn policy(lines: &str) -> &'static str {
    std::fs::write("/etc/paddock/run.yaml", format!("version: 1\nname: own\n{lines}")).unwrap();
    "--policy /etc/paddock/run.yaml"
}

fn add_alice() {
    HOST.sh("grep -q ^alice: /etc/passwd || echo alice:x:1500:1600::/home/alice:/bin/sh >>/etc/passwd
        install -d -m 700 -o 1500 -g 1600 /home/alice /home/alice/app");
}

fn paused(flags: &str) -> Background {
    let mut run = HOST.spawn(&command("/ws", flags, "echo started; read _; true"));
    run.wait_for("started");
    run
}

#[test]
fn the_command_has_no_privileges_and_a_clean_environment() {
    let daemon = Fixture::warm().daemon("");
    add_alice();
    let ids = "sh -c 'echo $(id -u) $(id -G) $USER'";
    for (before, flags, expected) in [
        ("cd /ws; setpriv --groups 0,6", "", "65534 65534 nobody"),
        ("cd /ws; SUDO_UID=1500", "", "1500 1600 alice"),
        ("cd /home/alice/app; SUDO_UID=0", "", "1500 1600 alice"),
        ("cd /ws; SUDO_UID=1500", "--user 77:users", "77 100 77"),
    ] {
        assert_eq!(HOST.sh(&format!("{before} paddock run {flags} -- {ids} 2>&1")), expected);
    }
    run_in("/ws", "--user no-one", "true").expect(125, &["there is no user \"no-one\""]);

    let rights =
        "id -u; grep -E \"^(Cap|NoNewPrivs|Seccomp:)\" /proc/self/status | cut -f2 | uniq -c | xargs";
    assert_eq!(quietly("/ws", "", rights), "65534\n5 0000000000000000 1 1 1 2");
    assert_eq!(quietly("/ws", "--user root", rights), "0\n5 0000000000000000 1 1 1 2");
    HOST.run("cd /ws; setpriv --bounding-set -setuid paddock run --user 77 -- true")
        .expect(125, &["cannot change the user"]);

    let caller = "cd /ws; env -i PATH=/usr/local/bin:/usr/bin TERM=vt100 API_TOKEN=t KEPT=k";
    assert_eq!(
        HOST.sh(&format!("{caller} paddock run --env KEPT --env 'SET=a b' --env USER=u -- env | xargs")),
        "GRADLE_USER_HOME=/tmp/paddock-home/.gradle HOME=/tmp/paddock-home KEPT=k LOGNAME=nobody \
         MAVEN_OPTS=-Duser.home=/tmp/paddock-home PATH=/usr/local/bin:/usr/bin SET=a b TERM=vt100 USER=u"
    );
    HOST.run("cd /ws; PATH=/home/alice:$PATH paddock run -- no-such-command").expect(127, &["No such file"]);

    let mut run = paused("--memory 64M --cpus 1");
    let inspection: Value = serde_json::from_str(&HOST.run("paddock inspect --json").stdout).unwrap();
    let findings = inspection[0]["findings"].as_array().unwrap();
    // The remaining findings all come from sharing the host's files, processes and network.
    let shared = ["credentials_mounted", "host_namespaces", "home_mounted", "writable_root", "shared_kernel"];
    assert!(
        findings.iter().all(|finding| shared.iter().any(|check| finding["check"] == *check)),
        "{findings:#?}"
    );
    let namespaces = findings.iter().find(|finding| finding["check"] == "host_namespaces").unwrap();
    assert_eq!(namespaces["detail"], "it shares namespaces with the host: pid, net");
    run.finish().expect(0, &[]);
    daemon.events(0);
}

/// Runs each `act` command in one sandbox, and compares its errno.
#[track_caller]
fn check_errnos(flags: &str, operations: &[(&str, i32)]) {
    let script: String = operations.iter().map(|(act, _)| format!("echo {act}: $(act {act});")).collect();
    let expected: Vec<_> = operations.iter().map(|(act, errno)| format!("{act}: {errno}")).collect();
    let run = run_in("/ws", flags, &script);
    assert_eq!(run.stdout.lines().collect::<Vec<_>>(), expected, "{}", run.stderr);
}

#[test]
fn the_seccomp_filter_refuses_what_the_hooks_do_not_check() {
    let daemon = Fixture::warm().daemon("");
    let new_user = format!("call {} {}", libc::SYS_unshare, libc::CLONE_NEWUSER);
    let clone3 = format!("call {} 0 0", libc::SYS_clone3);
    // Each with its errno outside, and inside.
    let filtered = [
        (format!("call {} 0 -4 1", libc::SYS_keyctl), 0, EPERM),
        (format!("call {} 0 0 0 0 0", libc::SYS_get_mempolicy), 0, EPERM),
        (format!("call {} {}", libc::SYS_personality, libc::ADDR_NO_RANDOMIZE), 0, EPERM),
        (format!("call {} -1", libc::SYS_personality), 0, 0),
        (format!("call {} 99", libc::SYS_io_uring_enter), EBADF, EPERM),
        (format!("call {} {}", libc::SYS_clone, libc::CLONE_NEWIPC | libc::CLONE_SYSVSEM), EINVAL, EPERM),
        (new_user.clone(), 0, EPERM),
        (clone3.clone(), EINVAL, ENOSYS),
        (format!("call {} 0 0 0 0", libc::SYS_openat2), EINVAL, ENOSYS),
        ("call 1000".to_owned(), ENOSYS, ENOSYS),
        ("threads 2".to_owned(), 0, 0),
    ];
    filtered.iter().for_each(|(act, outside, _)| assert_eq!(HOST.act(act), *outside, "{act}"));
    check_errnos("", &filtered.each_ref().map(|(act, _, inside)| (act.as_str(), *inside)));
    run_in("/ws", "", "touch f; exec act attribute set-flags-32 f").expect(128 + libc::SIGSYS, &[]);
    daemon.events(0);

    let checked_by_hooks = ["bpf-list", "mount tmpfs /tmp", "trace-me", "nested - fork", "escape io-uring"];
    check_errnos("", &checked_by_hooks.map(|act| (act, EPERM)));
    let operations =
        |count| -> Vec<_> { daemon.events(count).iter().map(|event| event["operation"].clone()).collect() };
    assert_eq!(operations(4), ["bpf", "mount", "traceme", "use"]);
    assert!(daemon.metrics().sum("paddock_violations_total policy=run control=escape severity=noise") > 0);

    let nested = policy("process: { mount: nested }");
    let bubblewrap = "bwrap --unshare-all --unshare-user --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp";
    assert_eq!(
        quietly("/ws", nested, &format!("{bubblewrap} --bind /ws /mnt cp /etc/passwd /mnt/; ls")),
        "f\npasswd"
    );
    let fill = "for how in write truncate allocate; do act file fill-setuid $how $how; done";
    assert_eq!(quietly("/ws", nested, fill), "0\n0\n0");
    assert_eq!(HOST.sh("cd /ws; stat -c %a:%s write truncate allocate"), "700:1\n700:1\n700:1");
    let leave = "escape clone-into /sys/fs/cgroup";
    check_errnos(
        nested,
        &[(&new_user, 0), (&clone3, EINVAL), ("attribute setxattr f", EOPNOTSUPP), (leave, EPERM)],
    );
    assert_eq!(operations(5)[4], "fork");

    let vsock = format!("call {} {} 1 0", libc::SYS_socket, libc::AF_VSOCK);
    let pair = format!("call {} {} 1 0 0", libc::SYS_socketpair, libc::AF_VSOCK);
    assert_ne!(HOST.act(&pair), EPERM);
    let unwatched = ["nested - fork", "escape io-uring", &vsock, &pair];
    check_errnos(policy("mode: audit"), &unwatched.map(|act| (act, EPERM)));
    daemon.events(5);
}

#[test]
fn it_writes_the_current_directory_and_its_own_tmp() {
    let daemon = Fixture::warm().daemon("");
    add_alice();
    HOST.sh("rm -rf /root/app /tmp/job; chmod 700 /root; mkdir -p /root/app /tmp/job/in /tmp/job/out /tmp/job/listed
        touch /tmp/hosts /dev/shm/hosts /root/app/old; mkdir -p /run/paddock-trust; echo ca >/run/paddock-trust/probe
        mount --bind /ws /ws; mount --make-shared /ws; mkdir /ws/sub");
    let mounts = HOST.sh("cat /proc/self/mountinfo");

    let scratch =
        "ls -A /tmp /dev/shm | xargs; touch /tmp/own /dev/shm/own ~/own; cat /run/paddock-trust/probe";
    assert_eq!(quietly("/ws/sub", "", scratch), "/dev/shm: /tmp: paddock-home\nca");
    HOST.sh(
        "test ! -e /tmp/own; test ! -e /dev/shm/own; rm /run/paddock-trust/probe /tmp/hosts /dev/shm/hosts",
    );

    let work = "echo new >$PWD/old; git config --global user.name a; git config --global user.email a@example.org
        git init -q; git add .; git commit -qm first; echo \"int main(void) { return 0; }\" >a.c; gcc a.c; ./a.out
        touch /outside/f";
    let run = run_in("/root/app", "--write /outside", &format!("set -e; {work}"));
    run.expect(0, &["check before use: \"/root/app/.git\""]);
    assert_eq!(run.stderr.lines().count(), 1, "{run:#?}");
    assert_eq!(HOST.sh("cd /root/app; cat old; stat -c %u:%g a.out /outside/f"), "new\n0:0\n0:0");
    for flags in ["", "--user root"] {
        let set_id =
            "act file create-setuid s; for mode in u+s g+s; do chmod $mode a.out 2>&- || echo no; done";
        assert_eq!(quietly("/root/app", flags, set_id), format!("{EPERM}\nno\nno"));
    }
    assert_eq!(HOST.sh("find /root/app -perm /6000; chmod u+s /root/app/a.out"), "");
    assert_eq!(quietly("/home/alice/app", "", "mkdir d; chmod g+s d; stat -c %u d"), "1500");

    let flags = format!("{} --write ../out", policy("files: { write: [/tmp/job/listed] }"));
    quietly("/tmp/job/in", &flags, "touch f ../out/f ../listed/f");
    HOST.sh("cd /tmp/job; rm in/f out/f listed/f");
    let caches = policy("files: { use: [python] }");
    assert_eq!(quietly("/home/alice/app", caches, "mkdir -p ~/.cache/pip; echo ~"), "/home/alice");
    // mkdir opens each directory on its way, and can do without.
    assert_eq!(daemon.events(1)[0]["severity"], "noise");

    let (create, refused) = ("act file create new", EACCES.to_string());
    for (directory, flags, notice) in [
        ("/", "--user root", "the current directory is not writable: it is a system directory"),
        ("/home/alice", "", "the current directory is not writable: it is a whole home"),
        ("/ws", "--user root --no-write-cwd", "no root covers it"),
        ("/tmp/job/in", "--user root --no-write-cwd", "files.readOnly: /tmp/job/in"),
        ("/ws/sub", policy("files: { readOnly: [/ws], secret: [/outside] }"), "denied create /ws/sub/new"),
        ("/outside", "--policy /etc/paddock/run.yaml", "files.secret: /outside"),
    ] {
        let run = run_in(directory, flags, create);
        run.expect(0, &[notice]);
        assert_eq!(run.stdout, refused, "{run:#?}");
    }
    run_in("/root/app", "", "echo >>a.out").expect(2, &["setuid and setgid programs are read-only"]);
    daemon.events(8);
    assert_eq!(HOST.sh("cat /proc/self/mountinfo"), mounts);

    // No kernel supports idmapped mounts of ramfs.
    HOST.sh("mount -t ramfs -o mode=755 none /outside");
    run_in("/outside", "", "true").expect(0, &["\"/outside\" is not writable for nobody", "--user"]);
    HOST.sh("rm -r /root/app /tmp/job");
}

#[test]
fn its_servers_answer_only_this_machine_and_allowlisted_clients() {
    let (daemon, peer) = (Fixture::warm().daemon(""), Peer::start());
    let serving = |flags: &str| {
        let mut run = HOST.spawn(&command("/ws", flags, &format!("exec act serve 7000 {NODE} 127.0.0.1")));
        run.wait_for("serving");
        run
    };
    let mut run = serving("");
    for protocol in ["connect", "send"] {
        assert_eq!(HOST.act(&format!("net {protocol} 127.0.0.1:7000")), 0, "{protocol}");
    }
    HOST.run(&format!("ip netns exec peer curl -m 0.9 {NODE}:7000")).expect(28, &["onnection timed out"]);
    assert_eq!(peer.act(&format!("net send-unanswered {NODE}:7000")), 0);
    let events = daemon.wait_for_events(2);
    assert_eq!([&events[0]["operation"], &events[1]["operation"]], ["accept", "send"]);
    let remedy =
        format!(r#"add network: {{ allow: [{{ cidr: {PRIVATE}/32, ports: [7000], protocol: tcp }}] }}"#);
    assert_eq!(events[0]["remedy"], remedy);
    run.signal(Signal::TERM);
    run.wait();

    let mut run = serving(&format!("--allow {PRIVATE}:7000"));
    assert_eq!(["connect", "send"].map(|protocol| peer.act(&format!("net {protocol} {NODE}:7000"))), [0, 0]);
    run.signal(Signal::TERM);
    run.wait();
}

#[test]
fn a_symlink_that_a_sandbox_left_grants_nothing() {
    let _daemon = Fixture::warm().daemon("");
    add_alice();
    HOST.sh("ln -sfn /outside /var/to-outside; ln -s /home/alice/app /ws/hers");
    quietly("/ws", "", "ln -s /outside out");
    for (directory, path) in [("/ws", "out"), ("/ws", "/ws/out/."), ("/ws/out", ".")] {
        run_in(directory, &format!("--write {path}"), "true")
            .expect(125, &["the symlink \"/ws/out\"", "if you mean \"/outside\""]);
    }
    let notice = "the current directory is not writable: a sandbox could have made the symlink";
    run_in("/ws/out", "--user root", "touch f").expect(1, &[notice]);
    // Like sudo, the parent does not pass `PWD` on.
    HOST.run("cd /ws/hers; SUDO_UID=0 timeout 600 env -u PWD paddock run -- id -u")
        .expect(0, &[notice, "65534"]);
    quietly("/ws", "--write /var/to-outside", "touch /outside/meant");
    assert_eq!(HOST.sh("rm /var/to-outside; ls /outside"), "meant");
}

#[test]
fn what_is_read_only_stays_unchanged() {
    let _daemon = Fixture::warm().daemon("");
    HOST.sh("rm -rf /tmp/jobs /tmp/sockets /tmp/job; mkdir -p /tmp/jobs/a/out /tmp/sockets /tmp/job /ws/real /ws/out
        ln -s real /ws/link; touch /ws/log; chown 65534 /ws/out /ws/log");
    let files = r#"files: { write: [/tmp, "/tmp/jobs/*/out"] }"#;
    let flags = policy(&format!("{files}\nnetwork: {{ unixSockets: [\"/tmp/sockets/*\"] }}"));
    let creates =
        "for in in . ../jobs/a ../sockets ../jobs/a/out /tmp; do act file create $in/f; done | xargs";
    let run = run_in("/tmp/job", &format!("{flags} --user root --no-write-cwd"), creates);
    assert_eq!(run.stdout, "13 13 13 0 0", "{run:#?}");
    HOST.sh("rm -r /tmp/jobs /tmp/sockets /tmp/job; cp /etc/paddock/run.yaml /ws/real/p.yaml");

    let edits = r#"for edit in "cp log link/p.yaml" "rm real/p.yaml" "ln real/p.yaml q" "rm link" "mv real old" "touch real/f"
        do $edit; echo $?; done | xargs"#;
    let run = run_in("/ws", "--policy link/p.yaml", edits);
    assert_eq!(run.stdout, "1 1 1 1 1 0", "{run:#?}");

    // In this mode the mounts alone refuse.
    HOST.sh("chmod 700 /ws /outside");
    let flags = policy("mode: audit\nfiles: { secret: [/outside] }");
    let script = "act file create f; act file create out/f; echo a >log; cat log";
    let run = run_in("/ws", &format!("{flags} --no-write-cwd --write out --write log"), script);
    assert_eq!(run.stdout, format!("{EROFS}\n0\na"), "{run:#?}");
    run_in("/outside", flags, "ls").expect(2, &["Permission denied"]);
}

#[test]
fn limits_hold_and_nothing_is_left() {
    let _daemon = Fixture::warm().daemon("");
    let settings =
        "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat memory.max memory.swap.max cpu.max";
    assert_eq!(
        quietly("/ws", "--memory 64M --cpus 1.5 --timeout 10m", settings),
        "67108864\n0\n150000 100000"
    );
    let hog = "exec dd if=/dev/zero of=/dev/null bs=64M count=1";
    run_in("/ws", "--memory 16M", hog).expect(137, &["out of memory: the kernel killed a process"]);
    run_in("/ws", "--memory lots", "true").expect(2, &["--memory", "write a size such as"]);

    let without_cpu = "mount --bind /outside/controllers /sys/fs/cgroup/cgroup.controllers";
    HOST.sh("echo memory >/outside/controllers");
    HOST.run(&format!("cd /ws; unshare -m sh -c '{without_cpu}; exec paddock run --cpus 1 -- touch ran'"))
        .expect(125, &["cannot apply --cpus", "no cpu controller"]);

    // The child gets the SIGTERM too, and the parent, which ignores it, is killed.
    let stubborn =
        "(trap \"echo asked; exit\" TERM; sleep 600 & wait) & trap \"\" TERM; exec setsid sleep 600";
    run_in("/ws", "--timeout 4s", stubborn).expect(124, &["timed out after 4s", "asked"]);
    HOST.sh("mkfifo /outside/unread");
    let flood = command("/ws", "--timeout 2s", "exec cat /dev/zero >&2");
    HOST.spawn(&format!("{flood} 2<>/outside/unread")).wait().expect(124, &[]);
    let segments = HOST.sh("ipcs -m");
    quietly("/ws", "", "ipcmk -M 4096; setsid sleep 600 >&- 2>&- &");
    assert_eq!(HOST.sh("pgrep -x -r R,S,D,T sleep || true; ls /ws"), "");
    assert_eq!((HOST.sh("ipcs -m"), no_run_is_left()), (segments, Some(())));
}

#[test]
fn pipes_and_a_terminal_work_for_a_user_who_does_not_own_them() {
    let daemon = Fixture::warm().daemon("");
    let by_name = "cat /dev/stdin >/dev/stdout; echo b >/dev/stderr";
    assert_eq!(HOST.sh(&format!("echo a | ({}) 2>&1", command("/ws", "", by_name))), "a\nb");

    let terminal = r#"
import os, pty
script = "trap 'echo interrupted; exit 9' INT; tty; echo a >/dev/stdout; echo b >/dev/stderr; echo c >/dev/tty; read l; echo got $l; for _ in $(seq 600); do sleep 0.1; done"
pid, terminal = pty.fork()
if pid == 0:
    os.execvp("paddock", ["paddock", "run", "--", "sh", "-c", script])
seen = b""
for cue, keys in [(b"c\r\n", b"typed\n"), (b"got typed\r\n", b"\x03"), (b"interrupted", b"")]:
    while cue not in seen:
        seen += os.read(terminal, 1000)
    os.write(terminal, keys)
print(*seen.decode().split(), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))"#;
    std::fs::write("/outside/terminal.py", terminal).unwrap();
    let run = HOST.spawn("cd /ws; exec python3 /outside/terminal.py").wait();
    run.expect(0, &["/dev/pts/", " a b c typed got typed ^Cinterrupted 9"]);

    // The script acts as a shell with job control, and then as a harness that interrupts its foreground job.
    let job_control = r#"
import glob, os, pty, signal
script = "setsid sleep 600 & trap 'echo interrupted; exit 9' INT; echo ready; read l; echo got $l; for _ in $(seq 600); do sleep 0.1; done"
def frozen():
    return open(glob.glob("/sys/fs/cgroup/paddock/run-*/cgroup.freeze")[0]).read().strip()
shell, terminal = pty.fork()
if shell == 0:
    job = os.fork()
    if job == 0:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        os.tcsetpgrp(0, os.getpid())
        for stop in signal.SIGTTOU, signal.SIGTSTP:
            signal.signal(stop, signal.SIG_DFL)
        os.execvp("paddock", ["paddock", "run", "--", "sh", "-c", script])
    stop = os.WSTOPSIG(os.waitpid(job, os.WUNTRACED)[1])
    print(signal.Signals(stop).name, "frozen", frozen(), flush=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.killpg(job, signal.SIGCONT)
    print("continued", flush=True)
    signal.sigwait([signal.SIGUSR1])
    os.kill(job, signal.SIGINT)
    print("code", os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]), "end", flush=True)
    os._exit(0)
seen = b""
for cue, keys in [(b"ready", b"\x1a"), (b"continued", b"typed\n"), (b"got typed\r\n", None), (b"end", b"")]:
    while cue not in seen:
        seen += os.read(terminal, 1000)
    os.kill(shell, signal.SIGUSR1) if keys is None else os.write(terminal, keys)
print(*seen.decode().split())"#;
    std::fs::write("/outside/job_control.py", job_control).unwrap();
    let run = HOST.spawn("cd /ws; exec python3 /outside/job_control.py").wait();
    run.expect(0, &["SIGTSTP frozen 1", "got typed interrupted code 9"]);
    daemon.events(0);
}
