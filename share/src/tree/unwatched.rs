//! Finds changes that no event has reported, by checking the files themselves.

use std::ffi::{CStr, CString};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::fs;

use super::nodes::{Node, Stamp, is_settled};
use super::{ROOT_ID, Tree};

/// How long the guest's one-second cache timeout can last when its clock is slowed.
const LONGEST_BRIEF_TRUST: Duration = Duration::from_secs(64);
/// A network file system that takes longer to answer is left out of a pass, because each new
/// process waits for the pass. By then, an unslowed guest has stopped trusting its files anyway.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Files {
    All,
    /// Those that the guest may still trust, although they are not followed.
    Recent,
    /// The same, in one directory.
    RecentIn(u64),
}

enum Probe {
    Answered(Instant),
    /// The channel is closed when the file system answers.
    Unanswered(Receiver<()>),
}

/// The latest probe of each network file system, by device number.
#[derive(Default)]
pub struct Probes(HashMap<u64, Probe>);

impl Tree<'_> {
    /// False if a directory is on a network file system that hangs.
    pub(super) fn answers(&mut self, directory: u64) -> bool {
        let Ok(node) = self.nodes.get(directory) else { return true };
        if node.is_local || node.kind != fs::FileType::Directory {
            return true;
        }
        let device = node.identity.0;
        match self.stale.probes.0.get(&device) {
            Some(Probe::Answered(time)) if time.elapsed() < PROBE_TIMEOUT => return true,
            Some(Probe::Unanswered(done)) if done.try_recv() == Err(TryRecvError::Empty) => {
                return false;
            }
            _ => {}
        }
        let on_device = self.nodes.ancestors(directory).filter_map(|id| self.nodes.get(id).ok());
        let held = on_device.filter(|node| node.identity.0 == device).find_map(|node| node.held());
        let Some(held) = held else { return false };
        let (sender, done) = mpsc::channel();
        let is_late = self.on_host(|| {
            // If no thread can be started, the channel is closed at once.
            let _ = thread::Builder::new().name("fs-probe".into()).spawn(move || {
                let _ = held.descriptor().and_then(fs::fstatfs);
                drop(sender);
            });
            done.recv_timeout(PROBE_TIMEOUT) == Err(RecvTimeoutError::Timeout)
        });
        let probe = if is_late { Probe::Unanswered(done) } else { Probe::Answered(Instant::now()) };
        self.stale.probes.0.insert(device, probe);
        !is_late
    }

    /// Call when a name no longer has the file that the guest knows. If that is a directory, and no
    /// event has said where it went, it may have left the share. The guest must not see what is put
    /// in it from now on.
    pub(super) fn revoke_if_moved_unseen(&mut self, parent: u64, name: &CStr) {
        let claims_name = |node: &Node| {
            node.kind == fs::FileType::Directory && (node.parent, &*node.name) == (parent, name)
        };
        if let Some(id) = self.nodes.child(parent, name)
            && self.nodes.get(id).is_ok_and(claims_name)
            && !self.status(id).is_ok_and(|status| status.links == 0)
        {
            self.nodes.revoke(id);
        }
    }

    /// Checks each name on the way to `id` whose change would not be known yet.
    pub(super) fn check_unwatched_names(&mut self, id: u64) {
        let is_unwatched = |parent: u64| self.nodes.get(parent).is_ok_and(|node| !node.is_followed);
        let unmarked = self.nodes.ancestors(id).filter(|id| !self.stale.is_misnamed(*id));
        let nodes = unmarked.filter_map(|id| self.nodes.get(id).ok());
        let unwatched = nodes.filter(|node| is_unwatched(node.parent));
        let names: Vec<_> = unwatched.map(|node| (node.parent, node.name.clone())).collect();
        for (parent, name) in names {
            if !self.changes.is_changing(parent, &name) && self.check_name(parent, &name) {
                self.changes.outbox.prompt();
            }
        }
    }

    pub(super) fn check_files(&mut self, files: Files) {
        let only_unwatched = files != Files::All;
        let is_recent = |time: Instant| time.elapsed() < LONGEST_BRIEF_TRUST;
        if only_unwatched && !self.stale.last_brief_trust.is_some_and(is_recent) {
            return;
        }
        let is_chosen = |id: u64| {
            let node = self.nodes.get(id);
            node.is_ok_and(|node| !only_unwatched || node.briefly_trusted_at.is_some_and(is_recent))
        };
        let directories: Vec<_> = match files {
            Files::RecentIn(id) => self.nodes.get(id).into_iter().map(|node| (id, node)).collect(),
            _ => self.nodes.iter().collect(),
        };
        let names = directories.into_iter().flat_map(|(parent, node)| {
            node.children.iter().map(move |(name, id)| (parent, name, *id))
        });
        let chosen = names.filter(|(.., id)| is_chosen(*id));
        let chosen: Vec<_> = chosen.map(|(parent, name, id)| (parent, name.clone(), id)).collect();
        let root = (!matches!(files, Files::RecentIn(_))).then(|| (0, CString::default(), ROOT_ID));
        for (parent, name, id) in chosen.into_iter().chain(root) {
            if self.answers(parent)
                && self.answers(id)
                && !self.check_name(parent, &name)
                && let Ok(status) = self.status(id)
                && self
                    .nodes
                    .get(id)
                    .is_ok_and(|node| node.told != Some(Stamp::of(&status)) || !is_settled(&status))
            {
                self.mark_file_stale(id);
            }
        }
    }
}
