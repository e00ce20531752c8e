use super::{READ_ONLY_ROOT, World};

impl World {
    /// Takes rows of `id parent device root point`.
    fn mount(&self, rows: &[&str]) -> &Self {
        let rows: String = rows.iter().map(|row| format!("{row} rw - ext4 source rw\n")).collect();
        self.write("proc/100/mountinfo", format!("{READ_ONLY_ROOT}{rows}"));
        self
    }
}

#[test]
fn a_socket_is_seen_directly_or_through_a_folder_above_it() {
    let world = World::new();
    world.mount(&["2 1 0:21 /docker.sock /d"]).expect(&["runtime_socket: /run/docker.sock as /d"]);
    world.mount(&["2 1 0:21 / /run"]).expect(&["runtime_socket: /run/docker.sock"]);
    world.mount(&["2 1 0:99 / /run", "3 1 0:21 /docker /d", "4 1 8:1 /run /beneath"]).expect(&[]);
}

#[test]
fn rootless_and_configured_sockets_count_if_they_exist() {
    let world = World::new();
    world.mount(&["2 1 0:21 /user /u", "3 1 8:1 /srv /srv"]).expect(&[]);
    world.socket("host/run/user/5/podman/podman.sock");
    world.socket("host/srv/engine.sock");
    world.expect(&[
        "runtime_socket: /run/user/5/podman/podman.sock as /u/5/podman/podman.sock, /srv/engine.sock",
    ]);
}

#[test]
fn a_home_counts_only_when_whole() {
    let world = World::new();
    world.mount(&["2 1 8:2 /homes/ann/project /work", "3 1 8:1 /homes/ann /other-disk"]).expect(&[]);
    world
        .mount(&["2 1 8:2 /homes/ann /h"])
        .expect(&["credentials_mounted: /home/ann/.ssh as /h/.ssh", "home_mounted: /home/ann as /h"]);
}

#[test]
fn a_part_of_a_secret_counts() {
    let world = World::new();
    world.mount(&["2 1 8:2 /homes/ann/.ssh/id /k"]).expect(&["credentials_mounted: /home/ann/.ssh/id as /k"]);
    world.mount(&["2 1 8:2 /homes/ann/.ssh/id /k", "3 2 0:9 /null /k"]).expect(&[]);
    world.mount(&["2 1 8:2 /homes/ann/.ssh-notes /k", "3 1 8:2 /homes/ann/.aws /absent"]).expect(&[]);
}

#[test]
fn secrets_are_found_after_the_hosts_symlinks() {
    let world = World::new();
    world.write("host/srv/keys/config", "");
    world.link("host/home/ann/.aws", "/var/../srv/./keys");
    world.link("host/home/ann/.kube", "project/../project/README");
    world.link("host/home/ann/.azure", "/run/docker.sock");
    world.mount(&["2 1 8:1 /srv /s", "3 1 8:2 /homes/ann/project /w", "4 1 0:21 /docker.sock /d"]).expect(&[
        "runtime_socket: /run/docker.sock as /d",
        "credentials_mounted: /home/ann/.aws as /s/keys, /home/ann/.kube as /w/README",
    ]);
    world.link("host/home/ann/.gnupg", ".gnupg");
    world.expect_unchecked(&["the host's /home/ann/.gnupg"]);
}

#[test]
fn what_another_mount_hides_is_not_seen() {
    let world = World::new();
    let home = "2 1 8:2 /homes/ann /a/h";
    world.mount(&[home, "3 2 0:60 / /a/h/.ssh"]).expect(&["home_mounted: /home/ann as /a/h"]);
    world.mount(&[home, "3 2 0:60 / /a/h"]).expect(&[]);
    world.mount(&["3 2 0:60 / /a/h", home]).expect(&[]);
    world.mount(&[home, "3 1 0:60 / /a"]).expect(&[]);
    world.mount(&[home, "3 2 8:1 /root /a/h/r", "4 2 0:60 / /a/h"]).expect(&[]);
}

#[test]
fn a_mount_that_hides_nothing_does_not_clear_it() {
    let world = World::new();
    let found = ["credentials_mounted: /root/.netrc as /a/n"];
    world.mount(&["3 2 8:1 /root/.netrc /a/n", "2 1 0:60 / /a"]).expect(&found);
    world.mount(&["2 1 8:1 /root/.netrc /a/n", "3 1 0:60 / /"]).expect(&found);
    world.mount(&["2 1 8:1 /root/.netrc /a/n", "3 1 8:1 /root/.netrc /0", "4 3 0:9 /null /0"]).expect(&found);
}

#[test]
fn a_replaced_file_is_still_there_but_a_removed_folder_is_empty() {
    let world = World::new();
    world.mount(&["2 1 8:1 /root/.netrc//deleted /n"]).expect(&["credentials_mounted: /root/.netrc as /n"]);
    world.mount(&["2 1 8:2 /homes//deleted /h"]).expect(&[]);
}

#[test]
fn mounted_secrets_count_but_for_podmans_default() {
    let world = World::new();
    let default = "2 1 0:21 /containers/c/userdata/run/secrets /run/secrets";
    world.mount(&[default, "3 1 0:60 / /run/secrets-not"]).expect(&[]);
    world
        .mount(&[default, "3 2 8:1 /c/userdata/secrets/db /run/secrets/db", "4 1 0:60 / /var/run/secrets/k"])
        .expect(&["credentials_mounted: /run/secrets/db, /var/run/secrets/k"]);
}

#[test]
fn the_root_is_writable_if_both_mount_and_file_system_are() {
    let world = World::new();
    world.write("proc/100/mountinfo", "1 1 0:50 / / rw,relatime - overlay overlay rw,lowerdir=/l\n");
    world.expect(&["writable_root: / is mounted read-write"]);
    world.write("proc/100/mountinfo", "1 0 0:50 / / rw - squashfs image ro\n");
    world.expect(&[]);
    world.write("proc/100/mountinfo", "");
    world.expect_unchecked(&["its root file system"]);
}

#[test]
fn each_mount_namespace_is_read_once() {
    let mut world = World::new();
    world.start(101);
    world.write("proc/101/mountinfo", "not a table\n");
    world.expect(&[]);
    world.link("proc/101/ns/mnt", "nested");
    world.expect_unchecked(&["mounts: "]);
}

#[test]
fn hostile_names_are_escaped_and_cut() {
    let world = World::new();
    let row = b"2 1 8:1 /root/.netrc /a\\040b\\012\\134040\\9\xff\x1b rw - ext4  rw\n";
    world.write("proc/100/mountinfo", [READ_ONLY_ROOT.as_bytes(), row].concat());
    world.expect(&[r"credentials_mounted: /root/.netrc as /a b\n\040\9\xff\u{1b}"]);
    world
        .mount(&[&format!("2 1 8:1 /root/.netrc /{}", "é".repeat(5000))])
        .expect(&[&format!("credentials_mounted: /root/.netrc as /{}…", "é".repeat(159))]);
}

#[test]
fn loops_and_tall_stacks_of_mounts_come_to_an_end() {
    let world = World::new();
    world.mount(&["2 3 8:1 /root /a", "3 2 8:1 /root /a", "4 1 0:60 / /b", "1 4 0:60 / /b/c"]).expect(&[]);
    let stack: Vec<_> = (2..20_000).map(|id| format!("{id} {} 8:1 /root/.netrc /n", id - 1)).collect();
    world.mount(&stack.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(world.findings(), ["credentials_mounted: /root/.netrc as /n"]);
}

#[test]
fn a_token_in_a_path_is_redacted_even_where_the_path_is_cut() {
    let (world, token) = (World::new(), format!("ghp_{}", "a1".repeat(18)));
    for directory in ["/d".to_owned(), "/d".repeat(72)] {
        world
            .mount(&[&format!("2 1 0:21 /docker.sock {directory}/{token}")])
            .expect(&[&format!("runtime_socket: /run/docker.sock as {directory}/ghp_***")]);
    }
}
