use agent_api::Declared;

use super::Fixture;

const LAYER: &str = "1 0 0:50 / / rw - overlay overlay rw\n";

fn with_mounts(table: &str) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.subject.asks_for_layer = true;
    fixture.write("proc/100/mountinfo", table);
    fixture
}

#[test]
fn a_layer_is_no_finding_and_any_other_root_says_why_it_is_none() {
    with_mounts(LAYER).expect(&[]);
    for (row, cause) in [
        ("8:1 /srv/root / rw - ext4", "its root is on the host's root file system"),
        ("0:60 / / rw - fuse.fuse-overlayfs", "its root file system is fuse.fuse-overlayfs, not overlayfs"),
        ("0:50 /srv / rw - overlay", "its root is only a directory of an overlayfs"),
    ] {
        with_mounts(&format!("1 0 {row} source rw\n"))
            .expect(&["writable_root: / is mounted read-write", &format!("no_container_layer: {cause}")]);
    }
    with_mounts(super::READ_ONLY_ROOT)
        .expect(&["no_container_layer: its root file system is mounted read-only"]);
}

#[test]
fn a_volume_is_movable_if_its_destination_has_a_symlink_that_is_not_read_only() {
    let points = ["/data", "/run/a", "/usr/lib/b", "/app/releases/1/c", "/opt/chained/d"];
    let rows = (2..).zip(points).map(|(id, point)| format!("{id} 1 8:3 / {point} rw - ext4 source rw\n"));
    let mut fixture = with_mounts(&(LAYER.to_owned() + &String::from_iter(rows)));
    let destinations = ["/data/", "/var/run/a", "/lib/b", "/app/current/c", "/srv/d"];
    let mounts = destinations.map(|destination| ("/srv".to_owned(), destination.to_owned())).into();
    fixture.subject.declared = Some(Declared { mounts, ..Declared::default() });
    fixture.expect(&["movable_volume: /app/current/c, /srv/d"]);
}
