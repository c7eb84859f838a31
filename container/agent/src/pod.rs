//! The containers of this VM, which come and go.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use container_protocol::{Bay, Container, Request, receive, relay, send};

use crate::cgroup::Cgroup;
use crate::error::{Answer, During};
use crate::ext4::{self, Disk};
use crate::places::{self, Places};
use crate::processes::Processes;
use crate::{bays, disks, kubelet};

#[derive(Default)]
pub struct Pod {
    /// Those that have been made, by their ids.
    containers: Mutex<HashMap<String, Arc<Processes>>>,
    /// Held while one is removed, so that a halt waits for its disks.
    removing: Mutex<()>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn connect(port: u16, host: &UnixStream) -> io::Result<()> {
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let addresses = loopback.map(|address| SocketAddr::new(address, port));
    relay::join(&TcpStream::connect(&addresses[..])?, host)
}

impl Pod {
    /// The connection closes with no answer if the container has gone.
    pub fn serve(&self, host: UnixStream) {
        let Ok((id, request)): Result<(String, _), _> = receive(&host) else {
            return;
        };
        let answer = |answer: Answer<()>| _ = send(&host, &answer);
        let container = lock(&self.containers).get(&id).cloned();
        match (request, container) {
            (Request::Prepare(devices), _) => answer(disks::prepare(&Places::of(&id), &devices)),
            (Request::Make(container), _) => answer(self.make(*container)),
            (Request::Remove(bays), _) => answer(self.remove(&id, &bays)),
            (Request::Connect(port), _) => _ = connect(port, &host),
            (Request::Look(path), Some(it)) => _ = send(&host, &it.look(&path)),
            (Request::LastWords(name), Some(_)) => {
                let words = kubelet::last_words(&Places::of(&id).staged(&name));
                _ = send(&host, &words.unwrap_or_default());
            }
            (Request::Usage, Some(it)) => _ = send(&host, &it.cgroup.usage()),
            (Request::Freeze(is_wanted), Some(it)) => answer(it.cgroup.freeze(is_wanted)),
            (Request::Run(process), Some(it)) => it.run(process, &host),
            (Request::Attach(number, stream), Some(it)) => it.attach(number, stream, host),
            (Request::List, Some(it)) => _ = send(&host, &it.cgroup.list()),
            (Request::Errand(errand), Some(it)) => it.run_errand(&errand, &host),
            (_, None) => {}
        }
    }

    fn make(&self, container: Container) -> Answer<()> {
        let it = Processes::new(container);
        it.cgroup.make(&it.container.limits)?;
        disks::mount_all(&it.container)?;
        lock(&self.containers).insert(it.container.id.clone(), Arc::new(it));
        Ok(())
    }

    /// It takes every step whatever fails, and also clears away a container that was only half made.
    fn remove(&self, id: &str, leaving: &[Bay]) -> Answer<()> {
        let _removing = lock(&self.removing);
        let container = lock(&self.containers).remove(id);
        let mut result = container.map_or(Ok(()), |it| {
            let is_leaving = |bay| leaving.contains(&bay);
            it.end()
                .and(disks::write_out(&[&it.container], is_leaving, false))
        });
        Cgroup::of(id).remove();
        let volumes = leaving.iter().map(|&bay| places::volume(bay));
        for path in [Places::of(id).top().into()].into_iter().chain(volumes) {
            result = result.and(ext4::unmount(&path).during("unmount a disk"));
        }
        for &bay in leaving {
            Disk::in_bay(bay).iter().for_each(Disk::await_unmount);
            result = result.and(bays::let_go(bay).during("let go of a device"));
        }
        result
    }

    pub fn halt(&self) -> Answer<()> {
        let _removing = lock(&self.removing);
        let all = Vec::from_iter(lock(&self.containers).drain().map(|(_, it)| it));
        all.iter().try_for_each(|it| it.end())?;
        let containers = Vec::from_iter(all.iter().map(|it| &it.container));
        disks::write_out(&containers, |_| true, true)
    }
}
