//! Replaces a file atomically, even while other threads and processes replace it too.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use same_file::Handle;

const MOST_SAVERS: usize = 1024;
/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// Runs `fill` on an empty file beside `path`, and then renames that over it. The new file has the old one's
/// permissions, and a symbolic link goes on pointing at it.
pub fn replace_file(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let target = follow_links(path)?;
    let old = fs::metadata(&target).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (file, partial) = claim_partial(&target)?;
    let write = || {
        file.set_len(0)?;
        if let Some(old) = old {
            // Some file systems have no owners or permissions, and only the superuser may give a file away.
            #[cfg(unix)]
            {
                use std::os::unix::fs::{MetadataExt, fchown};
                let _ =
                    fchown(&file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&file, None, Some(old.gid())));
            }
            let _ = file.set_permissions(old.permissions());
        }
        fill(&file)?;
        file.sync_all()?;
        fs::rename(&partial, &target)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial)))?;
    // Makes the rename last through a power cut, where the system allows it.
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_path_buf();
    for _ in 0..MOST_LINKS {
        let Ok(next) = fs::read_link(&path) else { return Ok(path) };
        path = path.parent().unwrap_or(Path::new("")).join(next);
    }
    Err(io::Error::other("its symbolic links form a loop"))
}

/// The first of `FILE.partial`, `FILE.partial1` and so on that no other saver holds, locked. The names are
/// fixed so that the next run reuses what a killed one left, and files do not pile up.
fn claim_partial(target: &Path) -> io::Result<(File, PathBuf)> {
    for number in 0..MOST_SAVERS {
        let path = target.with_added_extension(if number == 0 { "partial".into() } else { format!("partial{number}") });
        let (file, is_new) = match File::create_new(&path) {
            Ok(file) => (file, true),
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) if !fs::symlink_metadata(&path).is_ok_and(|found| found.is_file()) => continue,
            Err(_) => match File::options().write(true).open(&path) {
                Ok(file) => (file, false),
                Err(_) => continue,
            },
        };
        match file.try_lock() {
            Ok(()) => {}
            // Where the file system has no locks, only a file that this saver made is its own.
            Err(TryLockError::Error(_)) if is_new => {}
            Err(_) => continue,
        }
        // Between the open and the lock, another saver may have renamed this very file over the target.
        if Handle::from_path(&path).ok() == Some(Handle::from_file(file.try_clone()?)?) {
            return Ok((file, path));
        }
    }
    Err(io::Error::other(format!("more than {MOST_SAVERS} savers are writing it at once")))
}
