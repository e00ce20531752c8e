//! The journal's directory: making the database, opening it, and setting a damaged one aside.
//!
//! Only SQLite opens the database's files. Closing any other descriptor of theirs would drop this process's locks.

use std::{
    ffi::CStr,
    fs::{self, Permissions},
    io::ErrorKind,
    os::unix::{
        ffi::OsStrExt,
        fs::{OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use agent_sys::{self, OnFile, WholeFile};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, ErrorCode, OpenFlags, config::DbConfig};
use rustix::{
    fs::{Access, CWD, RenameFlags, renameat_with},
    io::Errno,
};

use super::{
    Error,
    fingerprint::{FileState, Fingerprint},
    schema::{self, MIGRATIONS},
    vfs,
};

const DATABASE: &str = "journal.db";
const LOG: &str = "journal.db-wal";
const LOG_INDEX: &str = "journal.db-shm";
/// It is empty, so that a full disk can take it.
const UNWRITTEN: &str = "unwritten";
const AGES: &str = "ages.json";
const SET_ASIDE: &str = "damaged-";

#[derive(Clone)]
pub struct Directory(PathBuf);

impl Directory {
    pub fn of(state_dir: &Path) -> Self {
        Self(super::folder(state_dir))
    }

    /// Takes a copy of the journal's own directory as well as a state directory.
    pub fn find(place: &Path) -> Self {
        if place.join(DATABASE).exists() { Self(place.to_owned()) } else { Self::of(place) }
    }

    fn size_of(&self, file: &str) -> u64 {
        fs::metadata(self.0.join(file)).map_or(0, |file| file.len())
    }

    pub fn bytes(&self) -> u64 {
        [DATABASE, LOG, LOG_INDEX].map(|file| self.size_of(file)).iter().sum()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let [database, log] = [DATABASE, LOG].map(|file| FileState::of(&self.0.join(file)));
        Fingerprint { database, log }
    }

    /// Of the database, and of its WAL index.
    pub fn inodes(&self) -> [Option<u64>; 2] {
        [DATABASE, LOG_INDEX].map(|file| FileState::of(&self.0.join(file)).map(|file| file.inode))
    }

    /// The next connection builds another from the log, and those that are open find theirs lost.
    pub fn discard_log_index(&self) {
        let _ = fs::remove_file(self.0.join(LOG_INDEX));
    }

    /// Writes nothing to a journal that is there already.
    pub fn open_to_write(&self) -> Result<Connection, Error> {
        agent_sys::make_private_folder(&self.0)?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o700)).on_file("protect", &self.0)?;
        if !self.0.join(DATABASE).try_exists().on_file("look into", &self.0)? {
            if self.size_of(LOG) > 0 {
                return Err(Error::Damaged("only its write-ahead log is left".to_owned()));
            }
            self.create()?;
        }
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE;
        self.open(Connection::open_with_flags_and_vfs(self.0.join(DATABASE), flags, vfs::name())?)
    }

    /// It gets its name only once it is whole, so one without tables is always damaged.
    fn create(&self) -> Result<(), Error> {
        let draft = self.0.join("journal.new");
        agent_sys::unless_missing(fs::remove_file(&draft)).on_file("remove", &draft)?;
        let db = Connection::open(&draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o600)).on_file("protect", &draft)?;
        db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = MEMORY")?;
        schema::migrate(&db, MIGRATIONS)?;
        drop(db);
        Ok(move_file(&draft, &self.0.join(DATABASE))?)
    }

    pub fn open_to_read(&self) -> Result<Connection, Error> {
        let file = self.0.join(DATABASE);
        match rustix::fs::access(&file, Access::READ_OK).on_file("read", &file) {
            Err(error) if error.cause.kind() == ErrorKind::NotFound => Err(Error::Missing(self.0.clone())),
            Err(error) if error.cause.kind() == ErrorKind::PermissionDenied => {
                Err(Error::Forbidden(self.0.clone()))
            }
            outcome => Ok(outcome?),
        }?;
        let connect = |vfs: &CStr, parameters: &str| {
            let path = percent_encode(file.as_os_str().as_bytes(), NON_ALPHANUMERIC);
            let flags = OpenFlags::SQLITE_OPEN_READ_ONLY
                | OpenFlags::SQLITE_OPEN_URI
                | OpenFlags::SQLITE_OPEN_NO_MUTEX;
            let db = Connection::open_with_flags_and_vfs(format!("file:{path}?{parameters}"), flags, vfs)?;
            // Or SQLite refuses all of a file that has lost its end. The connection still cannot write.
            db.set_db_config(DbConfig::SQLITE_DBCONFIG_WRITABLE_SCHEMA, true).map(|_| db)
        };
        // Only the stock VFS can use an index that it may not write, as on a read-only mount. The daemon never meets one.
        let is_read_only = matches!(
            rustix::fs::access(self.0.join(LOG_INDEX), Access::WRITE_OK),
            Err(Errno::ACCESS | Errno::ROFS)
        );
        match self.open(connect(if is_read_only { c"unix" } else { vfs::name() }, "")?) {
            // A copy that lacks the log's index, where none can be made. No daemon writes to such a one.
            Err(Error::Database(error))
                if matches!(error.sqlite_error_code(), Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly))
                    && !self.0.join(LOG_INDEX).exists() =>
            {
                let db = connect(c"unix-none", if self.size_of(LOG) == 0 { "immutable=1" } else { "" })?;
                db.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
                self.open(db)
            }
            outcome => outcome,
        }
    }

    fn open(&self, db: Connection) -> Result<Connection, Error> {
        // SQLite would take it for a new one, and delete its log.
        if self.size_of(DATABASE) == 0 {
            return Err(Error::Damaged("its file is empty".to_owned()));
        }
        // Or closing would write the log into a file that was found damaged, or too new.
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        db.execute_batch(
            "PRAGMA trusted_schema = OFF; PRAGMA temp_store = MEMORY; PRAGMA cell_size_check = ON",
        )?;
        match schema::version(&db, MIGRATIONS)? {
            0 => Err(Error::Damaged("it has no version".to_owned())),
            _ => Ok(db),
        }
    }

    pub fn read_ages(&self) -> Vec<u8> {
        fs::read(self.0.join(AGES)).unwrap_or_default()
    }

    /// A failure is harmless: the next daemon then has older ones, or none, and keeps events a little longer.
    pub fn write_ages(&self, json: &str) {
        let _ = WholeFile::UNSYNCED.replace(&self.0.join(AGES), json.as_bytes());
    }

    /// Tells the next daemon that events were not stored, where the journal itself cannot.
    pub fn mark_unwritten(&self) {
        let _ = fs::File::options().write(true).create_new(true).mode(0o600).open(self.0.join(UNWRITTEN));
    }

    pub fn is_marked_unwritten(&self) -> bool {
        self.0.join(UNWRITTEN).exists()
    }

    pub fn unmark_unwritten(&self) {
        let _ = fs::remove_file(self.0.join(UNWRITTEN));
    }

    /// Moves the files, as they are, into a new directory beside them.
    pub fn set_aside(&self) -> Result<PathBuf, Error> {
        let aside = self.0.join(format!("{SET_ASIDE}{}", Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ")));
        fs::create_dir(&aside).on_file("make", &aside)?;
        for file in [LOG_INDEX, LOG, DATABASE].into_iter().filter(|file| self.0.join(file).exists()) {
            move_file(&self.0.join(file), &aside.join(file))?;
        }
        Ok(aside)
    }

    pub fn set_aside_so_far(&self) -> Vec<PathBuf> {
        let mut directories = agent_sys::folders_in(&self.0);
        directories.retain(|directory| directory.file_name().as_bytes().starts_with(SET_ASIDE.as_bytes()));
        directories.sort_by_key(fs::DirEntry::file_name);
        directories.iter().map(fs::DirEntry::path).collect()
    }
}

fn move_file(from: &Path, to: &Path) -> Result<(), agent_sys::FileError> {
    renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE).on_file("move", from)
}

/// Runs one of SQLite's own checks, which read the whole file.
pub fn check(db: &Connection, pragma: &str) -> Result<(), Error> {
    match db.query_row(&format!("PRAGMA {pragma}(1)"), [], |row| row.get::<_, String>(0))? {
        finding if finding == "ok" => Ok(()),
        finding => Err(Error::Damaged(finding.lines().last().unwrap_or_default().to_owned())),
    }
}
