//! The configuration socket's place in the file system.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use nix::sys::stat::{Mode, fchmod};
use socket2::{Domain, SockAddr, Socket, Type};

/// Removes the file when dropped, unless another has taken its place.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
    /// Keeps the inode's number from going to another file.
    _listener: UnixListener,
}

impl SocketFile {
    /// Listens at `path`, for the owner alone. Replaces a socket that nobody serves.
    pub fn bind(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
        if let Some(folder) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        }
        if UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        // The file is born with the socket's mode, so there is no moment at which others could connect.
        fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
        socket.bind(&SockAddr::unix(path)?)?;
        socket.listen(128)?;
        let listener = UnixListener::from(socket);
        let file = SocketFile {
            path: path.into(),
            inode: fs::metadata(path)?.ino(),
            _listener: listener.try_clone()?,
        };
        Ok((listener, file))
    }

    pub fn exists(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.exists() {
            // A file that stays is replaced at the next start.
            let _ = fs::remove_file(&self.path);
        }
    }
}
