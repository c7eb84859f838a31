//! Finds the process that has a pod's VM, or starts it, and clears away after it.
//!
//! A pod is known by its network namespace. Its VM has a folder beside those of the containers, and each
//! of theirs links to that. All that makes or removes such a link holds a lock on the folder above.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::Path;

use container_protocol::{Answer, receive, send};

use crate::error::{During, Error, Result};
use crate::monitor::Join;
use crate::store::{Folder, MONITOR_LOCK, POD_SOCKET};

fn lock(root: &Path) -> Result<File> {
    let open = File::open(root).and_then(|it| it.lock().map(|()| it));
    open.during(format_args!("lock {}", root.display()))
}

/// Returns the link for the container's proxy. `start` starts a process in the folder that it is given,
/// with the other end of that link. The process must not have the last two arguments, which come back.
pub(crate) fn join(
    (root, pod): (&Path, &str),
    (folder, join): (&Folder, &Join),
    start: impl FnOnce(Folder, UnixStream, (UnixStream, File)) -> Result<(UnixStream, File)>,
) -> Result<UnixStream> {
    let guard = lock(root)?;
    folder.move_into(pod)?;
    let knock = |link: UnixStream| {
        let answer: Answer<()> = send(&link, join).and_then(|()| receive(&link))?;
        std::io::Result::Ok(
            answer
                .map(|()| link)
                .map_err(|it| Error::Refused(it.to_string())),
        )
    };
    if let Ok(earlier) = Folder::open(root, pod) {
        if let Ok(answer) = UnixStream::connect(earlier.file(POD_SOCKET)).and_then(knock) {
            return answer;
        }
        earlier.await_release(MONITOR_LOCK);
        earlier.remove()?;
    }
    let (ours, theirs) = UnixStream::pair().during("make a socket")?;
    let (link, _guard) = start(Folder::create(root, pod)?, theirs, (ours, guard))?;
    knock(link).during("reach the VM's process")?
}

/// Removes a container's folder. After the last of a pod, it waits for the wipe and removes the pod's too.
pub(crate) fn remove(folder: &Folder) -> Result<()> {
    let (Some(pod), Some(root)) = (folder.pod(), folder.path.parent()) else {
        return folder.remove();
    };
    let _guard = lock(root)?;
    folder.remove()?;
    let names = fs::read_dir(root).into_iter().flatten().flatten();
    let mut others = names.filter_map(|it| Folder::open(root, it.file_name().to_str()?).ok());
    match Folder::open(root, &pod) {
        Ok(its) if others.all(|it| it.pod().as_ref() != Some(&pod)) => {
            its.await_release(MONITOR_LOCK);
            its.remove()
        }
        _ => Ok(()),
    }
}
