//! Watches a whole tree with FSEvents, which reports paths late and merges their events. On Linux
//! the same code runs on inotify, and is given no more than FSEvents would give it.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use notify::event::ModifyKind;
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use parking_lot::Mutex;

use super::{Hint, Watcher};

/// Hints are held back for this long, so that one save of a file is one hint.
const LATENCY: Duration = Duration::from_millis(50);
const MAX_WAITING: usize = 100_000;

#[derive(Default)]
struct Waiting {
    hints: Vec<Hint>,
    positions: HashMap<PathBuf, usize>,
    since: Option<Instant>,
}

impl Waiting {
    fn add(&mut self, path: &Path, kind: EventKind) {
        let path = if self.hints.len() < MAX_WAITING { path } else { Path::new("") };
        let position = *self.positions.entry(path.into()).or_insert(self.hints.len());
        if position == self.hints.len() {
            self.hints.push(Hint { path: path.into(), ..Hint::default() });
        }
        let hint = &mut self.hints[position];
        match kind {
            EventKind::Create(_)
            | EventKind::Remove(_)
            | EventKind::Modify(ModifyKind::Name(_)) => {
                hint.may_have_changed_name = true;
            }
            EventKind::Modify(ModifyKind::Metadata(_)) => {}
            _ => hint.may_have_been_written = true,
        }
    }
}

pub struct Late {
    waiting: Arc<Mutex<Waiting>>,
    /// Has a byte to read while hints are waiting.
    signal: UnixStream,
    _watcher: RecommendedWatcher,
}

impl Late {
    pub fn start(root: &Path) -> io::Result<Self> {
        let root = root.canonicalize()?;
        // Other programs write to `~/Library` constantly.
        let ignored = (std::env::home_dir().as_ref() == Some(&root)).then(|| root.join("Library"));
        let (signal, signaller) = UnixStream::pair()?;
        signal.set_nonblocking(true)?;
        let waiting: Arc<Mutex<Waiting>> = Arc::default();
        let (inbox, prefix) = (Arc::clone(&waiting), root.clone());
        let receive = move |event: notify::Result<Event>| {
            let Ok(event) = event else { return };
            let is_ignored =
                |path: &Path| ignored.as_ref().is_some_and(|ignored| path.starts_with(ignored));
            if !event.paths.is_empty() && event.paths.iter().all(|path| is_ignored(path)) {
                return;
            }
            let below = event.paths.iter().filter_map(|path| path.strip_prefix(&prefix).ok());
            let named = below.filter(|path| *path != "");
            let mut waiting = inbox.lock();
            for path in named.chain(event.need_rescan().then_some(Path::new(""))) {
                waiting.add(path, event.kind);
            }
            if !waiting.hints.is_empty() && waiting.since.is_none() {
                waiting.since = Some(Instant::now());
                let _ = (&signaller).write(&[0]);
            }
        };
        let settings = notify::Config::default()
            .with_follow_symlinks(false)
            .with_event_kinds(EventKindMask::CORE);
        let mut watcher = RecommendedWatcher::new(receive, settings).map_err(io::Error::other)?;
        if let Err(error) = watcher.watch(&root, RecursiveMode::Recursive) {
            let root = root.display();
            let _ = writeln!(
                io::stderr(),
                "warning: cannot watch {root}, so the guest gets no file events for it: {error}"
            );
        }
        Ok(Self { waiting, signal, _watcher: watcher })
    }
}

impl Watcher for Late {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.signal.as_fd())
    }

    fn is_exact(&self) -> bool {
        false
    }

    fn hints(&self) -> Vec<Hint> {
        let mut waiting = self.waiting.lock();
        if waiting.since.is_none_or(|since| since.elapsed() < LATENCY) {
            return Vec::new();
        }
        let _ = (&self.signal).read(&mut [0]);
        std::mem::take(&mut *waiting).hints
    }
}
