//! Records how the engine got each image. The engine's store cannot tell: an image that was built
//! and then pushed looks just like one that was pulled.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use slipway_guest::boot::DATA_DISK;

use super::blobs::Digest;
use super::reference::Reference;

const MAX_ENTRIES: usize = 4096;
/// The engine replays events up to this old, which covers the time without a connection.
const REPLAY: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// Built, loaded or tagged here.
    Local,
    Pulled,
}

#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    origin: Origin,
    /// A load event has no name.
    name: Option<String>,
    /// Docker's pull event has no ID.
    id: Option<String>,
    /// In nanoseconds since 1970.
    time: Option<u64>,
}

impl Entry {
    fn of_event(event: &Value) -> Option<Self> {
        let subject = event["Actor"]["ID"].as_str().unwrap_or_default();
        let attribute = event["Actor"]["Attributes"]["name"].as_str();
        let id_in = |text: &str| Digest::of_id(text).map(|id| id.to_string());
        let id = id_in(subject);
        let name = if id.is_some() { attribute } else { Some(subject) };
        let name = name.and_then(Reference::parse).map(|name| name.to_string());
        let (origin, name, id) = match event["Action"].as_str()? {
            "tag" => (Origin::Local, Some(name?), id),
            "pull" => (Origin::Pulled, Some(name?), id),
            "load" | "loadfromarchive" => (Origin::Local, None, Some(id?)),
            // Podman reports no tag for a build, and may give the ID as its name.
            "build" => (Origin::Local, None, Some(id.or(attribute.and_then(id_in))?)),
            _ => return None,
        };
        Some(Self { origin, name, id, time: event["timeNano"].as_u64() })
    }

    fn is_about(&self, name: &Option<String>, id: &Option<String>) -> bool {
        if self.name.is_some() { self.name == *name } else { self.id == *id }
    }
}

/// The oldest entry is first.
#[derive(Default, Serialize, Deserialize)]
pub struct Origins(Vec<Entry>);

fn origins_path() -> PathBuf {
    Path::new(DATA_DISK).join("image-origins.json")
}

/// The file with the names in the settings' `load`, one on each line.
pub fn listed_path() -> PathBuf {
    Path::new(DATA_DISK).join("listed-images")
}

pub fn is_listed(image: &Reference) -> bool {
    let names = fs::read_to_string(listed_path()).unwrap_or_default();
    names.lines().filter_map(Reference::parse).any(|listed| listed == *image)
}

impl Origins {
    /// A missing or damaged file counts as empty.
    pub fn read() -> Self {
        let bytes = fs::read(origins_path()).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    fn write(&self) -> Result<()> {
        let unfinished = origins_path().with_extension("new");
        fs::write(&unfinished, serde_json::to_vec(self)?)?;
        Ok(fs::rename(unfinished, origins_path())?)
    }

    fn latest(&self, name: &Option<String>, id: &Option<String>) -> Option<&Entry> {
        self.0.iter().rfind(|entry| entry.is_about(name, id))
    }

    fn add(&mut self, entry: Entry) {
        // Podman reports a pull for each `run`, also of an image that it already has.
        let is_unchanged = entry.origin == Origin::Pulled
            && entry.id.is_some()
            && self.latest(&entry.name, &entry.id).is_some_and(|latest| latest.id == entry.id);
        if is_unchanged {
            return;
        }
        self.0.retain(|old| old.name != entry.name || (old.name.is_none() && old.id != entry.id));
        self.0.push(entry);
        if self.0.len() > MAX_ENTRIES {
            self.0.remove(0);
        }
    }

    /// `None` if the events do not show the origin. A pull counts only for the ID that it names, so
    /// that it cannot hide a later build whose event has not arrived yet.
    pub fn of(&self, image: &Reference, id: &Digest) -> Option<Origin> {
        let id = Some(id.to_string());
        let latest = self.latest(&Some(image.to_string()), &id)?;
        (latest.origin == Origin::Local || latest.id == id).then_some(latest.origin)
    }

    /// When `image` became the name of `id`. Also `None` if that event has not arrived yet.
    pub fn named_at(&self, image: &Reference, id: &Digest) -> Option<u64> {
        let id = Some(id.to_string());
        self.latest(&Some(image.to_string()), &id).filter(|latest| latest.id == id)?.time
    }
}

fn record_events(socket: &str) -> Result<Infallible> {
    let mut engine = UnixStream::connect(socket).context("cannot connect")?;
    let since = UNIX_EPOCH.elapsed()?.saturating_sub(REPLAY).as_secs();
    let filters: String = form_urlencoded::byte_serialize(br#"{"type":["image"]}"#).collect();
    // With HTTP/1.0 the response is not chunked, so each line of its body is one event.
    let request = format!("GET /events?since={since}&filters={filters} HTTP/1.0\r\n\r\n");
    engine.write_all(request.as_bytes())?;
    let mut lines = BufReader::new(engine).lines();
    let status = lines.next().context("the engine did not respond")??;
    ensure!(status.split(' ').nth(1) == Some("200"), "the engine responded with {status}");
    let mut origins = Origins::read();
    for line in lines {
        let event: Value = serde_json::from_str(&line?).unwrap_or_default();
        if let Some(entry) = Entry::of_event(&event) {
            origins.add(entry);
            origins.write().context("cannot store an image's origin")?;
        }
    }
    bail!("the engine has closed the connection")
}

/// Follows the events of an engine that has Docker's API at `socket`.
pub fn follow(socket: &str) -> ! {
    let mut last_cause = String::new();
    loop {
        let Err(error) = record_events(socket);
        let cause = format!("{error:#}");
        if cause != last_cause {
            eprintln!("cannot follow the image events of {socket}: {cause}");
        }
        last_cause = cause;
        thread::sleep(RETRY_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn id(digit: &str) -> String {
        format!("sha256:{}", digit.repeat(64))
    }

    /// The origin of `app:dev` with the ID `id("1")`. Each event is an action, a subject and a
    /// name.
    fn after(events: &[(&str, &str, &str)]) -> Option<Origin> {
        let mut origins = Origins::default();
        for (action, subject, name) in events {
            let actor = json!({ "ID": subject, "Attributes": { "name": name } });
            if let Some(entry) = Entry::of_event(&json!({ "Action": action, "Actor": actor })) {
                origins.add(entry);
            }
        }
        origins.of(&Reference::parse("app:dev").unwrap(), &Digest::parse(&id("1")).unwrap())
    }

    #[test]
    fn dockers_image_is_local_from_its_tag_or_load_until_a_pull() {
        let current = id("1");
        let tag = ("tag", current.as_str(), "app:dev");
        let load = ("load", current.as_str(), current.as_str());
        let pull = ("pull", "app:dev", "app");
        assert_eq!(after(&[pull, tag, ("push", "app:dev", "app")]), Some(Origin::Local));
        assert_eq!(after(&[pull, load]), Some(Origin::Local));
        assert_eq!(after(&[tag, load, pull]), None);
        assert_eq!(after(&[pull, ("tag", current.as_str(), "other")]), None);
    }

    #[test]
    fn podmans_pull_counts_only_if_it_has_brought_the_image() {
        let (current, older) = (id("1"), id("2"));
        let pull = ("pull", current.as_str(), "docker.io/library/app:dev");
        assert_eq!(after(&[("tag", older.as_str(), "app:dev"), pull]), Some(Origin::Pulled));
        assert_eq!(after(&[("tag", current.as_str(), "app:dev"), pull]), Some(Origin::Local));
        assert_eq!(after(&[("build", "", &"1".repeat(64)), pull]), Some(Origin::Local));
        assert_eq!(after(&[("pull", older.as_str(), "app:dev")]), None);
    }
}
