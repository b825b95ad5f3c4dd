//! The guest images that a release has built, which its program fetches by their hashes.

use std::fs;

use anyhow::{Result, ensure};

use crate::{Artifact, Cache, Mirrors, Progress, bundle};

/// One line `NAME SHA256 URL` for each image, as `packaging/images` prints them. Only release
/// builds have this list.
pub(crate) const OF_THIS_BUILD: Option<&str> = option_env!("SLIPWAY_PREBUILT_IMAGES");

fn find(list: &str, name: &str) -> Option<Artifact> {
    list.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [listed, sha256, url] if listed == name => Some(Artifact {
            name: "the guest's image".into(),
            urls: vec![url.into()],
            sha256: sha256.into(),
            size: None,
        }),
        _ => None,
    })
}

impl Cache {
    /// Fetches an exported file, adds its images, and keeps nothing else of it.
    pub fn import(&self, artifact: Artifact, progress: &dyn Progress) -> Result<bundle::Manifest> {
        let download = self.fetch(&[artifact], progress)?.remove(0);
        let manifest = bundle::import(&download, None, self, progress)?;
        fs::remove_file(download)?;
        Ok(manifest)
    }

    /// Does nothing if the image is there, or is not in `list`.
    pub(crate) fn fetch_prebuilt(
        &self,
        list: &str,
        name: &str,
        progress: &dyn Progress,
    ) -> Result<()> {
        // A user who has configured a mirror may be unable to reach any other server.
        let artifact =
            find(list, name).filter(|_| self.mirrors.debian == Mirrors::default().debian);
        let Some(artifact) = artifact else { return Ok(()) };
        let _lock = self.lock(&format!("{name}.prebuilt"), progress)?;
        if !self.directory("images")?.join(name).is_dir() {
            let manifest = self.import(artifact, progress)?;
            ensure!(manifest.images.contains_key(name), "the release's file has another image");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;
    use crate::Silent;

    #[test]
    fn only_the_listed_image_with_the_right_hash_is_taken() {
        let root = tempfile::tempdir().unwrap();
        let cache = |name: &str, mirrors| Cache::new(root.path().join(name), mirrors);
        let fill = |image: &std::path::Path| Ok(fs::write(image.join("disk"), "built")?);
        let image = cache("release", Mirrors::default()).entry("guest-1", &Silent, fill).unwrap();
        let file = root.path().join("bundle");
        let sha256 = bundle::export(&[image], &file, &Silent).unwrap();
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/images", server.local_addr().unwrap());
        let body = fs::read(file).unwrap();
        std::thread::spawn(move || {
            for mut client in server.incoming().flatten() {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                let head = format!("HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
                client.write_all(&[head.as_bytes(), &body].concat()).unwrap();
            }
        });

        let user = cache("user", Mirrors::default());
        let list = format!("guest-0 {} {url}\nguest-1 {sha256} {url}", "0".repeat(64));
        let error = user.fetch_prebuilt(&list, "guest-0", &Silent).unwrap_err();
        assert!(error.to_string().contains("SHA-256"), "{error}");
        user.fetch_prebuilt(&list, "guest-2", &Silent).unwrap();
        let mirrors = Mirrors { debian: url, ..Mirrors::default() };
        cache("user", mirrors).fetch_prebuilt(&list, "guest-1", &Silent).unwrap();
        assert!(user.entries().is_empty());
        user.fetch_prebuilt(&list, "guest-1", &Silent).unwrap();
        assert_eq!(fs::read(user.entries()[0].join("disk")).unwrap(), b"built");
    }
}
