//! A Debian mirror with just enough on it for an image to be built, and the lock file that names it.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::{fs, thread};

use anyhow::Result;
use serde_json::json;
use slipway_images::Architecture;
use slipway_tests::Sandbox;

fn package(files: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, path, *contents)?;
    }
    let tar = tar.into_inner()?;
    let mut package = ar::Builder::new(Vec::new());
    package.append(&ar::Header::new("data.tar".into(), tar.len() as u64), &tar[..])?;
    Ok(package.into_inner()?)
}

/// Always sends the whole file, and slowly enough for a fault to strike during the download.
fn answer(mut client: TcpStream, packages: &[(&str, Vec<u8>)]) -> std::io::Result<()> {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let head: String = lines.take_while(|line| !line.is_empty()).collect();
    let Some((_, bytes)) =
        packages.iter().find(|(set, _)| head.starts_with(&format!("GET /{set} ")))
    else {
        return write!(client, "HTTP/1.0 404 Not Found\r\n\r\n");
    };
    write!(client, "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n", bytes.len())?;
    bytes.chunks(64 << 10).try_for_each(|chunk| {
        thread::sleep(std::time::Duration::from_millis(1));
        client.write_all(chunk)
    })
}

/// Writes `slipway.lock` in `home`, and returns the mirror's URL.
pub fn open(home: &Sandbox) -> Result<String> {
    // An ARM kernel needs no unpacking, on any host.
    let kernel = [&[0; 0x38][..], b"ARM\x64", &[1; 1 << 19]].concat();
    let packages = [
        ("base", package(&[("usr/bin/program", &[1; 1 << 19])])?),
        (
            "kernel",
            package(&[
                ("boot/vmlinuz-1", &kernel),
                ("usr/lib/modules/virtio_blk.ko", b""),
                ("usr/lib/modules/erofs.ko", b""),
                ("usr/lib/modules/overlay.ko", b""),
            ])?,
        ),
    ];
    let mut locked = Vec::new();
    let lock = home.path("slipway.lock");
    for (set, bytes) in &packages {
        fs::write(&lock, bytes)?;
        let sha256 = slipway_images::sha256_of_file(&lock)?;
        locked.push(json!({ "name": set, "suite": "", "path": set, "sha256": sha256, "size": bytes.len(), "sets": [set] }));
    }
    let architecture = Architecture::HOST.to_string();
    let of_packages =
        json!({ "format": 1, "architecture": architecture, "suites": {}, "package": locked });
    let whole = json!({
        "format": 1,
        "recipe": slipway_images::recipe_fingerprint(),
        "images": {},
        "nodes": {},
        "files": {},
        "packages": { architecture: of_packages },
    });
    fs::write(lock, toml::to_string(&whole)?)?;

    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(answer(client, &packages)))
    });
    Ok(url)
}
