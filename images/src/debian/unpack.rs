//! Does the work of `dpkg --unpack` on the host, where it takes a hundredth of an emulated guest's time.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

use super::deb::{self, DOCUMENTATION};
use crate::archive::TarWriter;

const INFO: &str = "var/lib/dpkg/info";

/// The files of a package's `control.tar`, each with its mode.
struct Control(BTreeMap<String, (u32, Vec<u8>)>);

/// The dpkg path filters that are equivalent to [`is_installed`].
pub(crate) fn filters() -> String {
    let excluded = DOCUMENTATION.map(|directory| format!("path-exclude=/{directory}/*\n")).concat();
    excluded + "path-include=/usr/share/doc/*/copyright\npath-include=/usr/share/man/man[1-9]\n"
}

/// Of the documentation, only the licences stay, and the directories that scripts count on.
fn is_installed(path: &str, is_file: bool) -> bool {
    let below = |directory: &str| path.strip_prefix(directory)?.strip_prefix('/');
    match (below("usr/share/doc"), below("usr/share/man")) {
        (Some(rest), _) => !is_file || rest.ends_with("/copyright"),
        (_, Some(rest)) => !is_file && rest.starts_with("man"),
        _ => DOCUMENTATION.iter().all(|directory| below(directory).is_none()),
    }
}

impl Control {
    fn read(archive: &mut dyn Read) -> Result<Self> {
        let mut files = BTreeMap::new();
        for entry in tar::Archive::new(archive).entries()? {
            let mut entry = entry?;
            let mut contents = Vec::new();
            entry.read_to_end(&mut contents)?;
            if entry.header().entry_type().is_file() {
                files
                    .insert(deb::relative(&entry.path_bytes()), (entry.header().mode()?, contents));
            }
        }
        Ok(Self(files))
    }

    fn lines(&self, name: &str) -> impl Iterator<Item = &str> {
        let text = self.0.get(name).and_then(|(_, contents)| str::from_utf8(contents).ok());
        text.unwrap_or_default().lines()
    }

    fn field(&self, name: &str) -> Option<&str> {
        self.lines("control").find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// Whether only dpkg can unpack the package: it has a `preinst` script, or needs database
    /// records other than its control files.
    fn needs_dpkg(&self) -> bool {
        self.0.contains_key("preinst")
            || !self.0.contains_key("md5sums")
            || self.lines("triggers").any(|line| line.starts_with("interest"))
            || self.lines("conffiles").any(|line| !line.starts_with('/'))
    }

    /// The path prefix of the package's files in dpkg's database.
    fn stem(&self) -> Option<String> {
        let name = self.field("Package")?;
        Some(match self.field("Multi-Arch") {
            Some("same") => format!("{INFO}/{name}:{}", self.field("Architecture")?),
            _ => format!("{INFO}/{name}"),
        })
    }

    fn status(&self) -> String {
        let mut lines: Vec<String> = self.lines("control").map(String::from).collect();
        lines.retain(|line| !line.is_empty());
        lines.push("Status: install ok unpacked".into());
        if self.lines("conffiles").next().is_some() {
            lines.push("Conffiles:".into());
        }
        lines.extend(self.lines("conffiles").map(|path| format!(" {path} newconffile")));
        lines.join("\n") + "\n\n"
    }

    fn unpack(&self, data: &mut dyn Read, tree: &mut TarWriter) -> Result<()> {
        let mut list = String::new();
        for entry in tar::Archive::new(data).entries()? {
            let entry = entry?;
            let path = deb::relative(&entry.path_bytes());
            list += &format!("/{}\n", if path.is_empty() { "." } else { &path });
            let kind = entry.header().entry_type();
            if !path.is_empty() && is_installed(&path, !kind.is_dir() && !kind.is_symlink()) {
                // dpkg renames a conffile into place when it configures the package.
                let is_conffile = self.lines("conffiles").any(|conffile| conffile[1..] == path);
                tree.entry(
                    &format!("{path}{}", if is_conffile { ".dpkg-new" } else { "" }),
                    entry,
                )?;
            }
        }
        let stem = self.stem().context("its control file has no name")?;
        tree.file(&format!("{stem}.list"), 0o644, list.as_bytes())?;
        for (name, (mode, contents)) in self.0.iter().filter(|(name, _)| *name != "control") {
            tree.file(&format!("{stem}.{name}"), *mode, contents)?;
        }
        Ok(())
    }
}

/// Adds a package's files and dpkg's records of them to `tree`, and returns its entry for dpkg's status
/// file. For a package that only dpkg can unpack it does nothing.
pub(crate) fn add_to(tree: &mut TarWriter, package: &Path) -> Result<Option<String>> {
    let mut control = None;
    let mut status = None;
    deb::for_each_member(package, |member, contents| {
        match (member, &control) {
            ("control.tar", _) => {
                control = Some(Control::read(contents)?).filter(|parsed| !parsed.needs_dpkg())
            }
            ("data.tar", Some(control)) => {
                control.unpack(contents, tree)?;
                status = Some(control.status());
            }
            _ => {}
        }
        Ok(())
    })
    .with_context(|| format!("cannot unpack {}", package.display()))?;
    Ok(status)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    const CONTROL: &str = "Package: libown\nArchitecture: amd64\nMulti-Arch: same\n";

    /// The paths that are unpacked, and the status.
    fn unpacked(further: (&str, &str)) -> (Vec<String>, Option<String>) {
        let root = tempfile::tempdir().unwrap();
        let mut package = ar::Builder::new(File::create(root.path().join("deb")).unwrap());
        let data = ["etc/own", "usr/share/doc/own/copyright", "usr/share/doc/own/NEWS"];
        for (name, files) in [
            ("control.tar", [("control", CONTROL), ("md5sums", ""), further]),
            ("data.tar", data.map(|path| (path, ""))),
        ] {
            let mut member = TarWriter::create(&root.path().join(name)).unwrap();
            for (path, text) in files {
                member.file(path, 0o644, text.as_bytes()).unwrap();
            }
            member.finish().unwrap();
            package.append_path(root.path().join(name)).unwrap();
        }
        let mut tree = TarWriter::create(&root.path().join("tree")).unwrap();
        let status = add_to(&mut tree, &root.path().join("deb")).unwrap();
        tree.finish().unwrap();
        let bytes = fs::read(root.path().join("tree")).unwrap();
        let mut tree = tar::Archive::new(&bytes[..]);
        let paths =
            tree.entries().unwrap().map(|entry| deb::relative(&entry.unwrap().path_bytes()));
        (paths.collect(), status)
    }

    #[test]
    fn a_package_is_left_as_dpkg_leaves_it_unless_it_needs_dpkg() {
        let (paths, status) = unpacked(("conffiles", "/etc/own\n"));
        assert_eq!(paths[..2], ["etc/own.dpkg-new", "usr/share/doc/own/copyright"]);
        assert_eq!(
            paths[2..],
            ["list", "conffiles", "md5sums"].map(|end| format!("{INFO}/libown:amd64.{end}"))
        );
        let end = "Status: install ok unpacked\nConffiles:\n /etc/own newconffile\n\n";
        assert_eq!(status.unwrap(), format!("{CONTROL}{end}"));
        for further in [("preinst", ""), ("triggers", "interest-noawait /etc")] {
            assert_eq!(unpacked(further), (Vec::new(), None));
        }
    }
}
