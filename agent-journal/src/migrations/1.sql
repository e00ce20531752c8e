CREATE TABLE records (
    id INTEGER PRIMARY KEY,
    chain INTEGER NOT NULL,
    time INTEGER NOT NULL,
    description INTEGER NOT NULL,
    policy BLOB,
    body TEXT NOT NULL,
    hash BLOB NOT NULL,
    span INTEGER NOT NULL
) STRICT;
CREATE INDEX records_by_chain ON records (chain, id, time, span);
CREATE INDEX records_by_policy ON records (policy) WHERE policy IS NOT NULL;

CREATE TABLE policies (hash BLOB PRIMARY KEY, body TEXT NOT NULL) STRICT;

CREATE TABLE chains (
    id INTEGER PRIMARY KEY,
    length INTEGER NOT NULL,
    tip BLOB NOT NULL,
    bytes INTEGER NOT NULL,
    pruned INTEGER NOT NULL,
    pruned_id INTEGER NOT NULL,
    pruned_hash BLOB NOT NULL,
    pruned_from INTEGER NOT NULL,
    pruned_until INTEGER NOT NULL
) STRICT;
CREATE INDEX chains_by_pruning ON chains (pruned_id) WHERE pruned_id > 0;

CREATE TABLE sandboxes (key INTEGER PRIMARY KEY, boot TEXT NOT NULL, identity TEXT NOT NULL) STRICT;
CREATE UNIQUE INDEX sandboxes_by_identity ON sandboxes (boot, identity);

CREATE TABLE seals (id INTEGER PRIMARY KEY, hash BLOB NOT NULL, header BLOB NOT NULL, marks BLOB NOT NULL) STRICT;
