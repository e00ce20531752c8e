//! Lends a folder to the user: inside, its owner's files are the user's, and new ones are the owner's outside.

use std::{
    collections::BTreeSet,
    fs::Metadata,
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
};

use super::user::User;

/// `mount` is a copy of the folder's, and not attached yet.
pub fn lend(mount: BorrowedFd<'_>, folder: &Metadata, user: &User) -> io::Result<()> {
    let (uids, gids) = (swapping(folder.uid(), user.uid.as_raw()), swapping(folder.gid(), user.gid.as_raw()));
    agent_sys::map_owners(mount, agent_sys::user_namespace(&uids, &gids)?.as_fd()).map_err(
        |error| match error.kind() {
            io::ErrorKind::InvalidInput => io::Error::other("its file system has no idmapped mounts"),
            _ => error,
        },
    )
}

/// A map that exchanges two ids. It keeps all others, since nobody may write a file whose ids are unmapped.
fn swapping(one: u32, other: u32) -> String {
    let next = |id: u32| id.saturating_add(1);
    let edges = Vec::from_iter(BTreeSet::from([0, one, next(one), other, next(other), u32::MAX]));
    let line = |range: &[u32]| {
        let shown = match range[0] {
            first if first == one => other,
            first if first == other => one,
            first => first,
        };
        format!("{} {shown} {}\n", range[0], range[1] - range[0])
    };
    edges.windows(2).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::swapping;

    #[test]
    fn two_ids_change_places_and_the_rest_stay() {
        assert_eq!(swapping(0, 1000), "0 1000 1\n1 1 999\n1000 0 1\n1001 1001 4294966294\n");
        assert_eq!(swapping(8, 7), "0 0 7\n7 8 1\n8 7 1\n9 9 4294967286\n");
        assert_eq!(swapping(0, 0), "0 0 1\n1 1 4294967294\n");
    }
}
