//! Reads `.deb` files without unpacking them onto the host's file system.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::archive::TarWriter;
use crate::unpacking::{self, Bounded};

/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: usize = 4096;

/// Directories that are left out of every image.
pub(crate) const DOCUMENTATION: [&str; 5] =
    ["usr/share/doc", "usr/share/info", "usr/share/lintian", "usr/share/locale", "usr/share/man"];

/// One entry of a package's file tree.
pub enum Entry<'a> {
    Directory,
    File {
        size: u64,
        contents: &'a mut dyn Read,
    },
    /// Hard links are reported as symbolic links to an absolute path.
    Symlink {
        target: String,
    },
}

/// The name and size of the `ar` member that starts here. deb(5) has no long names, on which the
/// `ar` crate's reader can be made to panic or to allocate without bound.
fn member_header(archive: &mut impl Read) -> Result<(String, u64)> {
    let mut header = [0; 60];
    archive.read_exact(&mut header).context("it is cut short")?;
    let field = |range| String::from_utf8_lossy(&header[range]).trim_end().to_owned();
    let name = field(0..16);
    let size = field(48..58);
    let name = name.strip_suffix('/').unwrap_or(&name);
    match size.parse() {
        Ok(size) if header.ends_with(b"`\n") && !name.contains('/') => Ok((name.into(), size)),
        _ => bail!("a member has a damaged header"),
    }
}

/// Calls `visit` with the name (less its compression suffix) and plain contents of each member.
pub(super) fn for_each_member(
    deb: &Path,
    mut visit: impl FnMut(&str, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let mut archive = BufReader::new(File::open(deb)?);
    let mut magic = Vec::new();
    archive.by_ref().take(8).read_to_end(&mut magic)?;
    ensure!(magic == b"!<arch>\n", "it is not a Debian package");
    while !archive.fill_buf()?.is_empty() {
        let (name, size) = member_header(&mut archive)?;
        let mut member = archive.by_ref().take(size);
        let (stem, plain): (_, Box<dyn Read>) = match name.rsplit_once('.') {
            Some((stem, "xz")) => (stem, Box::new(unpacking::xz(&mut member)?)),
            Some((stem, "gz")) => (stem, Box::new(flate2::read::GzDecoder::new(&mut member))),
            Some((stem, "zst")) => (stem, Box::new(zstd::Decoder::new(&mut member)?)),
            Some((_, "tar")) | None => (&name, Box::new(&mut member)),
            Some(_) => bail!("the member {name} has an unknown compression"),
        };
        visit(stem, &mut Bounded::new(plain))?;
        io::copy(&mut member, &mut io::sink())?;
        ensure!(member.limit() == 0, "it is cut short");
        // Each member starts at an even offset.
        io::copy(&mut archive.by_ref().take(size % 2), &mut io::sink())?;
    }
    Ok(())
}

/// Calls `visit` with the path, mode and contents of all that `deb` installs, but for documentation.
pub fn for_each_file(
    deb: &Path,
    mut visit: impl FnMut(&str, u32, Entry<'_>) -> Result<()>,
) -> Result<()> {
    for_each_member(deb, |member, contents| {
        if member != "data.tar" {
            return Ok(());
        }
        for entry in tar::Archive::new(contents).entries()? {
            let mut entry = entry?;
            let path = relative(&entry.path_bytes());
            ensure!(
                path.len() <= MAX_PATH_BYTES,
                "it has a path of more than {MAX_PATH_BYTES} bytes"
            );
            if path.is_empty() || DOCUMENTATION.iter().any(|dir| Path::new(&path).starts_with(dir))
            {
                continue;
            }
            let mode = entry.header().mode()? & 0o7777;
            let link = entry.link_name_bytes().unwrap_or_default().into_owned();
            let kind = match entry.header().entry_type() {
                tar::EntryType::Directory => Entry::Directory,
                tar::EntryType::Regular => Entry::File { size: entry.size(), contents: &mut entry },
                tar::EntryType::Symlink => Entry::Symlink { target: String::from_utf8(link)? },
                tar::EntryType::Link => Entry::Symlink { target: format!("/{}", relative(&link)) },
                other => bail!("{path} is a {other:?}, which no package should hold"),
            };
            visit(&path, mode, kind)?;
        }
        Ok(())
    })
    .with_context(|| format!("cannot unpack {}", deb.display()))
}

pub(super) fn relative(path: &[u8]) -> String {
    String::from_utf8_lossy(path).trim_start_matches("./").trim_matches('/').to_owned()
}

/// The same package with no compression. The host unpacks xz far faster than an emulated guest.
pub(crate) fn decompress(deb: &Path) -> Result<Vec<u8>> {
    let mut plain = ar::Builder::new(Vec::new());
    for_each_member(deb, |name, contents| {
        let mut bytes = Vec::new();
        io::copy(contents, &mut bytes)?;
        let mut header = ar::Header::new(name.into(), bytes.len() as u64);
        header.set_mode(0o100_644);
        Ok(plain.append(&header, bytes.as_slice())?)
    })
    .with_context(|| format!("cannot unpack {}", deb.display()))?;
    Ok(plain.into_inner()?)
}

impl TarWriter {
    /// Adds a Debian package's files, without running its scripts.
    pub fn package(&mut self, package: &Path) -> Result<()> {
        for_each_file(package, |path, mode, entry| {
            Ok(match entry {
                Entry::Directory => self.directory(path, mode),
                Entry::File { size, contents } => self.stream(path, mode, size, contents),
                Entry::Symlink { target } => self.symlink(path, &target),
            }?)
        })
    }
}
