//! Real commands, which are shell scripts in a directory that only root can change.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use agent_policy::{Compiled, Provenance, SecretCommand, SecretSource};
use agent_sys::{AtomicFile, time_since_boot};
use tempfile::TempDir;

use super::{
    Secrets,
    cache::{Cache, GRACE},
    command::Runner,
    env_file,
    error_output::ErrorOutput,
};
use crate::testing::until;

const SECRET: &str = "sk-first-0123456789";

struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        Self(agent_sys::root_only_test_directory().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        AtomicFile::UNSYNCED.replace(&self.path(name), content.as_ref()).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// A command that runs `script`. `keys` are added to its credential.
    fn command(&self, script: &str, keys: &str) -> SecretCommand {
        self.write("script", script);
        let command = format!("[sh, {:?}, 'a b; $HOME']", self.path("script"));
        self.write(
            "a.yaml",
            format!(
                "{{ version: 1, name: a, credentials: [{{ host: a.test, command: {command}, {keys} }}] }}"
            ),
        );
        match agent_policy::load_one(&self.path("a.yaml")).unwrap().credentials.remove(0).value.source {
            SecretSource::Command(command) => command,
            _ => panic!("no command"),
        }
    }

    fn runner(&self) -> Runner {
        Runner::new(self.path("home"), Box::new(Vec::new))
    }

    async fn run(&self, script: &str, keys: &str) -> Result<String, String> {
        run_once(&Arc::new(self.runner()), &self.command(script, keys)).await
    }
}

async fn run_once(runner: &Arc<Runner>, command: &SecretCommand) -> Result<String, String> {
    let value = runner.run(vec![command.clone()], &mut ErrorOutput::default()).await?;
    Ok(value.expose().to_owned())
}

fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim())).map_or(true, |stat| stat.contains(") Z "))
}

#[tokio::test]
async fn a_command_gets_only_its_own_environment_and_no_privilege() {
    let it = Fixture::new();
    it.write("env", "VAULT_ADDR=https://vault.test\n");
    let script = format!(
        "echo \"$1\" >argument; env >\"$TMPDIR/env\"; cat /proc/self/status >status; cat >input; printf '{SECRET}\\r\\n'"
    );
    assert_eq!(it.run(&script, &format!("commandEnvFile: {:?}", it.path("env"))).await.unwrap(), SECRET);
    assert_eq!([it.read("home/argument"), it.read("home/input")], ["a b; $HOME\n", ""]);
    let (environment, status) = (it.read("home/tmp/env"), it.read("home/status"));
    let mut names = Vec::from_iter(environment.lines().filter_map(|line| Some(line.split_once('=')?.0)));
    names.retain(|name| !["PWD", "SHLVL", "_"].contains(name));
    names.sort_unstable();
    assert_eq!(names, ["HOME", "LANG", "LOGNAME", "PATH", "TMPDIR", "USER", "VAULT_ADDR"]);
    assert!(environment.contains(&format!("HOME={}\n", it.path("home").display())), "{environment}");
    for line in ["CapPrm:\t0000000000000000", "Umask:\t0077"] {
        assert!(status.contains(line), "{status}");
    }
}

#[tokio::test]
async fn a_failure_names_its_cause_and_quotes_no_output() {
    let it = Fixture::new();
    for (script, cause) in [
        ("echo SECRET; exit 3", "the command sh failed (exit status: 3)"),
        ("echo SECRET; kill -9 $$", "the command sh failed (signal: 9 (SIGKILL))"),
        ("yes SECRET", "the command sh printed more than 8192 bytes"),
        (
            "echo SECRET; echo SECRET",
            "cannot use the output of the command sh: the secret must be one line of printable ASCII",
        ),
        ("true", "cannot use the output of the command sh: the secret is shorter than 8 bytes"),
    ] {
        assert_eq!(it.run(&script.replace("SECRET", SECRET), "").await.unwrap_err(), cause);
    }
}

#[tokio::test]
async fn standard_error_is_kept_only_in_memory_and_until_a_success_or_the_policys_end() {
    let it = Fixture::new();
    let denial = format!("denied {SECRET} in {}", it.path("").display());
    let script = format!("head -c 1000000 /dev/zero >&2; echo {denial} >&2; test -e ../go && echo {SECRET}");
    let (source, secrets) = (SecretSource::Command(it.command(&script, "")), Secrets::new(it.0.path(), None));
    let saved = async || {
        until("a failure", async || secrets.need(&source).health().1.is_some()).await;
        let cause = secrets.need(&source).health().1.unwrap();
        let file = cause.split('"').nth(1).unwrap().to_owned();
        let text = fs::read_to_string(&file).unwrap();
        assert!(!cause.contains(SECRET) && text.len() == 16 << 10 && text.contains(&denial), "{cause}");
        assert_eq!(
            Vec::from_iter(fs::read_dir(it.path("home")).unwrap().map(|it| it.unwrap().file_name())),
            ["tmp"]
        );
        file
    };
    // Another test may reuse the descriptor.
    let is_gone = |file: &str| {
        !(fs::read_link(file).is_ok_and(|it| it.to_string_lossy().contains("memfd:stderr"))
            && fs::read_to_string(file).is_ok_and(|text| text.contains(&denial)))
    };

    let file = saved().await;
    assert!(!is_gone(&file));
    it.write("go", "");
    until("the success", async || secrets.current(&source).await.is_ok()).await;
    assert!(is_gone(&file));

    fs::remove_file(it.path("go")).unwrap();
    secrets.refresh();
    let file = saved().await;
    secrets.keep_only([], time_since_boot() + super::LINGER);
    until("the text's end", async || is_gone(&file)).await;

    let cause = Secrets::without_daemon(it.0.path()).current(&source).await.unwrap_err();
    assert!(cause.ends_with("only the daemon keeps it"), "{cause}");
}

#[tokio::test]
async fn commands_that_hang_do_not_hold_up_another() {
    let it = Fixture::new();
    let mut runner = it.runner();
    runner.timeout = Duration::from_secs(600);
    let (runner, hanging) = (Arc::new(runner), it.command("echo >>../started; exec sleep 600", ""));
    let hung = futures_util::future::join_all((0..8).map(|_| run_once(&runner, &hanging)));
    let healthy = async {
        until("all eight runs", async || it.read("started").len() == 8).await;
        run_once(&runner, &it.command(&format!("echo {SECRET}"), "")).await
    };
    tokio::select! {
        ended = hung => panic!("{ended:?}"),
        value = healthy => assert_eq!(value.unwrap(), SECRET),
    }
}

#[tokio::test]
async fn policies_share_a_command_and_its_last_good_value_whatever_their_refresh_and_file() {
    let it = Fixture::new();
    it.write("value", SECRET);
    let first = it.command("echo >>../runs; cat ../value", "refresh: 24h");
    let named =
        |refresh, provenance| SecretSource::Command(SecretCommand { refresh, provenance, ..first.clone() });
    let (secrets, slow) = (Secrets::new(it.0.path(), None), SecretSource::Command(first.clone()));
    let fast = named(Duration::from_secs(1), Provenance::RootOnly(it.path("b.yaml")));
    for source in [&slow, &fast] {
        assert_eq!(secrets.current(source).await.unwrap().expose(), SECRET);
    }
    assert_eq!(it.read("runs").len(), 1);

    // Only the shorter `refresh` can cause another run.
    it.write("value", "");
    secrets.keep_only([&slow, &fast], time_since_boot());
    until("the failure", async || secrets.need(&slow).health().1.is_some()).await;
    let edited = named(Duration::from_secs(60), first.provenance.clone());
    secrets.keep_only([&edited], time_since_boot() + super::LINGER);
    assert_eq!(secrets.current(&edited).await.unwrap().expose(), SECRET);

    let untrusted = named(first.refresh, Provenance::default());
    assert!(secrets.current(&untrusted).await.unwrap_err().contains("not read from a file"));
}

#[tokio::test]
async fn a_run_tries_a_failed_command_again() {
    let it = Fixture::new();
    it.command("cat ../value", "");
    let (policy, secrets) =
        (agent_policy::load_one(&it.path("a.yaml")).unwrap(), Secrets::new(it.0.path(), None));
    assert!(secrets.prepare_run(&policy).await.unwrap_err().to_string().contains("exit status: 1"));
    it.write("value", SECRET);
    secrets.prepare_run(&policy).await.unwrap();
}

#[tokio::test]
async fn a_command_that_hangs_is_killed_and_one_that_leaves_a_child_is_not_waited_for() {
    let it = Fixture::new();
    assert_eq!(it.run(&format!("sleep 600 & echo $! >pid; echo {SECRET}"), "").await.unwrap(), SECRET);
    until("the child's end", async || has_ended(&it.read("home/pid"))).await;

    let mut runner = it.runner();
    runner.timeout = Duration::from_millis(200);
    let (runner, command) = (Arc::new(runner), it.command("sleep 600 & echo $! >hung; wait", ""));
    until("a run that gets that far", async || {
        assert_eq!(
            run_once(&runner, &command).await.unwrap_err(),
            "the command sh did not finish within 200ms"
        );
        !it.read("home/hung").is_empty()
    })
    .await;
    until("the child's end", async || has_ended(&it.read("home/hung"))).await;
}

#[tokio::test]
async fn a_command_does_not_run_while_a_sandbox_could_change_it() {
    let it = Fixture::new();
    let writer = format!("{{ version: 1, name: writer, files: {{ write: [{:?}] }} }}", it.path("script"));
    let writer = Arc::new(Compiled::new(agent_policy::parse(&writer, "").unwrap().remove(0)).unwrap());
    let runner = Arc::new(Runner::new(it.path("home"), Box::new(move || vec![Arc::clone(&writer)])));
    let cause = run_once(&runner, &it.command("echo >../ran", "")).await.unwrap_err();
    assert!(cause.contains("policy writer lets a sandbox write") && !it.path("ran").exists(), "{cause}");
}

#[tokio::test]
async fn requests_share_one_run_and_wait_for_no_refresh_and_outlast_a_failed_one() {
    let it = Fixture::new();
    let script = "echo >>../runs; until test -e ../go; do sleep 0.02; done; rm ../go; cat ../value";
    let (source, secrets) =
        (SecretSource::Command(it.command(script, "refresh: 1s")), Secrets::new(it.0.path(), None));
    let current = async || secrets.current(&source).await.unwrap().expose().to_owned();
    let release = |value: &str| [("value", value), ("go", "")].map(|(name, text)| it.write(name, text));
    let runs = || it.read("runs").len();

    release(SECRET);
    assert_eq!(futures_util::future::join_all((0..20).map(|_| current())).await, [SECRET; 20]);
    until("the refresh", async || runs() == 2).await;
    secrets.refresh();
    assert_eq!((current().await, runs()), (SECRET.to_owned(), 2));

    release("");
    until("the failure", async || secrets.need(&source).health().1.is_some()).await;
    assert_eq!(current().await, SECRET);
    release("sk-second-0123456789");
    until("the new value", async || current().await == "sk-second-0123456789").await;
    assert_eq!(secrets.need(&source).health(), (true, None));
}

#[test]
fn the_last_good_value_is_used_for_an_hour_from_the_first_failure() {
    let (cache, value) =
        (Cache::new(String::new()), agent_proxy::SecretText::parse(SECRET.as_bytes()).unwrap());
    cache.store(value.clone());
    let before = time_since_boot();
    cache.fail("first".to_owned());
    let after = time_since_boot();
    cache.fail("second".to_owned());
    let at = |time| cache.contents.borrow().at(time).unwrap();
    assert_eq!(
        [at(before + GRACE - Duration::from_secs(1)), at(after + GRACE)],
        [Ok(value), Err("second".to_owned())]
    );
}

#[test]
fn variables_are_read_as_people_save_them_and_an_error_quotes_none() {
    let it = Fixture::new();
    let text = "\u{feff}# Vault\r\n\r\nexport A=\"x y\" # note\r\n B = 'a=\"b' \r\nC=a#b== # note\r\nD=";
    let expected =
        [("A", "x y"), ("B", "a=\"b"), ("C", "a#b=="), ("D", "")].map(|(a, b)| (a.to_owned(), b.to_owned()));
    for content in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        it.write("env", content);
        assert_eq!(env_file::read(&it.path("env")).unwrap(), expected);
    }
    for (text, cause) in [
        ("A=b\nsk-pasted", "line 2 is not NAME=VALUE"),
        ("A='sk-pasted", "line 1 has no closing quote"),
        ("A='a'sk-pasted", "line 1 has text after its closing quote"),
        ("A\0=\0", "save it as UTF-8"),
    ] {
        it.write("env", text);
        assert_eq!(
            env_file::read(&it.path("env")).unwrap_err(),
            format!("cannot use {:?}: {cause}", it.path("env"))
        );
    }
}
